"""Triton kernels that draw a token in two rounds: a block of the vocabulary by its total weight, then a token in it.

Each round takes the largest log-weight plus Gumbel noise. So the logits are read once, few random numbers are needed,
and a rounding error in the logits seldom changes the token.
"""

import triton
import triton.language as tl


@triton.jit
def _scaled(logits: tl.tensor, tokens: tl.tensor, size: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    values = tl.load(logits + tl.program_id(0).to(tl.int64) * size + tokens, tokens < size, float("-inf"))
    return values.to(tl.float32) * (1 / tl.where(temperature > 0, temperature, 1.0))


@triton.jit
def _choose(values: tl.tensor, temperature: tl.tensor, seed: tl.tensor, counters: tl.tensor) -> tl.tensor:
    if temperature > 0:
        clocks = -tl.log(tl.maximum(tl.rand(seed, counters), 1e-30))
        values = values - tl.max(values) - tl.log(tl.maximum(clocks, 1e-30))
    return tl.argmax(values, 0)


@triton.jit
def weigh_blocks(
    logits: tl.tensor, settings: tl.tensor, weights: tl.tensor, size: tl.tensor, block: tl.constexpr
) -> None:
    """`settings` is float64 `[rows, 2]`: temperature and seed. A block with NaN or infinity weighs infinity."""
    temperature = tl.load(settings + 2 * tl.program_id(0)).to(tl.float32)
    values = _scaled(logits, tl.program_id(1) * block + tl.arange(0, block), size, temperature)
    weight = tl.max(tl.where(values != values, float("inf"), values))
    if (temperature > 0) & (tl.abs(weight) < float("inf")):
        weight += tl.log(tl.sum(tl.exp(values - weight)))
    tl.store(weights + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), weight)


@triton.jit
def pick(
    logits: tl.tensor,
    settings: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    block: tl.constexpr,
    most_blocks: tl.constexpr,
) -> None:
    row, blocks, index = tl.program_id(0), tl.cdiv(size, block), tl.arange(0, most_blocks)
    temperature, seed = tl.load(settings + 2 * row).to(tl.float32), tl.load(settings + 2 * row + 1).to(tl.int64)
    totals = tl.load(weights + row * blocks + index, index < blocks, float("-inf"))
    token = -1
    if tl.abs(tl.max(totals)) < float("inf"):
        first = _choose(totals, temperature, seed, size + index) * block
        tokens = first + tl.arange(0, block)
        token = first + _choose(_scaled(logits, tokens, size, temperature), temperature, seed, tokens)
    tl.store(out + row, token)
