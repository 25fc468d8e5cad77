"""Chooses among SDPA's kernels. On a GPU they are called by name: `sdpa_kernel` would switch them for every thread."""

from typing import Any

import torch
from torch import Tensor
from torch._C._nn import scaled_dot_product_attention  # users patch the drop-in into torch.nn.functional
from torch.backends import cuda
from torch.nn.functional import pad

from attnlib.base import memory
from attnlib.hardware import hardware_of, sm
from attnlib.spec import Spec

# cuDNN is the fastest from sm90 on, but it compiles for each new shape. So it gets only the first few large ones:
# a vision tower or a diffusion model repeats those, and a server of prompts stops paying after them.
_CUDNN_SHAPES, _CUDNN_PRODUCTS = 16, 2**30
_compiled: set[tuple[object, ...]] = set()

_aten = torch.ops.aten


def dense(spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Attention over `[seqs, heads, length, head_dim]`, or `None` if that would need a mask or all scores in memory."""
    queries, keys = q.shape[2], k.shape[2]
    (first, _), (_, end) = spec.mask.key_range(keys - 1, keys), spec.mask.key_range(keys - queries, keys)
    causal = spec.causal and queries > 1
    if not keys or first > 0 or end != (keys - queries + 1 if causal else keys) or not end:
        return None
    # SDPA aligns a causal mask with the first key, but its FlashAttention with the last, as we do.
    square, grouped = queries == keys or not causal, spec.group_size > 1
    if q.is_cpu and square:
        return _any_widths(q, k, v, None, is_causal=causal, scale=spec.scale, enable_gqa=grouped)
    if not q.is_cuda or spec.head_dim % 8 or spec.head_dim_v % 8:
        return None
    q, k, v = (memory.aligned(x, 16) for x in (q, k, v))
    params, out = cuda.SDPAParams(q, k, v, None, 0.0, causal and square, grouped), None
    if square and cuda.can_use_cudnn_attention(params) and _suits_cudnn(spec, q, k, v):
        out, *_ = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, causal, scale=spec.scale)
    elif cuda.can_use_flash_attention(params):
        out, *_ = _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=spec.scale)
    elif square:
        k, v = (x.repeat_interleave(spec.group_size, 1) if grouped else x for x in (k, v))
        out = _efficient(q, k, v, None, causal, spec.scale)
    return out


def takes(mask: Tensor, dtype: torch.dtype) -> bool:
    """Whether a mask loses no precision beside queries of this dtype. Only the CPU's kernel takes a wider one."""
    return mask.is_cpu or mask.dtype in (torch.bool, dtype)


def biased(spec: Spec, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor | None:
    """As `dense`, or `None` unless the bias alone decides what is seen, and SDPA can broadcast it."""
    queries, keys = q.shape[2], k.shape[2]
    sees_all = spec.mask.key_range(keys - 1, keys) == spec.mask.key_range(keys - queries, keys) == (0, keys)
    if not keys or not sees_all or bias.shape[3] < keys or not takes(bias, q.dtype):
        return None
    if q.is_cpu:
        mask = _in_known_dtype(bias[..., :keys], q.dtype)
        return _any_widths(q, k, v, mask, scale=spec.scale, enable_gqa=spec.group_size > 1)
    k, v = (x.repeat_interleave(spec.group_size, 1) if spec.group_size > 1 else x for x in (k, v))
    return _efficient_masked(q, k, v, bias[..., :keys], spec.scale)


def masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`mask`, bool or added, is `[seqs, 1 or heads, queries, keys]`. Blocks have any length, so cuDNN is left out."""
    out = _efficient_masked(q, k, v, mask, scale)
    return _any_widths(q, k, v, _in_known_dtype(mask, q.dtype), scale=scale) if out is None else out


def _any_widths(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """The CPU's fused kernel needs V as wide as K. Without it, SDPA would hold all scores in memory."""
    width, extra = v.shape[3], v.shape[3] - k.shape[3]
    if not extra or not q.is_cpu:
        return scaled_dot_product_attention(q, k, v, mask, **options)
    if extra > 0:
        q, k = pad(q, (0, extra)), pad(k, (0, extra))
    else:
        v = k if memory.leads(v, k) else pad(v, (0, -extra))
    return scaled_dot_product_attention(q, k, v, mask, **options)[..., :width]


def _in_known_dtype(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask if mask.dtype in (torch.bool, dtype) else mask.to(torch.promote_types(dtype, torch.float32))


def _efficient_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor | None:
    if not q.is_cuda or q.shape[3] % 8 or v.shape[3] % 8:
        return None
    bias = memory.additive(mask, q.dtype, k.shape[2]).expand(*q.shape[:3], -1)
    q, k, v = (memory.aligned(x, 16) for x in (q, k, v))
    return _efficient(q, k, v, bias, False, scale)


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor | None:
    out: Tensor | None = None
    if cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, bias, 0.0, causal, False)):
        out, *_ = _aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, 0.0, causal, scale=scale)
    return out


def _suits_cudnn(spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """A shape keeps its first answer, so that repeats agree to the bit."""
    if spec.batch_invariant or q.numel() * k.shape[2] < _CUDNN_PRODUCTS or hardware_of(q.device).arch not in sm(90):
        return False
    shape = spec, q.shape, k.shape, q.stride(), k.stride(), v.stride()
    if len(_compiled) < _CUDNN_SHAPES:
        _compiled.add(shape)
    return shape in _compiled
