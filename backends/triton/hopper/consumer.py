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
from attnlib.backends.triton.hopper import layouts
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.hopper.output import across, finish
from attnlib.backends.triton.mask import key_range
from attnlib.backends.triton.schedule import read_item
from attnlib.backends.triton.softmax import as_float16, online_softmax_step, row_state


@gluon.constexpr_function
def _named_barrier(action: str, warpgroup: int) -> str:
    """Barriers 12 and up, which Triton leaves free."""
    return f"bar.{action} {12 + warpgroup}, 256; mov.u32 $0, 0;"


@gluon.jit
def _await_turn(warpgroup: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_named_barrier("sync", warpgroup), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_turn(warpgroup: gl.constexpr, CFG: gl.constexpr) -> None:
    after: gl.constexpr = (warpgroup + 1) % (CFG.block_m // WARPGROUP_M)
    gl.inline_asm_elementwise(_named_barrier("arrive", after), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _await(ring: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> None:
    mbarrier.wait(ring.full.index(step % CFG.stages), step // CFG.stages & 1)


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> None:
    mbarrier.arrive(ring.empty.index(step % CFG.stages))


@gluon.jit
def _start_qk(q: gl.tuple, k: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    q_main, q_tail = q
    scores, stage = gl.full([WARPGROUP_M, CFG.block_n], 0, gl.float32, layouts.product(CFG.block_n)), step % CFG.stages
    scores = warpgroup_mma(q_main, k.main.index(stage).permute((1, 0)), scores, use_acc=False, is_async=True)
    if CFG.tail:
        scores = warpgroup_mma(q_tail, k.tail.index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _zero_acc(CFG: gl.constexpr) -> gl.tuple:
    """The accumulator's main part and, if there is one, its tail."""
    main = gl.full([WARPGROUP_M, CFG.main], 0, gl.float32, layouts.product(CFG.main))
    return (main, gl.full([WARPGROUP_M, CFG.tail], 0, gl.float32, layouts.product(CFG.tail))) if CFG.tail else (main,)


@gluon.jit
def _start_pv(p: gl.tensor, v: gl.tuple, step: gl.tensor, acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    pending = ()
    for part in gl.static_range(len(acc)):
        operand = gl.convert_layout(p, gl.DotOperandLayout(0, acc[part].type.layout, 2), assert_trivial=True)
        values = (v.tail if part else v.main).index(step % CFG.stages)
        pending += (warpgroup_mma(operand, values, acc[part], is_async=True),)  # type: ignore[assignment]
    return pending


@gluon.jit
def _finish_pv(pending: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    if CFG.tail:
        main, tail = warpgroup_mma_wait(0, pending)
        return main, tail
    else:  # noqa: RET505
        return (warpgroup_mma_wait(0, pending),)


@gluon.jit
def _convert_queries(q: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Rewrite a warpgroup's queries as float16, in place. Returns them, and the scale for their scores."""
    q_main, q_tail = q
    main, tail, q_scale = as_float16(q_main.load(layouts.product(16)), q_tail.load(layouts.product(16)))
    half_main, half_tail = [reinterpret(part, gl.float16, part.shape, part.layout) for part in q]
    half_main.store(main)
    if CFG.tail:
        half_tail.store(tail)
    fence_async_shared()
    barrier()
    return (half_main, half_tail), gl.convert_layout(q_scale, layouts.by_row(CFG.block_n), assert_trivial=True)


@gluon.jit
def _next_work(pipeline: gl.tuple, q_phase: gl.tensor) -> gl.tensor:
    mbarrier.wait(pipeline.q.full, q_phase)
    return gl.max(pipeline.work_index.load(layouts.everywhere()), 0)


@gluon.jit
def consume(
    warpgroup: gl.constexpr, args: gl.tuple, pipeline: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr
) -> None:
    k, v = pipeline.k, pipeline.v
    by_row: gl.constexpr = layouts.by_row(CFG.block_n)
    rows = warpgroup * WARPGROUP_M + gl.arange(0, WARPGROUP_M, by_row)
    columns = gl.arange(0, CFG.block_n, gl.SliceLayout(0, layouts.product(CFG.block_n)))
    if warpgroup == CFG.block_m // WARPGROUP_M - 1:
        _pass_turn(warpgroup, CFG)
    step, q_phase = 0, 0
    work_index = _next_work(pipeline, q_phase)
    while work_index >= 0:
        item = read_item(args, work_index, CFG)
        keys = key_range(item, args, CFG)
        q, q_scale = (pipeline.q.main.index(warpgroup), pipeline.q.tail.index(warpgroup)), 1.0
        if pipeline.q.main.dtype != k.main.dtype:
            q, q_scale = _convert_queries(q, CFG)
        state = row_state(item, item.first_row + rows, q_scale, args, CFG)
        row_max = gl.full([WARPGROUP_M], float("-inf"), gl.float32, by_row)
        row_sum = gl.full([WARPGROUP_M], 0, gl.float32, by_row)

        _await(k, step, CFG)
        scores = warpgroup_mma_wait(0, (_start_qk(q, k, step, CFG),))
        _release(k, step, CFG)
        p, alpha, row_max, row_sum = online_softmax_step(
            scores, row_max, row_sum, keys.start, columns, None, state, keys, args, CFG
        )
        p, acc = p.to(v.main.dtype), _zero_acc(CFG)

        for first in range(keys.start + CFG.block_n, keys.stop, CFG.block_n):
            _await(k, step + 1, CFG)
            _await_turn(warpgroup)
            pending_scores = _start_qk(q, k, step + 1, CFG)
            _await(v, step, CFG)
            pending_acc = _start_pv(p, v, step, acc, CFG)
            _pass_turn(warpgroup, CFG)
            scores = warpgroup_mma_wait(len(acc), (pending_scores,))
            _release(k, step + 1, CFG)
            next_p, alpha, row_max, row_sum = online_softmax_step(
                scores, row_max, row_sum, first, columns, None, state, keys, args, CFG
            )
            acc = _finish_pv(pending_acc, CFG)
            _release(v, step, CFG)
            p, acc = next_p.to(v.main.dtype), [part * across(alpha, part) for part in acc]
            step += 1

        mbarrier.arrive(pipeline.q.empty)
        _await(v, step, CFG)
        acc = _finish_pv(_start_pv(p, v, step, acc, CFG), CFG)
        _release(v, step, CFG)
        finish(acc, row_max, row_sum, rows, warpgroup, item, args, STRIDES, CFG)
        step, q_phase = step + 1, q_phase ^ 1
        work_index = _next_work(pipeline, q_phase)
    if warpgroup == 0:
        _await_turn(warpgroup)  # leaves no barrier half full
