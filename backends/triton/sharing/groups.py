"""Finding, in a host page table, the sequences that begin alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


class Group(NamedTuple):
    """Sequences whose first `pages` pages are the same, and the groups among them that go on alike for longer."""

    members: NDArray[np.intp]
    pages: int
    subgroups: list["Group"]


def find(table: Ints, shareable: NDArray[np.int64]) -> Iterator[Group]:
    """The outermost groups. Sequence `i` may share its first `shareable[i]` pages."""
    seqs = np.flatnonzero(shareable)
    if len(seqs) < 2:
        return
    # An entry of each row's own ends the part that it may share.
    width, own = shareable.max() + 1, -1 - seqs[:, None].astype(np.int32)
    rows = np.concatenate([table[seqs, : width - 1], own], axis=1)
    rows[np.arange(len(seqs)), shareable[seqs]] = own[:, 0]
    # In any order by their bytes, rows that begin alike are neighbours.
    order = np.argsort(rows.view(f"V{4 * width}").ravel())
    rows, seqs = rows[order], seqs[order]
    common = (rows[1:] != rows[:-1]).argmax(1).tolist()

    # The groups that the present row belongs to, outermost first, each with its first row and its subgroups so far.
    outermost: list[Group] = []
    unfinished = [(0, 0, outermost)]
    for row, pages in enumerate([*common, 0]):
        first, inner = row, list[Group]()
        while unfinished[-1][1] > pages:
            first, depth, subgroups = unfinished.pop()
            inner = [Group(seqs[first : row + 1], depth, subgroups + inner)]
        if unfinished[-1][1] < pages:
            unfinished.append((first, pages, inner))
        else:
            unfinished[-1][2].extend(inner)
    yield from outermost
