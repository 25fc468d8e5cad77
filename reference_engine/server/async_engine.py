"""The event loop's side of the engine: which jobs are open, whether there is room for more, and how each ends."""

import asyncio
from collections.abc import Callable
from functools import partial

from attnlib import InvalidInputError
from attnlib.reference_engine.engine import Engine
from attnlib.reference_engine.scheduling.sequence import Sequence
from attnlib.reference_engine.server.bodies import BodyReader
from attnlib.reference_engine.server.compiling import CompileQueue
from attnlib.reference_engine.server.engine_thread import EngineThread, GenerationJob, Updates
from attnlib.reference_engine.server.metrics import Metrics
from attnlib.reference_engine.server.pacing import Pacer, pause
from attnlib.reference_engine.server.preprocess import EngineInput
from attnlib.reference_engine.server.protocol import ApiError

_VALUES_PER_COMPLETION = 100  # setting one up takes about as long as reading so many


class AsyncEngine:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        """Starts the engine's thread, which reports to the running event loop."""
        loop = asyncio.get_running_loop()
        self.metrics = Metrics()
        self.failure: asyncio.Future[str] = loop.create_future()
        self.queued = 0
        """Completions of the open jobs."""
        self.bodies = BodyReader()
        self.pacer = Pacer(lambda: engine.busy)
        self._admission, self._max_queue = engine.admission, max_queue
        self._grammars = None if engine.tokenizer is None else CompileQueue(engine.admission.grammars, self.pacer)
        self._open: set[GenerationJob] = set()
        on_loop: Callable[..., object] = loop.call_soon_threadsafe
        self.thread = EngineThread(engine, self.metrics, partial(on_loop, self._deliver), partial(on_loop, self._die))

    def check_health(self) -> None:
        if self.failure.done():
            raise ApiError(503, self.failure.result())

    def open(self, completions: int, stream: bool) -> GenerationJob:
        """Reserve room in the queue, until the job finishes or fails."""
        self.check_health()
        if completions > self._max_queue:
            raise ApiError(400, f"the request asks for {completions} completions, and the limit is {self._max_queue}")
        if self.queued + completions > self._max_queue:
            message = f"the queue is full: it holds {self.queued} completions, and the limit is {self._max_queue}"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        job = GenerationJob(completions, stream)
        self._open.add(job)
        self.queued += completions
        return job

    async def submit(self, job: GenerationJob, prepare: Callable[[], EngineInput], size: int) -> None:
        """Do all that comes before a job's first step off the engine's thread. `size` is that of its body."""
        size += job.completions * _VALUES_PER_COMPLETION
        sequences = await self.pacer.run(lambda: self._sequences(prepare()), size)
        if (guide := sequences[0].guide) and self._grammars:
            guide.matcher.grammar = await self._grammars.compile(guide.matcher.source)
            guide.matcher.check_ends()
        if job in self._open:
            self.thread.submit(job, sequences)

    def fail(self, job: GenerationJob, error: ApiError) -> None:
        """End a job and free its pages, unless it has already ended."""
        if job in self._open:
            job.error = error
            self._close(job)
            self.thread.cancel(job)

    def _sequences(self, inputs: EngineInput) -> list[Sequence]:
        checked, sequences = self._admission.check(inputs.params), []
        for i, (text, tokens) in enumerate(inputs.prompts):
            pause()
            try:
                sequences += self._admission.sequences_of(checked, tokens, text, inputs.reply, inputs.images)
            except InvalidInputError as error:
                raise ApiError(400, f"prompt {i}: {error}" if len(inputs.prompts) > 1 else str(error)) from None
        return sequences

    def _deliver(self, updates: Updates) -> None:
        for job, update in updates.items():
            if isinstance(update, ApiError):
                self.fail(job, update)
            elif job in self._open:
                job.progress = update
                job.changed.set()
                if all(each.finish_reason for each in update):
                    self._close(job)

    def _close(self, job: GenerationJob) -> None:
        self._open.remove(job)
        self.queued -= job.completions
        job.changed.set()

    def _die(self, cause: str) -> None:
        self.failure.set_result(cause)
        for job in list(self._open):
            self.fail(job, ApiError(503, cause))
