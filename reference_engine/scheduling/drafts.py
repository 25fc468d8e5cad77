"""Speculative decoding from n-grams: guess a tree of next tokens from what followed the last few tokens before.

The model samples at every node, as it would have without a draft, and a guess is accepted only if it is the token that
was sampled at its parent. So a draft changes how many steps an output takes, and never its distribution.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from attnlib.reference_engine.config import Speculation
from attnlib.reference_engine.scheduling.page_tables import PageTables
from attnlib.reference_engine.scheduling.scheduler import MAX_SCORED, Chunk
from attnlib.reference_engine.scheduling.sequence import Draft, Sequence

MAX_BATCH = 32
"""With more sequences running, nothing is drafted: the device is busy enough, and the host would hold it up."""
MAX_TOKENS = MAX_SCORED
"""In a step with drafts. Their logits take the place of scored ones."""
_MAX_PAUSE = 64  # tokens without a draft, after several that were of no use
_MATCHES = 4
_DECAY = 0.8  # about how often a guess is right, once the one before it is


class Match(NamedTuple):
    following: int
    """Where the tokens after it start."""
    length: int


def find_matches(sequence: Sequence, settings: Speculation) -> list[Match]:
    """Earlier places that end as the sequence does: the longest matches first, and among those the latest."""
    tokens = np.frombuffer(sequence.tokens, np.int64)
    ends, by_length = np.flatnonzero(tokens[:-1] == tokens[-1]), []
    while len(ends):
        by_length.append(ends)
        if (length := len(by_length)) == settings.longest:
            break
        ends = ends[ends >= length]
        ends = ends[tokens[ends - length] == tokens[-1 - length]]
    found: dict[int, int] = {}
    for length in range(len(by_length), settings.shortest - 1, -1):
        for end in by_length[length - 1][::-1][:_MATCHES].tolist():
            found.setdefault(end + 1, length)
    return [Match(*each) for each in found.items()][:_MATCHES]


def draft_from(sequence: Sequence, matches: list[Match], size: int) -> Draft:
    """The likeliest `size` nodes among the matches' continuations. A longer match, or a later one, counts for more."""
    scores: defaultdict[tuple[int, ...], float] = defaultdict(float)
    for rank, (following, length) in enumerate(matches):
        # What runs into the end of the sequence goes on with itself, as a loop would.
        path = tuple((sequence.tokens[following : following + size] * size)[:size])
        for depth in range(1, size + 1):
            scores[path[:depth]] += 2**length * _DECAY ** (depth + rank)
    chosen = sorted(scores, key=scores.__getitem__, reverse=True)[:size]  # a parent scores more than its children
    # Depth first, so that the likeliest branch has its keys where they are to stay.
    chosen.sort(key=lambda path: [(-scores[path[:depth]], path[depth - 1]) for depth in range(1, len(path) + 1)])
    nodes = {path: node for node, path in enumerate(chosen)}
    return Draft([path[-1] for path in chosen], [nodes.get(path[:-1], -1) for path in chosen], [*map(len, chosen)])


class Drafter:
    def __init__(self, settings: Speculation, tables: PageTables, branches: bool) -> None:
        """Without `branches`, each draft is a chain."""
        self._settings, self._tables, self._branches = settings, tables, branches
        self.drafted = self.accepted = 0
        """Tokens so far."""

    def choose(self, running: list[Sequence]) -> list[Sequence]:
        """Those worth a draft, judged by the tokens that have been read. Each then pauses, unless a guess is right."""
        if len(running) > MAX_BATCH or not all(map(self._decodes, running)):
            return []
        chosen = [each for each in running if _may_draft(each) and find_matches(each, self._settings)]
        for sequence in chosen:
            sequence.draft_pause = min(2 * sequence.draft_pause or 2, _MAX_PAUSE)
            sequence.draft_at = len(sequence.tokens) + sequence.draft_pause
        return chosen

    def extend(self, chunks: list[Chunk], chosen: list[Sequence]) -> list[Chunk]:
        """Add drafts to a step that only decodes. They take spare tokens and pages, and never preempt."""
        if len(chunks) > MAX_BATCH or not all(chunk.samples and self._decodes(chunk.sequence) for chunk in chunks):
            return chunks
        spare = min(MAX_TOKENS, self._tables.max_chunk) - sum(chunk.end - chunk.start for chunk in chunks)
        share = min(self._settings.tokens, spare // len(chosen))
        return [self._extended(chunk, share) if chunk.sequence in chosen else chunk for chunk in chunks]

    def settle(self, sequence: Sequence, draft: Draft, accepted: list[int]) -> None:
        """Keep the keys of the `accepted` nodes that lie in place. The next step computes the others again."""
        self.drafted, self.accepted = self.drafted + len(draft.tokens), self.accepted + len(accepted)
        del sequence.seeds[: len(accepted)]
        if accepted:
            sequence.draft_at = sequence.draft_pause = 0
        self._tables.advance(sequence, sequence.computed + sum(node == i for i, node in enumerate(accepted)))
        self._tables.trim(sequence)

    def _decodes(self, sequence: Sequence) -> bool:
        """Whether it is past its prompt, and no further behind than one draft can leave it."""
        behind = len(sequence.tokens) - sequence.computed
        return sequence.computed >= len(sequence.request.prompt_token_ids) and behind <= self._settings.tokens + 1

    def _extended(self, chunk: Chunk, size: int) -> Chunk:
        sequence = chunk.sequence
        size = min(size, sequence.max_len - chunk.end - 1)
        if size > 0 and (matches := find_matches(sequence, self._settings)):
            draft = draft_from(sequence, matches if self._branches else matches[:1], size)
            if self._tables.grow(sequence, chunk.end + size):
                return chunk._replace(end=chunk.end + size, draft=draft)
        return chunk


def _may_draft(sequence: Sequence) -> bool:
    """Grammars, penalties and `min_tokens` would differ from one node to the next."""
    if sequence.guide or sequence.penalised:
        return False
    return len(sequence.tokens) >= sequence.draft_at and len(sequence.output.token_ids) >= sequence.params.min_tokens
