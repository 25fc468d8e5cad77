"""The attention kernel for long queries on Hopper, in Gluon.

It is persistent and warp-specialised: one program stays on each multiprocessor and draws work from a queue. In it, a
producer warpgroup copies tiles into shared memory, and two consumer warpgroups multiply them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnlib.backends.triton.hopper import ptx
from attnlib.backends.triton.hopper.consumer import consume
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
    gl.warp_specialize(
        [
            (consume, (gl.constexpr(0), args, pipeline, STRIDES, CFG)),
            (consume, (gl.constexpr(1), args, pipeline, STRIDES, CFG)),
            (produce, (args, pipeline, STRIDES, CFG)),
        ],
        [4, 4],
        [216, 72] if CFG.fp8_mantissa else [224, 56],  # registers for each thread: converting fp8 takes more
    )
