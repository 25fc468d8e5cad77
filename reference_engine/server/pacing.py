"""Work beside the event loop. Python code on any thread takes the GIL from the engine, so large work is slowed down."""

import asyncio
import itertools
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import TypeVar

T = TypeVar("T")

LARGE = 2**14
"""Work on more than so many values, such as token ids or log-probabilities, is large."""
CHARS_PER_VALUE = 16

_SLICE_SECONDS = 0.002
_REST = 4  # times as long as it has worked
_CALLS_PER_PAUSE = 256

_pause = ContextVar[Callable[[], None]]("pause", default=lambda: None)


class _OutOfTime(BaseException):
    """Not an `Exception`, which the interrupted code might catch."""


def pause() -> None:
    """Call this often in a long loop. In large work, it lets the engine run, and raises if the client has left."""
    _pause.get()()


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run code that never calls `pause`. In large work it is paused from outside, and may raise `TimeoutError`."""
    if (rest := _pause.get(None)) is None:
        return work()
    calls, deadline, before = itertools.count(), time.thread_time() + seconds, sys.gettrace()

    def on_call(*_: object) -> None:
        if not next(calls) % _CALLS_PER_PAUSE:
            rest()
            if time.thread_time() > deadline:
                raise _OutOfTime

    sys.settrace(on_call)  # for this thread alone
    try:
        return work()
    except _OutOfTime:
        raise TimeoutError from None
    finally:
        sys.settrace(before)


class Pacer:
    def __init__(self, engine_is_busy: Callable[[], bool]) -> None:
        self._engine_is_busy = engine_is_busy
        self._lane = ThreadPoolExecutor(1, "large")  # so that large work never takes the threads that small work needs
        self._rested = 0.0
        self.open = 0
        """How many pieces of work run or wait."""

    async def run(self, work: Callable[[], T], values: int) -> T:
        self.open += 1
        try:
            return await (asyncio.to_thread(work) if values <= LARGE else self._run_large(work))
        finally:
            self.open -= 1

    async def _run_large(self, work: Callable[[], T]) -> T:
        cancelled, context = threading.Event(), Context()

        def rest() -> None:
            if (worked := time.thread_time() - self._rested) > _SLICE_SECONDS:
                if self._engine_is_busy():
                    time.sleep(_REST * worked)
                self._rested = time.thread_time()
            if cancelled.is_set():
                raise asyncio.CancelledError

        def paced() -> T:
            _pause.set(rest)
            rest()  # for the end of the work before
            return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._lane, context.run, paced)
        finally:
            cancelled.set()
