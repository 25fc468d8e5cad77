"""Strides, alignment and uploads: how tensors reach a kernel."""

from array import array
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def plain_strides(x: Tensor) -> Tensor:
    """The same view with a dense stride on each size-1 dimension. Those mean nothing, yet libraries check them."""
    if 1 not in x.shape:
        return x
    strides, extent = list(x.stride()), 1
    for dim in reversed(range(x.dim())):
        if x.shape[dim] == 1:
            strides[dim] = extent
        extent = strides[dim] * x.shape[dim]
    return x if tuple(strides) == x.stride() else x.as_strided(x.shape, strides)


def is_aligned(x: Tensor, alignment: int) -> bool:
    """Whether every head vector is dense and starts at a multiple of `alignment` bytes."""
    *outer, last = x.stride()
    bits, size = x.data_ptr(), x.element_size()
    for stride in outer:
        bits |= stride * size
    return last == 1 and bits % alignment == 0


def aligned(x: Tensor, alignment: int) -> Tensor:
    """`x` itself where a kernel can read it in place, or else a dense copy."""
    x = plain_strides(x)
    return x if is_aligned(x, alignment) else x.clone(memory_format=torch.contiguous_format)


def leads(part: Tensor, whole: Tensor) -> bool:
    """Whether `part`, which has the same leading dimensions, is the view `whole[..., :n]`."""
    if part.data_ptr() != whole.data_ptr() or part.shape[-1] > whole.shape[-1]:
        return False
    steps = zip(part.shape, part.stride(), whole.stride(), strict=True)
    return not part.numel() or all(a == b or size == 1 for size, a, b in steps)


def unexpanded(x: Tensor) -> Tensor:
    """Size 1 where the stride is 0, so that a copy holds no repeats."""
    return x[tuple(slice(None if step else 1) for step in x.stride())]


def additive(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    """A mask or a bias as CUTLASS's attention reads it: addends of the queries' dtype, in dense and aligned rows."""
    mask = plain_strides(unexpanded(mask))
    if mask.dtype == dtype and mask.shape[-1] == keys and is_aligned(mask, 16 * dtype.itemsize):
        return mask
    rows = mask.new_zeros(*mask.shape[:-1], -(-keys // 16) * 16, dtype=dtype)[..., :keys]
    return rows.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else rows.copy_(mask)


def overlaps_itself(x: Tensor) -> bool:
    """Whether two indices may share an address, as in an expanded tensor."""
    if x.is_contiguous():
        return False
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1:
            if stride < extent:
                return True
            extent += stride * (size - 1)
    return False


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one dtype share an element. Views that interleave, as fused K and V do, share none."""
    # They do if the distance between their starts is a sum of multiples of the strides, each within its bounds.
    bounds: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0])
    for side, x in enumerate((a, b)):
        for stride, size in zip(x.stride(), x.shape, strict=True):
            bounds[stride * x.element_size()][side] += size - 1
    distances, terms = {b.data_ptr() - a.data_ptr()}, sorted(each for each in bounds.items() if each[0])
    while terms:
        stride, (forward, back) = terms.pop()
        highest, lowest = sum(s * n for s, (n, _) in terms), -sum(s * n for s, (_, n) in terms)
        distances = {
            gap - n * stride
            for gap in distances
            for n in range(max(-((highest - gap) // stride), -back), min((gap - lowest) // stride, forward) + 1)
        }
    return 0 in distances


def writing_to(*tensors: Tensor) -> AbstractContextManager[None]:
    """A context in which torch lets us write to these, even if they were made in inference mode or are parameters."""
    protected = not torch.is_inference_mode_enabled() and any(x.is_inference() or x.requires_grad for x in tensors)
    return torch.inference_mode() if protected else nullcontext()


def host_ints(values: list[int]) -> Tensor:
    """As int64 on the host, several times faster than `torch.tensor`."""
    if not values:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(array("q", values), dtype=torch.int64)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without waiting for the device.

    Each call stages in its own pinned block, which torch does not reuse until the copy is done. A shared staging
    buffer would be overwritten by the next plan while the first is still queued.
    """
    if device.type == "cuda" and x.is_cpu:
        return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)
    return x.to(device)
