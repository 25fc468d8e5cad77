"""The event loop's side of the engine: which jobs are open, whether there is room for more, and how each ends."""

import asyncio
from collections.abc import Callable
from functools import partial

from attnlib.reference_engine.engine import Engine
from attnlib.reference_engine.server.engine_thread import Report, Worker
from attnlib.reference_engine.server.errors import ApiError
from attnlib.reference_engine.server.jobs import Job
from attnlib.reference_engine.server.metrics import Metrics
from attnlib.reference_engine.server.preprocess import Work


class Dispatcher:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        """Starts the engine's thread, which reports to the running event loop."""
        loop = asyncio.get_running_loop()
        self.metrics = Metrics()
        self.death: asyncio.Future[str] = loop.create_future()
        self.queued = 0
        """Completions of the open jobs."""
        self._max_queue = max_queue
        self._open: set[Job] = set()
        on_loop: Callable[..., object] = loop.call_soon_threadsafe
        self._worker = Worker(engine, self.metrics, partial(on_loop, self._deliver), partial(on_loop, self._die))

    def check_health(self) -> None:
        if self.death.done():
            raise ApiError(503, self.death.result())

    def open(self, completions: int, stream: bool) -> Job:
        """Take places in the queue. They come back when the job finishes or fails."""
        self.check_health()
        if completions > self._max_queue:
            raise ApiError(400, f"the request asks for {completions} completions, and the limit is {self._max_queue}")
        if self.queued + completions > self._max_queue:
            message = f"the queue is full: it holds {self.queued} completions, and the limit is {self._max_queue}"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        job = Job(completions, stream)
        self._open.add(job)
        self.queued += completions
        return job

    def submit(self, job: Job, work: Work) -> None:
        if job in self._open:
            self._worker.submit(job, work)

    def fail(self, job: Job, error: ApiError) -> None:
        """End a job and free its pages, unless it has already ended."""
        if job in self._open:
            job.error = error
            self._close(job)
            self._worker.cancel(job)

    def stop(self) -> None:
        self._worker.stop()

    def _deliver(self, report: Report) -> None:
        for job, news in report.items():
            if isinstance(news, ApiError):
                self.fail(job, news)
            elif job in self._open:
                job.marks = news
                job.changed.set()
                if all(mark.finish_reason for mark in news):
                    self._close(job)

    def _close(self, job: Job) -> None:
        self._open.remove(job)
        self.queued -= job.completions
        job.changed.set()

    def _die(self, cause: str) -> None:
        self.death.set_result(cause)
        for job in list(self._open):
            self.fail(job, ApiError(503, cause))
