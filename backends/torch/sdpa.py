"""Chooses among SDPA's kernels. On a GPU they are called by name: `sdpa_kernel` would switch them for every thread."""

import torch
from torch import Tensor
from torch._C._nn import scaled_dot_product_attention  # users patch the drop-in into torch.nn.functional
from torch.backends import cuda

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
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=spec.scale, enable_gqa=grouped)
    if not q.is_cuda or spec.head_dim % 8:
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


def masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`visible` is `[seqs, 1, queries, keys]`. Blocks come in every length, so cuDNN is left out."""
    if q.is_cuda and q.shape[3] % 8 == 0:
        keys = k.shape[2]
        bias = q.new_zeros(*visible.shape[:3], -(-keys // 16) * 16)[..., :keys].masked_fill_(~visible, -torch.inf)
        q, k, v = (memory.aligned(x, 16) for x in (q, k, v))
        if (out := _efficient(q, k, v, bias.expand(*q.shape[:3], keys), False, scale)) is not None:
            return out
    return scaled_dot_product_attention(q, k, v, visible, scale=scale)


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
