"""Triton kernels for products with so few tokens that the launches and the steps around them count.

The weights are `[outputs, inputs]`, or `[2 * outputs, inputs]` under an activation. Each program reads `rows` rows.
"""

import triton
import triton.language as tl

from attnlib.reference_engine.kernels.layers import gated, wait


@triton.jit
def _share(
    program: tl.tensor, outputs: tl.constexpr, rows: tl.constexpr, activation: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's rows of the weights, and its outputs. A gate's row is followed by its partner in the second half."""
    each: tl.constexpr = 2 if activation is not None else 1
    first, index = program * (rows // each), tl.arange(0, rows)
    row = tl.minimum(first + index // each, outputs - 1) + index % each * outputs
    return row, first + tl.arange(0, rows // each)


@triton.jit
def project_one(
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
    rows: tl.constexpr,
    block: tl.constexpr,
    unroll: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """`Kernels.project` for one token, which is bound by reading the weights."""
    row, places = _share(tl.program_id(0), outputs, rows, activation)
    columns = tl.arange(0, block)[None, :]
    weight += row.to(tl.int64)[:, None] * inputs + columns
    tile = tl.load(weight, columns < inputs, 0, eviction_policy="evict_first")
    wait(early)
    # Each thread holds 8 columns in a run, so these sums need no other thread's until the end.
    sums, squares = tl.zeros([rows, block // 8], tl.float32), tl.zeros([1, block // 8], tl.float32)
    for start in tl.range(0, inputs, block, num_stages=1, loop_unroll_factor=unroll):
        values, current = tl.load(x + start + columns, start + columns < inputs, 0).to(tl.float32), tile
        if norm_weight is not None:
            squares += tl.sum(tl.reshape(values * values, [1, block // 8, 8]), 2)
            values *= tl.load(norm_weight + start + columns, start + columns < inputs, 0).to(tl.float32) + offset
        tile = tl.load(weight + start + block, start + block + columns < inputs, 0, eviction_policy="evict_first")
        sums += tl.sum(tl.reshape(current.to(tl.float32) * values, [rows, block // 8, 8]), 2)
    results = tl.sum(sums, 1)
    if norm_weight is not None:
        results *= tl.rsqrt(tl.sum(squares, 1) / inputs + eps)
    if bias is not None:
        results += tl.load(bias + row).to(tl.float32)
    if activation is not None:
        gates, ups = tl.split(tl.reshape(results, [rows // 2, 2]))
        results = gated(gates, ups, activation)
    if add:
        results += tl.load(out + places, places < outputs, 0).to(tl.float32)
    tl.store(out + places, results, places < outputs)


@triton.jit(do_not_specialize=["tokens"])
def project_few(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    activation: tl.constexpr,
    add: tl.constexpr,
    height: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """`Kernels.project` for `height` tokens in each program. It has no norm, which is faster as a kernel of its own."""
    row, places = _share(tl.program_id(1), outputs, rows, activation)
    token, columns = tl.program_id(0) * height + tl.arange(0, height)[:, None], tl.arange(0, block)[None, :]
    x += token * inputs + columns
    weight += row[:, None] * inputs + columns
    out += token * outputs + places[None, :]
    real = (token < tokens) & (places < outputs)[None, :]
    wait(early)
    if add:
        residual = tl.load(out, real)
    results = tl.zeros([height, rows], tl.float32)
    for start in range(0, inputs, block):
        within = (inputs % block == 0) | (start + columns < inputs)
        values = tl.load(x + start, (token < tokens) & within, 0)
        results = tl.dot(values, tl.trans(tl.load(weight + start, within, 0)), results)
    if bias is not None:
        results += tl.load(bias + row).to(tl.float32)[None, :]
    if activation is not None:
        gates, ups = tl.split(tl.reshape(results, [height, rows // 2, 2]))
        results = gated(gates, ups, activation)
    if add:
        results += residual.to(tl.float32)
    tl.store(out, results, real)
