"""Which tokens a grammar allows a completion next. Its request's own process works that out while the engine runs."""

import itertools
import pickle
import time
from collections.abc import Iterable
from contextlib import suppress

from attnlib import AttnlibError, UnsupportedError
from attnlib.reference_engine.text.constraints import Source
from attnlib.reference_engine.text.grammar import Channel, Grammar, GrammarCompiler, State, fault, wait_for_any

_MAX_TOKENS_ASKED = 256  # at once, so that the question always fits the socket's buffer


class Matcher:
    """One request's process. It starts with the first token, so a request that still waits costs none."""

    def __init__(self, compiler: GrammarCompiler, source: Source, end_tokens: frozenset[int]) -> None:
        self.source, self.end_tokens, self._compiler = source, end_tokens, compiler
        self.grammar: Grammar | None = None
        """If it is not set, the first mask waits for the grammar, which may have left the cache."""
        self.channel: Channel | None = None
        self.failure: str | None = None
        self.unsent: dict[int, int | None] = {}
        """Each completion's latest token, or `None` if it has ended."""
        self.states: dict[int, State | str] = {}
        self._numbers, self._open, self._asked = itertools.count(), set[int](), False

    def guide(self) -> "Guide":
        """A new completion, at the grammar's start."""
        self._open.add(number := next(self._numbers))
        return Guide(self, number)

    def check_ends(self) -> None:
        if not self.end_tokens:
            raise UnsupportedError("guided decoding needs an end token, and the model has none; set stop_token_ids")

    def first(self) -> State:
        self.grammar = self.grammar or self._compiler.compile(self.source)
        return self.grammar.first

    def exchange(self) -> None:
        """Take the answer if it has come, and then send the tokens since. Never waits."""
        if self._asked and self.channel and (answer := self.channel.receive()):
            outcome, value = answer
            self._asked = False
            if outcome == "done":
                self.states |= value
            else:
                self._stop(value)
        if self.unsent and self.grammar and not self._asked:
            tokens = {number: self.unsent.pop(number) for number in list(self.unsent)[:_MAX_TOKENS_ASKED]}
            try:
                self.channel = self.channel or Channel(self.grammar.channel.socket)
            except BlockingIOError:  # the grammar's process has many forks to make first
                self.unsent |= tokens
                return
            except OSError as error:
                self._stop(f"its process cannot start: {error}")
                return
            with suppress(ConnectionError):  # `receive` has the cause
                self.channel.socket.sendall(pickle.dumps(tokens))
            self._asked = True

    def release(self, number: int) -> None:
        self._open.discard(number)
        self.states.pop(number, None)
        self.unsent[number] = None
        if not self._open:
            self._stop("its request has ended")

    def _stop(self, cause: str) -> None:
        if self.channel:
            self.channel.close()
        self.failure, self.channel, self.grammar = self.failure or cause, None, None


class Guide:
    """One completion's state in its grammar."""

    def __init__(self, matcher: Matcher, number: int) -> None:
        self.matcher, self._number, self._started = matcher, number, False
        self._mask: bytes | None = None

    @property
    def ready(self) -> bool:
        """Whether `mask` would answer at once."""
        return not self._started or self._number in self.matcher.states or self.matcher.failure is not None

    def mask(self) -> bytes:
        """Bit `t % 8` of byte `t // 8` is set if token `t` may come next. It is padded to whole 32-bit words."""
        if self._mask is None:
            allowed, may_end = self._state()
            mask = bytearray(allowed)
            for token in self.matcher.end_tokens:  # also one that is allowed as text, since it would end the output
                byte, bit = divmod(token, 8)
                mask[byte] = mask[byte] & ~(1 << bit) | may_end << bit
            if mask == bytes(len(mask)):
                raise AttnlibError("the grammar allows no token here")
            self._mask = bytes(mask)
        return self._mask

    def accept(self, token: int) -> None:
        """Move past a token that `mask` allowed."""
        ends = token in self.matcher.end_tokens
        if not self.mask()[token // 8] >> token % 8 & 1:
            raise AttnlibError(f"the grammar {'may not end' if ends else f'does not allow token {token}'} here")
        if not ends:
            self._started, self._mask = True, None
            self.matcher.states.pop(self._number, None)
            self.matcher.unsent[self._number] = token

    def close(self) -> None:
        self.matcher.release(self._number)

    def _state(self) -> State:
        matcher = self.matcher
        collect([self], None)
        state = matcher.states.get(self._number) or matcher.failure or matcher.first()
        if isinstance(state, str):
            raise AttnlibError(f"the grammar failed: {fault(state)}")
        return state


def collect(guides: Iterable[Guide], seconds: float | None, *, any_one: bool = False) -> None:
    """Ask for the guides' masks, and wait for them all, or for `any_one`. `None` waits as long as their budgets."""
    deadline, waiting = time.monotonic() + (seconds or 0), [guide for guide in guides if not guide.ready]
    while waiting:
        for matcher in {guide.matcher for guide in waiting}:
            matcher.exchange()
        before, waiting = len(waiting), [guide for guide in waiting if not guide.ready]
        left = 0.1 if seconds is None else deadline - time.monotonic()
        if not waiting or left <= 0 or (any_one and len(waiting) < before):
            return
        wait_for_any({guide.matcher.channel for guide in waiting if guide.matcher.channel}, left)
