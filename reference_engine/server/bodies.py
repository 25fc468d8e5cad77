"""Reading a request's body. Parsing it holds the GIL throughout, so its values are counted as they arrive."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from fastapi import Request
from starlette.requests import ClientDisconnect

from attnlib.reference_engine.server.pacing import CHARS_PER_VALUE
from attnlib.reference_engine.server.protocol import MAX_BODY_BYTES, ApiError

CLIENT_CLOSED = 499  # nginx's status for a client that left; only the metrics see it
MAX_VALUES = 2**21
MAX_CONTAINERS = 2**17
MAX_STRINGS = 2**19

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


async def read(request: Request, arrived: Callable[[int], None]) -> RawBody:
    """`arrived` is told the length of each part."""
    # Against cross-site requests: browsers send forms and plain text without a CORS preflight.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    _within(int(request.headers.get("content-length", 0)), MAX_BODY_BYTES, "bytes")
    body, counter = bytearray(), ValueCounter()
    try:
        async for part in request.stream():
            _within(len(body) + len(part), MAX_BODY_BYTES, "bytes")
            body += part
            arrived(len(part))
            for start in range(0, len(part), _PART_BYTES):
                if start:
                    await asyncio.sleep(0)
                counter.add(part[start : start + _PART_BYTES])
                _within(counter.containers, MAX_CONTAINERS, "arrays and objects")
                _within(counter.strings, MAX_STRINGS, "strings")
                _within(counter.commas + 1, MAX_VALUES, "values")
    except ClientDisconnect:
        raise ApiError(CLIENT_CLOSED, "the client disconnected") from None
    return RawBody(bytes(body), counter.commas + counter.containers + len(body) // CHARS_PER_VALUE)


def _within(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ApiError(413, f"the body exceeds the limit of {limit} {unit}")
