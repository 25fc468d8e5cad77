"""The attention kernel, for packed and paged keys alike. Scores are kept in base 2.

A head vector is held as a `main` part and, where padding to a power of two would waste too much, a `tail`: 80 is
64 + 16. A KV head's tensors travel as (pointer, strides...) tuples.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnlib.backends.triton.numerics import LOG2_E, decode_fp8, finite, tanh
from attnlib.backends.triton.output import finish, finish_split
from attnlib.backends.triton.schedule import read_item


class Shape(NamedTuple):
    """Everything that a build of the kernel is specialised on, besides dtypes and strides."""

    rows: int
    keys: int
    kv_heads: int
    group: int
    head_dim: int
    main: int
    tail: int
    padded_dim: int
    page_size: int  # 0 for packed keys
    fp8_mantissa: int  # 0 for a cache of the queries' dtype
    hardware_fp8: bool
    hardware_tanh: bool
    merge_rows: int
    merge_splits: int
    prefetch: bool


@triton.jit
def _load(vectors: tl.tensor, real: tl.tensor, first: tl.constexpr, width: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`[len(vectors), width]` from dimension `first` on. What is not real reads as 0: it may hold NaN."""
    dims = first + tl.arange(0, width)
    mask = real[:, None]
    if first + width > S.head_dim:
        mask &= dims[None, :] < S.head_dim
    x = tl.load(vectors[:, None] + dims[None, :], mask, 0)
    if x.dtype == tl.uint8:
        x = decode_fp8(x, S.fp8_mantissa, S.hardware_fp8)
    return x


