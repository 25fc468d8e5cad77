"""The warpgroups that multiply. Each owns 64 of a tile's rows.

A tile's scores are computed while the one before it is multiplied by its values. The consumers take turns to start
their products, so that one's softmax overlaps the other's products: FlashAttention-3's ping-pong schedule.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnlib.backends.triton.compat import barrier, reinterpret
from attnlib.backends.triton.hopper import layouts, ptx
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.hopper.output import across, finish
from attnlib.backends.triton.hopper.pipeline import phase_of, stage_of
from attnlib.backends.triton.mask import key_range
from attnlib.backends.triton.schedule import read_item
from attnlib.backends.triton.softmax import as_float16, online_softmax_step, row_state


@gluon.jit
def _await(ring: gl.tuple, step: gl.tensor, pred: gl.tensor, CFG: gl.constexpr) -> None:
    mbarrier.wait(ring.full.index(stage_of(step, CFG.stages)), phase_of(step, CFG.stages), pred)


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor, pred: gl.tensor, CFG: gl.constexpr) -> None:
    mbarrier.arrive(ring.empty.index(stage_of(step, CFG.stages)), pred=pred)


@gluon.jit
def _start_qk(q: gl.tuple, k: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    q_main, q_tail = [reinterpret(part, k.main.dtype, part.shape, part.layout) for part in q]
    scores, stage = (
        gl.full([WARPGROUP_M, CFG.block_n], 0, gl.float32, layouts.product(CFG.block_n)),
        stage_of(step, CFG.stages),
    )
    scores = warpgroup_mma(q_main, k.main.index(stage).permute((1, 0)), scores, use_acc=False, is_async=True)
    if CFG.tail:
        scores = warpgroup_mma(q_tail, k.tail.index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _zero_acc(CFG: gl.constexpr) -> gl.tuple:
    """The accumulator's main part and, if there is one, its tail."""
    main = gl.full([WARPGROUP_M, CFG.main], 0, gl.float32, layouts.product(CFG.main))
    return (main, gl.full([WARPGROUP_M, CFG.tail], 0, gl.float32, layouts.product(CFG.tail))) if CFG.v_tail else (main,)


