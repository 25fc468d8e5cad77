"""The warpgroup that draws work from the queue, and copies its queries, keys and values into shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from attnlib.backends.triton.compat import async_load, barrier
from attnlib.backends.triton.hopper import layouts, tma
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.hopper.pipeline import phase_of, stage_of
from attnlib.backends.triton.mask import key_range
from attnlib.backends.triton.numerics import decode_fp8, recast
from attnlib.backends.triton.schedule import read_item

_ITEMS_TOGETHER, _LAST_WAVES = gl.constexpr(32), gl.constexpr(4)
_MANY_KEYS = gl.constexpr(2**15)  # of one sequence, over all KV heads: 16 MiB at head dim 128


class Source(NamedTuple):
    """One KV head's keys, or its values, in global memory. Packed keys are pages of one token."""

    base: gl.tensor
    page_stride: gl.constexpr
    token_stride: gl.constexpr


class Cursor(NamedTuple):
    """An item whose queries and first keys are on their way."""

    k: gl.tensor
    v: gl.tensor
    kv_head: gl.tensor
    key_start: gl.tensor
    keys: gl.tuple
    pages: gl.tuple
    next_pages: gl.tuple


@gluon.jit
def _spread(
    starts: gl.tensor, valid: gl.tensor, stride: gl.constexpr, size: gl.constexpr, part: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """Pointers and a mask, `[rows, width]`, from pointers to the start of each run and `valid`, `[runs, run]`.

    `part` is 0 for the main part of each head vector, and 1 for its tail.
    """
    first: gl.constexpr = part * CFG.main
    width: gl.constexpr = CFG.tail if part else CFG.main
    layout: gl.constexpr = valid.type.layout.parent
    steps = gl.arange(0, valid.shape[1], layouts.along(1, layout)).to(gl.int64) * stride
    dims = (first + gl.arange(0, width, layouts.along(2, layout)))[None, :][:, None, :]
    pointers = (starts[:, None] + steps[None, :])[:, :, None] + dims
    mask = valid[:, :, None]
    if first + width > size:
        mask &= dims < size
    mask = gl.broadcast(mask, pointers)[0]
    # The compiler forgets in a reshape that each 8 elements are one aligned access.
    bits: gl.constexpr = starts.dtype.element_ty.primitive_bitwidth
    pointers = gl.max_contiguous(gl.multiple_of(pointers.reshape(valid.numel, width), [1, bits]), [1, 8])
    return pointers, gl.max_constancy(mask.reshape(valid.numel, width), [1, 8])


@gluon.jit
def _copy_queries(
    ring: gl.tuple, stage: gl.tensor, item: gl.tuple, args: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr
) -> None:
    head_stride = gl.cast(args.q_head_stride, gl.int64) * STRIDES.head_step
    q = args.q + item.kv_head * CFG.group * head_stride
    if args.query_rows is None:
        q += item.query_start.to(gl.int64) * STRIDES.q_token
    for warpgroup in range(CFG.block_m // WARPGROUP_M):
        for part in gl.static_range(2 if CFG.tail else 1):
            buffer = (ring.tail if part else ring.main).index(stage * (CFG.block_m // WARPGROUP_M) + warpgroup)
            rows = gl.arange(0, WARPGROUP_M, layouts.along(0, layouts.copied(buffer.shape[1], 8, 1)))
            rows += item.first_row + warpgroup * WARPGROUP_M
            tokens = rows // CFG.group
            if args.query_rows is not None:
                tokens = gl.load(args.query_rows + item.query_start + tokens, tokens < item.query_len, 0)
            starts = q + tokens.to(gl.int64) * STRIDES.q_token + (rows % CFG.group) * head_stride
            pointers, mask = _spread(starts, (rows < item.query_len * CFG.group)[:, None], 0, CFG.head_dim, part, CFG)
            async_load(buffer, pointers, mask)


@gluon.jit
def _pages(table: gl.tensor, first: gl.tensor, stop: gl.tensor, width: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """The page of each run of a tile's keys."""
    run: gl.constexpr = layouts.run_length(CFG.block_n, width, 8, CFG.page_size)
    keys = first + run * gl.arange(0, CFG.block_n // run, layouts.along(0, layouts.copied(width, 8, run)))
    if CFG.page_size:
        keys = gl.load(table + keys.to(gl.uint32) // CFG.page_size, keys < stop, 0)
    return keys


@gluon.jit
def _look_up(table_row: gl.tensor, first: gl.tensor, stop: gl.tensor, args: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    table = args.page_table + table_row if CFG.page_size else None
    main = _pages(table, first, stop, CFG.main, CFG)
    return main, _pages(table, first, stop, CFG.tail, CFG) if CFG.tail else main


@gluon.jit
def _locate(
    source: gl.tuple,
    pages: gl.tensor,
    first: gl.tensor,
    keys: gl.tuple,
    size: gl.constexpr,
    part: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """Pointers and a mask for the main part or the tail of a tile of keys or values."""
    run: gl.constexpr = CFG.block_n // pages.shape[0]
    runs = run * gl.arange(0, pages.shape[0], pages.type.layout)
    offsets = pages.to(gl.int64) * source.page_stride
    if CFG.page_size > 1:
        offsets += ((first + runs).to(gl.uint32) % CFG.page_size).to(gl.int64) * source.token_stride
    # One unsigned comparison tests both ends.
    low, steps = gl.minimum(keys.low, keys.stop), gl.arange(0, run, layouts.along(1, pages.type.layout.parent.parent))
    valid = ((runs + (first - low))[:, None] + steps[None, :]).to(gl.uint32) < (keys.stop - low).to(gl.uint32)
    return _spread(source.base + offsets, valid, source.token_stride, size, part, CFG)


@gluon.jit
def _copy_tile(
    ring: gl.tuple,
    step: gl.tensor,
    source: gl.tuple,
    pages: gl.tuple,
    first: gl.tensor,
    keys: gl.tuple,
    size: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Fill this step's buffer with vectors of `size` elements. What no row sees becomes 0: it may hold NaN."""
    stage, phase = stage_of(step, CFG.stages), phase_of(step, CFG.stages) ^ 1
    has_tail: gl.constexpr = size > CFG.main
    if CFG.fp8_mantissa:
        main = gl.load(*_locate(source, pages[0], first, keys, size, 0, CFG), 0, cache_modifier=".cg")
        tail = (
            gl.load(*_locate(source, pages[1], first, keys, size, 1, CFG), 0, cache_modifier=".cg")
            if has_tail
            else main
        )
        mbarrier.wait(ring.empty.index(stage), phase)
        ring.main.index(stage).store(recast(decode_fp8(main, CFG.fp8_mantissa, True), ring.main.dtype))
        if has_tail:
            ring.tail.index(stage).store(recast(decode_fp8(tail, CFG.fp8_mantissa, True), ring.tail.dtype))
        fence_async_shared()
        barrier()
        mbarrier.arrive(ring.full.index(stage))
    else:
        mbarrier.wait(ring.empty.index(stage), phase)
        for part in gl.static_range(2 if has_tail else 1):
            pointers, mask = _locate(source, pages[part], first, keys, size, part, CFG)
            async_load((ring.tail if part else ring.main).index(stage), pointers, mask)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _copy_inner_tile(
    ring: gl.tuple,
    step: gl.tensor,
    source: gl.tuple,
    maps: gl.tuple,
    pages: gl.tuple,
    first: gl.tensor,
    at: gl.tuple,
    size: gl.constexpr,
    args: gl.tuple,
    CFG: gl.constexpr,
) -> None:
    """As `_copy_tile`, but by the TMA where there are `maps` and no key is to become 0."""
    if CFG.use_tma and (first >= at.keys.low) & (first <= at.keys.stop - CFG.block_n):
        tma.copy_tile(ring, step, maps, first, at, args, CFG)
    else:
        _copy_tile(ring, step, source, pages, first, at.keys, size, CFG)


@gluon.jit
def _publish(
    pipeline: gl.tuple,
    q_step: gl.tensor,
    work_index: gl.tensor,
    item: gl.tuple,
    args: gl.tuple,
    STRIDES: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Give the consumers their next work and its queries. Each thread arrives for its copies, and one for the index."""
    stage = stage_of(q_step, CFG.q_stages)
    mbarrier.wait(pipeline.q.empty.index(stage), phase_of(q_step, CFG.q_stages) ^ 1)
    if work_index >= 0:
        _copy_queries(pipeline.q, stage, item, args, STRIDES, CFG)
    pipeline.work_index.index(stage).store(gl.full([1], 0, gl.int32, layouts.everywhere()) + work_index)
    async_copy.mbarrier_arrive(pipeline.q.full.index(stage), increment_count=False)
    barrier()
    mbarrier.arrive(pipeline.q.full.index(stage))


@gluon.jit
def _start(
    pipeline: gl.tuple,
    step: gl.tensor,
    q_step: gl.tensor,
    work_index: gl.tensor,
    args: gl.tuple,
    STRIDES: gl.constexpr,
    CFG: gl.constexpr,
) -> Cursor:
    """Copy an item's queries and its first keys, or tell the consumers that no work is left."""
    item = read_item(args, gl.maximum(work_index, 0), CFG)
    keys = key_range(item, args, CFG)
    k = args.k + item.kv_head * args.k_head_stride * STRIDES.head_step
    v = args.v + item.kv_head * args.v_head_stride * STRIDES.head_step
    if not CFG.page_size:
        k += item.key_start.to(gl.int64) * STRIDES.k_page
        v += item.key_start.to(gl.int64) * STRIDES.v_page
    stop = gl.where(work_index >= 0, keys.stop, -(2**31))
    pages = _look_up(item.key_start, keys.start, stop, args, CFG)
    next_pages = _look_up(item.key_start, keys.start + CFG.block_n, stop, args, CFG)
    if CFG.q_stages > 1:  # whichever has a free buffer first goes first
        _publish(pipeline, q_step, work_index, item, args, STRIDES, CFG)
    if work_index >= 0:
        source = Source(k, STRIDES.k_page, STRIDES.k_token)
        _copy_tile(pipeline.k, step, source, pages, keys.start, keys, CFG.head_dim, CFG)
    if CFG.q_stages == 1:
        _publish(pipeline, q_step, work_index, item, args, STRIDES, CFG)
    return Cursor(k, v, item.kv_head.to(gl.int32), item.key_start, keys, pages, next_pages)


@gluon.jit
def _work_at(place: gl.tensor, work_count: gl.tensor, args: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """The work at a place in the queue, or -1 past its end.

    A run of items goes head by head, so that many programs read the same keys at once, and L2 serves most of them.
    The last waves go item by item, which ends on the shortest. So do windows, under which few items share a key,
    and batches that start with a short sequence, all of whose heads fit in L2.
    """
    first = place // (_ITEMS_TOGETHER * CFG.kv_heads) * _ITEMS_TOGETHER
    run = gl.minimum((work_count - _LAST_WAVES * gl.num_programs(0)) // CFG.kv_heads - first, _ITEMS_TOGETHER)
    work_index, within = place, place - first * CFG.kv_heads
    many_keys = read_item(args, place * 0, CFG).kv_len >= _MANY_KEYS // CFG.kv_heads
    if not CFG.windowed and many_keys and within < run * CFG.kv_heads:
        work_index = (first + within % run) * CFG.kv_heads + within // run
    return gl.where(place < work_count, work_index, -1)


@gluon.jit
def _draw(work_count: gl.tensor, args: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """The next work, or -1. Each piece draws one number, so whoever draws the last resets the queue."""
    drawn = gl.atomic_add(args.queue + 1, 1, sem="relaxed")
    if drawn == work_count - 1:
        gl.store(args.queue + 1, 0)
    return _work_at(gl.num_programs(0) + drawn, work_count, args, CFG)


@gluon.jit
def produce(args: gl.tuple, pipeline: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    """Keys run one tile ahead of values, as the consumers need them, also from one item to the next."""
    work_count = gl.load(args.queue) * CFG.kv_heads
    work_index = _work_at(gl.program_id(0), work_count, args, CFG)
    step, q_step = 0, 0
    at = _start(pipeline, step, q_step, work_index, args, STRIDES, CFG)
    k_maps, v_maps = None, None
    if CFG.use_tma:  # while the first copies are on their way
        k_step = gl.cast(args.k_head_stride, gl.int64) * STRIDES.head_step
        v_step = gl.cast(args.v_head_stride, gl.int64) * STRIDES.head_step
        k_maps = tma.tensor_maps(args.k, k_step, STRIDES.k_page, STRIDES.k_token, CFG.head_dim, CFG)
        v_maps = tma.tensor_maps(args.v, v_step, STRIDES.v_page, STRIDES.v_token, CFG.v_dim, CFG)
    while work_index >= 0:
        k = Source(at.k, STRIDES.k_page, STRIDES.k_token)
        v = Source(at.v, STRIDES.v_page, STRIDES.v_token)
        keys, first, pages, next_pages = at.keys, at.keys.start, at.pages, at.next_pages
        while first + CFG.block_n < keys.stop:
            later_pages = _look_up(at.key_start, first + 2 * CFG.block_n, keys.stop, args, CFG)
            following = first + CFG.block_n
            _copy_inner_tile(pipeline.k, step + 1, k, k_maps, next_pages, following, at, CFG.head_dim, args, CFG)
            _copy_inner_tile(pipeline.v, step, v, v_maps, pages, first, at, CFG.v_dim, args, CFG)
            pages, next_pages, first, step = next_pages, later_pages, following, step + 1
        if not CFG.chained:
            _copy_tile(pipeline.v, step, v, pages, first, keys, CFG.v_dim, CFG)
        work_index, q_step = _draw(work_count, args, CFG), q_step + 1
        at = _start(pipeline, step + 1, q_step, work_index, args, STRIDES, CFG)
        if CFG.chained:
            _copy_tile(pipeline.v, step, v, pages, first, keys, CFG.v_dim, CFG)
        step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
