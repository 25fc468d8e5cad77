"""The portable attention kernel, for packed and paged keys alike.

A head vector is held as a `main` part and, where padding to a power of two would waste too much, a `tail`: 80 is
64 + 16.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnlib.backends.triton.numerics import decode_fp8, decode_of_pair, recast
from attnlib.backends.triton.output import finish_split, normalise, store_rows
from attnlib.backends.triton.schedule import read_item
from attnlib.backends.triton.softmax import as_float16, key_range, view_of, weigh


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
def _load_pairs(vectors: tl.tensor, real: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd dimensions of fp8 values' main part. Hardware transposes pairs of bytes, not bytes."""
    dims = tl.arange(0, S.main // 2)[None, :]
    mask = real[:, None]
    if S.main > S.head_dim:
        mask &= dims < S.head_dim // 2
    pairs = tl.load(vectors.to(tl.pointer_type(tl.uint16))[:, None] + dims, mask, 0)
    return decode_of_pair(pairs, "low", S), decode_of_pair(pairs, "high", S)


@triton.jit
def _columns(S: tl.constexpr) -> tl.tensor:
    """The key of each column of a tile. A bundle's heads take turns."""
    return tl.arange(0, S.keys * S.bundle) // S.bundle


@triton.jit
def _pages(table: tl.tensor, first: tl.tensor, stop: tl.tensor, S: tl.constexpr) -> tl.tensor:
    keys = first + _columns(S)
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
        offsets += (first % S.page_size + _columns(S)).to(tl.int64) * token_stride
    elif S.page_size > 1:
        offsets += (_columns(S) % S.page_size).to(tl.int64) * token_stride
    return base + offsets


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Float32 is multiplied in full: Triton's default would round it to 10 bits."""
    return tl.dot(a, recast(b, a.dtype), total, input_precision="ieee")


@triton.jit(do_not_specialize=["beside"])
def attend(
    tensors: tl.tuple,
    head_strides: tl.tuple,
    scoring: tl.tuple,
    work: tl.tuple,
    T: tl.constexpr,
    S: tl.constexpr,
    beside: tl.tensor,
) -> None:
    """One program per item and KV head. `TritonKernel.run` shows what each tuple holds.

    `beside` is 1 when the Hopper kernel was launched just before, and the grid then has one spare program.
    """
    q, k, v, page_table = tensors[0], tensors[1], tensors[2], tensors[4]
    items, count, arrivals, partials = work
    if S.early_launch:
        gdc_launch_dependents()  # the next kernel, if it asks to, may fetch its weights meanwhile
        # Beside the Hopper kernel, only a spare program waits for it, so that this grid cannot end before that one.
        if (beside == 0) | (tl.program_id(0) == tl.num_programs(0) - 1):
            gdc_wait()
    index, kv_head = tl.program_id(0) // S.kv_heads, (tl.program_id(0) % S.kv_heads).to(tl.int64)
    item = read_item(items, index)
    query_start, query_len, _, key_start, first_row, split, splits, slot = item
    if index >= tl.load(count):
        return

    low, start, stop = key_range(item, scoring, S)
    k += kv_head * S.bundle * head_strides[1] * T.head_step
    v += kv_head * S.bundle * head_strides[2] * T.head_step
    if S.page_size:
        page_table += key_start
    else:
        k += key_start.to(tl.int64) * T.k_page
        v += key_start.to(tl.int64) * T.v_page
    next_pages = _pages(page_table, start, stop, S)

    rows = first_row + tl.arange(0, S.rows)
    real_rows = rows < query_len * S.group
    tokens, heads = (query_start + rows // S.group).to(tl.int64), kv_head * S.group + rows % S.group
    queries = q + tokens * T.q_token + heads * head_strides[0] * T.head_step
    q_main = _load(queries, real_rows, 0, S.main, S)
    q_tail = _load(queries, real_rows, S.main, S.tail, S) if S.tail else q_main
    view, factor = view_of(item, rows, kv_head, stop, scoring, S)
    if S.fp8_mantissa != 0 and q_main.dtype == tl.bfloat16:
        q_main, q_tail, restore = as_float16(q_main, q_tail)
        factor *= restore

    peak, total = tl.full([S.rows], float("-inf"), tl.float32), tl.full([S.rows], 0, tl.float32)
    paired: tl.constexpr = T.v_paired and S.main >= 64
    main = tl.full([S.rows, S.main // 2 if paired else S.main], 0, tl.float32)
    main_odd = main
    tail = tl.full([S.rows, S.tail if S.tail else 16], 0, tl.float32)
    columns, own = _columns(S), None
    if S.bundle > 1:
        member = tl.arange(0, S.keys * S.bundle) % S.bundle
        own = (rows % S.group // (S.group // S.bundle))[:, None] == member[None, :]
        k += member.to(tl.int64) * head_strides[1] * T.head_step
        v += member.to(tl.int64) * head_strides[2] * T.head_step
    for first in range(start, stop, S.keys):
        pages, next_pages = next_pages, _pages(page_table, first + S.keys, stop, S)
        real = (first - low + columns).to(tl.uint32) < (stop - low).to(tl.uint32)  # tests both ends at once
        vectors = _vectors(k, pages, T.k_page, T.k_token, first, S)
        scores = _dot(q_main, tl.trans(_load(vectors, real, 0, S.main, S)), None)
        if S.tail:
            scores = _dot(q_tail, tl.trans(_load(vectors, real, S.main, S.tail, S)), scores)
        weights, decay, peak, total = weigh(scores, peak, total, first, columns, own, view, factor, scoring, S)
        weights = weights.to(q.dtype.element_ty)  # not float16 for bfloat16 queries: small weights need its range
        vectors = _vectors(v, pages, T.v_page, T.v_token, first, S)
        if paired:
            even, odd = _load_pairs(vectors, real, S)
            main, main_odd = _dot(weights, even, main * decay[:, None]), _dot(weights, odd, main_odd * decay[:, None])
        else:
            main = _dot(weights, _load(vectors, real, 0, S.main, S), main * decay[:, None])
        if S.tail:
            tail = _dot(weights, _load(vectors, real, S.main, S.tail, S), tail * decay[:, None])

    if paired:
        main = tl.interleave(main, main_odd)
    place = query_start, query_len, kv_head
    results = tensors[3], T.out_token, head_strides[3] * T.head_step, tensors[5], tensors[6], scoring[2]
    if splits == 1:
        outputs, share, real_outputs = normalise(peak, total, rows, place, results, S)
        store_rows(outputs, (main, tail), S.main, S.tail, share, real_outputs, S.head_dim)
    else:
        part = first_row, split, splits, slot
        finish_split((main, tail), peak, total, part, partials, arrivals, place, results, S)
