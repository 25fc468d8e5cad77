"""A consumer's epilogue: merging the splits of its rows' keys, if any, and storing the rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnlib.backends.triton.compat import barrier
from attnlib.backends.triton.hopper import layouts
from attnlib.backends.triton.hopper.layouts import WARPGROUP_M
from attnlib.backends.triton.numerics import zero_if_neg_inf
from attnlib.backends.triton.output import normalise, split_vectors
from attnlib.backends.triton.schedule import read_item


@gluon.jit
def across(rows: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    """One value per row, as a column that broadcasts over `matrix`."""
    return gl.convert_layout(rows, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def cells(vectors: gl.tensor, acc: gl.tensor, first: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Pointers for each element of `acc`, which starts at dimension `first` of `vectors`, and which of them exist."""
    dims = first + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    return across(vectors, acc) + dims, dims < CFG.v_dim


@gluon.jit
def _flat(acc: gl.tensor) -> gl.tensor:
    """Four registers of each thread in turn, so that a warp moves 512 bytes in a row. Eight dims make one run."""
    return acc.reshape(4, 2, 8, acc.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(acc.numel)


@gluon.jit
def _unflat(flat: gl.tensor, like: gl.tensor) -> gl.tensor:
    acc = flat.reshape(like.shape[1] // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(like.shape)
    return gl.convert_layout(acc, like.type.layout, assert_trivial=True)


@gluon.jit
def _places(split: gl.tensor, acc: gl.tensor, first: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Where a split keeps `_flat(acc)`, which starts at dimension `first`, and which of it exists."""
    places = gl.arange(0, acc.numel, _flat(acc).type.layout)
    exists = True if first + acc.shape[1] <= CFG.v_dim else places < (CFG.v_dim - first) * WARPGROUP_M
    return split + first * WARPGROUP_M + places, exists


@gluon.jit
def _statistics(split: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Where a split keeps its row maxima and its row sums."""
    maxima = split + CFG.v_dim * WARPGROUP_M + gl.arange(0, WARPGROUP_M, layouts.by_row(CFG.block_n))
    return maxima, maxima + WARPGROUP_M


@gluon.jit
def _merge(acc: gl.tuple, first_split: gl.tensor, splits: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """The accumulator, row maximum and row sum over all splits. Loads bypass L1, which others' stores do not reach."""
    row_max = gl.full([WARPGROUP_M], float("-inf"), gl.float32, layouts.by_row(CFG.block_n))
    row_sum, acc = gl.zeros_like(row_max), [gl.zeros_like(each) for each in acc]
    for i in range(splits):
        split = first_split + i * (CFG.kv_heads * CFG.block_m * (CFG.v_dim + 4))
        maxima, sums = _statistics(split, CFG)
        split_max, split_sum = gl.load(maxima, cache_modifier=".cg"), gl.load(sums, cache_modifier=".cg")
        new_max = gl.maximum(row_max, split_max)
        alpha, weight = gl.exp2(row_max - zero_if_neg_inf(new_max)), gl.exp2(split_max - zero_if_neg_inf(new_max))
        row_max, row_sum, merged = new_max, row_sum * alpha + split_sum * weight, ()
        for part in gl.static_range(len(acc)):
            own = _unflat(gl.load(*_places(split, acc[part], part * CFG.main, CFG), 0, cache_modifier=".cg"), acc[part])
            merged += (acc[part] * across(alpha, own) + own * across(weight, own),)  # type: ignore[assignment]
        acc = merged
    return acc, row_max, row_sum


@gluon.jit
def finish(
    acc: gl.tuple,
    row_max: gl.tensor,
    lane_sums: gl.tensor,
    rows: gl.tensor,
    warpgroup: gl.constexpr,
    work_index: gl.tensor,
    args: gl.tuple,
    STRIDES: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """The last split to arrive merges them all, in slot order."""
    item = read_item(args, work_index, CFG)
    row_sum = gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    last = item.splits == 1
    if item.splits > 1:
        mine = split_vectors(item.split, warpgroup * WARPGROUP_M, item, args, CFG)
        for part in gl.static_range(len(acc)):
            pointers, valid = _places(mine, acc[part], part * CFG.main, CFG)
            gl.store(pointers, _flat(acc[part]), valid)
        maxima, sums = _statistics(mine, CFG)
        gl.store(maxima, row_max)
        gl.store(sums, row_sum)
        barrier()  # every thread's stores come before the one thread's arrival
        arrived = args.arrivals + (item.slot * CFG.kv_heads + item.kv_head) * (CFG.block_m // WARPGROUP_M) + warpgroup
        last = gl.atomic_add(arrived, 1, sem="acq_rel") == item.splits - 1
        if last:
            gl.store(arrived, 0)  # ready for the next layer
        first_split = split_vectors(0, warpgroup * WARPGROUP_M, item, args, CFG)
        acc, row_max, row_sum = _merge(acc, first_split, gl.where(last, item.splits, 0), CFG)
    if last:
        outputs, factor, valid_rows = normalise(row_max, row_sum, item.first_row + rows, item, args, STRIDES, CFG)
        for part in gl.static_range(len(acc)):
            values = (acc[part] * across(factor, acc[part])).to(outputs.dtype.element_ty)
            values = gl.convert_layout(values, layouts.stored(values.shape[1]))
            pointers, valid_dims = cells(outputs, values, part * CFG.main, CFG)
            gl.store(pointers, values, valid_dims & across(valid_rows, values))
