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
def _add_split(
    acc: gl.tensor, vectors: gl.tensor, weight: gl.tensor, first: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    pointers, valid = cells(vectors, acc, first, CFG)
    return acc + gl.load(pointers, valid, 0, cache_modifier=".cg") * across(weight, acc)


@gluon.jit
def _merge(acc: gl.tuple, first_split: gl.tensor, splits: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """The accumulator, row maximum and row sum over all splits. Loads bypass L1, which others' stores do not reach."""
    split_stride: gl.constexpr = CFG.kv_heads * CFG.block_m * (CFG.v_dim + 4)
    row_max = gl.full([WARPGROUP_M], float("-inf"), gl.float32, first_split.type.layout)
    for split in range(splits):
        row_max = gl.maximum(row_max, gl.load(first_split + split * split_stride + CFG.v_dim, cache_modifier=".cg"))
    row_sum, main, tail = gl.zeros_like(row_max), gl.zeros_like(acc[0]), gl.zeros_like(acc[1 if CFG.v_tail else 0])
    for split in range(splits):
        vectors = first_split + split * split_stride
        weight = gl.exp2(gl.load(vectors + CFG.v_dim, cache_modifier=".cg") - zero_if_neg_inf(row_max))
        row_sum += weight * gl.load(vectors + CFG.v_dim + 1, cache_modifier=".cg")
        main = _add_split(main, vectors, weight, 0, CFG)
        if CFG.v_tail:
            tail = _add_split(tail, vectors, weight, CFG.main, CFG)
    return (main, tail) if CFG.v_tail else (main,), row_max, row_sum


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
    """Splits are stored as the portable kernel stores them, and the last to arrive merges them."""
    item = read_item(args, work_index, CFG)
    row_sum = gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    last = item.splits == 1
    if item.splits > 1:
        mine = split_vectors(item.split, rows, item, args, CFG)
        for part in gl.static_range(len(acc)):
            pointers, valid = cells(mine, acc[part], part * CFG.main, CFG)
            gl.store(pointers, acc[part], valid)
        gl.store(mine + CFG.v_dim, row_max)
        gl.store(mine + CFG.v_dim + 1, row_sum)
        barrier()  # every thread's stores come before the one thread's arrival
        arrived = args.arrivals + (item.slot * CFG.kv_heads + item.kv_head) * (CFG.block_m // WARPGROUP_M) + warpgroup
        last = gl.atomic_add(arrived, 1, sem="acq_rel") == item.splits - 1
        if last:
            gl.store(arrived, 0)  # ready for the next layer
        first_split = split_vectors(0, rows, item, args, CFG)
        acc, row_max, row_sum = _merge(acc, first_split, gl.where(last, item.splits, 0), CFG)
    if last:
        outputs, factor, valid_rows = normalise(row_max, row_sum, item.first_row + rows, item, args, STRIDES, CFG)
        for part in gl.static_range(len(acc)):
            values = (acc[part] * across(factor, acc[part])).to(outputs.dtype.element_ty)
            values = gl.convert_layout(values, layouts.stored(values.shape[1]))
            pointers, valid_dims = cells(outputs, values, part * CFG.main, CFG)
            gl.store(pointers, values, valid_dims & across(valid_rows, values))
