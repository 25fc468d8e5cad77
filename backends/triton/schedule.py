"""Dividing a batch into work items, on the device, so that one captured graph fits every length.

An item is one tile of a sequence's rows over one share of its keys. A row is a (token, query head) pair of one KV
head, so all the query heads of a group share each load of K and V.
"""

import triton
import triton.language as tl

ITEM_SIZE = tl.constexpr(8)
_BLOCK = tl.constexpr(256)


@triton.jit
def _measure(
    seq: tl.tensor,
    lengths: tl.tuple,
    query_range: tl.tuple,
    window: tl.tensor,
    group: tl.constexpr,
    rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's tiles, which is 0 outside this launch's range of query lengths, and the keys that it reads."""
    query_starts, kv_lens, seqs = lengths
    query_len = tl.load(query_starts + seq + 1, seq < seqs, 0) - tl.load(query_starts + seq, seq < seqs, 0)
    mine = (query_len >= query_range[0]) & (query_len <= query_range[1])
    span = tl.minimum(tl.load(kv_lens + seq, seq < seqs, 0), query_len.to(tl.int64) + window)
    return tl.where(mine, tl.cdiv(query_len * group, rows), 0), span


@triton.jit(do_not_specialize=["seqs", "fewest_queries", "most_queries", "window", "table_stride", "slots", "min_keys"])
def schedule(
    items: tl.tensor,
    count: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    kv_starts: tl.tensor,
    seqs: tl.tensor,
    fewest_queries: tl.tensor,
    most_queries: tl.tensor,
    window: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    min_keys: tl.tensor,
    group: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """One program per sequence writes its items, `[items, ITEM_SIZE]`; the last also writes their `count`.

    A tile's keys are split in proportion to its share of the batch's work, rounding down. So at most `slots` items
    are parts of a split tile, whatever the lengths, and the workspace has a fixed size.
    """
    me = tl.program_id(0)
    lengths, query_range = (query_starts, kv_lens, seqs), (fewest_queries, most_queries)
    work = tl.zeros([_BLOCK], tl.int64)
    for first in range(0, seqs, _BLOCK):
        tiles, span = _measure(first + tl.arange(0, _BLOCK), lengths, query_range, window, group, rows)
        work += tiles * span
    share = tl.maximum(tl.cdiv(tl.sum(work), tl.maximum(slots, 1)), min_keys)

    items_before, slots_before = tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, me, _BLOCK):
        seq = first + tl.arange(0, _BLOCK)
        tiles, span = _measure(seq, lengths, query_range, window, group, rows)
        splits = tl.maximum(span // share, 1).to(tl.int32)
        items_before += tl.where(seq < me, tiles * splits, 0)
        slots_before += tl.where((seq < me) & (splits > 1), tiles * splits, 0)
    first_item, first_slot = tl.sum(items_before), tl.sum(slots_before)

    my_tiles, my_span = _measure(me, lengths, query_range, window, group, rows)
    my_splits = tl.maximum(my_span // share, 1).to(tl.int32)
    if me == seqs - 1:
        tl.store(count, first_item + my_tiles * my_splits)
    query_start = tl.load(query_starts + me)
    for first in range(0, my_tiles * my_splits, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        item, real, tile = items + (first_item + i) * ITEM_SIZE, i < my_tiles * my_splits, i // my_splits
        tl.store(item + 0, query_start, real)
        tl.store(item + 1, tl.load(query_starts + me + 1) - query_start, real)
        tl.store(item + 2, tl.load(kv_lens + me), real)
        tl.store(item + 3, tl.where(table_stride > 0, me * table_stride, tl.load(kv_starts + me)), real)
        tl.store(item + 4, (my_tiles - 1 - tile) * rows, real)  # late tiles see the most keys, so they start first
        tl.store(item + 5, i % my_splits, real)
        tl.store(item + 6, my_splits, real)
        tl.store(item + 7, first_slot + tile * my_splits, real)


@triton.jit
def read_item(items: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Query start, query length, KV length, where its keys or pages start, first row, split, splits, first slot."""
    item = items + index * ITEM_SIZE
    sequence = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    return sequence + (tl.load(item + 4), tl.load(item + 5), tl.load(item + 6), tl.load(item + 7))  # noqa: RUF005
