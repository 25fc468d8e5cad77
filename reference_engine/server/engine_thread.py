"""The engine's thread, and the jobs that it runs. It takes commands between steps, and reports once after each."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeAlias

from attnlib.reference_engine.engine import Engine
from attnlib.reference_engine.outputs import RequestOutput
from attnlib.reference_engine.scheduling.sequence import Sequence
from attnlib.reference_engine.server.metrics import Metrics
from attnlib.reference_engine.server.protocol import ApiError

_log = logging.getLogger("attnlib")

CHUNKS_PER_SECOND = 1000
"""Over all streams. Each chunk takes the GIL from the engine, so past this rate a chunk carries several tokens."""
MASK_SECONDS = 0.002
"""How long a step waits for grammars. A sequence whose mask takes longer sits out the steps until it has come."""

_IDLE_SECONDS = 0.5  # between checks that the other ranks are alive


class Progress(NamedTuple):
    """How far a completion had come between two steps. Its lists only grow, so they may be read up to `tokens`."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None


@dataclass(eq=False)
class GenerationJob:
    """One HTTP request's completions."""

    completions: int
    stream: bool
    arrived: float = field(default_factory=time.monotonic)

    # The engine's thread writes these.
    requests: list[RequestOutput] = field(default_factory=list)
    """One per prompt."""
    guided: bool = False
    started: bool = False

    # The event loop writes these. Only the newest progress is kept, so a slow reader builds up no backlog.
    progress: list[Progress] = field(default_factory=list)
    error: ApiError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def advance(self) -> list[Progress]:
        """Wait for new progress, an entry per completion, or raise what ended the job."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        return self.progress


Updates: TypeAlias = dict[GenerationJob, list[Progress] | ApiError]


class EngineThread:
    def __init__(
        self, engine: Engine, metrics: Metrics, report: Callable[[Updates], object], died: Callable[[str], object]
    ) -> None:
        """`report` and `died` are called on the engine's thread."""
        self._engine, self._metrics, self._report, self._died = engine, metrics, report, died
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[str, GenerationJob] = {}  # by the id of each of their requests
        self._streams: set[GenerationJob] = set()  # those that have a token
        self._updates: Updates = {}
        self._next_chunks = 0.0
        engine.mask_seconds = MASK_SECONDS
        metrics.read(engine)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: GenerationJob, sequences: list[Sequence]) -> None:
        self._commands.put(partial(self._add, job, sequences))

    def cancel(self, job: GenerationJob) -> None:
        self._commands.put(partial(self._remove, job))

    def stop(self) -> None:
        """Returns after the present step."""
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._run_commands():
                if self._engine.busy:
                    self._step()
                self._metrics.read(self._engine)
                if self._updates:
                    updates, self._updates = self._updates, {}
                    self._report(updates)
        except BaseException as error:  # whatever ends this thread, no request may be left waiting for it
            _log.exception("the engine died")
            self._died(f"the engine died: {type(error).__name__}: {error}")

    def _run_commands(self) -> bool:
        """Run the queued commands, or wait for one if the engine is idle. `False` means stop."""
        for _ in range(self._commands.qsize() or not self._engine.busy):
            try:
                command = self._commands.get(timeout=_IDLE_SECONDS)
            except Empty:
                command = self._engine.check
            if command is None:
                return False
            command()
        return True

    def _add(self, job: GenerationJob, sequences: list[Sequence]) -> None:
        job.guided = sequences[0].params.guided
        job.requests += [sequence.request for sequence in sequences if not sequence.output.index]
        self._jobs |= {request.request_id: job for request in job.requests}
        self._engine.scheduler.waiting += sequences
        self._metrics.prompt_tokens.inc(sum(len(request.prompt_token_ids) for request in job.requests))

    def _step(self) -> None:
        # A first or last token is reported at once. Those between are left for the next round of chunks.
        urgent = [s.request for s in self._engine.step() if s.output.finish_reason or len(s.output.token_ids) == 1]
        due = {job for request in urgent if (job := self._jobs.get(request.request_id))}
        now = time.monotonic()
        if self._streams and now >= self._next_chunks:
            due |= self._streams
            chunks = min(sum(job.completions for job in self._streams), len(self._engine.scheduler.running))
            self._next_chunks = now + chunks / CHUNKS_PER_SECOND
        for job in due:
            self._update(job, now)

    def _update(self, job: GenerationJob, now: float) -> None:
        outputs = [output for request in job.requests for output in request.outputs]
        if failed := next((output for output in outputs if output.finish_reason == "error"), None):
            self._remove(job)
            self._updates[job] = ApiError(400 if job.guided else 500, str(failed.stop_reason))
            return
        if not job.started:
            job.started = True
            self._metrics.first_token.observe(now - job.arrived)
            if job.stream:
                self._streams.add(job)
        if finished := all(output.finish_reason for output in outputs):
            self._remove(job)
            self._metrics.latency.observe(now - job.arrived)
        if finished or job.stream:
            self._updates[job] = [Progress(each.text, len(each.token_ids), each.finish_reason) for each in outputs]

    def _remove(self, job: GenerationJob) -> None:
        self._streams.discard(job)
        requests = [request for request in job.requests if self._jobs.pop(request.request_id, None)]
        self._metrics.output_tokens.inc(sum(len(output.token_ids) for each in requests for output in each.outputs))
        if unfinished := [request for request in requests if not request.finished]:
            self._engine.abort(*unfinished)
