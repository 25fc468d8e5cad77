"""The shared memory in which the producer and the consumers meet."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnlib.backends.triton.hopper.layouts import WARPGROUP_M


class Ring(NamedTuple):
    """Buffers for the main part of head vectors and for their tail, and barriers that say "full" and "empty"."""

    main: gl.shared_memory_descriptor
    tail: gl.shared_memory_descriptor  # the main part again, where there is no tail
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Pipeline(NamedTuple):
    q: Ring  # each stage has one buffer for each consumer
    k: Ring
    v: Ring
    work_index: gl.shared_memory_descriptor  # for each stage of `q`, whose work it holds, or -1 at the end


@gluon.jit
def stage_of(step: gl.tensor, stages: gl.constexpr) -> gl.tensor:
    """Which of a ring's buffers a step uses. Unsigned division takes fewer instructions."""
    return (gl.cast(step, gl.uint32) % stages).to(gl.int32)


@gluon.jit
def phase_of(step: gl.tensor, stages: gl.constexpr) -> gl.tensor:
    return (gl.cast(step, gl.uint32) // stages & 1).to(gl.int32)


@gluon.jit
def buffers(
    count: gl.constexpr, rows: gl.constexpr, width: gl.constexpr, dtype: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([rows, width], dtype)
    return gl.allocate_shared_memory(dtype, [count, rows, width], layout)


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(made.index(i), arrivals)
    return made


@gluon.jit
def _kv_ring(dtype: gl.constexpr, width: gl.constexpr, CFG: gl.constexpr) -> Ring:
    """`width` is the tail's. Each thread arrives for its own copies, but one arrives for a tile converted from fp8."""
    main = buffers(CFG.stages, CFG.block_n, CFG.main, dtype)
    tail = buffers(CFG.stages, CFG.block_n, width, dtype) if width else main
    full = barriers(CFG.stages, 1 if CFG.fp8_mantissa else 128)
    empty = barriers(CFG.stages, CFG.block_m // WARPGROUP_M * (128 if CFG.threads_release else 1))
    return Ring(main, tail, full, empty)


@gluon.jit
def allocate(dtype: gl.constexpr, CFG: gl.constexpr) -> Pipeline:
    consumers: gl.constexpr = CFG.block_m // WARPGROUP_M
    main = buffers(CFG.q_stages * consumers, WARPGROUP_M, CFG.main, dtype)
    tail = buffers(CFG.q_stages * consumers, WARPGROUP_M, CFG.tail, dtype) if CFG.tail else main
    q = Ring(main, tail, barriers(CFG.q_stages, 128 + 1), barriers(CFG.q_stages, consumers))
    work_index = gl.allocate_shared_memory(gl.int32, [CFG.q_stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    k = _kv_ring(gl.float16 if CFG.fp8_mantissa else dtype, CFG.tail, CFG)
    return Pipeline(q, k, _kv_ring(dtype, CFG.v_tail, CFG), work_index)
