"""From spans to attnlib's packed sequences.

From one query to the next, a span's ends each stay or move on by one key. A run of like moves is one sequence:

    start stays, stop moves    causal
    both move                  causal, with a window
    neither moves              not causal
    start moves, stop stays    causal, with queries and keys reversed

Plain masks give one sequence for each of the batch's. Others, such as right padding or an image that sees itself whole,
give a few, which share keys.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from attnlib import InvalidInputError, UnsupportedError
from attnlib.integrations.transformers.spans import ADVICE, Indices, Spans, flat

_STAYS, _GROWS, _SHRINKS, _SLIDES, _BREAKS = range(5)
_MOST_COPIES = 64  # of the keys; an irregular mask would need one for each query
Bounds: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""`cu_seq_lens_q` and `cu_seq_lens_k`."""


class Pack(NamedTuple):
    """Sequences that one `Attention` can run."""

    causal: bool
    window: int | None
    queries: list[Indices]
    """For each sequence, which of the batch's queries it has. They rise, or in a reversed sequence they fall."""
    keys: list[Indices]


class _PackedSequence(NamedTuple):
    move: int
    queries: slice
    keys: slice
    widest: int


def pack(spans: Spans, bounds: Bounds | None = None) -> list[Pack]:
    """Sequences in which every query sees exactly its span. A query that sees nothing is in none."""
    keys = np.flatnonzero(spans.used.numpy())
    start, stop = keys.searchsorted(_confined(spans, *bounds) if bounds else flat(spans))
    queries = np.flatnonzero(stop > start)
    sequences = list(_sequences(start[queries], stop[queries])) if len(queries) else []
    if sum(each.keys.stop - each.keys.start for each in sequences) > _MOST_COPIES * len(keys):
        raise UnsupportedError(
            f"attnlib cannot express this attention mask: it is too irregular, and splits into {len(sequences)} "
            f"sequences that need over {_MOST_COPIES} copies of the keys; {ADVICE}"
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
    return [_pack(*kind, members, queries, keys) for kind, members in kinds.items()]


def _confined(spans: Spans, query_starts: tuple[int, ...], key_starts: tuple[int, ...]) -> Indices:
    """Keep each query to the keys of its own packed sequence."""
    for name, starts, total in (("q", query_starts, spans.start.numel()), ("k", key_starts, spans.used.numel())):
        if starts[:1] != (0,) or starts[-1] != total or sorted(starts) != [*starts] or len(starts) != len(query_starts):
            raise InvalidInputError(
                f"cu_seq_lens_{name} must rise from 0 to {total}, one step for each sequence, but is {list(starts)}"
            )
    first, end = np.repeat([key_starts[:-1], key_starts[1:]], np.diff(query_starts), 1)
    confined: Indices = flat(spans).clip(first, end)
    return confined


def _sequences(start: Indices, stop: Indices) -> Iterator[_PackedSequence]:
    behind, ahead = start[1:] - start[:-1], stop[1:] - stop[:-1]
    regular = (behind >= 0) & (behind <= 1) & (ahead >= 0) & (ahead <= 1) & (start[1:] < stop[:-1])
    steps = np.append(np.where(regular, 2 * behind + ahead, _BREAKS), _BREAKS)
    run_ends = np.append(np.flatnonzero(steps[1:] != steps[:-1]) + 1, len(steps))
    moves, ends = steps[run_ends - 1].tolist(), run_ends.tolist()
    first = 0
    while first < len(start):
        run = bisect_right(ends, first)
        if moves[run : run + 2] == [_GROWS, _SLIDES]:  # a window grows until it is full
            run += 1
        last = first if moves[run] == _BREAKS else ends[run]
        widest = int(max(stop[first] - start[first], stop[last] - start[last]))
        yield _PackedSequence(moves[run], slice(first, last + 1), slice(start[first], stop[last]), widest)
        first = last + 1


def _pack(causal: bool, window: int | None, members: list[_PackedSequence], queries: Indices, keys: Indices) -> Pack:
    pack = Pack(causal, window, [], [])
    for each in members:
        order = -1 if each.move == _SHRINKS else 1
        pack.queries.append(queries[each.queries][::order])
        pack.keys.append(keys[each.keys][::order])
    return pack
