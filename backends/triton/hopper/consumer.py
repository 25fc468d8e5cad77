"""The warpgroups that multiply. Each owns a band of a tile's rows.

A tile's scores are computed while the one before it is multiplied by its values, and the consumers take turns to start
their products, so that one's softmax hides behind another's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnlib.backends.triton.hopper import layouts
from attnlib.backends.triton.hopper.layouts import BAND
from attnlib.backends.triton.hopper.output import across, finish
from attnlib.backends.triton.schedule import read_item
from attnlib.backends.triton.softmax import as_float16, key_range, view_of, weigh


@gluon.constexpr_function
def _barrier(action: str, band: int) -> str:
    """Named barriers 12 and up, which Triton leaves free."""
    return f"bar.{action} {12 + band}, 256; mov.u32 $0, 0;"


@gluon.jit
def _await_turn(band: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_barrier("sync", band), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_turn(band: gl.constexpr, S: gl.constexpr) -> None:
    after: gl.constexpr = (band + 1) % (S.rows // BAND)
    gl.inline_asm_elementwise(_barrier("arrive", after), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _await(ring: gl.tuple, tick: gl.tensor, S: gl.constexpr) -> None:
    mbarrier.wait(ring[1].index(tick % S.stages), tick // S.stages & 1)


@gluon.jit
def _release(ring: gl.tuple, tick: gl.tensor, S: gl.constexpr) -> None:
    mbarrier.arrive(ring[2].index(tick % S.stages))


@gluon.jit
def _start_scores(q: gl.tuple, keys: gl.tuple, tick: gl.tensor, S: gl.constexpr) -> gl.tensor:
    scores = gl.full([BAND, S.keys], 0, gl.float32, layouts.product(S.keys))
    scores = warpgroup_mma(
        q[0], keys[0][0].index(tick % S.stages).permute((1, 0)), scores, use_acc=False, is_async=True
    )
    if S.tail:
        scores = warpgroup_mma(q[1], keys[0][1].index(tick % S.stages).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _zero_sums(S: gl.constexpr) -> gl.tuple:
    main = gl.full([BAND, S.main], 0, gl.float32, layouts.product(S.main))
    return (main, gl.full([BAND, S.tail], 0, gl.float32, layouts.product(S.tail))) if S.tail else (main,)


@gluon.jit
def _start_sum(weights: gl.tensor, values: gl.shared_memory_descriptor, sums: gl.tensor) -> gl.tensor:
    operand = gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(operand, values, sums, is_async=True)


@gluon.jit
def _start_sums(weights: gl.tensor, values: gl.tuple, tick: gl.tensor, sums: gl.tuple, S: gl.constexpr) -> gl.tuple:
    main = _start_sum(weights, values[0][0].index(tick % S.stages), sums[0])
    return (main, _start_sum(weights, values[0][1].index(tick % S.stages), sums[1])) if S.tail else (main,)


@gluon.jit
def _end_sums(sums: gl.tuple, S: gl.constexpr) -> gl.tuple:
    if S.tail:
        main, tail = warpgroup_mma_wait(0, sums)
        return main, tail
    else:  # noqa: RET505
        return (warpgroup_mma_wait(0, sums),)


@gluon.jit
def _rescale(sums: gl.tuple, decay: gl.tensor, S: gl.constexpr) -> gl.tuple:
    main = sums[0] * across(decay, sums[0])
    return (main, sums[1] * across(decay, sums[1])) if S.tail else (main,)


@gluon.jit
def _convert_queries(q: gl.tuple, S: gl.constexpr) -> gl.tuple:
    """Rewrite a band's queries as float16, in place. Returns them, and the factor for their scores."""
    layout: gl.constexpr = layouts.product(16)
    main, tail, factor = as_float16(q[0].load(layout), q[1].load(layout))
    halves = (
        q[0]._reinterpret(gl.float16, q[0].shape, q[0].layout),
        q[1]._reinterpret(gl.float16, q[1].shape, q[1].layout),
    )
    halves[0].store(main)
    if S.tail:
        halves[1].store(tail)
    fence_async_shared()
    gl.thread_barrier()
    return halves, gl.convert_layout(factor, layouts.by_row(S.keys), assert_trivial=True)


@gluon.jit
def consume(
    band: gl.constexpr,
    tensors: gl.tuple,
    head_strides: gl.tuple,
    scoring: gl.tuple,
    work: gl.tuple,
    shared: gl.tuple,
    T: gl.constexpr,
    S: gl.constexpr,
) -> None:
    queries, keys, values, ticket = shared
    q_buffers, q_full, q_empty = queries
    dtype: gl.constexpr = values[0][0].dtype
    by_row: gl.constexpr = layouts.by_row(S.keys)
    columns = gl.arange(0, S.keys, gl.SliceLayout(0, layouts.product(S.keys)))
    if band == S.rows // BAND - 1:
        _pass_turn(band, S)
    tick, turn = 0, 0
    mbarrier.wait(q_full, turn)
    index = gl.max(ticket.load(layouts.everywhere()), 0)
    while index >= 0:
        item, kv_head = read_item(work[0], index // S.kv_heads), (index % S.kv_heads).to(gl.int64)
        _, start, stop = key_range(item, scoring, S)
        view, factor = view_of(item, item[4] + band * BAND + gl.arange(0, BAND, by_row), kv_head, stop, scoring, S)
        q = q_buffers[0].index(band), q_buffers[1].index(band)
        if q[0].dtype != keys[0][0].dtype:
            q, restore = _convert_queries(q, S)
            factor *= restore
        peak, total = gl.full([BAND], float("-inf"), gl.float32, by_row), gl.full([BAND], 0, gl.float32, by_row)

        _await(keys, tick, S)
        scores = warpgroup_mma_wait(0, (_start_scores(q, keys, tick, S),))
        _release(keys, tick, S)
        weights, decay, peak, total = weigh(scores, peak, total, start, columns, None, view, factor, scoring, S)
        weights = weights.to(dtype)
        sums = _zero_sums(S)

        for first in range(start + S.keys, stop, S.keys):
            _await(keys, tick + 1, S)
            _await_turn(band)
            pending_scores = _start_scores(q, keys, tick + 1, S)
            _await(values, tick, S)
            pending_sums = _start_sums(weights, values, tick, sums, S)
            _pass_turn(band, S)
            scores = warpgroup_mma_wait(2 if S.tail else 1, (pending_scores,))
            _release(keys, tick + 1, S)
            exponentials, decay, peak, total = weigh(
                scores, peak, total, first, columns, None, view, factor, scoring, S
            )
            sums = _end_sums(pending_sums, S)
            _release(values, tick, S)
            weights = exponentials.to(dtype)
            sums = _rescale(sums, decay, S)
            tick += 1

        mbarrier.arrive(q_empty)
        _await(values, tick, S)
        sums = _end_sums(_start_sums(weights, values, tick, sums, S), S)
        _release(values, tick, S)
        results = tensors[3], T.out_token, head_strides[3] * T.head_step, tensors[5], tensors[6], scoring[2]
        finish(sums, peak, total, band, item, kv_head, work, results, S)

        tick, turn = tick + 1, turn ^ 1
        mbarrier.wait(q_full, turn)
        index = gl.max(ticket.load(layouts.everywhere()), 0)
    if band == 0:
        _await_turn(band)  # leaves no barrier half full
