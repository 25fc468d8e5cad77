"""Reading a request's body. Parsing it holds the GIL throughout, so its values are counted as they arrive."""

import asyncio
from typing import NamedTuple

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from attnlib.reference_engine.server.pacing import CHARS_PER_VALUE
from attnlib.reference_engine.server.protocol import MAX_BODY_BYTES, ApiError

MAX_VALUES = 2**21
MAX_CONTAINERS = 2**17
MAX_STRINGS = 2**19
BYTES_PER_SECOND = 64 * 2**20
"""Over all bodies, past the start of each. Even to discard one takes the GIL from the engine."""

_START_BYTES = 2**18
_PART_BYTES = 2**16


class RawBody(NamedTuple):
    data: bytes
    size: int
    """A measure of the work that it brings, for `Pacer.run`."""


class ValueCounter:
    """Counts what a JSON text holds without parsing it, in parts that may be cut anywhere."""

    def __init__(self) -> None:
        self.commas = self.containers = self._quotes = 0
        self._backslash = b""

    @property
    def strings(self) -> int:
        return self._quotes // 2

    def add(self, part: bytes) -> None:
        text = (self._backslash + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2])
        self._quotes += len(pieces) - 1
        self.commas += outside.count(b",")
        self.containers += outside.count(b"[") + outside.count(b"{")


class ClientLeft(ApiError):
    def __init__(self) -> None:
        super().__init__(499, "the client disconnected")  # nginx's status for this; only the metrics see it


class BodyTooLarge(ApiError):
    def __init__(self, limit: int, unit: str, reader: "BodyReader", unread: bool) -> None:
        super().__init__(413, f"the body exceeds the limit of {limit} {unit}")
        self._reader, self._unread = reader, unread

    def response(self) -> Response:
        whole = super().response()
        return _Discarding(whole, self._reader) if self._unread else whole


class _Discarding(Response):
    """Sent at once, but left open while the rest of the body comes, since uvicorn would take that at full speed."""

    def __init__(self, whole: Response, reader: "BodyReader") -> None:
        super().__init__(whole.body, whole.status_code, whole.headers)
        self._reader = reader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        while (message := await receive()).get("more_body"):
            await self._reader.pace(len(message["body"]))
        await send({"type": "http.response.body"})


class BodyReader:
    def __init__(self) -> None:
        self.received = 0
        """Bytes of all bodies so far, but for those that were discarded."""
        self._turn = asyncio.Lock()

    async def read(self, request: Request) -> RawBody:
        # Against cross-site requests: browsers send forms and plain text without a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        body, counter, more = bytearray(), ValueCounter(), True

        def within(count: int, limit: int, unit: str) -> None:
            if count > limit:
                raise BodyTooLarge(limit, unit, self, unread=more)

        within(int(request.headers.get("content-length", 0)), MAX_BODY_BYTES, "bytes")
        while more:
            if (message := await request.receive())["type"] == "http.disconnect":
                raise ClientLeft
            arrived, more = message.get("body", b""), message.get("more_body", False)
            self.received += len(arrived)
            within(len(body) + len(arrived), MAX_BODY_BYTES, "bytes")
            for start in range(0, len(arrived), _PART_BYTES):
                body += (part := arrived[start : start + _PART_BYTES])
                counter.add(part)
                within(counter.containers, MAX_CONTAINERS, "arrays and objects")
                within(counter.strings, MAX_STRINGS, "strings")
                within(counter.commas + 1, MAX_VALUES, "values")
                if len(body) > _START_BYTES:
                    await self.pace(len(part))
        return RawBody(bytes(body), counter.commas + counter.containers + len(body) // CHARS_PER_VALUE)

    async def pace(self, length: int) -> None:
        async with self._turn:
            await asyncio.sleep(length / BYTES_PER_SECOND)
