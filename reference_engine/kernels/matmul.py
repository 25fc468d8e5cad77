"""Triton matrix products for few tokens, where launch overhead counts, with the surrounding elementwise work fused in.

The weights are `[outputs, inputs]`, or `[2 * outputs, inputs]` under an activation. A program reads `block_n` rows.
"""

import triton
import triton.language as tl

from attnlib.reference_engine.kernels.layers import gated, pdl_wait


@triton.jit
def rows_of(
    program: tl.tensor, outputs: tl.constexpr, block_n: tl.constexpr, activation: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's weight rows and output columns. Under an activation, gate and up rows alternate."""
    rows_per_output: tl.constexpr = 2 if activation is not None else 1
    first, index = program * (block_n // rows_per_output), tl.arange(0, block_n)
    row = tl.minimum(first + index // rows_per_output, outputs - 1) + index % rows_per_output * outputs
    return row, first + tl.arange(0, block_n // rows_per_output)


@triton.jit
def gemv(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    activation: tl.constexpr,
    add: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    unroll: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """`Kernels.project` for one token, which is bound by reading the weights."""
    row, offsets = rows_of(tl.program_id(0), outputs, block_n, activation)
    columns = tl.arange(0, block_k)[None, :]
    weight += row.to(tl.int64)[:, None] * inputs + columns
    tile = tl.load(weight, columns < inputs, 0, eviction_policy="evict_first")
    if norm_weight is not None:
        scales = tl.load(norm_weight + columns, columns < inputs, 0)
    if bias is not None:
        biases = tl.load(bias + row)
    pdl_wait(use_pdl)
    if add:
        residual = tl.load(out + offsets, offsets < outputs, 0)
    # Each thread holds 8 adjacent columns, so no reduction crosses threads until after the loop.
    acc, squares = tl.zeros([block_n, block_k // 8], tl.float32), tl.zeros([1, block_k // 8], tl.float32)
    for start in tl.range(0, inputs, block_k, num_stages=1, loop_unroll_factor=unroll):
        values, current = tl.load(x + start + columns, start + columns < inputs, 0).to(tl.float32), tile
        if norm_weight is not None:
            squares += tl.sum(tl.reshape(values * values, [1, block_k // 8, 8]), 2)
            values *= scales.to(tl.float32) + offset
            scales = tl.load(norm_weight + start + block_k + columns, start + block_k + columns < inputs, 0)
        tile = tl.load(weight + start + block_k, start + block_k + columns < inputs, 0, eviction_policy="evict_first")
        acc += tl.sum(tl.reshape(current.to(tl.float32) * values, [block_n, block_k // 8, 8]), 2)
    results = tl.sum(acc, 1)
    if norm_weight is not None:
        results *= tl.rsqrt(tl.sum(squares, 1) / inputs + eps)
    if bias is not None:
        results += biases.to(tl.float32)
    if activation is not None:
        gates, ups = tl.split(tl.reshape(results, [block_n // 2, 2]))
        results = gated(gates, ups, activation)
    if add:
        results += residual.to(tl.float32)
    tl.store(out + offsets, results, offsets < outputs)


@triton.jit(do_not_specialize=["tokens"])
def skinny_gemm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    activation: tl.constexpr,
    add: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """`Kernels.project` for `block_m` tokens in each program. The norm is faster as a kernel of its own."""
    row, offsets = rows_of(tl.program_id(1), outputs, block_n, activation)
    token, columns = tl.program_id(0) * block_m + tl.arange(0, block_m)[:, None], tl.arange(0, block_k)[None, :]
    x += token * inputs + columns
    weight += row[:, None] * inputs + columns
    out += token * outputs + offsets[None, :]
    valid = (token < tokens) & (offsets < outputs)[None, :]
    pdl_wait(use_pdl)
    if add:
        residual = tl.load(out, valid)
    results = tl.zeros([block_m, block_n], tl.float32)
    for start in range(0, inputs, block_k):
        within = (inputs % block_k == 0) | (start + columns < inputs)
        values = tl.load(x + start, (token < tokens) & within, 0)
        results = tl.dot(values, tl.trans(tl.load(weight + start, within, 0)), results)
    if bias is not None:
        results += tl.load(bias + row).to(tl.float32)[None, :]
    if activation is not None:
        gates, ups = tl.split(tl.reshape(results, [block_m, block_n // 2, 2]))
        results = gated(gates, ups, activation)
    if add:
        results += residual.to(tl.float32)
    tl.store(out, results, valid)
