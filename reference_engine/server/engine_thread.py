"""The engine's thread. It takes orders between steps, and reports at most once after each."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias

from attnlib.reference_engine.engine import Engine
from attnlib.reference_engine.server.errors import ApiError
from attnlib.reference_engine.server.jobs import Job, Mark
from attnlib.reference_engine.server.metrics import Metrics
from attnlib.reference_engine.server.preprocess import Work

_log = logging.getLogger("attnlib")

CHUNKS_PER_SECOND = 1000
"""Over all streams. Each chunk takes the GIL from the engine, so past this rate a chunk carries several tokens."""

_IDLE_SECONDS = 0.5  # between looks at the other ranks

Report: TypeAlias = dict[Job, list[Mark] | ApiError]


class Worker:
    def __init__(
        self, engine: Engine, metrics: Metrics, report: Callable[[Report], object], died: Callable[[str], object]
    ) -> None:
        """`report` and `died` are called on the engine's thread."""
        self._engine, self._metrics, self._report, self._died = engine, metrics, report, died
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[str, Job] = {}  # by the id of each of their requests
        self._streams: set[Job] = set()  # those that have a token
        self._news: Report = {}
        self._next_chunks = 0.0
        metrics.read(engine)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job, work: Work) -> None:
        self._orders.put(partial(self._add, job, work))

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._retire, job))

    def stop(self) -> None:
        """Returns after the present step."""
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._take_orders():
                if self._engine.busy:
                    self._step()
                self._metrics.read(self._engine)
                if self._news:
                    news, self._news = self._news, {}
                    self._report(news)
        except BaseException as error:  # whatever ends this thread, no request may be left waiting for it
            _log.exception("the engine died")
            self._died(f"the engine died: {type(error).__name__}: {error}")

    def _take_orders(self) -> bool:
        """Carry out those that are waiting, or wait for one if the engine is idle. `False` means stop."""
        for _ in range(self._orders.qsize() or not self._engine.busy):
            try:
                order = self._orders.get(timeout=_IDLE_SECONDS)
            except Empty:
                order = self._engine.check
            if order is None:
                return False
            order()
        return True

    def _add(self, job: Job, work: Work) -> None:
        job.guided = work.params.guided
        for i, (text, tokens) in enumerate(work.prompts):
            try:
                request = self._engine.add(tokens, work.params, text)
            except ValueError as error:
                self._retire(job)
                self._news[job] = ApiError(400, f"prompt {i}: {error}" if len(work.prompts) > 1 else str(error))
                return
            job.requests.append(request)
            self._jobs[request.request_id] = job
        self._metrics.prompt_tokens.inc(sum(len(tokens) for _, tokens in work.prompts))

    def _step(self) -> None:
        # A first or last token is reported at once. Those between are left for the next round of chunks.
        edges = [s.request for s in self._engine.step() if s.output.finish_reason or len(s.output.token_ids) == 1]
        due = {job for request in edges if (job := self._jobs.get(request.request_id))}
        now = time.monotonic()
        if self._streams and now >= self._next_chunks:
            due |= self._streams
            chunks = min(sum(job.completions for job in self._streams), len(self._engine.scheduler.running))
            self._next_chunks = now + chunks / CHUNKS_PER_SECOND
        for job in due:
            self._review(job, now)

    def _review(self, job: Job, now: float) -> None:
        outputs = [output for request in job.requests for output in request.outputs]
        if failed := next((output for output in outputs if output.finish_reason == "error"), None):
            self._retire(job)
            self._news[job] = ApiError(400 if job.guided else 500, str(failed.stop_reason))
            return
        if not job.started:
            job.started = True
            self._metrics.first_token.observe(now - job.arrived)
            if job.stream:
                self._streams.add(job)
        if finished := all(output.finish_reason for output in outputs):
            self._retire(job)
            self._metrics.latency.observe(now - job.arrived)
        if finished or job.stream:
            self._news[job] = [Mark(output.text, len(output.token_ids), output.finish_reason) for output in outputs]

    def _retire(self, job: Job) -> None:
        self._streams.discard(job)
        for request in job.requests:
            if self._jobs.pop(request.request_id, None):
                self._metrics.output_tokens.inc(sum(len(output.token_ids) for output in request.outputs))
                if not request.finished:
                    self._engine.abort(request)
