"""Copying a whole tile of keys or values with the tensor memory accelerator (TMA), which needs one thread and no mask.

The tile must lie within one page. Over pages of 16, a copy for each page is slower than `cp.async`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attnlib.backends.triton.compat import barrier, reinterpret, tma_load
from attnlib.backends.triton.hopper.pipeline import phase_of, stage_of

_ANY_PAGE = gl.constexpr(2**31 - 1)


@gluon.constexpr_function
def _layout(width: int) -> gl.NVMMASharedLayout:
    """That of a ring's buffer, as `[heads, pages, tokens, dims]`."""
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, rank=4)


@gluon.jit
def tensor_maps(
    base: gl.tensor,
    head_stride: gl.tensor,
    page_stride: gl.constexpr,
    token_stride: gl.constexpr,
    size: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """One for the main part of vectors of `size` elements, and one for any tail. Dims from `size` on read as 0.

    Packed keys are pages that overlap: each key starts one.
    """
    tokens: gl.constexpr = CFG.page_size if CFG.page_size else CFG.block_n
    maps = ()
    for part in gl.static_range(2 if size > CFG.main else 1):
        tensor_map = tma.make_tensor_descriptor(
            base,
            [CFG.kv_heads, _ANY_PAGE, tokens, size],
            [head_stride, page_stride, token_stride, 1],
            [1, 1, CFG.block_n, CFG.tail if part else CFG.main],
            _layout(CFG.tail if part else CFG.main),
        )
        maps += (tensor_map,)  # type: ignore[assignment]
    return maps


@gluon.jit
def copy_tile(
    ring: gl.tuple, step: gl.tensor, maps: gl.tuple, first: gl.tensor, at: gl.tuple, args: gl.tuple, CFG: gl.constexpr
) -> None:
    """Fill this step's buffer with the tile that starts at the key `first` of the item `at`."""
    if CFG.page_size:
        page = gl.load(args.page_table + at.key_start + first.to(gl.uint32) // CFG.page_size)
        token = first & (CFG.page_size - 1)
    else:
        page, token = at.key_start + first, 0
    stage = stage_of(step, CFG.stages)
    mbarrier.wait(ring.empty.index(stage), phase_of(step, CFG.stages) ^ 1)
    barrier()  # one thread arrives for all, so every warp must have seen that phase first
    full = ring.full.index(stage)
    mbarrier.expect(full, 2 * CFG.block_n * (CFG.main + (len(maps) - 1) * CFG.tail))
    mbarrier.arrive(full, count=128 - 1)
    for part in gl.static_range(len(maps)):
        buffer = (ring.tail if part else ring.main).index(stage)
        box = reinterpret(buffer, buffer.dtype, [1, 1, CFG.block_n, buffer.shape[1]], _layout(buffer.shape[1]))
        tma_load(maps[part], [at.kv_head, page, token, part * CFG.main], full, box)
