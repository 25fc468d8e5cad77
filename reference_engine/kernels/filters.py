"""Triton kernels that change float32 logits in place before sampling: penalties, and min-p, top-k and top-p.

Each filter keeps the logits at or above a floor, which bisection finds without a sort. To make that search short, it
first runs on the maxima of `block` columns of the row. They are a subset, so their floor is never too high, and it
usually leaves few more candidates than the filter keeps.
"""

import triton
import triton.language as tl

# Float32 bit patterns, with the magnitude of negative ones inverted, are ordered as their values. These are infinities.
_LOWEST, _HIGHEST = tl.constexpr(-0x7F800001), tl.constexpr(0x7F800000)


@triton.jit
def penalize(
    logits: tl.tensor, counts: tl.tensor, settings: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> None:
    """One program per row of `settings` and block of the vocabulary."""
    settings += 5 * tl.program_id(0)
    row, slot = tl.load(settings).to(tl.int64), tl.load(settings + 1).to(tl.int64)
    repetition, presence, frequency = tl.load(settings + 2), tl.load(settings + 3), tl.load(settings + 4)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    seen = tl.load(counts + slot * size + tokens, tokens < size, 0)
    values, written = tl.load(logits + row * size + tokens, seen > 0, 0), (seen >> 1).to(tl.float32)
    values = tl.where(values > 0, values / repetition, values * repetition)
    tl.store(logits + row * size + tokens, values - tl.minimum(written, 1.0) * presence - written * frequency, seen > 0)


@triton.jit
def _as_float(ordered: tl.tensor) -> tl.tensor:
    return tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)


@triton.jit
def _total(
    x: tl.tensor, size: tl.tensor, floor: tl.tensor, row_max: tl.tensor, temperature: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """The mass of the values at or above `floor`, where `row_max` has 1. With no `temperature`, their number."""
    totals = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        index = start + tl.arange(0, block)
        values = tl.load(x + index, index < size, float("-inf"))
        if temperature is None:
            totals += tl.where(values >= floor, 1.0, 0.0)
        else:
            totals += tl.where(values >= floor, tl.exp((values - row_max) * (1 / temperature)), 0.0)
    return tl.sum(totals)


@triton.jit
def _bisect(
    x: tl.tensor, size: tl.tensor, goal: tl.tensor, row_max: tl.tensor, temperature: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """The highest floor whose `_total` reaches `goal` and holds a value, or else -inf."""
    low, high = tl.full([], _LOWEST, tl.int32), tl.full([], _HIGHEST, tl.int32)
    for _ in range(32):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        enough = _total(x, size, _as_float(middle), row_max, temperature, block) >= tl.maximum(goal, 0.5)
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return _as_float(low)


@triton.jit
def _copy_candidates(
    x: tl.tensor, out: tl.tensor, floor: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    count = 0
    for start in range(0, size, block):
        index = start + tl.arange(0, block)
        values = tl.load(x + index, index < size, float("-inf"))
        kept = (values >= floor) & (values > float("-inf"))
        tl.store(out + count + tl.cumsum(kept.to(tl.int32), 0) - 1, values, kept)
        count += tl.sum(kept.to(tl.int32))
    return count


@triton.jit
def truncate(
    logits: tl.tensor, settings: tl.tensor, scratch: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> None:
    """One program per row of `settings`. Each has `block + size` of `scratch`, for the maxima and the candidates."""
    settings += 5 * tl.program_id(0)
    logits += tl.load(settings).to(tl.int64) * size
    temperature, margin = tl.load(settings + 1), tl.load(settings + 2)
    top_k, top_p = tl.load(settings + 3), tl.load(settings + 4)
    maxima, index = scratch + tl.program_id(0).to(tl.int64) * (block + size), tl.arange(0, block)
    largest = tl.full([block], float("-inf"), tl.float32)
    for start in range(0, size, block):
        largest = tl.maximum(largest, tl.load(logits + start + index, start + index < size, float("-inf")))
    tl.store(maxima + index, largest)
    tl.debug_barrier()  # threads read what others have stored
    row_max = tl.max(largest)
    floor = row_max - margin
    if (top_k < size) | (top_p < 1):
        if top_k < size:
            mass = 0.0
            floor = tl.maximum(floor, _bisect(maxima, block, top_k, row_max, None, block))
        else:
            mass = _total(logits, size, floor, row_max, temperature, block)
            floor = tl.maximum(floor, _bisect(maxima, block, top_p * mass, row_max, temperature, block))
        candidates = maxima + block
        count = _copy_candidates(logits, candidates, floor, size, block)
        tl.debug_barrier()
        if top_k < size:
            floor = tl.maximum(floor, _bisect(candidates, count, top_k, row_max, None, block))
            mass = _total(candidates, count, floor, row_max, temperature, block)
        if top_p < 1:
            floor = tl.maximum(floor, _bisect(candidates, count, top_p * mass, row_max, temperature, block))
    for start in range(0, size, block):
        values = tl.load(logits + start + index, start + index < size, 0)
        tl.store(logits + start + index, float("-inf"), (start + index < size) & (values < floor))
