"""The kernel for wide heads on Hopper: latent, sparse or plain, with values of up to 512 channels.

64 rows of such an accumulator fill two warpgroups, so each takes half of the channels. The leader also finds the
scores and their softmax, and hands the weights to the follower in shared memory. A third warpgroup copies. A latent
tile is copied once, and stays until both have used it as values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnlib.backends.triton.compat import async_load, barrier
from attnlib.backends.triton.hopper import layouts, ptx
from attnlib.backends.triton.hopper.output import across, cells
from attnlib.backends.triton.hopper.pipeline import Ring, barriers, buffers, phase_of, stage_of
from attnlib.backends.triton.mask import choice_of, chosen_keys, key_range
from attnlib.backends.triton.output import normalise, split_vectors
from attnlib.backends.triton.schedule import locate_rows, read_item
from attnlib.backends.triton.softmax import online_softmax_step, row_state

_TAIL = gl.constexpr(64)  # any tail is padded to this, so that every part is copied in one layout


class Shared(NamedTuple):
    """In a ring, each stage's main part is two buffers: one half of the channels each."""

    q: Ring
    k: Ring
    v: Ring  # `k` again, where it is latent
    weights: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor  # the step's `alpha`; at the end, the row maximum and the row sum
    handed: gl.shared_memory_descriptor
    taken: gl.shared_memory_descriptor


