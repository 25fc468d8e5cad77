"""The values that a step may have for each query: a range of keys, a parent in a tree, and chosen blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from attnlib.base import checks
from attnlib.errors import InvalidInputError

TREE_NODES = 64
"""How many of a sequence's last queries may branch. Kernels hold a node's ancestors among them as bits."""


def key_ranges(given: Any, query_lens: list[int], kv_lens: Sequence[int]) -> Tensor:
    """`[tokens, 2]`: a validated copy of host values, or a device tensor as it is."""
    if isinstance(given, Tensor):
        ranges = checks.integers("key_ranges", given, dims=2)
    else:
        rows = checks.ordered("key_ranges", given, "a list of (start, end) or a 2-D tensor")
        pairs = [checks.ordered("each row of key_ranges", row, "(start, end)") for row in rows]
        if odd := [pair for pair in pairs if len(pair) != 2]:
            raise InvalidInputError(f"each row of key_ranges must be (start, end), but one has {len(odd[0])} entries")
        ranges = checks.integers("key_ranges", [n for pair in pairs for n in pair]).view(len(pairs), 2)
    _check_shape("key_ranges", ranges, sum(query_lens), 2)
    if ranges.is_cpu:
        (start, end), keys = ranges.numpy().T, np.repeat(kv_lens, query_lens)
        if (i := _first((start < 0) | (start > end) | (end > keys))) is not None:
            raise InvalidInputError(
                f"key_ranges[{i}] is ({start[i]}, {end[i]}), but needs 0 <= start <= end <= {keys[i]}, "
                "counted in the query's own sequence"
            )
    return ranges


def parents(given: Any, query_lens: list[int]) -> Tensor:
    """`[tokens]`: a validated copy of host values, or a device tensor as it is."""
    values = checks.integers("parents", given)
    _check_shape("parents", values, sum(query_lens))
    if values.is_cpu:
        parent, lens = values.numpy(), np.array(query_lens, dtype=np.int64)
        node = np.arange(len(parent)) - np.repeat(lens.cumsum() - lens, lens)
        if (i := _first((parent < -1) | (parent >= node))) is not None:
            raise InvalidInputError(
                f"parents[{i}] is {parent[i]}, but that is query {node[i]} of its sequence, "
                "and a parent is an earlier query, counted in the same sequence, or -1"
            )
        if (i := _first((parent != node - 1) & (node < np.repeat(lens, lens) - TREE_NODES))) is not None:
            raise InvalidInputError(
                f"parents[{i}] is {parent[i]}, but must be {node[i] - 1}: "
                f"only a sequence's last {TREE_NODES} queries may branch"
            )
    return values


def check_indices(indices: Tensor, block: int, query_lens: list[int], kv_lens: list[int]) -> None:
    """Host indices, of which only the rows of these queries count."""
    blocks = -(-np.repeat(np.array(kv_lens, dtype=np.int64), query_lens) // block)
    chosen = np.sort(indices.numpy()[: len(blocks)], axis=-1)
    outside = (chosen < -1) | (blocks <= chosen.T).T
    if (i := _first(outside)) is not None:
        row, unit = i // chosen[0].size, "keys" if block == 1 else f"blocks of {block} keys"
        raise InvalidInputError(
            f"indices[{row}] holds {chosen.flat[i]}, but that query's sequence has {blocks[row]} {unit}; "
            "indices count from the start of the sequence, and -1 means none"
        )
    later = chosen[..., 1:]
    if (i := _first((later == chosen[..., :-1]) & (later >= 0))) is not None:
        raise InvalidInputError(f"indices[{i // later[0].size}] holds {later.flat[i]} twice; fill spare places with -1")


def _check_shape(name: str, values: Tensor, *shape: int) -> None:
    if values.shape != shape:
        raise InvalidInputError(f"{name} must have shape {list(shape)}, a row for each query, not {list(values.shape)}")


def _first(wrong: NDArray[np.bool_]) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None
