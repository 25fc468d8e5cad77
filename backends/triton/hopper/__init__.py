"""The attention kernel for long queries on Hopper, in Gluon.

One program stays on each multiprocessor and draws items from a queue. In it, one warpgroup copies and the others
multiply. They meet at rings of buffers, each with a barrier for "full" and one for "empty".
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnlib.backends.triton.hopper.consumer import consume
from attnlib.backends.triton.hopper.layouts import BAND
from attnlib.backends.triton.hopper.producer import produce


@gluon.jit
def _buffer(
    count: gl.constexpr, rows: gl.constexpr, width: gl.constexpr, dtype: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([rows, width], dtype)
    return gl.allocate_shared_memory(dtype, [count, rows, width], layout)


@gluon.jit
def _buffers(count: gl.constexpr, rows: gl.constexpr, dtype: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    main = _buffer(count, rows, S.main, dtype)
    return main, _buffer(count, rows, S.tail, dtype) if S.tail else main


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), arrivals)
    return barriers


@gluon.jit
def _ring(dtype: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Each thread reports its own asynchronous copies, but one thread reports for a tile converted from fp8."""
    full = _barriers(S.stages, 1 if S.fp8_mantissa else 128)
    return _buffers(S.stages, S.keys, dtype, S), full, _barriers(S.stages, S.rows // BAND)


@gluon.jit
def attend(
    tensors: gl.tuple, head_strides: gl.tuple, scoring: gl.tuple, work: gl.tuple, T: gl.constexpr, S: gl.constexpr
) -> None:
    """Takes what the portable kernel takes, aligned to 16 bytes."""
    # The launch for short sequences may start now, on the multiprocessors that this one leaves free.
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)
    bands: gl.constexpr = S.rows // BAND
    q_dtype: gl.constexpr = tensors[0].dtype.element_ty
    k_dtype: gl.constexpr = gl.float16 if S.fp8_mantissa else q_dtype
    queries = _buffers(bands, BAND, q_dtype, S), _barriers(1, 128 + 1).index(0), _barriers(1, bands).index(0)
    ticket = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = queries, _ring(k_dtype, S), _ring(q_dtype, S), ticket
    gl.warp_specialize(
        [
            (consume, (gl.constexpr(0), tensors, head_strides, scoring, work, shared, T, S)),
            (consume, (gl.constexpr(1), tensors, head_strides, scoring, work, shared, T, S)),
            (produce, (tensors, head_strides, scoring, work, shared, T, S)),
        ],
        [4, 4],
        [216 if S.fp8_mantissa else 224, 72 if S.fp8_mantissa else 56],
    )
