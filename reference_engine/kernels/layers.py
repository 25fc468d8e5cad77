"""Triton kernels for a decoder layer. They compute in float32, and round once.

With `early`, a kernel may start before the one ahead of it has ended. Until `wait` it reads only weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait(early: tl.constexpr) -> None:
    if early:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """GELU's `(1 + tanh(y)) / 2` is `sigmoid(2 * y)`."""
    slope = gate if activation == "silu" else (gate + gate * gate * gate * 0.044715) * 1.5957691216057308
    return gate * tl.sigmoid(slope) * up


@triton.jit
def norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """One program per token."""
    columns = tl.arange(0, block)
    places, real = tl.program_id(0).to(tl.int64) * size + columns, columns < size
    scales = tl.load(weight + columns, real, 0).to(tl.float32) + offset
    wait(early)
    values = tl.load(x + places, real, 0).to(tl.float32)
    tl.store(out + places, values * tl.rsqrt(tl.sum(values * values) / size + eps) * scales, real)


@triton.jit
def gate(
    x: tl.tensor, out: tl.tensor, size: tl.constexpr, activation: tl.constexpr, block: tl.constexpr, early: tl.constexpr
) -> None:
    """From `[tokens, 2 * size]` to `[tokens, size]`. One program per token and block."""
    row, columns = tl.program_id(0).to(tl.int64) * size, tl.program_id(1) * block + tl.arange(0, block)
    gates, real = x + 2 * row + columns, columns < size
    wait(early)
    values = gated(tl.load(gates, real, 0).to(tl.float32), tl.load(gates + size, real, 0).to(tl.float32), activation)
    tl.store(out + row + columns, values, real)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def rotate(
    x: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    token_stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    step: tl.constexpr,
    block: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """One program per token and `step` heads, which it holds as two halves of `[step, half]`."""
    token = tl.program_id(0).to(tl.int64)
    head, dims = tl.program_id(1) * step + tl.arange(0, step)[:, None], tl.arange(0, block)[None, :]
    places, real = head * (2 * half) + dims, (head < heads) & (dims < half)
    wait(early)
    x += token * token_stride + places
    first, second = tl.load(x, real, 0).to(tl.float32), tl.load(x + half, real, 0).to(tl.float32)
    angles += tl.load(positions + token) * (2 * half) + dims
    cos, sin = tl.load(angles, dims < half, 0), tl.load(angles + half, dims < half, 0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * half) + eps)
        first *= scale * (tl.load(weight + places, real, 0).to(tl.float32) + offset)
        second *= scale * (tl.load(weight + places + half, real, 0).to(tl.float32) + offset)
    tl.store(x, first * cos - second * sin, real)
    tl.store(x + half, second * cos + first * sin, real)
