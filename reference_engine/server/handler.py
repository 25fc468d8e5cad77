"""One generation request, from its place in the queue to its last byte."""

import asyncio
from collections.abc import Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine.outputs import RequestOutput
from attnlib.reference_engine.server.async_engine import Dispatcher
from attnlib.reference_engine.server.errors import ApiError
from attnlib.reference_engine.server.jobs import Job, Mark
from attnlib.reference_engine.server.responses import DONE, Answer, event

GONE = 499  # nginx's status for a client that left; only the metrics see it
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """A response that does the work as it is sent, so that one block holds the job however the request ends."""

    def __init__(self, dispatcher: Dispatcher, answer: Answer) -> None:
        super().__init__()
        self._dispatcher, self._answer = dispatcher, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dispatcher, answer = self._dispatcher, self._answer
        job = dispatcher.open(answer.body.completions, answer.body.stream)
        watch = asyncio.create_task(self._watch(job, receive))
        try:
            try:
                dispatcher.submit(job, await asyncio.to_thread(answer.prepare))
            except (InvalidInputError, UnsupportedError) as error:
                raise ApiError(400, str(error)) from None
            # Even a stream starts only with its first token, so that a refusal still has its own status.
            marks = await job.advance()
            if job.stream:
                status = await self._stream(job, marks, send)
            else:
                body = await self._render(answer.whole, job, marks)
                await Response(body, media_type="application/json")(scope, receive, send)
                status = 200
            dispatcher.metrics.requests.labels(status).inc()
        finally:
            watch.cancel()
            dispatcher.fail(job, ApiError(500, "the request was dropped"))

    async def _watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.fail(job, ApiError(GONE, "the client disconnected"))

    async def _stream(self, job: Job, marks: list[Mark], send: Send) -> int:
        """Returns the status that it would have had as a whole body."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                more = not all(mark.finish_reason for mark in marks)
                events = await self._render(self._answer.events, job, marks)
                await send({"type": "http.response.body", "body": events, "more_body": more})
                if not more:
                    return 200
                marks = await job.advance()
        except ApiError as error:
            await send({"type": "http.response.body", "body": event(error.body()) + DONE})
            return error.status

    async def _render(
        self, render: Callable[[list[RequestOutput], list[Mark]], bytes], job: Job, marks: list[Mark]
    ) -> bytes:
        if self._answer.scored:
            return await asyncio.to_thread(render, job.requests, marks)
        return render(job.requests, marks)
