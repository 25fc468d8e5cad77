"""Which keys a query sees. Every kernel asks here. Nothing here makes a tensor, so Gluon can call it."""

from typing import NamedTuple

import triton
import triton.language as tl


class KeyRange(NamedTuple):
    """An item's keys. Its tiles start at `start`, and its rows see the keys from `low` up to `stop`."""

    low: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    first_common: tl.tensor
    """With `last_common`, the keys that every row sees: a tile within them needs no mask."""
    last_common: tl.tensor


@triton.jit
def first_key(position: tl.tensor, window_left: tl.tensor) -> tl.tensor:
    return tl.maximum(position, window_left) - window_left


@triton.jit
def last_key(position: tl.tensor, window_right: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return position + tl.minimum(window_right, stop - 1 - position)


@triton.jit
def position_of(row: tl.tensor, item: tl.tuple, CFG: tl.constexpr) -> tl.tensor:
    """Where a row's query sits among the keys: the last query is on the last key."""
    return row // CFG.group + (item.kv_len - item.query_len)


@triton.jit
def key_range(item: tl.tuple, args: tl.tuple, CFG: tl.constexpr) -> KeyRange:
    """The item's share of the tiles that any of its rows sees."""
    earliest = position_of(item.first_row, item, CFG)
    latest = tl.minimum(position_of(item.first_row + CFG.block_m - 1, item, CFG), item.kv_len - 1)
    low = first_key(earliest, args.window_left)
    high = tl.maximum(last_key(latest, args.window_right, item.kv_len) + 1, low)
    tiles = (high + CFG.block_n - 1) // CFG.block_n - low // CFG.block_n
    each, spare = tiles // item.splits, tiles % item.splits
    start = (low // CFG.block_n + each * item.split + tl.minimum(item.split, spare)) * CFG.block_n
    stop = tl.minimum(start + (each + (item.split < spare)) * CFG.block_n, high)
    return KeyRange(low, start, stop, first_key(latest, args.window_left), last_key(earliest, args.window_right, stop))


@triton.jit
def split_columns(first: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two rows that add up to `first + columns`.

    In the tensor cores' layouts, the first is a constant for each register and the second one value for each thread.
    Otherwise every column would take a register of its own.
    """
    return (columns & -7)[None, :], (first + (columns & 6))[None, :]


@triton.jit
def apply_mask(
    scores: tl.tensor,
    positions: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    keys: tl.tuple,
    args: tl.tuple,
    CFG: tl.constexpr,
) -> tl.tensor:
    """`[rows, keys]` scores of the keys `first + columns`, with minus infinity for those that a row does not see."""
    if (first < keys.first_common) | (first + CFG.block_n - 1 > keys.last_common):
        fixed, origin = split_columns(first, columns)
        seen = fixed <= last_key(positions, args.window_right, keys.stop)[:, None] - origin
        if CFG.windowed:
            seen &= fixed >= first_key(positions, args.window_left)[:, None] - origin
        scores = tl.where(seen, scores, float("-inf"))
    return scores
