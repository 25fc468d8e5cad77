"""From the keys that each query sees to sequences that need only lengths, which every backend takes.

From one query to the next, a run's ends each stay or move on by one key. Like moves make one sequence:

    start stays, stop moves    causal
    both move                  causal, with a window
    neither moves              not causal
    start moves, stop stays    causal, with queries and keys reversed

Padding on the left, windows and chunks give sequences that share no keys, and are read in place. Others, such as an
image that sees itself whole, give some that do. Only a backend without key ranges runs those, on a copy.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attnlib import Mask
from attnlib.integrations.transformers.spans import Indices, Runs

_STAYS, _GROWS, _SHRINKS, _SLIDES, _BREAKS = range(5)


class Pack(NamedTuple):
    """Sequences that one `Attention` can run."""

    mask: Mask
    queries: list[Indices]
    """For each sequence, which of the batch's queries it has. They rise, or in a reversed sequence they fall."""
    keys: list[Indices]


def pack(runs: Runs) -> list[Pack]:
    """Sequences in which every query sees exactly its run. A query that sees nothing is in none."""
    queries = np.flatnonzero(runs.end > runs.first)
    sequences = list(_sequences(runs.first[queries], runs.end[queries]))
    window = max((widest for move, _, _, widest in sequences if move == _SLIDES), default=0)
    packs: dict[tuple[bool, int | None], Pack] = {}
    for move, own, seen, widest in sequences:
        # A window that hides nothing lets a sequence share a call with those that need it.
        width = widest if move == _SLIDES else window if widest <= window and move != _STAYS else None
        kind, order = (move != _STAYS, width), -1 if move == _SHRINKS else 1
        each = packs.get(kind) or packs.setdefault(kind, Pack(Mask(*kind), [], []))
        each.queries.append(queries[own][::order])
        each.keys.append(runs.keys[seen][::order])
    return list(packs.values())


def _sequences(start: Indices, stop: Indices) -> Iterator[tuple[int, slice, slice, int]]:
    """Each one's move, its queries, its keys, and the most keys that one of its queries sees."""
    if (start[1:] >= stop[:-1]).all():  # as in a decode step, no two queries share a key
        for i, (low, high) in enumerate(zip(start.tolist(), stop.tolist(), strict=True)):
            yield _BREAKS, slice(i, i + 1), slice(low, high), high - low
        return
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
        low, high = start.item(first), stop.item(last)
        yield moves[run], slice(first, last + 1), slice(low, high), max(stop.item(first) - low, high - start.item(last))
        first = last + 1
