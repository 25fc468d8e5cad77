"""The portable attention kernel, for packed and paged keys alike.

A head vector is held as a `main` part and, where padding to a power of two would waste too much, a `tail`: 80 is
64 + 16. A latent tile's parts serve as its values too, and the channels that V lacks are dropped from the output.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnlib.backends.triton.mask import choice_of, chosen_keys, key_range
from attnlib.backends.triton.numerics import decode_fp8, decode_of_pair, recast
from attnlib.backends.triton.output import finish_split, normalise, store_rows
from attnlib.backends.triton.schedule import locate_rows, read_item
from attnlib.backends.triton.softmax import as_float16, exponentiate, final_scores, row_state

_PREFETCHED = tl.constexpr(64)  # keys


@triton.jit
def _load(
    vectors: tl.tensor,
    valid: tl.tensor,
    first: tl.constexpr,
    width: tl.constexpr,
    size: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    """`[len(vectors), width]` from dimension `first` of `size` on. What is not valid reads as 0: it may hold NaN."""
    dims = first + tl.arange(0, width)
    mask = valid[:, None]
    if first + width > size:
        mask &= dims[None, :] < size
    x = tl.load(vectors[:, None] + dims[None, :], mask, 0)
    if x.dtype == tl.uint8:
        x = decode_fp8(x, CFG.fp8_mantissa, CFG.hardware_fp8)
    return x


@triton.jit
def _load_pairs(vectors: tl.tensor, valid: tl.tensor, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd dimensions of fp8 values' main part. Hardware transposes pairs of bytes, not bytes."""
    dims = tl.arange(0, CFG.v_main // 2)[None, :]
    mask = valid[:, None]
    if CFG.v_main > CFG.v_dim:
        mask &= dims < CFG.v_dim // 2
    pairs = tl.load(vectors.to(tl.pointer_type(tl.uint16))[:, None] + dims, mask, 0)
    return decode_of_pair(pairs, "low", CFG), decode_of_pair(pairs, "high", CFG)


@triton.jit
def _columns(CFG: tl.constexpr) -> tl.tensor:
    """The key of each column of a tile. Where it has several KV heads, they are interleaved."""
    return tl.arange(0, CFG.block_n * CFG.kv_heads_per_cta) // CFG.kv_heads_per_cta


@triton.jit
def _pages(table: tl.tensor, first: tl.tensor, stop: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    keys = first + _columns(CFG)
    return tl.load(table + keys // CFG.page_size, keys < stop, 0) if CFG.page_size else keys


@triton.jit
def _chosen(table: tl.tensor, choice: tl.tuple, first: tl.tensor, stop: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """The keys that a tile's places name, and their pages."""
    keys = chosen_keys(choice, first + _columns(CFG), stop, CFG)
    return keys, tl.load(table + keys // CFG.page_size, keys >= 0, 0) if CFG.page_size else keys


@triton.jit
def _vectors(
    base: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.constexpr,
    token_stride: tl.constexpr,
    first: tl.tensor,
    columns: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """Pointers to the tile's keys or values. Packed keys are pages of one token."""
    offsets = pages.to(tl.int64) * page_stride
    if CFG.page_size > CFG.block_n and not CFG.chosen_keys:
        offsets += (first % CFG.page_size + columns).to(tl.int64) * token_stride
    elif CFG.page_size > 1:
        offsets += (columns % CFG.page_size).to(tl.int64) * token_stride
    return base + offsets


@triton.jit
def _prefetch(
    k: tl.tensor, v: tl.tensor, table: tl.tensor, keys: tl.tuple, STRIDES: tl.constexpr, CFG: tl.constexpr
) -> None:
    """An item of few keys is bound by latency, so they start for L2 while the previous kernel still runs."""
    first = tl.maximum(keys.start, keys.low)
    if (first < keys.stop) & (keys.stop - first <= _PREFETCHED):
        wanted = tl.minimum(first + tl.arange(0, _PREFETCHED), keys.stop - 1)
        pages = tl.load(table + wanted // CFG.page_size, cache_modifier=".cg").to(tl.int64)
        tokens = (wanted % CFG.page_size).to(tl.int64)
        _prefetch_vectors(k + pages * STRIDES.k_page + tokens * STRIDES.k_token, CFG.head_dim)
        _prefetch_vectors(v + pages * STRIDES.v_page + tokens * STRIDES.v_token, CFG.v_dim)


@triton.jit
def _prefetch_vectors(vectors: tl.tensor, size: tl.constexpr) -> None:
    for dim in tl.static_range(0, size, 512 // vectors.dtype.element_ty.primitive_bitwidth):  # 64 bytes at a time
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [vectors + dim], tl.int32, is_pure=False, pack=1)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Float32 is multiplied in full: Triton's default would round it to 10 bits."""
    return tl.dot(a, recast(b, a.dtype), acc, input_precision="ieee")


@triton.jit(do_not_specialize=["overlaps_long_kernel"])
def attend(args: tl.tuple, STRIDES: tl.constexpr, CFG: tl.constexpr, overlaps_long_kernel: tl.tensor) -> None:
    """One program per item and KV head.

    `overlaps_long_kernel` is 1 when the Hopper kernel was launched just before. The grid then has one spare program.
    """
    if CFG.use_pdl:
        gdc_launch_dependents()  # the next kernel, if it asks to, may fetch its weights meanwhile
    item = read_item(args, tl.program_id(0), CFG)  # `schedule` has ended, even if the previous kernel has not
    # The count alone would do, but the item's loads would then wait for it.
    if (tl.program_id(0) // CFG.kv_heads >= tl.load(args.queue)) | (item.splits == 0):
        if CFG.use_pdl and tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()  # so that this grid cannot end before the previous one
        return

    keys, table = key_range(item, args, CFG), args.page_table
    k = args.k + item.kv_head * CFG.kv_heads_per_cta * args.k_head_stride * STRIDES.head_step
    v = args.v + item.kv_head * CFG.kv_heads_per_cta * args.v_head_stride * STRIDES.head_step
    if CFG.page_size:
        table += item.key_start
    else:
        k += item.key_start.to(tl.int64) * STRIDES.k_page
        v += item.key_start.to(tl.int64) * STRIDES.v_page
    if CFG.use_pdl and overlaps_long_kernel == 0:
        if CFG.page_size and CFG.kv_heads_per_cta == 1 and not CFG.chosen_keys:
            _prefetch(k, v, table, keys, STRIDES, CFG)
        gdc_wait()
    if CFG.chosen_keys:
        choice = choice_of(item, args, STRIDES, CFG)
        next_keys, next_pages = _chosen(table, choice, keys.start, keys.stop, CFG)
    else:
        next_pages = _pages(table, keys.start, keys.stop, CFG)

    rows = item.first_row + tl.arange(0, CFG.block_m)
    tokens, heads, valid_rows = locate_rows(rows, item, CFG)
    if args.query_rows is not None:
        tokens = tl.load(args.query_rows + tokens, valid_rows, 0).to(tl.int64)
    queries = args.q + tokens * STRIDES.q_token + heads * args.q_head_stride * STRIDES.head_step
    q_main = _load(queries, valid_rows, 0, CFG.main, CFG.head_dim, CFG)
    q_tail = _load(queries, valid_rows, CFG.main, CFG.tail, CFG.head_dim, CFG) if CFG.tail else q_main
    q_scale = 1.0
    if CFG.fp8_mantissa != 0 and q_main.dtype == tl.bfloat16:
        q_main, q_tail, q_scale = as_float16(q_main, q_tail)
    state = row_state(item, rows, q_scale, args, CFG)

    row_max, row_sum = tl.full([CFG.block_m], float("-inf"), tl.float32), tl.full([CFG.block_m], 0, tl.float32)
    paired: tl.constexpr = STRIDES.v_paired and CFG.v_main >= 64 and not CFG.latent
    acc = tl.full([CFG.block_m, CFG.v_main // 2 if paired else CFG.v_main], 0, tl.float32)
    acc_odd = acc
    acc_tail = tl.full([CFG.block_m, CFG.v_tail if CFG.v_tail else 16], 0, tl.float32)
    columns, same_head = _columns(CFG), None
    if CFG.kv_heads_per_cta > 1:
        head = tl.arange(0, CFG.block_n * CFG.kv_heads_per_cta) % CFG.kv_heads_per_cta
        same_head = (rows % CFG.group // (CFG.group // CFG.kv_heads_per_cta))[:, None] == head[None, :]
        k += head.to(tl.int64) * args.k_head_stride * STRIDES.head_step
        v += head.to(tl.int64) * args.v_head_stride * STRIDES.head_step
    for place in range(keys.start, keys.stop, CFG.block_n):
        if CFG.chosen_keys:
            first, offsets, pages, valid = place * 0, next_keys, next_pages, next_keys >= 0
            next_keys, next_pages = _chosen(table, choice, place + CFG.block_n, keys.stop, CFG)
        else:
            first, offsets, pages = place, columns, next_pages
            next_pages = _pages(table, first + CFG.block_n, keys.stop, CFG)
            valid = (first - keys.low + columns).to(tl.uint32) < (keys.stop - keys.low).to(tl.uint32)  # both ends
        vectors = _vectors(k, pages, STRIDES.k_page, STRIDES.k_token, first, offsets, CFG)
        main = _load(vectors, valid, 0, CFG.main, CFG.head_dim, CFG)
        scores = _dot(q_main, tl.trans(main), None)
        if CFG.tail:
            tail = _load(vectors, valid, CFG.main, CFG.tail, CFG.head_dim, CFG)
            scores = _dot(q_tail, tl.trans(tail), scores)
        scores, unit = final_scores(scores, first, offsets, same_head, state, keys, args, CFG)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * unit)
        p, alpha = exponentiate(scores, unit, row_max, new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
        p = p.to(args.q.dtype.element_ty)  # not float16 for bfloat16 queries: small weights need its range
        vectors = _vectors(v, pages, STRIDES.v_page, STRIDES.v_token, first, offsets, CFG)
        if paired:
            even, odd = _load_pairs(vectors, valid, CFG)
            acc, acc_odd = _dot(p, even, acc * alpha[:, None]), _dot(p, odd, acc_odd * alpha[:, None])
        else:
            values = main if CFG.latent else _load(vectors, valid, 0, CFG.v_main, CFG.v_dim, CFG)
            acc = _dot(p, values, acc * alpha[:, None])
        if CFG.v_tail:
            last_values = tail if CFG.latent else _load(vectors, valid, CFG.v_main, CFG.v_tail, CFG.v_dim, CFG)
            acc_tail = _dot(p, last_values, acc_tail * alpha[:, None])

    if paired:
        acc = tl.interleave(acc, acc_odd)
    if item.splits == 1:
        outputs, factor, valid_outputs = normalise(row_max, row_sum, rows, item, args, STRIDES, CFG)
        store_rows(outputs, (acc, acc_tail), CFG.v_main, CFG.v_tail, factor, valid_outputs, CFG.v_dim)
    else:
        finish_split((acc, acc_tail), row_max, row_sum, item, args, STRIDES, CFG)
