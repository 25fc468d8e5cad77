"""Dividing a batch into work items, on the device, so that one captured graph fits every length.

An item is one tile of a sequence's rows over one share of its keys. A row is a (token, query head) pair of one KV
head, so all the query heads of a group share each load of K and V.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnlib.backends.triton.mask import first_key

ITEM_SIZE = tl.constexpr(8)
_BLOCK = tl.constexpr(256)


class Item(NamedTuple):
    """An item as `schedule` stores it, and then the KV head that a program serves."""

    query_start: tl.tensor
    query_len: tl.tensor
    kv_len: tl.tensor
    key_start: tl.tensor  # into packed keys, or into the page table
    first_row: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    slot: tl.tensor  # of the tile's first split, in the split workspace
    kv_head: tl.tensor


@triton.jit
def _measure(
    seq: tl.tensor, batch: tl.tuple, group: tl.constexpr, block_m: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's tiles, which is 0 outside this launch's range of query lengths, and the keys that it reads."""
    query_starts, kv_lens, seqs, fewest_queries, most_queries, window_left = batch
    query_len = tl.load(query_starts + seq + 1, seq < seqs, 0) - tl.load(query_starts + seq, seq < seqs, 0)
    kv_len = tl.load(kv_lens + seq, seq < seqs, 0)
    tiles = tl.where(
        (query_len >= fewest_queries) & (query_len <= most_queries), tl.cdiv(query_len * group, block_m), 0
    )
    return tiles, (kv_len - first_key(kv_len - query_len, window_left)).to(tl.int64)


@triton.jit(
    do_not_specialize=["seqs", "fewest_queries", "most_queries", "window_left", "table_stride", "slots", "min_keys"]
)
def schedule(
    items: tl.tensor,
    count: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    kv_starts: tl.tensor,
    seqs: tl.tensor,
    fewest_queries: tl.tensor,
    most_queries: tl.tensor,
    window_left: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    min_keys: tl.tensor,
    group: tl.constexpr,
    block_m: tl.constexpr,
) -> None:
    """One program per sequence writes its items, `[items, ITEM_SIZE]`; the last also writes their `count`.

    A tile's keys are split in proportion to its share of the batch's work, rounding down. So at most `slots` items
    are parts of a split tile, whatever the lengths, and the workspace has a fixed size.
    """
    me = tl.program_id(0)
    batch = query_starts, kv_lens, seqs, fewest_queries, most_queries, window_left
    work = tl.zeros([_BLOCK], tl.int64)
    for first in range(0, seqs, _BLOCK):
        tiles, span = _measure(first + tl.arange(0, _BLOCK), batch, group, block_m)
        work += tiles * span
    share = tl.maximum(tl.cdiv(tl.sum(work), tl.maximum(slots, 1)), min_keys)

    items_before, slots_before = tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, me, _BLOCK):
        seq = first + tl.arange(0, _BLOCK)
        tiles, span = _measure(seq, batch, group, block_m)
        splits = tl.maximum(span // share, 1).to(tl.int32)
        items_before += tl.where(seq < me, tiles * splits, 0)
        slots_before += tl.where((seq < me) & (splits > 1), tiles * splits, 0)
    first_item, first_slot = tl.sum(items_before), tl.sum(slots_before)

    my_tiles, my_span = _measure(me, batch, group, block_m)
    my_splits = tl.maximum(my_span // share, 1).to(tl.int32)
    if me == seqs - 1:
        tl.store(count, first_item + my_tiles * my_splits)
    query_start = tl.load(query_starts + me)
    for first in range(0, my_tiles * my_splits, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        item, valid, tile = items + (first_item + i) * ITEM_SIZE, i < my_tiles * my_splits, i // my_splits
        tl.store(item + 0, query_start, valid)
        tl.store(item + 1, tl.load(query_starts + me + 1) - query_start, valid)
        tl.store(item + 2, tl.load(kv_lens + me), valid)
        tl.store(item + 3, tl.where(table_stride > 0, me * table_stride, tl.load(kv_starts + me)), valid)
        tl.store(item + 4, (my_tiles - 1 - tile) * block_m, valid)  # late tiles see the most keys, so they start first
        tl.store(item + 5, i % my_splits, valid)
        tl.store(item + 6, my_splits, valid)
        tl.store(item + 7, first_slot + tile * my_splits, valid)


@triton.jit
def read_item(args: tl.tuple, work_index: tl.tensor, CFG: tl.constexpr) -> Item:
    """Work is numbered by item, then by KV head."""
    at, kv_head = args.items + work_index // CFG.kv_heads * ITEM_SIZE, (work_index % CFG.kv_heads).to(tl.int64)
    query_start, query_len, kv_len, key_start = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    first_row, split, splits, slot = tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7)
    return Item(query_start, query_len, kv_len, key_start, first_row, split, splits, slot, kv_head)


@triton.jit
def locate_rows(rows: tl.tensor, item: tl.tuple, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and the query head of each of a sequence's `rows`, and whether it exists."""
    tokens, heads = (item.query_start + rows // CFG.group).to(tl.int64), item.kv_head * CFG.group + rows % CFG.group
    return tokens, heads, rows < item.query_len * CFG.group
