"""Continuous batching: which tokens of which sequences run in the next step."""

from collections import deque
from typing import NamedTuple

from attnlib.reference_engine.scheduling.page_tables import WORTH_A_STEP, PageTables
from attnlib.reference_engine.scheduling.sequence import Draft, Sequence

MAX_SCORED = 256
"""Prompt positions scored in one step. Each costs a row of logits as wide as the vocabulary."""
MAX_STALLED = 256
"""Stalled sequences keep their pages, but so many of them leave their places in the batch to others."""


class Chunk(NamedTuple):
    """A sequence's part of one step: a decode token, a prompt, or a piece of one."""

    sequence: Sequence
    start: int
    end: int
    scored: range
    """The positions whose logits go to `prompt_logprobs`."""
    samples: bool
    """Whether it reaches the sequence's last token, and so yields the next."""
    draft: Draft | None = None
    """Guesses that follow that token. `end` counts them."""


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence is preempted, and recomputed later."""

    def __init__(self, tables: PageTables, max_seqs: int) -> None:
        self.tables, self.pool, self.max_seqs, self.max_tokens = tables, tables.pool, max_seqs, tables.max_chunk
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> list[Chunk]:
        """The next step. Only its last chunk can be partial, so a long prompt never delays a running decode."""
        chunks: list[Chunk] = []
        writing: list[tuple[Sequence, int]] = []
        token_budget, score_budget, stalled = self.max_tokens, MAX_SCORED, 0
        while token_budget and score_budget and len(chunks) < self.max_seqs:
            if len(chunks) + stalled == len(self.running) and not self._admit(writing):
                break
            sequence = self.running[len(chunks) + stalled]
            if sequence.stalled:
                stalled += 1
                continue
            start, scored = sequence.computed, sequence.unscored
            length = len(sequence.tokens) + (sequence.pending_row is not None)
            end = min(length, start + token_budget)
            if scored and len(scored) > score_budget:
                end = min(end, scored.start + score_budget)
            if end < length and (boundary := sequence.boundary(end)) < end:
                if boundary <= start:  # the span waits for a step with room, and younger sequences wait behind it
                    break
                end, token_budget = boundary, boundary - start
            if scored:
                scored = range(scored.start, min(scored.stop, end))
            if self.tables.grow(sequence, end):
                chunks.append(Chunk(sequence, start, end, scored, end == length))
                if end - start >= WORTH_A_STEP:
                    writing.append((sequence, end))
                token_budget, score_budget = token_budget - (end - start), score_budget - len(scored)
            elif self.preempt() is sequence:
                break
        return chunks

    def advance(self, chunk: Chunk) -> None:
        """Record a chunk that has been sent to the device. Stream order puts any later read of its pages after it."""
        self.tables.advance(chunk.sequence, chunk.end - len(chunk.draft.tokens) if chunk.draft else chunk.end)
        if chunk.scored:
            chunk.sequence.unscored = chunk.sequence.unscored[len(chunk.scored) :]

    def preempt(self) -> Sequence:
        """Send the youngest running sequence back to the head of the queue."""
        sequence = self.running.pop()
        self.tables.release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence.tables:
            self.running.remove(sequence)
            self.tables.release(sequence)
        else:
            self.waiting.remove(sequence)

    def clear(self) -> None:
        """Drop every sequence. The pool is reset whole, since an interrupt may have left its counts inconsistent."""
        self.waiting.clear()
        self.running.clear()
        self.pool.reset()

    def _admit(self, writing: list[tuple[Sequence, int]]) -> bool:
        if not self.waiting or len(self.running) == self.max_seqs + MAX_STALLED:
            return False
        sequence, last = self.waiting[0], self.running[-1] if self.running else None
        if sequence.pending_row is not None or not self.tables.admit(sequence, last, writing):
            return False  # it was just preempted, is too large for now, or waits for its prefix
        if sequence.request.num_cached_tokens is None:
            sequence.request.num_cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True
