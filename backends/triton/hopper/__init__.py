"""The attention kernel for long queries on Hopper, in Gluon.

It is persistent and warp-specialised: one program stays on each multiprocessor and draws work from a queue. In it, a
producer warpgroup copies tiles into shared memory, and two to four consumer warpgroups multiply them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnlib.backends.triton.hopper import overlap, ptx, serial
from attnlib.backends.triton.hopper.pipeline import allocate
from attnlib.backends.triton.hopper.producer import produce


@gluon.jit
def attend(args: gl.tuple, STRIDES: gl.constexpr, CFG: gl.constexpr) -> None:
    """Takes what the portable kernel takes, aligned to 8 elements."""
    if CFG.use_pdl:  # a graph holds the pass over shared prefixes even where it has no work, so that must end at once
        if (gl.program_id(0) > 0) & (gl.program_id(0) >= gl.load(args.queue) * CFG.kv_heads):
            return
        ptx.await_previous_launch()
    # The launch for short sequences may start now, on the multiprocessors that this one leaves free.
    ptx.allow_next_launch()
    pipeline = allocate(args.q.dtype.element_ty, CFG)
    # The last list has the registers of each thread, in every warpgroup but the first.
    if CFG.block_m == 256:
        gl.warp_specialize(
            [
                (serial.consume, (gl.constexpr(0), args, pipeline, STRIDES, CFG)),
                (serial.consume, (gl.constexpr(1), args, pipeline, STRIDES, CFG)),
                (serial.consume, (gl.constexpr(2), args, pipeline, STRIDES, CFG)),
                (serial.consume, (gl.constexpr(3), args, pipeline, STRIDES, CFG)),
                (produce, (args, pipeline, STRIDES, CFG)),
            ],
            [4, 4, 4, 4],
            [104, 104, 104, 64],
        )
    elif CFG.block_m == 192:
        gl.warp_specialize(
            [
                (serial.consume, (gl.constexpr(0), args, pipeline, STRIDES, CFG)),
                (serial.consume, (gl.constexpr(1), args, pipeline, STRIDES, CFG)),
                (serial.consume, (gl.constexpr(2), args, pipeline, STRIDES, CFG)),
                (produce, (args, pipeline, STRIDES, CFG)),
            ],
            [4, 4, 4],
            [152, 152, 56],
        )
    else:
        gl.warp_specialize(
            [
                (overlap.consume, (gl.constexpr(0), args, pipeline, STRIDES, CFG)),
                (overlap.consume, (gl.constexpr(1), args, pipeline, STRIDES, CFG)),
                (produce, (args, pipeline, STRIDES, CFG)),
            ],
            [4, 4],
            [216, 72] if CFG.fp8_mantissa else [224, 56],  # converting fp8 takes more
        )
