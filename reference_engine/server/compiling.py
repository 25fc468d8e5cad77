"""Compiling requests' grammars so that none waits for a slow one, and no thread waits at all."""

import asyncio
from contextlib import suppress

from attnlib.reference_engine.server.pacing import Pacer
from attnlib.reference_engine.server.protocol import ApiError
from attnlib.reference_engine.text.constraints import Probe, Source, check
from attnlib.reference_engine.text.grammar import Budget, Grammar, GrammarCompiler, TrialTooShort

BUDGET = Budget(seconds=1, mib=256, shared=True)
TRIAL_SECONDS = 0.1
"""Every grammar is first tried for so long. One that needs more starts again, in a queue of the slow ones."""
MAX_TRIALS, MAX_SLOW = 4, 2
MAX_HELD, MAX_HELD_MIB, SMALL_MIB = 512, 1024, 8

_CHARS_PER_VALUE = 4


class CompileQueue:
    def __init__(self, compiler: GrammarCompiler, pacer: Pacer) -> None:
        compiler.budget = BUDGET
        self._compiler, self._pacer = compiler, pacer
        self._trials, self._slow = asyncio.Semaphore(MAX_TRIALS), asyncio.Semaphore(MAX_SLOW)

    async def compile(self, source: Source) -> Grammar:
        """Cancelling this ends the grammar's process."""
        if grammar := self._compiler.find(source):
            return grammar
        probes = await self._pacer.run(lambda: check(source), len(source.text) // _CHARS_PER_VALUE)
        with suppress(TrialTooShort):
            return await self._attempt(source, probes, self._trials, TRIAL_SECONDS)
        return await self._attempt(source, probes, self._slow, None)

    async def _attempt(
        self, source: Source, probes: list[Probe], turn: asyncio.Semaphore, trial_seconds: float | None
    ) -> Grammar:
        compiler, loop, readable = self._compiler, asyncio.get_running_loop(), asyncio.Event()
        async with turn:
            if grammar := compiler.find(source):  # another request has brought it meanwhile
                return grammar
            grammar = await asyncio.to_thread(compiler.start, source, probes, trial_seconds)
            try:
                loop.add_reader(grammar.channel.socket, readable.set)
                try:
                    while not grammar.compiled():
                        await readable.wait()
                        readable.clear()
                finally:
                    loop.remove_reader(grammar.channel.socket)
                self._check_room(grammar)
            except BaseException:
                grammar.channel.close()
                raise
        return compiler.keep(grammar)

    def _check_room(self, grammar: Grammar) -> None:
        held = self._compiler.held()
        if len(held) >= MAX_HELD or (grammar.mib > SMALL_MIB and sum(held) + grammar.mib > MAX_HELD_MIB):
            message = f"there is no room for another grammar: the server holds {len(held)}, of {sum(held)} MiB"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