@gluon.jit
def _ring(
    stages: gl.constexpr, tail: gl.constexpr, users: gl.constexpr, dtype: gl.constexpr, CFG: gl.constexpr
) -> Ring:
    main = buffers(2 * stages, 64, CFG.main // 2, dtype)
    return Ring(
        main, buffers(stages, 64, _TAIL, dtype) if tail else main, barriers(stages, 128), barriers(stages, users)
    )


@gluon.jit
def _copy(
    ring: gl.tuple, step: gl.tensor, stages: gl.constexpr, vectors: gl.tensor, valid: gl.tensor, size: gl.constexpr
) -> None:
    """Copy 64 vectors of `size` elements. What is not valid becomes 0: it may hold NaN."""
    stage = stage_of(step, stages)
    half: gl.constexpr = ring.main.shape[2]
    mbarrier.wait(ring.empty.index(stage), phase_of(step, stages) ^ 1)
    for part in gl.static_range(3 if size > 2 * half else 2):
        buffer = ring.tail.index(stage) if part == 2 else ring.main.index(2 * stage + part)
        dims = part * half + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layouts.by_line()))[None, :]
        pointers = gl.max_contiguous(gl.multiple_of(vectors[:, None] + dims, [1, 16]), [1, 8])
        async_load(buffer, pointers, gl.max_constancy(valid[:, None] & (dims < size), [1, 8]))
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _produce(args: gl.tuple, shared: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    item, lines = read_item(args, gl.program_id(0), CFG), gl.arange(0, 64, gl.SliceLayout(1, layouts.by_line()))
    tokens, heads, valid_rows = locate_rows(item.first_row + lines, item, CFG)
    queries = args.q + tokens * STRIDES.q_token + heads * args.q_head_stride * STRIDES.head_step
    _copy(shared.q, 0, 1, queries, valid_rows, CFG.head_dim)
    k = args.k + item.kv_head * args.k_head_stride * STRIDES.head_step
    v = args.v + item.kv_head * args.v_head_stride * STRIDES.head_step
    keys = key_range(item, args, CFG)
    choice = choice_of(item, args, STRIDES, CFG) if CFG.chosen_keys else 0
    for first in range(keys.start, keys.stop, 64):
        step, key = (first - keys.start) // 64, first + lines
        if CFG.chosen_keys:
            key = chosen_keys(choice, key, keys.stop, CFG)
            valid = key >= 0
        else:
            valid = (key >= keys.low) & (key < keys.stop)
        if CFG.page_size:
            page = gl.load(args.page_table + item.key_start + key // CFG.page_size, valid, 0).to(gl.int64)
            within = (key % CFG.page_size).to(gl.int64)
        else:
            page, within = (item.key_start + key).to(gl.int64), 0
        _copy(shared.k, step, CFG.stages, k + page * STRIDES.k_page + within * STRIDES.k_token, valid, CFG.head_dim)
        if not CFG.latent:
            _copy(shared.v, step, CFG.stages, v + page * STRIDES.v_page + within * STRIDES.v_token, valid, CFG.v_dim)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _start_qk(shared: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    q, k, stage = shared.q, shared.k, stage_of(step, CFG.stages)
    mbarrier.wait(k.full.index(stage), phase_of(step, CFG.stages))
    scores = gl.full([64, 64], 0, gl.float32, layouts.product(64))
    for half in gl.static_range(2):
        keys = k.main.index(2 * stage + half).permute((1, 0))
        scores = warpgroup_mma(q.main.index(half), keys, scores, use_acc=half > 0, is_async=True)
    if CFG.tail:
        scores = warpgroup_mma(q.tail.index(0), k.tail.index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _add_values(
    acc: gl.tensor, alpha: gl.tensor, p: gl.tensor, half: gl.constexpr, v: gl.tuple, step: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    acc, stage = ptx.multiply_unless_one(acc, across(alpha, acc)), stage_of(step, CFG.stages)
    mbarrier.wait(v.full.index(stage), phase_of(step, CFG.stages))
    acc = warpgroup_mma_wait(0, (warpgroup_mma(p, v.main.index(2 * stage + half), acc, is_async=True),))
    barrier()
    mbarrier.arrive(v.empty.index(stage))
    return acc


@gluon.jit
def _finish(
    acc: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    half: gl.constexpr,
    args: gl.tuple,
    STRIDES: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Store one half of the channels. Another kernel merges splits."""
    item, rows = read_item(args, gl.program_id(0), CFG), gl.arange(0, 64, layouts.by_row(64))
    if item.splits > 1:
        mine, valid_rows = (
            split_vectors(item.split, rows, item, args, CFG),
            locate_rows(item.first_row + rows, item, CFG)[2],
        )
        pointers, valid = cells(mine, acc, half * acc.shape[1], CFG)
        gl.store(pointers, acc, valid & across(valid_rows, acc))
        if half == 0:
            gl.store(mine + CFG.v_dim, row_max)
            gl.store(mine + CFG.v_dim + 1, row_sum)
    else:
        outputs, factor, valid_rows = normalise(row_max, row_sum, item.first_row + rows, item, args, STRIDES, CFG)
        results, valid = cells(outputs, acc, half * acc.shape[1], CFG)
        gl.store(results, (acc * across(factor, acc)).to(outputs.dtype.element_ty), valid & across(valid_rows, acc))


@gluon.jit
def _hand_over(shared: gl.tuple) -> None:
    fence_async_shared()
    barrier()
    mbarrier.arrive(shared.handed.index(0))


@gluon.jit
def _lead(args: gl.tuple, shared: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    item, rows = read_item(args, gl.program_id(0), CFG), gl.arange(0, 64, layouts.by_row(64))
    keys, state = key_range(item, args, CFG), row_state(item, item.first_row + rows, 1.0, args, CFG)
    choice = choice_of(item, args, STRIDES, CFG) if CFG.chosen_keys else 0
    columns = gl.arange(0, 64, gl.SliceLayout(0, layouts.product(64)))
    row_max = gl.full([64], float("-inf"), gl.float32, layouts.by_row(64))
    row_sum, acc = gl.zeros_like(row_max), gl.full([64, CFG.main // 2], 0, gl.float32, layouts.product(CFG.main // 2))
    mbarrier.wait(shared.q.full.index(0), 0)
    step = 0
    for place in range(keys.start, keys.stop, 64):
        pending, first, offsets = _start_qk(shared, step, CFG), place, columns
        if CFG.chosen_keys:
            first, offsets = place * 0, chosen_keys(choice, place + columns, keys.stop, CFG)
        scores = warpgroup_mma_wait(0, (pending,))
        if not CFG.latent:
            barrier()
            mbarrier.arrive(shared.k.empty.index(stage_of(step, CFG.stages)))
        p, alpha, row_max = online_softmax_step(scores, row_max, first, offsets, None, state, keys, args, CFG)
        weights = p.to(args.q.dtype.element_ty)
        mbarrier.wait(shared.taken.index(0), phase_of(step, 1) ^ 1)
        shared.weights.index(0).store(weights)
        shared.rows.index(0).store(alpha)
        _hand_over(shared)
        row_sum = row_sum * alpha + gl.sum(p, 1)
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
        acc = _add_values(acc, alpha, operand, 0, shared.v, step, CFG)
        step += 1
    mbarrier.wait(shared.taken.index(0), phase_of(step, 1) ^ 1)
    shared.rows.index(0).store(row_max)
    shared.rows.index(1).store(row_sum)
    _hand_over(shared)
    _finish(acc, row_max, row_sum, 0, args, STRIDES, CFG)


@gluon.jit
def _follow(args: gl.tuple, shared: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    keys, step = key_range(read_item(args, gl.program_id(0), CFG), args, CFG), 0
    acc = gl.full([64, CFG.main // 2], 0, gl.float32, layouts.product(CFG.main // 2))
    for _ in range(keys.start, keys.stop, 64):
        mbarrier.wait(shared.handed.index(0), phase_of(step, 1))
        alpha = shared.rows.index(0).load(layouts.by_row(64))
        acc = _add_values(acc, alpha, shared.weights.index(0), 1, shared.v, step, CFG)
        mbarrier.arrive(shared.taken.index(0))
        step += 1
    mbarrier.wait(shared.handed.index(0), phase_of(step, 1))
    row_max, row_sum = shared.rows.index(0).load(layouts.by_row(64)), shared.rows.index(1).load(layouts.by_row(64))
    _finish(acc, row_max, row_sum, 1, args, STRIDES, CFG)


@gluon.jit
def attend(args: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    """One program per item and KV head. It takes what the portable kernel takes, aligned to 8 elements."""
    if CFG.use_pdl:
        ptx.allow_next_launch()
        ptx.await_previous_launch()
    if gl.program_id(0) // CFG.kv_heads >= gl.load(args.queue):
        return
    dtype: gl.constexpr = args.q.dtype.element_ty
    k = _ring(CFG.stages, CFG.tail, 2 if CFG.latent else 1, dtype, CFG)
    v = k if CFG.latent else _ring(CFG.stages, 0, 2, dtype, CFG)
    rows = gl.allocate_shared_memory(gl.float32, [2, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    q = _ring(1, CFG.tail, 1, dtype, CFG)
    shared = Shared(q, k, v, buffers(1, 64, 64, dtype), rows, barriers(1, 1), barriers(1, 1))
    gl.warp_specialize(
        [
            (_lead, (args, shared, STRIDES, CFG)),
            (_follow, (args, shared, STRIDES, CFG)),
            (_produce, (args, shared, STRIDES, CFG)),
        ],
        [4, 4],
        [176, 88],  # registers for each thread
    )
