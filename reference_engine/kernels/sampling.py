"""Triton kernels that sample in two rounds: a block of the vocabulary by its log-sum-exp, then a token within it.

Each round uses the Gumbel-max trick. So the logits are read once, few random numbers are needed, and a rounding error
in the logits seldom changes the token.
"""

import triton
import triton.language as tl


@triton.jit
def _load_scaled(logits: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    values = tl.load(logits + tl.program_id(0).to(tl.int64) * vocab_size + tokens, tokens < vocab_size, float("-inf"))
    return values.to(tl.float32) * (1 / tl.where(temperature > 0, temperature, 1.0))


@triton.jit
def _gumbel_argmax(values: tl.tensor, temperature: tl.tensor, seed: tl.tensor, counters: tl.tensor) -> tl.tensor:
    if temperature > 0:
        exponentials = -tl.log(tl.maximum(tl.rand(seed, counters), 1e-30))
        values = values - tl.max(values) - tl.log(tl.maximum(exponentials, 1e-30))
    return tl.argmax(values, 0)


@triton.jit
def block_logsumexp(
    logits: tl.tensor, settings: tl.tensor, block_lse: tl.tensor, vocab_size: tl.tensor, block: tl.constexpr
) -> None:
    """`settings` is float64 `[rows, 2]`: temperature and seed. A block with NaN or +inf gives +inf."""
    temperature = tl.load(settings + 2 * tl.program_id(0)).to(tl.float32)
    values = _load_scaled(logits, tl.program_id(1) * block + tl.arange(0, block), vocab_size, temperature)
    lse = tl.max(tl.where(values != values, float("inf"), values))
    if (temperature > 0) & (tl.abs(lse) < float("inf")):
        lse += tl.log(tl.sum(tl.exp(values - lse)))
    tl.store(block_lse + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), lse)


@triton.jit
def sample_token(
    logits: tl.tensor,
    settings: tl.tensor,
    block_lse: tl.tensor,
    out: tl.tensor,
    vocab_size: tl.tensor,
    block: tl.constexpr,
    max_blocks: tl.constexpr,
) -> None:
    row, blocks, index = tl.program_id(0), tl.cdiv(vocab_size, block), tl.arange(0, max_blocks)
    temperature, seed = tl.load(settings + 2 * row).to(tl.float32), tl.load(settings + 2 * row + 1).to(tl.int64)
    totals = tl.load(block_lse + row * blocks + index, index < blocks, float("-inf"))
    token = -1
    if tl.abs(tl.max(totals)) < float("inf"):
        first = _gumbel_argmax(totals, temperature, seed, vocab_size + index) * block
        tokens = first + tl.arange(0, block)
        token = first + _gumbel_argmax(_load_scaled(logits, tokens, vocab_size, temperature), temperature, seed, tokens)
    tl.store(out + row, token)
