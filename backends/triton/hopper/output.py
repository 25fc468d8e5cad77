"""The end of a band of rows: merging the splits of its keys, if any, and storing it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnlib.backends.triton.hopper import layouts
from attnlib.backends.triton.hopper.layouts import BAND
from attnlib.backends.triton.numerics import finite
from attnlib.backends.triton.output import normalise


@gluon.jit
def across(rows: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    """One value per row, as a column that broadcasts over `matrix`."""
    return gl.convert_layout(rows, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _cells(vectors: gl.tensor, sums: gl.tensor, first: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Pointers for each element of `sums`, which starts at dimension `first` of `vectors`, and which of them exist."""
    layout: gl.constexpr = sums.type.layout
    dims = first + gl.arange(0, sums.shape[1], gl.SliceLayout(0, layout))[None, :]
    return across(vectors, sums) + dims, dims < S.head_dim


@gluon.jit
def _add_split(
    sums: gl.tensor, vectors: gl.tensor, weight: gl.tensor, first: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    pointers, real = _cells(vectors, sums, first, S)
    return sums + gl.load(pointers, real, 0, cache_modifier=".cg") * across(weight, sums)


@gluon.jit
def _merge(sums: gl.tuple, vectors: gl.tensor, splits: gl.tensor, stride: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """The sums, peak and total over all splits, in slot order. Loads bypass L1, which others' stores do not reach."""
    peak = gl.full([BAND], float("-inf"), gl.float32, vectors.type.layout)
    for split in range(splits):
        peak = gl.maximum(peak, gl.load(vectors + split * stride + S.head_dim, cache_modifier=".cg"))
    total, main, tail = gl.zeros_like(peak), gl.zeros_like(sums[0]), gl.zeros_like(sums[1 if S.tail else 0])
    for split in range(splits):
        rows = vectors + split * stride
        weight = gl.exp2(gl.load(rows + S.head_dim, cache_modifier=".cg") - finite(peak))
        total += weight * gl.load(rows + S.head_dim + 1, cache_modifier=".cg")
        main = _add_split(main, rows, weight, 0, S)
        if S.tail:
            tail = _add_split(tail, rows, weight, S.main, S)
    return (main, tail) if S.tail else (main,), peak, total


@gluon.jit
def finish(
    sums: gl.tuple,
    peak: gl.tensor,
    total: gl.tensor,
    band: gl.constexpr,
    item: gl.tuple,
    kv_head: gl.tensor,
    work: gl.tuple,
    results: gl.tuple,
    S: gl.constexpr,
) -> None:
    """Splits are parked as the portable kernel parks them, and the last to arrive merges them."""
    query_start, query_len, _, _, first_row, split, splits, slot = item
    rows = band * BAND + gl.arange(0, BAND, peak.type.layout)
    last = splits == 1
    if splits > 1:
        width: gl.constexpr = S.head_dim + 4
        stride: gl.constexpr = S.kv_heads * S.rows * width
        vectors = work[3] + slot.to(gl.int64) * stride + (kv_head * S.rows + rows) * width
        mine = vectors + split * stride
        for part in gl.static_range(len(sums)):
            pointers, real = _cells(mine, sums[part], part * S.main, S)
            gl.store(pointers, sums[part], real)
        gl.store(mine + S.head_dim, peak)
        gl.store(mine + S.head_dim + 1, total)
        gl.thread_barrier()  # every thread's stores come before the one thread's arrival
        arrived = work[2] + (slot * S.kv_heads + kv_head) * (S.rows // BAND) + band
        last = gl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1
        if last:
            gl.store(arrived, 0)  # ready for the next layer
        sums, peak, total = _merge(sums, vectors, gl.where(last, splits, 0), stride, S)
    if last:
        outputs, share, real_rows = normalise(
            peak, total, first_row + rows, (query_start, query_len, kv_head), results, S
        )
        for part in gl.static_range(len(sums)):
            values = (sums[part] * across(share, sums[part])).to(outputs.dtype.element_ty)
            values = gl.convert_layout(values, layouts.stored(values.shape[1]))
            cells, real_dims = _cells(outputs, values, part * S.main, S)
            gl.store(cells, values, real_dims & across(real_rows, values))