@triton.jit
def _load_queries(vectors: tl.tensor, real: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The main part, the tail, and the factor by which their scores must be multiplied."""
    main = _load(vectors, real, 0, S.main, S)
    tail = _load(vectors, real, S.main, S.tail, S) if S.tail else main
    factor = 1.0
    if S.fp8_mantissa != 0 and main.dtype == tl.bfloat16:
        # fp8 converts far faster to float16 than to bfloat16. Scaling each row by a power of two, to put its largest
        # element near 2**14, lets the queries follow without loss.
        largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(tail), 1)).to(tl.float32)
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
        factor = (exponent << 23).to(tl.float32, bitcast=True)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        main, tail = (main * inverse).to(tl.float16), (tail * inverse).to(tl.float16)
    return main, tail, factor


@triton.jit
def _pages(table: tl.tensor, first: tl.tensor, stop: tl.tensor, S: tl.constexpr) -> tl.tensor:
    keys = first + tl.arange(0, S.keys)
    return tl.load(table + keys // S.page_size, keys < stop, 0) if S.page_size else keys


@triton.jit
def _vectors(
    base: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.constexpr,
    token_stride: tl.constexpr,
    first: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Pointers to the tile's keys or values. Packed keys are pages of one token."""
    offsets = pages.to(tl.int64) * page_stride
    if S.page_size > S.keys:
        offsets += (first % S.page_size + tl.arange(0, S.keys)).to(tl.int64) * token_stride
    elif S.page_size > 1:
        offsets += (tl.arange(0, S.keys) % S.page_size).to(tl.int64) * token_stride
    return base + offsets


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Float32 is multiplied in full: Triton's default would round it to 10 bits."""
    return tl.dot(a, b.to(a.dtype), total, input_precision="ieee")


@triton.jit(do_not_specialize=["behind", "ahead"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    page_table: tl.tensor,
    kv_scales: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    count: tl.tensor,
    arrivals: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    q_head: tl.tensor,
    k_head: tl.tensor,
    v_head: tl.tensor,
    out_head: tl.tensor,
    head_step: tl.constexpr,
    q_token: tl.constexpr,
    k_page: tl.constexpr,
    k_token: tl.constexpr,
    v_page: tl.constexpr,
    v_token: tl.constexpr,
    out_token: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One program per item and KV head. A query sees from `behind` keys before its own to `ahead` after it.

    `*_head`, `*_token` and `*_page` are strides. Head strides count in `head_step`s, which tells the compiler their
    alignment without a build for each value: in a transposed input they grow with the length.
    """
    index, kv_head = tl.program_id(0) // S.kv_heads, (tl.program_id(0) % S.kv_heads).to(tl.int64)
    sequence, first_row, split, splits, slot = read_item(items, index)
    query_start, query_len, kv_len, key_start = sequence
    if index >= tl.load(count):
        return

    rows = first_row + tl.arange(0, S.rows)
    real_rows = rows < query_len * S.group
    tokens, heads = rows // S.group, kv_head * S.group + rows % S.group
    queries = q + (query_start + tokens).to(tl.int64) * q_token + heads * q_head * head_step
    q_main, q_tail, factor = _load_queries(queries, real_rows, S)

    # The keys that some row sees, then this split's whole tiles of them.
    positions = tokens + (kv_len - query_len)
    earliest = first_row // S.group + (kv_len - query_len)
    latest = tl.minimum((first_row + S.rows - 1) // S.group + (kv_len - query_len), kv_len - 1)
    low = tl.maximum(earliest, behind) - behind
    high = tl.maximum(latest + tl.minimum(ahead, kv_len - 1 - latest) + 1, low)
    tiles = (tl.cdiv(high, S.keys) - low // S.keys).to(tl.int64)
    start = (low // S.keys + (tiles * split // splits).to(tl.int32)) * S.keys
    stop = tl.minimum((low // S.keys + (tiles * (split + 1) // splits).to(tl.int32)) * S.keys, high)

    k += kv_head * k_head * head_step
    v += kv_head * v_head * head_step
    if S.page_size:
        page_table += key_start
    else:
        k += key_start.to(tl.int64) * k_page
        v += key_start.to(tl.int64) * v_page
    factor = tl.full([S.rows], 0, tl.float32) + factor * scale
    if kv_scales is not None:
        factor *= tl.load(kv_scales + kv_head)
    if slopes is not None:
        slope = tl.load(slopes + heads) * LOG2_E

    peak = tl.full([S.rows], float("-inf"), tl.float32)
    total = tl.full([S.rows], 0, tl.float32)
    main = tl.full([S.rows, S.main], 0, tl.float32)
    tail = tl.full([S.rows, S.tail if S.tail else 16], 0, tl.float32)
    next_pages = _pages(page_table, start, stop, S)
    for first in range(start, stop, S.keys):
        if S.prefetch:
            pages, next_pages = next_pages, _pages(page_table, first + S.keys, stop, S)
        else:
            pages = _pages(page_table, first, stop, S)
        keys = first + tl.arange(0, S.keys)
        real = (keys >= low) & (keys < stop)

        vectors = _vectors(k, pages, k_page, k_token, first, S)
        scores = _dot(q_main, tl.trans(_load(vectors, real, 0, S.main, S)), None)
        if S.tail:
            scores = _dot(q_tail, tl.trans(_load(vectors, real, S.main, S.tail, S)), scores)
        # `scores * unit` is the score in base 2. The product is left to the exponential's multiply-add.
        if cap is None:
            unit = factor * LOG2_E
        else:
            scores = tanh(scores * (factor / cap)[:, None], S.hardware_tanh)
            unit = tl.zeros_like(factor) + cap * LOG2_E
        if slopes is not None:
            distance = tl.abs(positions[:, None] - keys[None, :]).to(tl.float32)
            scores = scores * unit[:, None] - slope[:, None] * distance
            unit = tl.full([S.rows], 1.0, tl.float32)
        last = first + S.keys - 1
        if (last >= stop) | (last - earliest > ahead) | (latest - first > behind):
            lowest = tl.maximum(positions, behind) - behind - first
            highest = positions + tl.minimum(ahead, stop - 1 - positions) - first
            columns = tl.arange(0, S.keys)[None, :]
            scores = tl.where((columns >= lowest[:, None]) & (columns <= highest[:, None]), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
        weights = tl.exp2(scores * unit[:, None] - finite(new_peak)[:, None])
        decay = tl.exp2(peak - finite(new_peak))
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

        vectors = _vectors(v, pages, v_page, v_token, first, S)
        weights = weights.to(q_main.dtype)
        main = _dot(weights, _load(vectors, real, 0, S.main, S), main * decay[:, None])
        if S.tail:
            tail = _dot(weights, _load(vectors, real, S.main, S.tail, S), tail * decay[:, None])

    place = query_start, query_len, kv_head
    results = out, out_token, out_head * head_step, lse, sinks, kv_scales
    if splits == 1:
        finish((main, tail), S.main, S.tail, peak, total, rows, place, results, S)
    else:
        part = first_row, split, splits, slot
        finish_split((main, tail), peak, total, part, partials, arrivals, place, results, S)
