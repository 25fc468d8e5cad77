"""The warpgroup that draws work from the queue, and copies its queries, keys and values into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from attnlib.backends.triton.hopper import layouts
from attnlib.backends.triton.hopper.layouts import BAND
from attnlib.backends.triton.numerics import decode_fp8, recast
from attnlib.backends.triton.schedule import read_item
from attnlib.backends.triton.softmax import key_range


@gluon.jit
def _spread(
    starts: gl.tensor, real: gl.tensor, stride: gl.constexpr, first: gl.constexpr, width: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Pointers and a mask, `[rows, width]`, from pointers to the start of each run and `real`, `[runs, run]`."""
    layout: gl.constexpr = real.type.layout.parent
    steps = gl.arange(0, real.shape[1], layouts.along(1, layout)).to(gl.int64) * stride
    dims = (first + gl.arange(0, width, layouts.along(2, layout)))[None, :][:, None, :]
    pointers = (starts[:, None] + steps[None, :])[:, :, None] + dims
    mask = real[:, :, None]
    if first + width > S.head_dim:
        mask &= dims < S.head_dim
    mask = gl.broadcast(mask, pointers)[0]
    # The compiler forgets in a reshape that each 8 elements are one aligned access.
    size: gl.constexpr = starts.dtype.element_ty.primitive_bitwidth
    pointers = gl.max_contiguous(gl.multiple_of(pointers.reshape(real.numel, width), [1, size]), [1, 8])
    return pointers, gl.max_constancy(mask.reshape(real.numel, width), [1, 8])


