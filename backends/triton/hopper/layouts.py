"""How the Hopper kernel lays tensors out in registers. A warpgroup is 4 warps, and multiplies 64 rows at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARPGROUP_M = gl.constexpr(64)
"""The rows of a tile that one consumer owns."""


@gluon.constexpr_function
def product(width: int) -> gl.NVMMADistributedLayout:
    """The result of a matrix instruction, `[WARPGROUP_M, width]`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def by_row(width: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, product(width))


@gluon.constexpr_function
def stored(width: int) -> gl.DistributedLinearLayout:
    """`product(width)`, traded among each four lanes so that every lane holds 16 bytes of a row, or 8 of a tail."""
    run = min(width // 4, 8)
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1) if not run <= 1 << bit < 4 * run]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*columns, [8, 0]], lanes, [[16, 0], [32, 0]], [], [WARPGROUP_M.value, width])


@gluon.constexpr_function
def run_length(rows: int, width: int, vector: int, page_size: int) -> int:
    """How many consecutive rows one thread copies from a page, and so with one lookup."""
    rows_per_thread = max(rows * min(width // vector, 32) // 128, 1)
    return min(rows_per_thread, page_size or rows_per_thread)


@gluon.constexpr_function
def copied(width: int, vector: int, run: int) -> gl.BlockedLayout:
    """`[runs, run, width]`, with `vector` elements in each access."""
    lanes = min(width // vector, 32)
    return gl.BlockedLayout([1, run, vector], [32 // lanes, 1, lanes], [4, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def by_line() -> gl.BlockedLayout:
    """`[rows, width]`, where 8 lanes copy 128 bytes. A thread meets four of 64 rows, and so looks up four pages."""
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.constexpr_function
def along(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    """One axis of a three-dimensional layout. Index it as `[:, None][:, :, None]` and so on, to get back."""
    return gl.SliceLayout(1 if axis == 0 else 0, gl.SliceLayout(1 if axis == 2 else 2, layout))


@gluon.constexpr_function
def everywhere() -> gl.BlockedLayout:
    """A single value that every thread holds."""
    return gl.BlockedLayout([1], [32], [4], [0])
