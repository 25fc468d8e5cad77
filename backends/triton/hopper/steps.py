"""The steps of a consumer: a warpgroup that owns 64 of a tile's rows. `overlap.py` and `serial.py` order them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnlib.backends.triton.compat import barrier, reinterpret
from attnlib.backends.triton.hopper import layouts, ptx
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.hopper.output import across
from attnlib.backends.triton.hopper.pipeline import phase_of, stage_of
from attnlib.backends.triton.hopper.softmax import softmax_step
from attnlib.backends.triton.softmax import as_float16


@gluon.jit
def await_tile(ring: gl.tuple, step: gl.tensor, pred: gl.tensor, CFG: gl.constexpr) -> None:
    mbarrier.wait(ring.full.index(stage_of(step, CFG.stages)), phase_of(step, CFG.stages), pred)


@gluon.jit
def release_tile(ring: gl.tuple, step: gl.tensor, pred: gl.tensor, CFG: gl.constexpr) -> None:
    empty = ring.empty.index(stage_of(step, CFG.stages))
    if not CFG.threads_release:
        mbarrier.arrive(empty, pred=pred)
    elif pred:  # this is Gluon's one arrival by every thread; a consumer has no copies for it to wait on
        async_copy.mbarrier_arrive(empty, increment_count=False)


@gluon.jit
def start_qk(q: gl.tuple, k: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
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
def zero_acc(CFG: gl.constexpr) -> gl.tuple:
    """The accumulator's main part and, if there is one, its tail."""
    main = gl.full([WARPGROUP_M, CFG.main], 0, gl.float32, layouts.product(CFG.main))
    return (main, gl.full([WARPGROUP_M, CFG.tail], 0, gl.float32, layouts.product(CFG.tail))) if CFG.v_tail else (main,)


@gluon.jit
def start_pv(p: gl.tensor, v: gl.tuple, step: gl.tensor, acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    pending = ()
    for part in gl.static_range(len(acc)):
        operand = gl.convert_layout(p, gl.DotOperandLayout(0, acc[part].type.layout, 2), assert_trivial=True)
        values = (v.tail if part else v.main).index(stage_of(step, CFG.stages))
        pending += (warpgroup_mma(operand, values, acc[part], is_async=True),)  # type: ignore[assignment]
    return pending


@gluon.jit
def finish_pv(pending: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    if CFG.v_tail:
        main, tail = warpgroup_mma_wait(0, pending)
        return main, tail
    else:  # noqa: RET505
        return (warpgroup_mma_wait(0, pending),)


@gluon.jit
def convert_queries(q: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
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
def rescale(acc: gl.tensor, alpha: gl.tensor) -> gl.tensor:
    return ptx.multiply_unless_one(acc, across(alpha, acc))


@gluon.jit
def lane_sums(p: gl.tensor) -> gl.tensor:
    """`[rows, 4]`: what each of a row's four lanes holds of its sum. The lanes are added up once, at the end."""
    return gl.sum(gl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def next_work(pipeline: gl.tuple, q_step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    stage = stage_of(q_step, CFG.q_stages)
    mbarrier.wait(pipeline.q.full.index(stage), phase_of(q_step, CFG.q_stages))
    return gl.max(pipeline.work_index.index(stage).load(layouts.everywhere()), 0)


@gluon.jit
def queries_of(pipeline: gl.tuple, q_step: gl.tensor, warpgroup: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    buffer = stage_of(q_step, CFG.q_stages) * (CFG.block_m // WARPGROUP_M) + warpgroup
    return pipeline.q.main.index(buffer), pipeline.q.tail.index(buffer)


@gluon.jit
def softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    first: gl.tensor,
    state: gl.tuple,
    keys: gl.tuple,
    args: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    columns = gl.arange(0, CFG.block_n, gl.SliceLayout(0, layouts.product(CFG.block_n)))
    p, alpha, row_max = softmax_step(scores, row_max, first, columns, state, keys, args, CFG)
    sums = lane_sums(p)
    return p, alpha, row_max, ptx.pin(sums) if CFG.overlap_pv else sums


@gluon.jit
def add_pv(p: gl.tensor, v: gl.tuple, step: gl.tensor, acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    await_tile(v, step, True, CFG)
    acc = finish_pv(start_pv(p, v, step, acc, CFG), CFG)
    release_tile(v, step, True, CFG)
    return acc


@gluon.jit
def scores_of(q: gl.tuple, k: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    await_tile(k, step, True, CFG)
    scores = warpgroup_mma_wait(0, (start_qk(q, k, step, CFG),))
    release_tile(k, step, True, CFG)
    return scores
