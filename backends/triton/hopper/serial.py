"""Three or four consumers, for narrow heads, whose softmax takes longer than their products.

Each finishes one tile before it starts the next, and so needs fewer registers. The others fill its waits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnlib.backends.triton.hopper import layouts
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.hopper.output import across, finish
from attnlib.backends.triton.hopper.pipeline import stage_of
from attnlib.backends.triton.hopper.steps import (
    add_pv,
    await_tile,
    lane_sums,
    next_work,
    queries_of,
    release_tile,
    rescale,
    scores_of,
    softmax,
    zero_acc,
)
from attnlib.backends.triton.mask import key_range, last_key, position_of
from attnlib.backends.triton.schedule import read_item, row_end
from attnlib.backends.triton.softmax import row_state


@gluon.jit
def _own_stop(first_row: gl.tensor, item: gl.tuple, keys: gl.tuple, args: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """The end of the keys that one consumer's rows see. It takes no query masks."""
    stop = last_key(position_of(first_row + WARPGROUP_M - 1, item, CFG), args.window_right, keys.stop) + 1
    return gl.where(first_row < row_end(item, CFG), stop, 0)


@gluon.jit
def consume(
    warpgroup: gl.constexpr, args: gl.tuple, pipeline: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr
) -> None:
    rows = warpgroup * WARPGROUP_M + gl.arange(0, WARPGROUP_M, layouts.by_row(CFG.block_n))
    step, q_step, k, v = 0, 0, pipeline.k, pipeline.v  # steps count tiles of keys, and q_steps items
    work_index = next_work(pipeline, q_step, CFG)
    while work_index >= 0:
        item, q = read_item(args, work_index, CFG), queries_of(pipeline, q_step, warpgroup, CFG)
        keys, state = key_range(item, args, CFG), row_state(item, item.first_row + rows, 1.0, args, CFG)
        acc, row_max = zero_acc(CFG), gl.full([WARPGROUP_M], float("-inf"), gl.float32, layouts.by_row(CFG.block_n))
        row_sums = lane_sums(gl.full([WARPGROUP_M, CFG.block_n], 0, gl.float32, layouts.product(CFG.block_n)))
        end_step = step + gl.maximum(gl.cdiv(keys.stop - keys.start, CFG.block_n), 1)  # an item always gets a tile
        own_stop = _own_stop(item.first_row + warpgroup * WARPGROUP_M, item, keys, args, CFG)
        for first in range(keys.start, own_stop, CFG.block_n):
            p, alpha, row_max, sums = softmax(scores_of(q, k, step, CFG), row_max, first, state, keys, args, CFG)
            acc, row_sums = [rescale(part, alpha) for part in acc], row_sums * across(alpha, sums) + sums
            acc = add_pv(p.to(v.main.dtype), v, step, acc, CFG)
            step += 1
        mbarrier.arrive(pipeline.q.empty.index(stage_of(q_step, CFG.q_stages)))
        for unseen in range(step, end_step):
            await_tile(k, unseen, True, CFG)
            release_tile(k, unseen, True, CFG)
            await_tile(v, unseen, True, CFG)
            release_tile(v, unseen, True, CFG)
        finish(acc, row_max, row_sums, rows, warpgroup, work_index, args, STRIDES, CFG)
        step, q_step = end_step, q_step + 1
        work_index = next_work(pipeline, q_step, CFG)
