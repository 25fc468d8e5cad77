"""All that differs between Triton's releases. `Triton._tuned_kernels` says which of them are tested."""

from contextlib import suppress

import triton

RELEASE = tuple(int(n) for n in triton.__version__.split(".")[:2])

OPTIONS = {"enable_fp_fusion": True}  # 3.9 warns unless a launch says, and 3.10 is to turn it off

# How a compiled kernel is called is not public, so only these releases are launched without Triton's own lookup.
DIRECT_LAUNCH = RELEASE < (3, 10)

# Up to 3.7, Triton assembles for sm90 with ptxas 12.8. Where tiles of different widths take turns at one address of
# shared memory, that ptxas may leave the address out of `wgmma`'s descriptors, and the product reads from anywhere.
# Triton decides such reuse in the portable kernel, which must then do without `wgmma`. The Hopper kernel has none.
PORTABLE_WGMMA = RELEASE >= (3, 8)

# At head dims 80 and 96, decode is fastest with two warps on 3.6. On 3.9 that takes 13% longer, and four are better.
TWO_WARP_DECODE = RELEASE < (3, 7)

# Gluon's newer name comes first, since an old one may remain and raise. Where a release has neither, or its Gluon
# fails in any other way, only the Hopper kernel fails to import.
with suppress(Exception):
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
    tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
    reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
