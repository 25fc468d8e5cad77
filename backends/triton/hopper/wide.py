"""The kernel for wide heads on Hopper: latent, sparse or plain, with values of up to 512 channels.

64 rows of such an accumulator fill two warpgroups, so each takes half of the channels. The leader also finds the
scores and their softmax, and hands the weights to the follower in shared memory. A third warpgroup copies. A latent
tile is copied once, and serves as the values too.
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
from attnlib.backends.triton.hopper.softmax import softmax_step
from attnlib.backends.triton.hopper.steps import rescale
from attnlib.backends.triton.mask import choice_of, chosen_keys, key_range
from attnlib.backends.triton.output import normalise, split_vectors
from attnlib.backends.triton.schedule import locate_rows, read_item
from attnlib.backends.triton.softmax import row_state

_TAIL = gl.constexpr(64)  # any tail is padded to this, so that every part is copied in one layout
_LEADER, _FOLLOWER = gl.constexpr(0), gl.constexpr(1)  # they take turns with `weights` and `rows`


class Shared(NamedTuple):
    """In a ring, each stage is two buffers with barriers of their own: a half of the main channels each.

    The tail goes with the first half. So a half is refilled as soon as its warpgroup has used it, and the scores start
    before the second half has come.
    """

    q: Ring
    k: Ring
    v: Ring  # `k` again, where it is latent
    chosen: gl.shared_memory_descriptor  # each stage's keys, where they are chosen
    weights: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor  # the step's `alpha`; at the end, the row maximum and the row sum


@gluon.jit
def _ring(
    stages: gl.constexpr, tail: gl.constexpr, arrivals: gl.constexpr, dtype: gl.constexpr, CFG: gl.constexpr
) -> Ring:
    main = buffers(2 * stages, 64, CFG.main // 2, dtype)
    full, empty = barriers(2 * stages, arrivals), barriers(2 * stages, 1)
    return Ring(main, buffers(stages, 64, _TAIL, dtype) if tail else main, full, empty)


@gluon.jit
def _load(
    buffer: gl.shared_memory_descriptor, vectors: gl.tensor, valid: gl.tensor, first: gl.constexpr, size: gl.constexpr
) -> None:
    """What is not valid becomes 0: it may hold NaN."""
    dims = first + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layouts.by_line()))[None, :]
    pointers = gl.max_contiguous(gl.multiple_of(vectors[:, None] + dims, [1, 16]), [1, 8])
    async_load(buffer, pointers, gl.max_constancy(valid[:, None] & (dims < size), [1, 8]))


@gluon.jit
def _copy(
    ring: gl.tuple, step: gl.tensor, stages: gl.constexpr, vectors: gl.tensor, valid: gl.tensor, size: gl.constexpr
) -> None:
    """Copy 64 vectors of `size` elements."""
    stage = stage_of(step, stages)
    width: gl.constexpr = ring.main.shape[2]
    for half in gl.static_range(2):
        mbarrier.wait(ring.empty.index(2 * stage + half), phase_of(step, stages) ^ 1)
        _load(ring.main.index(2 * stage + half), vectors, valid, half * width, size)
        if half == 0 and size > 2 * width:
            _load(ring.tail.index(stage), vectors, valid, 2 * width, size)
        async_copy.mbarrier_arrive(ring.full.index(2 * stage + half), increment_count=False)


@gluon.jit
def _keys_at(places: gl.tensor, keys: gl.tuple, choice: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """-1 where no row sees one."""
    if CFG.chosen_keys:
        found = chosen_keys(choice, places, keys.stop, CFG)
    else:
        found = gl.where((places >= keys.low) & (places < keys.stop), places, -1)
    return found


@gluon.jit
def _pages_of(key: gl.tensor, item: gl.tuple, args: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """Packed keys are pages of one token."""
    if CFG.page_size:
        page = gl.load(args.page_table + item.key_start + key.to(gl.uint32) // CFG.page_size, key >= 0, 0)
    else:
        page = item.key_start + key
    return page


@gluon.jit
def _produce(args: gl.tuple, shared: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    """A load returns only after the copies before it, so pages are looked up one tile ahead, and choices two."""
    item, lines = read_item(args, gl.program_id(0), CFG), gl.arange(0, 64, gl.SliceLayout(1, layouts.by_line()))
    keys = key_range(item, args, CFG)
    choice = choice_of(item, args, STRIDES, CFG) if CFG.chosen_keys else 0
    key, next_key = (
        _keys_at(keys.start + lines, keys, choice, CFG),
        _keys_at(keys.start + 64 + lines, keys, choice, CFG),
    )
    page = _pages_of(key, item, args, CFG)
    tokens, heads, valid_rows = locate_rows(item.first_row + lines, item, CFG)
    queries = args.q + tokens * STRIDES.q_token + heads * args.q_head_stride * STRIDES.head_step
    _copy(shared.q, 0, 1, queries, valid_rows, CFG.head_dim)
    k = args.k + item.kv_head * args.k_head_stride * STRIDES.head_step
    v = args.v + item.kv_head * args.v_head_stride * STRIDES.head_step
    for first in range(keys.start, keys.stop, 64):
        next_page, later_key = _pages_of(next_key, item, args, CFG), _keys_at(first + 128 + lines, keys, choice, CFG)
        step, wide_page = (first - keys.start) // 64, page.to(gl.int64)
        within = (key.to(gl.uint32) % CFG.page_size).to(gl.int64) if CFG.page_size else 0
        vectors = k + wide_page * STRIDES.k_page + within * STRIDES.k_token
        _copy(shared.k, step, CFG.stages, vectors, key >= 0, CFG.head_dim)
        if CFG.chosen_keys:
            stage = stage_of(step, CFG.stages)
            shared.chosen.index(stage).store(key)
            barrier()
            for half in gl.static_range(2):
                mbarrier.arrive(shared.k.full.index(2 * stage + half))
        if not CFG.latent:
            vectors = v + wide_page * STRIDES.v_page + within * STRIDES.v_token
            _copy(shared.v, step, CFG.stages, vectors, key >= 0, CFG.v_dim)
        key, next_key, page = next_key, later_key, next_page
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _start_qk(shared: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    q, k, stage = shared.q, shared.k, stage_of(step, CFG.stages)
    scores = gl.full([64, 64], 0, gl.float32, layouts.product(64))
    for half in gl.static_range(2):
        mbarrier.wait(k.full.index(2 * stage + half), phase_of(step, CFG.stages))
        keys = k.main.index(2 * stage + half).permute((1, 0))
        scores = warpgroup_mma(q.main.index(half), keys, scores, use_acc=half > 0, is_async=True)
        if half == 0 and CFG.tail:
            scores = warpgroup_mma(q.tail.index(0), k.tail.index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _add_values(
    acc: gl.tensor, alpha: gl.tensor, p: gl.tensor, half: gl.constexpr, v: gl.tuple, step: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    acc, mine = rescale(acc, alpha), 2 * stage_of(step, CFG.stages) + half
    mbarrier.wait(v.full.index(mine), phase_of(step, CFG.stages))
    acc = warpgroup_mma_wait(0, (warpgroup_mma(p, v.main.index(mine), acc, is_async=True),))
    barrier()
    mbarrier.arrive(v.empty.index(mine))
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
def _lead(args: gl.tuple, shared: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    item, rows = read_item(args, gl.program_id(0), CFG), gl.arange(0, 64, layouts.by_row(64))
    keys, state = key_range(item, args, CFG), row_state(item, item.first_row + rows, 1.0, args, CFG)
    columns = gl.arange(0, 64, gl.SliceLayout(0, layouts.product(64)))
    row_max = gl.full([64], float("-inf"), gl.float32, layouts.by_row(64))
    row_sum, acc = gl.zeros_like(row_max), gl.full([64, CFG.main // 2], 0, gl.float32, layouts.product(CFG.main // 2))
    for half in gl.static_range(2):
        mbarrier.wait(shared.q.full.index(half), 0)
    step = 0
    for place in range(keys.start, keys.stop, 64):
        pending, first, offsets, stage = _start_qk(shared, step, CFG), place, columns, stage_of(step, CFG.stages)
        if CFG.chosen_keys:
            first, offsets = place * 0, shared.chosen.index(stage).load(columns.type.layout)
        scores = warpgroup_mma_wait(0, (pending,))
        if not CFG.latent:
            barrier()
            for half in gl.static_range(2):
                mbarrier.arrive(shared.k.empty.index(2 * stage + half))
        p, alpha, row_max = softmax_step(scores, row_max, first, offsets, state, keys, args, CFG)
        weights = p.to(args.q.dtype.element_ty)
        ptx.await_turn(_LEADER)
        shared.weights.index(0).store(weights)
        shared.rows.index(0).store(alpha)
        fence_async_shared()
        ptx.give_turn(_FOLLOWER)
        row_sum = row_sum * alpha + gl.sum(p, 1)
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
        acc = _add_values(acc, alpha, operand, 0, shared.v, step, CFG)
        step += 1  # noqa: SIM113
    ptx.await_turn(_LEADER)
    shared.rows.index(0).store(row_max)
    shared.rows.index(1).store(row_sum)
    ptx.give_turn(_FOLLOWER)
    _finish(acc, row_max, row_sum, 0, args, STRIDES, CFG)


@gluon.jit
def _follow(args: gl.tuple, shared: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    keys, step = key_range(read_item(args, gl.program_id(0), CFG), args, CFG), 0
    acc = gl.full([64, CFG.main // 2], 0, gl.float32, layouts.product(CFG.main // 2))
    ptx.give_turn(_LEADER)
    for _ in range(keys.start, keys.stop, 64):
        ptx.await_turn(_FOLLOWER)
        alpha = shared.rows.index(0).load(layouts.by_row(64))
        acc = _add_values(acc, alpha, shared.weights.index(0), 1, shared.v, step, CFG)
        ptx.give_turn(_LEADER)
        step += 1  # noqa: SIM113
    ptx.await_turn(_FOLLOWER)
    row_max, row_sum = shared.rows.index(0).load(layouts.by_row(64)), shared.rows.index(1).load(layouts.by_row(64))
    _finish(acc, row_max, row_sum, 1, args, STRIDES, CFG)


@gluon.jit
def attend(args: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    """One program per item and KV head. It takes what the portable kernel takes, aligned to 8 elements."""
    if CFG.use_pdl:
        ptx.await_previous_launch()
        ptx.allow_next_launch()  # the merge reads the items at once, so they must have been written
    if gl.program_id(0) // CFG.kv_heads >= gl.load(args.queue):
        return
    dtype: gl.constexpr = args.q.dtype.element_ty
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    # Each thread arrives for its own copies, and one more for the chosen keys.
    k = _ring(CFG.stages, CFG.tail, 129 if CFG.chosen_keys else 128, dtype, CFG)
    q, v = _ring(1, CFG.tail, 128, dtype, CFG), k if CFG.latent else _ring(CFG.stages, 0, 128, dtype, CFG)
    chosen = gl.allocate_shared_memory(gl.int32, [CFG.stages, 64], plain)
    rows = gl.allocate_shared_memory(gl.float32, [2, 64], plain)
    shared = Shared(q, k, v, chosen, buffers(1, 64, 64, dtype), rows)
    gl.warp_specialize(
        [
            (_lead, (args, shared, STRIDES, CFG)),
            (_follow, (args, shared, STRIDES, CFG)),
            (_produce, (args, shared, STRIDES, CFG)),
        ],
        [4, 4],
        [176, 88],  # registers for each thread
    )
