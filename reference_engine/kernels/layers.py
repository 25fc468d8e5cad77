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


@triton.jit
def _load_halves(x: tl.tensor, valid: tl.tensor, half: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(x, valid, 0).to(tl.float32), tl.load(x + half, valid, 0).to(tl.float32)


@triton.jit
def _store_halves(out: tl.tensor, halves: tl.tuple, valid: tl.tensor, half: tl.constexpr) -> None:
    tl.store(out, halves[0], valid)
    tl.store(out + half, halves[1], valid)


@triton.jit
def _rotated(halves: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second = halves
    return first * cos - second * sin, second * cos + first * sin


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rope(
    x: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    k_pages: tl.tensor,
    v_pages: tl.tensor,
    slots: tl.tensor,
    page_strides: tl.constexpr,
    page_size: tl.constexpr,
    kv_heads: tl.constexpr,
    token_stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    block_h: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """One program per token and `block_h` heads, which it loads as two halves of `[block_h, half]`.

    With `slots`, the last `kv_heads` are values and those before them keys. They go to their pages, not back to `x`.
    """
    token = tl.program_id(0).to(tl.int64)
    head, dims = tl.program_id(1) * block_h + tl.arange(0, block_h)[:, None], tl.arange(0, block)[None, :]
    offsets, valid, is_value = head * (2 * half) + dims, (head < heads) & (dims < half), head >= heads - kv_heads
    if weight is not None:
        first_scales, second_scales = _load_halves(weight + offsets, valid & ~is_value, half)
    pdl_wait(use_pdl)
    x += token * token_stride + offsets
    given = _load_halves(x, valid, half)
    if slots is not None:
        slot = tl.load(slots + token)
    cos_sin += tl.load(positions + token) * (2 * half) + dims
    cos, sin = _load_halves(cos_sin, dims < half, half)
    first, second = given
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * half) + eps)
        first, second = first * scale * (first_scales + offset), second * scale * (second_scales + offset)
    rotated = _rotated((first, second), cos, sin)
    _store_halves(x, rotated, valid & (head < heads - 2 * kv_heads), half)
    if slots is not None and slot >= 0:
        kv_head = head - (heads - 2 * kv_heads)
        at = slot // page_size * page_strides[0] + slot % page_size * page_strides[1] + dims
        _store_halves(k_pages + at + kv_head * page_strides[2], rotated, valid & (kv_head >= 0) & ~is_value, half)
        _store_halves(v_pages + at + (kv_head - kv_heads) * page_strides[2], given, valid & is_value, half)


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
    cos, sin = _load_halves(cos_sin, dims < half, half)
    q += token * q_token_stride + head * q_head_stride
    k += token * k_token_stride
    out += token * (heads + 1) * width
    latent = tl.load(k + channels, channels < rank, 0).to(tl.float32)
    valid = (head < heads) & (dims < half)
    queries, key = _load_halves(q + dims, valid, half), _load_halves(k + rank + dims, dims < half, half)
    _store_halves(out + head * width + rank + dims, _rotated(queries, cos, sin), valid, half)
    out += heads * width
    _store_halves(out + rank + dims, _rotated(key, cos, sin), dims < half, half)
    tl.store(out + channels, latent * tl.rsqrt(tl.sum(latent * latent) / rank + eps) * scales, channels < rank)
