"""One HTTP request's completions, as they pass between the event loop and the engine's thread."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from attnlib.reference_engine.outputs import RequestOutput
from attnlib.reference_engine.server.errors import ApiError


class Mark(NamedTuple):
    """How far a completion had come between two steps. Its lists only grow, so they may be read up to `tokens`."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None


@dataclass(eq=False)
class Job:
    completions: int
    stream: bool
    arrived: float = field(default_factory=time.monotonic)

    # The engine's thread writes these.
    requests: list[RequestOutput] = field(default_factory=list)
    """One per prompt."""
    guided: bool = False
    started: bool = False

    # The event loop writes these. Only the newest marks are kept, so a slow reader builds up no backlog.
    marks: list[Mark] = field(default_factory=list)
    error: ApiError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def advance(self) -> list[Mark]:
        """Wait for new marks, one per completion, or raise what ended the job."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        return self.marks
