"""Triton kernels for a decoder layer. They compute in float32, and round once.

Under programmatic dependent launch (PDL) a kernel overlaps its predecessor. Until `pdl_wait` it reads only weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(use_pdl: tl.constexpr) -> None:
    if use_pdl:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """`activation(gate) * up`. GELU's `(1 + tanh(y)) / 2` is `sigmoid(2 * y)`."""
    slope = gate if activation == "silu" else (gate + gate * gate * gate * 0.044715) * 1.5957691216057308
    return gate * tl.sigmoid(slope) * up


@triton.jit
def rms_norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """One program per token."""
    columns = tl.arange(0, block)
    offsets, valid = tl.program_id(0).to(tl.int64) * size + columns, columns < size
    scales = tl.load(weight + columns, valid, 0).to(tl.float32) + offset
    pdl_wait(use_pdl)
    values = tl.load(x + offsets, valid, 0).to(tl.float32)
    tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / size + eps) * scales, valid)


@triton.jit
def act_and_mul(
    x: tl.tensor,
    out: tl.tensor,
    size: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """From `[tokens, 2 * size]` to `[tokens, size]`. One program per token and block."""
    row, columns = tl.program_id(0).to(tl.int64) * size, tl.program_id(1) * block + tl.arange(0, block)
    gates, valid = x + 2 * row + columns, columns < size
    pdl_wait(use_pdl)
    values = gated(tl.load(gates, valid, 0).to(tl.float32), tl.load(gates + size, valid, 0).to(tl.float32), activation)
    tl.store(out + row + columns, values, valid)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def rope(
    x: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    token_stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    block_h: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """One program per token and `block_h` heads, which it loads as two halves of `[block_h, half]`."""
    token = tl.program_id(0).to(tl.int64)
    head, dims = tl.program_id(1) * block_h + tl.arange(0, block_h)[:, None], tl.arange(0, block)[None, :]
    offsets, valid = head * (2 * half) + dims, (head < heads) & (dims < half)
    pdl_wait(use_pdl)
    x += token * token_stride + offsets
    first, second = tl.load(x, valid, 0).to(tl.float32), tl.load(x + half, valid, 0).to(tl.float32)
    cos_sin += tl.load(positions + token) * (2 * half) + dims
    cos, sin = tl.load(cos_sin, dims < half, 0), tl.load(cos_sin + half, dims < half, 0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * half) + eps)
        first *= scale * (tl.load(weight + offsets, valid, 0).to(tl.float32) + offset)
        second *= scale * (tl.load(weight + offsets + half, valid, 0).to(tl.float32) + offset)
    tl.store(x, first * cos - second * sin, valid)
    tl.store(x + half, second * cos + first * sin, valid)


@triton.jit
def _rotate(x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, valid: tl.tensor, half: tl.constexpr) -> None:
    first, second = tl.load(x, valid, 0).to(tl.float32), tl.load(x + half, valid, 0).to(tl.float32)
    tl.store(out, first * cos - second * sin, valid)
    tl.store(out + half, second * cos + first * sin, valid)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def latent_rope(
    q: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    q_token_stride: tl.constexpr,
    q_head_stride: tl.constexpr,
    k_token_stride: tl.constexpr,
    heads: tl.constexpr,
    rank: tl.constexpr,
    half: tl.constexpr,
    block_h: tl.constexpr,
    block_r: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """One program per token. `out` is dense `[tokens, heads + 1, rank + 2 * half]`."""
    token, width = tl.program_id(0).to(tl.int64), rank + 2 * half
    head, channels, dims = tl.arange(0, block_h)[:, None], tl.arange(0, block_r), tl.arange(0, block)[None, :]
    scales = tl.load(weight + channels, channels < rank, 0).to(tl.float32) + offset
    pdl_wait(use_pdl)
    cos_sin += tl.load(positions + token) * (2 * half) + dims
    cos, sin = tl.load(cos_sin, dims < half, 0), tl.load(cos_sin + half, dims < half, 0)
    q += token * q_token_stride + head * q_head_stride
    k += token * k_token_stride
    out += token * (heads + 1) * width
    latent = tl.load(k + channels, channels < rank, 0).to(tl.float32)
    _rotate(q + dims, out + head * width + rank + dims, cos, sin, (head < heads) & (dims < half), half)
    out += heads * width
    _rotate(k + rank + dims, out + rank + dims, cos, sin, dims < half, half)
    tl.store(out + channels, latent * tl.rsqrt(tl.sum(latent * latent) / rank + eps) * scales, channels < rank)
