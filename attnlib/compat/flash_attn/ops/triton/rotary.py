"""Rotary position embedding in torch's own operators, which `torch.compile` fuses."""

import torch
from torch import Tensor

from attnlib import InvalidInputError

__all__ = ["apply_rotary"]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn the leading channels of `x`, `[..., heads, head_dim]`, by angles of `[..., pairs]`, in float32 or wider.

    A pair is two neighbours if `interleaved`, or else one channel from each half of those that turn.
    """
    pairs, dtype = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin, axis = cos[..., None, :].to(dtype), sin[..., None, :].to(dtype), -1 if interleaved else -2
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turn `[batch, length, heads, head_dim]`, or with `cu_seqlens`, `[tokens, heads, head_dim]`.

    The tables are `[positions, rotary_dim / 2]`, and each sequence starts at its offset. As in the original, a token
    that a tensor of offsets puts past the tables' end is not turned.
    """
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise InvalidInputError(f"x must have 4 dimensions, or 3 with cu_seqlens, not shape {list(x.shape)}")
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        shapes = f"{list(cos.shape)} and {list(sin.shape)}"
        raise InvalidInputError(f"cos and sin must both be [positions, at most {x.shape[-1] // 2}], not {shapes}")
    batch, length = x.shape[:2] if cu_seqlens is None else (len(cu_seqlens) - 1, max_seqlen)
    if length is None:
        raise InvalidInputError("cu_seqlens needs max_seqlen")
    if isinstance(seqlen_offsets, Tensor) and seqlen_offsets.shape != (batch,):
        raise InvalidInputError(f"seqlen_offsets must have shape [{batch}], not {list(seqlen_offsets.shape)}")
    first = 0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    if first < 0 or first + length > len(cos):
        raise InvalidInputError(f"cos has {len(cos)} positions, too few for {length} tokens at seqlen_offsets={first}")
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        cos, sin = cos[first : first + length], sin[first : first + length]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        rows = positions.clamp(0, len(cos) - 1)
        inside = (rows == positions)[..., None]
        cos, sin = torch.where(inside, cos[rows], 1), torch.where(inside, sin[rows], 0)
    turned = rotate(x, cos, -sin if conjugate else sin, interleaved)
    return x.copy_(turned) if inplace else turned


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's position, or -1 for one that is in no sequence."""
    if cu_seqlens is None:
        return torch.as_tensor(offsets)[:, None] + torch.arange(x.shape[1], device=x.device)
    tokens = torch.arange(len(x), device=x.device)
    seqs = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    positions = tokens - cu_seqlens[seqs] + (offsets[seqs] if isinstance(offsets, Tensor) else offsets)
    return torch.where((tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1]), positions, -1)