@gluon.jit
def _copy_queries(
    buffer: gl.shared_memory_descriptor,
    first: gl.constexpr,
    q: gl.tensor,
    q_head: gl.tensor,
    first_row: gl.tensor,
    rows: gl.tensor,
    T: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """One consumer's part of a tile, from dimension `first` on. `q` points to the sequence's first row."""
    layout: gl.constexpr = layouts.copied(buffer.shape[1], 8, 1)
    row = first_row + gl.arange(0, BAND, layouts.along(0, layout))
    starts = q + (row // S.group).to(gl.int64) * T.q_token + (row % S.group).to(gl.int64) * q_head * T.head_step
    pointers, mask = _spread(starts, (row < rows)[:, None], 0, first, buffer.shape[1], S)
    async_copy.async_copy_global_to_shared(buffer, pointers, mask)


@gluon.jit
def _pages(table: gl.tensor, first: gl.tensor, stop: gl.tensor, width: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """The page of each run of a tile's keys. Packed keys are pages of one token."""
    run: gl.constexpr = layouts.run_length(S.keys, width, 8, S.page_size)
    keys = first + run * gl.arange(0, S.keys // run, layouts.along(0, layouts.copied(width, 8, run)))
    if S.page_size:
        keys = gl.load(table + keys.to(gl.uint32) // S.page_size, keys < stop, 0)
    return keys


@gluon.jit
def _look_up(table: gl.tensor, first: gl.tensor, stop: gl.tensor, S: gl.constexpr) -> gl.tuple:
    main = _pages(table, first, stop, S.main, S)
    return main, _pages(table, first, stop, S.tail, S) if S.tail else main


@gluon.jit
def _locate(source: gl.tuple, pages: gl.tensor, span: gl.tuple, part: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Pointers and a mask for the main part or the tail of a tile of keys or values."""
    first, low, stop = span
    run: gl.constexpr = S.keys // pages.shape[0]
    layout: gl.constexpr = pages.type.layout.parent.parent
    keys = run * gl.arange(0, pages.shape[0], pages.type.layout)
    offsets = pages.to(gl.int64) * source[1]
    if S.page_size > 1:
        offsets += ((first + keys).to(gl.uint32) % S.page_size).to(gl.int64) * source[2]
    # One unsigned comparison tests both ends.
    steps = gl.arange(0, run, layouts.along(1, layout))
    real = ((keys + (first - low))[:, None] + steps[None, :]).to(gl.uint32) < (stop - low).to(gl.uint32)
    return _spread(source[0] + offsets, real, source[2], part * S.main, S.tail if part else S.main, S)


@gluon.jit
def _copy_tile(
    ring: gl.tuple, tick: gl.tensor, source: gl.tuple, pages: gl.tuple, span: gl.tuple, S: gl.constexpr
) -> None:
    """Fill the ring's next buffer. What no row sees becomes 0: it may hold NaN."""
    buffers, full, empty = ring
    stage, phase = tick % S.stages, (tick // S.stages & 1) ^ 1
    if S.fp8_mantissa:
        main = gl.load(*_locate(source, pages[0], span, 0, S), 0, cache_modifier=".cg")
        tail = gl.load(*_locate(source, pages[1], span, 1, S), 0, cache_modifier=".cg") if S.tail else main
        mbarrier.wait(empty.index(stage), phase)
        buffers[0].index(stage).store(recast(decode_fp8(main, S.fp8_mantissa, True), buffers[0].dtype))
        if S.tail:
            buffers[1].index(stage).store(recast(decode_fp8(tail, S.fp8_mantissa, True), buffers[1].dtype))
        fence_async_shared()
        gl.thread_barrier()
        mbarrier.arrive(full.index(stage))
    else:
        mbarrier.wait(empty.index(stage), phase)
        for part in gl.static_range(2 if S.tail else 1):
            pointers, mask = _locate(source, pages[part], span, part, S)
            async_copy.async_copy_global_to_shared(buffers[part].index(stage), pointers, mask)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _announce(ticket: gl.shared_memory_descriptor, index: gl.tensor, full: gl.shared_memory_descriptor) -> None:
    """Name the consumers' next item. They start once the copies so far have landed.

    Each thread arrives for its copies, and one more arrival stands for the ticket.
    """
    ticket.store(gl.full([1], 0, gl.int32, layouts.everywhere()) + index)
    async_copy.mbarrier_arrive(full, increment_count=False)
    gl.thread_barrier()
    mbarrier.arrive(full)


@gluon.jit
def produce(
    tensors: gl.tuple,
    head_strides: gl.tuple,
    scoring: gl.tuple,
    work: gl.tuple,
    shared: gl.tuple,
    T: gl.constexpr,
    S: gl.constexpr,
) -> None:
    items, count = work[0], work[1]
    queries, keys, values, ticket = shared
    q_buffers, q_full, q_empty = queries
    index, total = gl.program_id(0), gl.load(count) * S.kv_heads
    tick, turn = 0, 0
    while index < total:
        item, kv_head = read_item(items, index // S.kv_heads), (index % S.kv_heads).to(gl.int64)
        query_start, query_len, _, key_start, first_row, _, _, _ = item
        low, start, stop = key_range(item, scoring, S)
        low = gl.minimum(low, stop)
        k = tensors[1] + kv_head * head_strides[1] * T.head_step
        v = tensors[2] + kv_head * head_strides[2] * T.head_step
        table = tensors[4]
        if S.page_size:
            table += key_start
            k_source, v_source = (k, T.k_page, T.k_token), (v, T.v_page, T.v_token)
        else:
            k_source = k + key_start.to(gl.int64) * T.k_page, T.k_page, T.k_page
            v_source = v + key_start.to(gl.int64) * T.v_page, T.v_page, T.v_page
        pages, next_pages = _look_up(table, start, stop, S), _look_up(table, start + S.keys, stop, S)
        _copy_tile(keys, tick, k_source, pages, (start, low, stop), S)

        mbarrier.wait(q_empty, turn ^ 1)
        q = tensors[0] + query_start.to(gl.int64) * T.q_token + kv_head * S.group * head_strides[0] * T.head_step
        for band in range(S.rows // BAND):
            for part in gl.static_range(2 if S.tail else 1):
                buffer, row = q_buffers[part].index(band), first_row + band * BAND
                _copy_queries(buffer, part * S.main, q, head_strides[0], row, query_len * S.group, T, S)
        _announce(ticket, index, q_full)

        # Keys run one tile ahead of values, as the consumers need them.
        first = start
        while first + S.keys < stop:
            later_pages = _look_up(table, first + 2 * S.keys, stop, S)
            _copy_tile(keys, tick + 1, k_source, next_pages, (first + S.keys, low, stop), S)
            _copy_tile(values, tick, v_source, pages, (first, low, stop), S)
            pages, next_pages, first, tick = next_pages, later_pages, first + S.keys, tick + 1
        _copy_tile(values, tick, v_source, pages, (first, low, stop), S)
        tick, turn = tick + 1, turn ^ 1

        # Each item draws one number, so whoever draws the last one resets the queue for the next layer.
        drawn = gl.atomic_add(count + 1, 1, sem="relaxed")
        if drawn == total - 1:
            gl.store(count + 1, 0)
        index = gl.num_programs(0) + drawn
    mbarrier.wait(q_empty, turn ^ 1)
    _announce(ticket, -1, q_full)
    async_copy.commit_group()
    async_copy.wait_group(0)
