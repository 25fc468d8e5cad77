"""The epilogue of the attention kernel: normalising rows, and merging the splits of a tile."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnlib.backends.triton.numerics import LN_2, LOG2_E, zero_if_neg_inf
from attnlib.backends.triton.schedule import locate_rows, read_item, row_end

_PIECE, _SPLITS_AT_ONCE = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def store_rows(
    vectors: tl.tensor,
    acc: tl.tuple,
    main: tl.constexpr,
    tail: tl.constexpr,
    factor: tl.tensor,
    valid: tl.tensor,
    v_dim: tl.constexpr,
) -> None:
    for part in tl.static_range(2 if tail else 1):
        dims = (main + tl.arange(0, tail) if part else tl.arange(0, main))[None, :]
        tl.store(vectors[:, None] + dims, acc[part] * factor[:, None], valid[:, None] & (dims < v_dim))


@triton.jit
def normalise(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rows: tl.tensor,
    item: tl.tuple,
    args: tl.tuple,
    STRIDES: tl.constexpr,
    CFG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Write the LSE of `rows`. Returns where their outputs go, the factor for their accumulator, and which exist."""
    tokens, heads, valid = locate_rows(rows, item, CFG)
    factor = 1.0
    if args.sinks is not None:
        sink = tl.load(args.sinks + heads) * LOG2_E
        new_max = zero_if_neg_inf(tl.maximum(row_max, sink))
        factor = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * factor + tl.exp2(sink - new_max)
    if args.kv_scales is not None:
        v_scales = args.kv_scales + CFG.kv_heads * CFG.kv_heads_per_cta
        factor *= tl.load(v_scales + heads // (CFG.group // CFG.kv_heads_per_cta))
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    if args.lse is not None:
        lse = tl.where(row_sum == 0, float("-inf"), (row_max + tl.log2(divisor)) * LN_2)
        tl.store(args.lse + tokens * (CFG.kv_heads * CFG.group) + heads, lse, valid)
    outputs = args.out + tokens * STRIDES.out_token + heads * (args.out_head_stride * STRIDES.head_step)
    return outputs, factor / divisor, valid


@triton.jit
def split_vectors(split: tl.tensor, rows: tl.tensor, item: tl.tuple, args: tl.tuple, CFG: tl.constexpr) -> tl.tensor:
    """Where one split of the item's tile keeps `rows`, counted from the tile's first, in the split workspace."""
    tile = (item.slot + split).to(tl.int64) * CFG.kv_heads + item.kv_head
    return args.split_workspace + tile * (CFG.block_m * (CFG.v_dim + 4)) + rows * (CFG.v_dim + 4)


@triton.jit
def finish_split(
    acc: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    item: tl.tuple,
    args: tl.tuple,
    STRIDES: tl.constexpr,
    CFG: tl.constexpr,
) -> None:
    """Store one split's accumulator. Unless heads are wide, the same launch merges the splits."""
    row_count = tl.minimum(row_end(item, CFG) - item.first_row, CFG.block_m)
    rows = tl.arange(0, CFG.block_m)
    mine = split_vectors(item.split, rows, item, args, CFG)
    store_rows(mine, acc, CFG.v_main, CFG.v_tail, tl.full([CFG.block_m], 1.0, tl.float32), rows < row_count, CFG.v_dim)
    tl.store(mine + CFG.v_dim, row_max, rows < row_count)
    tl.store(mine + CFG.v_dim + 1, row_sum, rows < row_count)
    if CFG.merge_rows:
        _merge_if_last(row_count, item, args, STRIDES, CFG)


@triton.jit
def _merge_if_last(
    row_count: tl.tensor, item: tl.tuple, args: tl.tuple, STRIDES: tl.constexpr, CFG: tl.constexpr
) -> None:
    """The last split of a tile to arrive merges them all, in slot order, so repeats agree to the bit."""
    tl.debug_barrier()  # every thread's stores come before the one thread's arrival
    arrived = args.arrivals + item.slot * CFG.kv_heads + item.kv_head
    if tl.atomic_add(arrived, 1, sem="acq_rel") == item.splits - 1:
        tl.store(arrived, 0)  # ready for the next layer
        for first in range(0, row_count, CFG.merge_rows):
            chunk = first + tl.arange(0, CFG.merge_rows)
            first_split = split_vectors(0, chunk, item, args, CFG)
            merged, merged_max, merged_sum = _merge(first_split, chunk < row_count, item.splits, CFG)
            outputs, factor, valid = normalise(merged_max, merged_sum, item.first_row + chunk, item, args, STRIDES, CFG)
            store_rows(outputs, (merged,), CFG.padded_v_dim, 0, factor, valid, CFG.v_dim)


@triton.jit
def _merge(
    first_split: tl.tensor, valid: tl.tensor, splits: tl.tensor, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The accumulator, row maximum and row sum over all splits. Loads bypass L1, which others' stores do not reach."""
    row_max = tl.full([CFG.merge_rows, 1], float("-inf"), tl.float32)
    row_sum = tl.full([CFG.merge_rows, 1], 0, tl.float32)
    acc = tl.full([CFG.merge_rows, CFG.padded_v_dim], 0, tl.float32)
    dims, row_splits = tl.arange(0, CFG.padded_v_dim)[None, :], tl.where(valid, splits, 0)[:, None]
    split_stride: tl.constexpr = CFG.kv_heads * CFG.block_m * (CFG.v_dim + 4)
    # Each thread keeps its own elements through all splits, and has `merge_splits` of them in flight.
    step: tl.constexpr = CFG.merge_splits
    for first in tl.range(0, splits, step, num_stages=1):
        loaded, new_max = (), row_max
        for i in tl.static_range(step):
            vectors, mask = first_split[:, None] + (first + i) * split_stride, row_splits > first + i
            split_max = tl.load(vectors + CFG.v_dim, mask, float("-inf"), cache_modifier=".cg")
            split_sum = tl.load(vectors + CFG.v_dim + 1, mask, 0, cache_modifier=".cg")
            split_acc = tl.load(vectors + dims, mask & (dims < CFG.v_dim), 0, cache_modifier=".cg")
            loaded += ((split_max, split_sum, split_acc),)  # type: ignore[assignment]
            new_max = tl.maximum(new_max, split_max)
        alpha = tl.exp2(row_max - zero_if_neg_inf(new_max))
        row_max, row_sum, acc = new_max, row_sum * alpha, acc * alpha
        for i in tl.static_range(step):
            split_max, split_sum, split_acc = loaded[i]
            weight = tl.exp2(split_max - zero_if_neg_inf(row_max))
            row_sum, acc = row_sum + weight * split_sum, acc + weight * split_acc
    return acc, tl.max(row_max, 1), tl.max(row_sum, 1)


@triton.jit
def merge_splits(args: tl.tuple, STRIDES: tl.constexpr, CFG: tl.constexpr) -> None:
    """For wide heads, where one program would take longer to read all splits than they took to compute.

    The grid's first axis is the attention kernel's. A tile's programs share out its rows, in pieces.
    """
    item = read_item(args, tl.program_id(0), CFG)
    pieces: tl.constexpr = (CFG.v_dim + _PIECE - 1) // _PIECE
    is_split = (tl.program_id(0) // CFG.kv_heads < tl.load(args.queue)) & (item.splits > 1)
    row_count = tl.where(is_split, tl.minimum(row_end(item, CFG) - item.first_row, CFG.block_m), 0)
    mine, programs = item.split + item.splits * tl.program_id(1), tl.maximum(item.splits, 1) * tl.num_programs(1)
    if CFG.use_pdl:
        gdc_launch_dependents()
        # Idle programs end while the attention kernel still runs. One stays, for whoever waits for this launch.
        if (mine < row_count * pieces) | (tl.program_id(0) + tl.program_id(1) == 0):
            gdc_wait()
    for piece in range(mine, row_count * pieces, programs):
        index = tl.cast(piece, tl.int32)  # the interpreter's is a Python integer
        row, dims = tl.arange(0, 1) + index // pieces, (index % pieces * _PIECE + tl.arange(0, _PIECE))[None, :]
        row_max, row_sum = tl.full([1], float("-inf"), tl.float32), tl.full([1], 0, tl.float32)
        acc = tl.full([1, _PIECE], 0, tl.float32)
        for first in range(0, item.splits, _SPLITS_AT_ONCE):
            split = first + tl.arange(0, _SPLITS_AT_ONCE)
            vectors, there = split_vectors(split, row, item, args, CFG)[:, None], (split < item.splits)[:, None]
            split_max = tl.load(vectors + CFG.v_dim, there, float("-inf"))
            split_sum = tl.load(vectors + CFG.v_dim + 1, there, 0)
            split_acc = tl.load(vectors + dims, there & (dims < CFG.v_dim), 0)
            new_max = tl.maximum(row_max, tl.max(split_max))
            alpha, weight = tl.exp2(row_max - zero_if_neg_inf(new_max)), tl.exp2(split_max - zero_if_neg_inf(new_max))
            row_max, row_sum = new_max, row_sum * alpha + tl.sum(weight * split_sum)
            acc = acc * alpha + tl.sum(weight * split_acc, 0)[None, :]
        outputs, factor, _ = normalise(row_max, row_sum, item.first_row + row, item, args, STRIDES, CFG)
        tl.store(outputs[:, None] + dims, acc * factor[:, None], dims < CFG.v_dim)
