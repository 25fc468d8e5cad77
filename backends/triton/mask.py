"""Which keys a query sees. Every kernel asks here. Nothing here makes a tensor, so Gluon can call it."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnlib.base.per_query import TREE_NODES

TREE_KEYS = tl.constexpr(TREE_NODES)
# A query's row of `args.query_masks`. It sees the keys from START up to END, and those of the last 64 whose BITS are
# set. All of them are from LOW up to HIGH. POSITION is where it sits for windows and ALiBi.
MASK_SIZE = tl.constexpr(8)
START, END, LOW, HIGH, BITS, POSITION = (tl.constexpr(n) for n in (0, 1, 2, 3, 4, 6))


class RowMask(NamedTuple):
    """What each of a tile's rows sees. Without `args.query_masks`, that follows from `positions`."""

    positions: tl.tensor
    start: tl.tensor
    end: tl.tensor
    bits: tl.tensor
    masks: tl.tensor  # of the sequence's queries
    query_len: tl.tensor
    kv_len: tl.tensor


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
def row_mask(rows: tl.tensor, item: tl.tuple, args: tl.tuple, CFG: tl.constexpr) -> RowMask:
    positions, start, end, bits, masks = position_of(rows, item, CFG), 0, 0, 0, 0
    if args.query_masks is not None:
        masks = args.query_masks + item.query_start * MASK_SIZE
        own = masks + tl.minimum(rows // CFG.group, item.query_len - 1) * MASK_SIZE
        start, end = tl.maximum(tl.load(own + START), item.low), tl.load(own + END)
        if CFG.tree:
            positions, bits = tl.load(own + POSITION), tl.load((own + BITS).to(tl.pointer_type(tl.uint64)))
    return RowMask(positions, start, end, bits, masks, item.query_len, item.kv_len)


@triton.jit
def key_range(item: tl.tuple, args: tl.tuple, CFG: tl.constexpr) -> KeyRange:
    """The item's share of the tiles that any of its rows sees."""
    earliest = position_of(item.first_row, item, CFG)
    latest = tl.minimum(position_of(item.first_row + CFG.block_m - 1, item, CFG), item.kv_len - 1)
    if CFG.chosen_keys:
        low, high = item.kv_len * 0, tl.where(item.kv_len > 0, CFG.chosen_keys, 0)
    elif args.query_masks is None:
        low = first_key(earliest, args.window_left)
        high = tl.maximum(last_key(latest, args.window_right, item.kv_len) + 1, low)
    else:
        low, high = item.low, item.high
    tiles = (high + CFG.block_n - 1) // CFG.block_n - low // CFG.block_n
    each, spare = tiles // item.splits, tiles % item.splits
    start = (low // CFG.block_n + each * item.split + tl.minimum(item.split, spare)) * CFG.block_n
    stop = tl.minimum(start + (each + (item.split < spare)) * CFG.block_n, high)
    if args.query_masks is None:
        first_common, last_common = first_key(latest, args.window_left), last_key(earliest, args.window_right, stop)
    else:
        first_common, last_common = item.first_common, item.last_common
    return KeyRange(low, start, stop, first_common, last_common)


class Choice(NamedTuple):
    """One query's list of blocks, and what the other rules let it see."""

    blocks: tl.tensor
    start: tl.tensor
    end: tl.tensor
    bits: tl.tensor
    first_bit: tl.tensor


@triton.jit
def choice_of(item: tl.tuple, args: tl.tuple, STRIDES: tl.constexpr, CFG: tl.constexpr) -> Choice:
    token = (item.query_start + item.first_row // CFG.group).to(tl.int64)
    own, blocks = args.query_masks + token * MASK_SIZE, args.indices + token * STRIDES.indices_token
    bits = tl.load((own + BITS).to(tl.pointer_type(tl.uint64)))
    blocks += item.kv_head * STRIDES.indices_head
    return Choice(blocks, tl.load(own + START), tl.load(own + END), bits, item.kv_len - TREE_KEYS)


@triton.jit
def chosen_keys(choice: tl.tuple, places: tl.tensor, stop: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """The key at each place of the query's list, or -1 where there is none that it sees."""
    block = tl.load(choice.blocks + places // CFG.index_block, places < stop, -1)
    key = block * CFG.index_block + places % CFG.index_block
    seen = (key >= choice.start) & (key < choice.end)
    if CFG.tree:
        bit = (key - choice.first_bit).to(tl.uint32)
        seen |= (bit < TREE_KEYS) & (choice.bits >> (bit % TREE_KEYS).to(tl.uint64) & 1 != 0)
    if CFG.index_block > 1:  # or `key` may have overflowed
        seen &= (block >= 0) & (block <= (2**31 - 1) // CFG.index_block)
    return tl.where(seen, key, -1)


@triton.jit
def split_columns(first: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two rows that add up to `first + columns`.

    In the tensor cores' layouts, the first is a constant for each register and the second one value for each thread.
    Otherwise every column would take a register of its own.
    """
    return (columns & -7)[None, :], (first + (columns & 6))[None, :]


@triton.jit
def distances(mask: tl.tuple, first: tl.tensor, columns: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """`[rows, keys]`: how far each row's position is from those of the keys `first + columns`."""
    fixed, origin = split_columns(first, columns)
    if CFG.tree:
        node = origin + fixed - (mask.kv_len - mask.query_len)
        is_node = (node >= 0) & (node < mask.query_len)
        apart = mask.positions[:, None] - tl.load(mask.masks + node * MASK_SIZE + POSITION, is_node, origin + fixed)
    else:
        apart = mask.positions[:, None] - origin - fixed
    return tl.abs(apart)


@triton.jit
def _in_bits(mask: tl.tuple, fixed: tl.tensor, origin: tl.tensor) -> tl.tensor:
    """A row's bits are shifted once for each 64 columns, so that each column tests a constant bit."""
    bits, shift = mask.bits[:, None], origin - (mask.kv_len - TREE_KEYS) + (fixed & -64)
    right, left = tl.maximum(shift, 0).to(tl.uint64), tl.maximum(-shift, 0).to(tl.uint64)
    moved = tl.where(tl.abs(shift) < 64, bits >> (right & 63) << (left & 63), 0)
    return moved >> (fixed & 63).to(tl.uint64) & 1 != 0


@triton.jit
def apply_mask(
    scores: tl.tensor,
    mask: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    keys: tl.tuple,
    args: tl.tuple,
    CFG: tl.constexpr,
) -> tl.tensor:
    """`[rows, keys]` scores of the keys `first + columns`, with minus infinity for those that a row does not see."""
    if CFG.chosen_keys:
        scores = tl.where((columns >= 0)[None, :], scores, float("-inf"))
    elif (first < keys.first_common) | (first + CFG.block_n - 1 > keys.last_common):
        fixed, origin = split_columns(first, columns)
        if args.query_masks is None:
            seen = fixed <= last_key(mask.positions, args.window_right, keys.stop)[:, None] - origin
            if CFG.windowed:
                seen &= fixed >= first_key(mask.positions, args.window_left)[:, None] - origin
        else:
            seen = (fixed >= mask.start[:, None] - origin) & (fixed < mask.end[:, None] - origin)
            if CFG.tree:
                seen |= _in_bits(mask, fixed, origin)
        scores = tl.where(seen, scores, float("-inf"))
    return scores