@gluon.jit
def _start_pv(p: gl.tensor, v: gl.tuple, step: gl.tensor, acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    pending = ()
    for part in gl.static_range(len(acc)):
        operand = gl.convert_layout(p, gl.DotOperandLayout(0, acc[part].type.layout, 2), assert_trivial=True)
        values = (v.tail if part else v.main).index(stage_of(step, CFG.stages))
        pending += (warpgroup_mma(operand, values, acc[part], is_async=True),)  # type: ignore[assignment]
    return pending


@gluon.jit
def _finish_pv(pending: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    if CFG.v_tail:
        main, tail = warpgroup_mma_wait(0, pending)
        return main, tail
    else:  # noqa: RET505
        return (warpgroup_mma_wait(0, pending),)


@gluon.jit
def _convert_queries(q: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """Rewrite a warpgroup's queries as float16, in place. Returns the scale for their scores."""
    q_main, q_tail = q
    main, tail, q_scale = as_float16(q_main.load(layouts.product(16)), q_tail.load(layouts.product(16)))
    half_main, half_tail = [reinterpret(part, gl.float16, part.shape, part.layout) for part in q]
    half_main.store(main)
    if CFG.tail:
        half_tail.store(tail)
    fence_async_shared()
    barrier()
    return gl.convert_layout(q_scale, layouts.by_row(CFG.block_n), assert_trivial=True)


@gluon.jit
def _rescale(acc: gl.tensor, alpha: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    if CFG.rescale_threshold:
        acc = ptx.multiply_unless_one(acc, across(alpha, acc))
    else:
        acc *= across(alpha, acc)
    return acc


@gluon.jit
def _lane_sums(p: gl.tensor) -> gl.tensor:
    """`[rows, 4]`: what each of a row's four lanes holds of its sum. The lanes are added up once, at the end."""
    return gl.sum(gl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def _next_work(pipeline: gl.tuple, q_step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    stage = stage_of(q_step, CFG.q_stages)
    mbarrier.wait(pipeline.q.full.index(stage), phase_of(q_step, CFG.q_stages))
    return gl.max(pipeline.work_index.index(stage).load(layouts.everywhere()), 0)


@gluon.jit
def _queries(pipeline: gl.tuple, q_step: gl.tensor, warpgroup: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    buffer = stage_of(q_step, CFG.q_stages) * (CFG.block_m // WARPGROUP_M) + warpgroup
    return pipeline.q.main.index(buffer), pipeline.q.tail.index(buffer)


@gluon.jit
def _step(
    q: gl.tuple,
    p: gl.tensor,
    acc: gl.tuple,
    row_max: gl.tensor,
    first: gl.tensor,
    step: gl.tensor,
    has_values: gl.tensor,
    state: gl.tuple,
    keys: gl.tuple,
    warpgroup: gl.constexpr,
    args: gl.tuple,
    pipeline: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    """Add the previous tile's `p @ v` to `acc`, and meanwhile find the softmax of the tile that starts at `first`."""
    k, v, v_step = pipeline.k, pipeline.v, step - 1
    _await(k, step, True, CFG)
    ptx.await_turn(warpgroup)
    pending_scores = _start_qk(q, k, step, CFG)
    _await(v, v_step, has_values, CFG)
    pending_acc = _start_pv(p, v, v_step, acc, CFG)
    ptx.give_turn((warpgroup + 1) % (CFG.block_m // WARPGROUP_M))
    scores = warpgroup_mma_wait(len(acc), (pending_scores,))
    _release(k, step, True, CFG)
    next_p, alpha, row_max, sums = _softmax(scores, row_max, first, state, keys, args, CFG)
    if CFG.overlap_pv:
        ptx.complete(sums)
    acc = _finish_pv(pending_acc, CFG)
    _release(v, v_step, has_values, CFG)
    p = next_p.to(p.dtype)
    return ptx.pin(p) if CFG.overlap_pv else p, acc, alpha, row_max, sums


@gluon.jit
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    first: gl.tensor,
    state: gl.tuple,
    keys: gl.tuple,
    args: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    columns = gl.arange(0, CFG.block_n, gl.SliceLayout(0, layouts.product(CFG.block_n)))
    p, alpha, row_max = online_softmax_step(scores, row_max, first, columns, None, state, keys, args, CFG)
    sums = _lane_sums(p)
    return p, alpha, row_max, ptx.pin(sums) if CFG.overlap_pv else sums


@gluon.jit
def _last_pv(p: gl.tensor, v: gl.tuple, step: gl.tensor, acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    _await(v, step, True, CFG)
    acc = _finish_pv(_start_pv(p, v, step, acc, CFG), CFG)
    _release(v, step, True, CFG)
    return acc


@gluon.jit
def consume(
    warpgroup: gl.constexpr, args: gl.tuple, pipeline: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr
) -> None:
    """With room for the next item's queries, an item's last values are multiplied in the first step of the next.

    That keeps the tensor cores busy between items. The very first step then has no values: its product reads whatever
    is in the buffer, and is dropped.
    """
    chained: gl.constexpr = CFG.q_stages > 1
    rows = warpgroup * WARPGROUP_M + gl.arange(0, WARPGROUP_M, layouts.by_row(CFG.block_n))
    no_max = gl.full([WARPGROUP_M], float("-inf"), gl.float32, layouts.by_row(CFG.block_n))
    p = gl.full([WARPGROUP_M, CFG.block_n], 0, pipeline.v.main.dtype, layouts.product(CFG.block_n))
    acc, row_max, row_sums = _zero_acc(CFG), no_max, _lane_sums(p.to(gl.float32))
    if warpgroup == CFG.block_m // WARPGROUP_M - 1:
        ptx.give_turn(0)
    step, q_step, previous = 0, 0, -1  # steps count tiles of keys, and q_steps items
    work_index = _next_work(pipeline, q_step, CFG)
    while work_index >= 0:
        item, q, q_scale = read_item(args, work_index, CFG), _queries(pipeline, q_step, warpgroup, CFG), 1.0
        if pipeline.q.main.dtype != pipeline.k.main.dtype:
            q_scale = _convert_queries(q, CFG)
        keys, state = key_range(item, args, CFG), row_state(item, item.first_row + rows, q_scale, args, CFG)
        if chained:
            p, acc, alpha, first_max, sums = _step(
                q, p, acc, no_max, keys.start, step, previous >= 0, state, keys, warpgroup, args, pipeline, CFG
            )
            if previous >= 0:
                finish(acc, row_max, row_sums, rows, warpgroup, previous, args, STRIDES, CFG)
        else:
            _await(pipeline.k, step, True, CFG)
            scores = warpgroup_mma_wait(0, (_start_qk(q, pipeline.k, step, CFG),))
            _release(pipeline.k, step, True, CFG)
            first_p, alpha, first_max, sums = _softmax(scores, no_max, keys.start, state, keys, args, CFG)
            p = first_p.to(p.dtype)
        acc, row_max, row_sums = _zero_acc(CFG), first_max, sums

        for first in range(keys.start + CFG.block_n, keys.stop, CFG.block_n):
            step += 1
            p, acc, alpha, row_max, sums = _step(
                q, p, acc, row_max, first, step, True, state, keys, warpgroup, args, pipeline, CFG
            )
            acc, row_sums = [_rescale(part, alpha, CFG) for part in acc], row_sums * across(alpha, sums) + sums

        mbarrier.arrive(pipeline.q.empty.index(stage_of(q_step, CFG.q_stages)))
        if not chained:
            acc = _last_pv(p, pipeline.v, step, acc, CFG)
            finish(acc, row_max, row_sums, rows, warpgroup, work_index, args, STRIDES, CFG)
        step, q_step, previous = step + 1, q_step + 1, work_index
        work_index = _next_work(pipeline, q_step, CFG)
    if chained and previous >= 0:
        acc = _last_pv(p, pipeline.v, step - 1, acc, CFG)
        finish(acc, row_max, row_sums, rows, warpgroup, previous, args, STRIDES, CFG)
    if warpgroup == 0:
        ptx.await_turn(warpgroup)  # leaves no barrier half full
