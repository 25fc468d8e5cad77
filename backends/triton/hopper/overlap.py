"""Two consumers, each of which finds a tile's softmax while the tile before it is multiplied by its values.

Since they share the tensor cores, one's softmax also comes to overlap the other's products. Making them take turns at
a barrier, as FlashAttention-3 does, is about 1% slower.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from attnlib.backends.triton.hopper import layouts, ptx
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.hopper.output import across, finish
from attnlib.backends.triton.hopper.pipeline import stage_of
from attnlib.backends.triton.hopper.steps import (
    add_pv,
    await_tile,
    convert_queries,
    finish_pv,
    lane_sums,
    next_work,
    queries_of,
    release_tile,
    rescale,
    scores_of,
    softmax,
    start_pv,
    start_qk,
    zero_acc,
)
from attnlib.backends.triton.mask import key_range
from attnlib.backends.triton.schedule import read_item
from attnlib.backends.triton.softmax import row_state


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
    args: gl.tuple,
    pipeline: gl.tuple,
    CFG: gl.constexpr,
) -> gl.tuple:
    """Add the previous tile's `p @ v` to `acc`, and meanwhile find the softmax of the tile that starts at `first`."""
    k, v, v_step = pipeline.k, pipeline.v, step - 1
    await_tile(k, step, True, CFG)
    pending_scores = start_qk(q, k, step, CFG)
    await_tile(v, v_step, has_values, CFG)
    pending_acc = start_pv(p, v, v_step, acc, CFG)
    scores = warpgroup_mma_wait(len(acc), (pending_scores,))
    release_tile(k, step, True, CFG)
    next_p, alpha, row_max, sums = softmax(scores, row_max, first, state, keys, args, CFG)
    if CFG.overlap_pv:
        ptx.complete(sums)
    acc = finish_pv(pending_acc, CFG)
    release_tile(v, v_step, has_values, CFG)
    p = next_p.to(p.dtype)
    return ptx.pin(p) if CFG.overlap_pv else p, acc, alpha, row_max, sums


@gluon.jit
def consume(
    warpgroup: gl.constexpr, args: gl.tuple, pipeline: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr
) -> None:
    """With room for the next item's queries, an item's last values are multiplied in the first step of the next.

    That keeps the tensor cores busy between items. The very first step then has no values: its product reads whatever
    is in the buffer, and is dropped.
    """
    rows = warpgroup * WARPGROUP_M + gl.arange(0, WARPGROUP_M, layouts.by_row(CFG.block_n))
    row_max = gl.full([WARPGROUP_M], float("-inf"), gl.float32, layouts.by_row(CFG.block_n))
    p = gl.full([WARPGROUP_M, CFG.block_n], 0, pipeline.v.main.dtype, layouts.product(CFG.block_n))
    acc, row_sums = zero_acc(CFG), lane_sums(p.to(gl.float32))
    step, q_step, previous = 0, 0, -1  # steps count tiles of keys, and q_steps items
    work_index = next_work(pipeline, q_step, CFG)
    while work_index >= 0:
        item, q, q_scale = read_item(args, work_index, CFG), queries_of(pipeline, q_step, warpgroup, CFG), 1.0
        if pipeline.q.main.dtype != pipeline.k.main.dtype:
            q_scale = convert_queries(q, CFG)
        keys, state = key_range(item, args, CFG), row_state(item, item.first_row + rows, q_scale, args, CFG)
        if CFG.chained:
            p, acc, alpha, first_max, sums = _step(
                q, p, acc, None, keys.start, step, previous >= 0, state, keys, args, pipeline, CFG
            )
            if previous >= 0:
                finish(acc, row_max, row_sums, rows, warpgroup, previous, args, STRIDES, CFG)
        else:
            scores = scores_of(q, pipeline.k, step, CFG)
            first_p, alpha, first_max, sums = softmax(scores, None, keys.start, state, keys, args, CFG)
            p = first_p.to(p.dtype)
        acc, row_max, row_sums = zero_acc(CFG), first_max, sums

        for first in range(keys.start + CFG.block_n, keys.stop, CFG.block_n):
            step += 1
            p, acc, alpha, row_max, sums = _step(
                q, p, acc, row_max, first, step, True, state, keys, args, pipeline, CFG
            )
            acc, row_sums = [rescale(part, alpha) for part in acc], row_sums * across(alpha, sums) + sums

        mbarrier.arrive(pipeline.q.empty.index(stage_of(q_step, CFG.q_stages)))
        if not CFG.chained:
            acc = add_pv(p, pipeline.v, step, acc, CFG)
            finish(acc, row_max, row_sums, rows, warpgroup, work_index, args, STRIDES, CFG)
        step, q_step, previous = step + 1, q_step + 1, work_index
        work_index = next_work(pipeline, q_step, CFG)
    if CFG.chained and previous >= 0:
        acc = add_pv(p, pipeline.v, step - 1, acc, CFG)
        finish(acc, row_max, row_sums, rows, warpgroup, previous, args, STRIDES, CFG)
