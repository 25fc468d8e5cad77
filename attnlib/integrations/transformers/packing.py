"""From spans to attnlib's packed sequences.

From one query to the next, a span's ends each stay or move on by one key. A run of like moves is one sequence:

    start stays, stop moves    causal
    both move                  causal, with a window
    neither moves              not causal
    start moves, stop stays    causal, with queries and keys reversed

Plain masks give one sequence for each of the batch's. Others, such as right padding or an image that sees itself whole,
give a few, and each of those gets its own copy of the keys.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib import Batch, UnsupportedError
from attnlib.integrations.transformers.spans import Spans, among_used

_STAYS, _GROWS, _SHRINKS, _SLIDES, _BREAKS = range(5)
_MOST_COPIES = 64  # of the keys; an irregular mask would need one for each query


class Pack(NamedTuple):
    """Sequences that one `Attention` can run."""

    causal: bool
    window: int | None
    batch: Batch
    queries: Tensor | None
    """Which of the batch's queries they have, in order; `None` for all."""
    keys: Tensor | None


class _PackedSequence(NamedTuple):
    move: int
    queries: slice
    keys: slice
    widest: int


def pack(spans: Spans) -> list[Pack]:
    """Sequences in which every query sees exactly its span. A query that sees nothing is in none."""
    start, stop = among_used(spans)
    queries, keys = (stop > start).nonzero()[:, 0], spans.used.nonzero()[:, 0]
    sequences = list(_sequences(start[queries], stop[queries])) if len(queries) else []
    if sum(each.keys.stop - each.keys.start for each in sequences) > _MOST_COPIES * len(keys):
        raise UnsupportedError(
            f"attnlib cannot express this attention mask: it is too irregular, and splits into {len(sequences)} "
            f"sequences that need over {_MOST_COPIES} copies of the keys"
        )
    window = max((each.widest for each in sequences if each.move == _SLIDES), default=0)
    kinds: dict[tuple[bool, int | None], list[_PackedSequence]] = defaultdict(list)
    for each in sequences:
        if each.move == _STAYS:
            kinds[False, None].append(each)
        elif each.move == _SLIDES:
            kinds[True, each.widest].append(each)
        else:  # a window that hides nothing lets these share a call with the sequences that need it
            kinds[True, window if each.widest <= window else None].append(each)
    return [_pack(*kind, members, queries, keys, spans) for kind, members in kinds.items()]


def _sequences(start: Tensor, stop: Tensor) -> Iterator[_PackedSequence]:
    behind, ahead = start.diff(), stop.diff()
    regular = (behind >= 0) & (behind <= 1) & (ahead >= 0) & (ahead <= 1) & (start[1:] < stop[:-1])
    steps = torch.nn.functional.pad(torch.where(regular, 2 * behind + ahead, _BREAKS), (0, 1), value=_BREAKS)
    runs, counts = steps.unique_consecutive(return_counts=True)
    moves, ends, starts, stops = runs.tolist(), counts.cumsum(0).tolist(), start.tolist(), stop.tolist()
    first = 0
    while first < len(starts):
        run = bisect_right(ends, first)
        if moves[run : run + 2] == [_GROWS, _SLIDES]:  # a window grows until it is full
            run += 1
        last = first if moves[run] == _BREAKS else ends[run]
        widest = max(stops[i] - starts[i] for i in (first, last))
        yield _PackedSequence(moves[run], slice(first, last + 1), slice(starts[first], stops[last]), widest)
        first = last + 1


def _pack(
    causal: bool, window: int | None, members: list[_PackedSequence], queries: Tensor, keys: Tensor, spans: Spans
) -> Pack:
    rows = [(queries[each.queries], keys[each.keys], each.move == _SHRINKS) for each in members]
    query_rows, key_rows = zip(*((q.flip(0), k.flip(0)) if reverse else (q, k) for q, k, reverse in rows), strict=True)
    batch = Batch([len(x) for x in query_rows], [len(x) for x in key_rows])
    return Pack(causal, window, batch, _index(query_rows, len(spans.start)), _index(key_rows, len(spans.used)))


def _index(parts: tuple[Tensor, ...], total: int) -> Tensor | None:
    index = torch.cat(parts)
    return None if torch.equal(index, torch.arange(total, device="cpu")) else index
