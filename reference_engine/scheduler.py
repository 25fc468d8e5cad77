"""Continuous batching: which tokens of which sequences run in the next step."""

from collections import deque
from typing import NamedTuple

from attnlib.reference_engine.pages import PagePool
from attnlib.reference_engine.sequence import Sequence

MAX_SCORED = 256
"""Prompt positions scored in one step. Each costs a row of logits as wide as the vocabulary."""


class Chunk(NamedTuple):
    """A sequence's share of one step: a decode token, a prompt, or a piece of one."""

    sequence: Sequence
    start: int
    end: int
    scored: range
    """The positions whose logits go to `prompt_logprobs`."""
    samples: bool
    """Whether it reaches the sequence's last token, and so yields the next."""


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own and starts over later."""

    def __init__(self, pool: PagePool, max_seqs: int, max_tokens: int) -> None:
        self.pool, self.max_seqs, self.max_tokens = pool, max_seqs, max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> list[Chunk]:
        """The next step. Only its last chunk can stop short, so a long prompt never holds up a running decode."""
        chunks: list[Chunk] = []
        tokens, scores = self.max_tokens, MAX_SCORED
        while tokens and scores and (sequence := self._next(len(chunks))):
            start, unscored = sequence.computed, sequence.unscored
            end = min(len(sequence.tokens), start + tokens)
            if len(unscored) > scores:
                end = min(end, unscored.start + scores)
            scored = range(unscored.start, min(unscored.stop, end))
            chunks.append(Chunk(sequence, start, end, scored, samples=end == len(sequence.tokens)))
            tokens, scores = tokens - (end - start), scores - len(scored)
        return chunks

    def finish(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)

    def clear(self) -> None:
        """Drop every sequence. It trusts no bookkeeping, which an interrupt may have left half done."""
        self.waiting.clear()
        self.running.clear()
        self.pool.reset()

    def _next(self, index: int) -> Sequence | None:
        """The sequence at this place in the batch, with pages for all of its tokens."""
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence.pages, len(sequence.tokens)):
                return sequence
            self._preempt()
        if not self.waiting or index == self.max_seqs:
            return None
        if not self.pool.grow(self.waiting[0].pages, len(self.waiting[0].tokens)):
            return None
        self.running.append(self.waiting.popleft())
        return self.running[-1]

    def _preempt(self) -> None:
        sequence = self.running.pop()
        self.pool.release(sequence.pages)
        sequence.computed = 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1
