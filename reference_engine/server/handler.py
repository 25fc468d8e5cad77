"""Handling one generation request, from entering the queue to the response's last byte."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine.server.async_engine import AsyncEngine
from attnlib.reference_engine.server.bodies import ClientLeft
from attnlib.reference_engine.server.engine_thread import GenerationJob, Progress
from attnlib.reference_engine.server.pacing import LARGE
from attnlib.reference_engine.server.preprocess import EngineInput
from attnlib.reference_engine.server.protocol import ApiError
from attnlib.reference_engine.server.responses import DONE, ResponseBuilder, event

T = TypeVar("T")

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    """Generates while it is being sent, so that one `finally` releases the job however the request ends."""

    def __init__(
        self, engine: AsyncEngine, builder: ResponseBuilder, prepare: Callable[[], EngineInput], size: int
    ) -> None:
        """`size` is that of the request's body."""
        super().__init__()
        self._engine, self._builder, self._prepare, self._size = engine, builder, prepare, size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine, builder = self._engine, self._builder
        job = engine.open(builder.body.completions, builder.body.stream)
        self._watching = watch = asyncio.create_task(self._watch(job, receive))
        try:
            try:
                await _unless(watch, engine.submit(job, self._prepare, self._size))
            except (InvalidInputError, UnsupportedError) as error:
                raise ApiError(400, str(error)) from None
            # Even a stream starts only with its first token, so that a refusal still has its own status.
            progress = await job.advance()
            if job.stream:
                status = await self._stream(job, progress, send)
            else:
                body = await self._render(job, progress)
                await Response(body, media_type="application/json")(scope, receive, send)
                status = 200
            engine.metrics.requests.labels(status).inc()
        finally:
            watch.cancel()
            engine.fail(job, ApiError(500, "the request was dropped"))

    async def _watch(self, job: GenerationJob, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._engine.fail(job, ClientLeft())

    async def _stream(self, job: GenerationJob, progress: list[Progress], send: Send) -> int:
        """Returns a status for the metrics, since an error after the headers cannot change the one that was sent."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                more = not all(each.finish_reason for each in progress)
                events = await self._render(job, progress)
                await send({"type": "http.response.body", "body": events, "more_body": more})
                if not more:
                    return 200
                progress = await job.advance()
        except ApiError as error:
            await send({"type": "http.response.body", "body": event(error.body()) + DONE})
            return error.status

    async def _render(self, job: GenerationJob, progress: list[Progress]) -> bytes:
        builder = self._builder
        size = builder.size(job.requests, progress)
        if size <= LARGE and job.requests[0].outputs[0].logprobs is None:
            return builder.render(job.requests, progress)
        return await _unless(
            self._watching, self._engine.pacer.run(lambda: builder.render(job.requests, progress), size)
        )


async def _unless(client_left: asyncio.Task[None], work: Awaitable[T]) -> T:
    """The result of the work, which is cancelled if the client leaves first."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, client_left], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientLeft
        return task.result()
    finally:
        task.cancel()
        del task  # its error's traceback holds this frame, and the cycle would keep the request's grammar alive
