"""compute-sanitizer's racecheck: it reports hazards in warp-specialised kernels that have none.

    compute-sanitizer --tool racecheck python racecheck_false_hazards.py

One warpgroup hands 64 numbers to another through an `mbarrier`, and four lanes read each, as they read a row's maximum
in attention. racecheck reports those reads, and the code that Triton generates to start and end the warpgroups. It
needs a Hopper card and Triton 3.7 or later.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

ROWS = gl.constexpr(gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])))


@gluon.jit
def mark(out: gl.tensor) -> None:
    gl.store(out, 1)


@gluon.jit
def write(box: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor) -> None:
    box.store(gl.arange(0, 64, ROWS))
    gl.barrier()
    mbarrier.arrive(full)


@gluon.jit
def read(out: gl.tensor, box: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor) -> None:
    mbarrier.wait(full, 0)
    gl.store(out + gl.arange(0, 64, ROWS), box.load(ROWS))


@gluon.jit
def hand_over(out: gl.tensor) -> None:
    box = gl.allocate_shared_memory(gl.int32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, 1)
    gl.warp_specialize([(write, (box, full)), (read, (out, box, full)), (mark, (out + 64,))], [4, 4], [168, 88])


out = torch.zeros(65, dtype=torch.int32, device="cuda")
hand_over[(64,)](out, num_warps=4, maxnreg=168)
print("The result is", "right" if out[:64].tolist() == list(range(64)) else "wrong")
