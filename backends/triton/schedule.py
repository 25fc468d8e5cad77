"""Dividing a batch into work items, on the device, so that one captured graph fits every length.

An item is one tile of a sequence's rows over one share of its keys. A row is a (token, query head) pair of one KV
head, so all the query heads of a group share each load of K and V. Where each query has chosen its own keys, a tile
holds one query, and its "keys" are places in that query's list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnlib.backends.triton.mask import END, HIGH, LOW, MASK_SIZE, START, first_key

ITEM_SIZE = tl.constexpr(16)
_BLOCK, _FEW_KEYS = tl.constexpr(256), tl.constexpr(128)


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
    seq: tl.tensor
    low: tl.tensor
    """This and the next three are as in `KeyRange`, and stored only where there are query masks."""
    high: tl.tensor
    first_common: tl.tensor
    last_common: tl.tensor
    kv_head: tl.tensor


@triton.jit
def _measure(
    seq: tl.tensor, batch: tl.tuple, group: tl.constexpr, block_m: tl.constexpr, chosen_keys: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's tiles, which is 0 outside this launch's range of query lengths, and the keys that it reads."""
    query_starts, kv_lens, query_masks, skipped, seqs, fewest_queries, most_queries, window_left = batch
    query_end = tl.load(query_starts + seq + 1, seq < seqs, 0)
    query_len, kv_len = query_end - tl.load(query_starts + seq, seq < seqs, 0), tl.load(kv_lens + seq, seq < seqs, 0)
    if skipped is not None:
        kv_len -= tl.load(skipped + seq, seq < seqs, 0)
    tiles, span = tl.cdiv(query_len * group, block_m), kv_len - first_key(kv_len - query_len, window_left)
    if chosen_keys:
        tiles, span = query_len * ((group + block_m - 1) // block_m), tl.where(kv_len > 0, chosen_keys, 0)
    elif query_masks is not None:  # the last query stands for all
        last = query_masks + (query_end - 1) * MASK_SIZE
        seen = tl.load(last + HIGH, query_len > 0, 0) - tl.load(last + LOW, query_len > 0, 0)
        span = tl.minimum(span, tl.maximum(seen, 0) + query_len)
    return tl.where((query_len >= fewest_queries) & (query_len <= most_queries), tiles, 0), span.to(tl.int64)


@triton.jit
def _splits(span: tl.tensor, work: tl.tensor, limits: tl.tuple) -> tl.tensor:
    """Splits of few keys pay only while one step of the merge takes them all."""
    slots, min_keys, merged_at_once = limits
    most = tl.minimum(span // min_keys, tl.maximum(span // _FEW_KEYS, merged_at_once))
    return tl.maximum(tl.minimum(span * slots // work, most), 1).to(tl.int32)


@triton.jit
def _store_bounds(item: tl.tensor, valid: tl.tensor, masks: tl.tensor, queries: tl.tuple, floor: tl.tensor) -> None:
    """Of the keys from `floor` on, those that any of a tile's queries sees, and those that all see."""
    first, last, most = queries
    low, high, first_common, end_common = first * 0 + (2**31 - 1), first * 0, first * 0 + floor, first * 0 + (2**31 - 1)
    for i in range(most):
        own = masks + tl.minimum(first + i, last) * MASK_SIZE
        low, high = tl.minimum(low, tl.load(own + LOW, valid, 0)), tl.maximum(high, tl.load(own + HIGH, valid, 0))
        first_common = tl.maximum(first_common, tl.load(own + START, valid, 0))
        end_common = tl.minimum(end_common, tl.load(own + END, valid, 0))
    tl.store(item + 9, tl.minimum(tl.maximum(low, floor), high), valid)
    tl.store(item + 10, high, valid)
    tl.store(item + 11, first_common, valid)
    tl.store(item + 12, end_common - 1, valid)


@triton.jit(
    do_not_specialize=[
        *("seqs", "fewest_queries", "most_queries", "window_left", "table_stride", "slots", "min_keys"),
        *("merged_at_once", "whole_tiles", "late_splits"),
    ]
)
def schedule(
    items: tl.tensor,
    count: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    kv_starts: tl.tensor,
    query_masks: tl.tensor,
    skipped: tl.tensor,
    seqs: tl.tensor,
    fewest_queries: tl.tensor,
    most_queries: tl.tensor,
    window_left: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    min_keys: tl.tensor,
    merged_at_once: tl.tensor,
    whole_tiles: tl.tensor,
    late_splits: tl.tensor,
    page_size: tl.constexpr,
    group: tl.constexpr,
    block_m: tl.constexpr,
    chosen_keys: tl.constexpr,
) -> None:
    """One program per sequence writes its items, `[items, ITEM_SIZE]`; the last also writes their `count`.

    A tile's keys are split in proportion to its share of the batch's work, rounding down. So at most `slots` items
    are parts of a split tile, whatever the lengths, and the workspace has a fixed size. Where `late_splits`
    is above 1, there are no `slots`: every tile after the batch's first `whole_tiles` is split so many times.

    Each sequence's first `skipped` keys, which are whole pages, are left to another pass.
    """
    me = tl.program_id(0)
    batch = query_starts, kv_lens, query_masks, skipped, seqs, fewest_queries, most_queries, window_left
    limits, work = (slots, min_keys, merged_at_once), tl.zeros([_BLOCK], tl.int64)
    for first in range(0, seqs, _BLOCK):
        tiles, span = _measure(first + tl.arange(0, _BLOCK), batch, group, block_m, chosen_keys)
        work += tiles * span
    all_work = tl.maximum(tl.sum(work), 1)

    items_before, slots_before = tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, me, _BLOCK):
        seq = first + tl.arange(0, _BLOCK)
        tiles, span = _measure(seq, batch, group, block_m, chosen_keys)
        splits = _splits(span, all_work, limits)
        items_before += tl.where(seq < me, tiles * splits, 0)
        slots_before += tl.where((seq < me) & (splits > 1), tiles * splits, 0)
    first_item, first_slot = tl.sum(items_before), tl.sum(slots_before)

    my_tiles, my_span = _measure(me, batch, group, block_m, chosen_keys)
    my_splits, my_whole = _splits(my_span, all_work, limits), my_tiles * 0
    if late_splits > 1:  # so far, each tile counted as one item
        my_splits, my_whole = late_splits, tl.minimum(tl.maximum(whole_tiles - first_item, 0), my_tiles)
        first_slot = tl.maximum(first_item - whole_tiles, 0) * late_splits
        first_item = tl.minimum(first_item, whole_tiles) + first_slot
    my_items = my_whole + (my_tiles - my_whole) * my_splits
    if me == seqs - 1:
        tl.store(count, first_item + my_items)
    query_start, kv_len = tl.load(query_starts + me), tl.load(kv_lens + me)
    query_len = tl.load(query_starts + me + 1) - query_start
    key_start = me * table_stride if page_size else tl.load(kv_starts + me)
    left_out = 0 if skipped is None else tl.load(skipped + me)
    # Positions count from the end, so without query masks the sequence may just start later.
    if skipped is not None and query_masks is None:
        key_start, kv_len = key_start + left_out // page_size, kv_len - left_out
    for first in range(0, my_items, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        item, valid, part = items + (first_item + i) * ITEM_SIZE, i < my_items, tl.maximum(i - my_whole, 0)
        tile, split = tl.minimum(i, my_whole) + part // my_splits, part % my_splits
        first_row = (my_tiles - 1 - tile) * block_m  # late tiles see the most keys, so they start first
        if chosen_keys:
            per_query: tl.constexpr = (group + block_m - 1) // block_m
            first_row = tile // per_query * group + tile % per_query * block_m
        tl.store(item + 0, query_start, valid)
        tl.store(item + 1, query_len, valid)
        tl.store(item + 2, kv_len, valid)
        tl.store(item + 3, key_start, valid)
        tl.store(item + 4, first_row, valid)
        tl.store(item + 5, split, valid)
        tl.store(item + 6, tl.where(i < my_whole, 1, my_splits), valid)
        tl.store(item + 7, first_slot + part - split, valid)
        tl.store(item + 8, me, valid)
        if query_masks is not None and not chosen_keys:
            last = tl.minimum((first_row + block_m - 1) // group, query_len - 1)
            queries = first_row // group, last, (block_m + group - 2) // group + 1
            _store_bounds(item, valid, query_masks + query_start * MASK_SIZE, queries, left_out)
    # A kernel that starts early reads its item before it waits, so the stores must be visible when this program ends.
    tl.debug_barrier()
    tl.atomic_add(count + 1, 0, sem="release")


@triton.jit
def read_item(args: tl.tuple, work_index: tl.tensor, CFG: tl.constexpr) -> Item:
    """Work is numbered by item, then by KV head. The compiler drops the loads of fields that go unused."""
    at, kv_head = args.items + work_index // CFG.kv_heads * ITEM_SIZE, (work_index % CFG.kv_heads).to(tl.int64)
    query_start, query_len, kv_len, key_start = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    first_row, split, splits, slot = tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7)
    seq, low, high, first, last = tl.load(at + 8), tl.load(at + 9), tl.load(at + 10), tl.load(at + 11), tl.load(at + 12)
    return Item(
        query_start, query_len, kv_len, key_start, first_row, split, splits, slot, seq, low, high, first, last, kv_head
    )


@triton.jit
def row_end(item: tl.tuple, CFG: tl.constexpr) -> tl.tensor:
    """The end of the rows that the item's tile may hold."""
    return (item.first_row // CFG.group + 1 if CFG.chosen_keys else item.query_len) * CFG.group


@triton.jit
def locate_rows(rows: tl.tensor, item: tl.tuple, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and the query head of each of a sequence's `rows`, and whether it exists."""
    tokens, heads = (item.query_start + rows // CFG.group).to(tl.int64), item.kv_head * CFG.group + rows % CFG.group
    return tokens, heads, rows < row_end(item, CFG)
