"""What a tile of rows sees, and its running softmax, in base 2. Nothing here makes a tensor, so Gluon can call it."""

import triton
import triton.language as tl

from attnlib.backends.triton.numerics import LOG2_E, finite, tanh


@triton.jit
def _like(rows: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.broadcast(tl.cast(value, tl.float32), rows)[0]


@triton.jit
def _extremes(query_len: tl.tensor, kv_len: tl.tensor, first_row: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The positions, among the keys, of a tile's first and last queries."""
    offset = kv_len - query_len
    return first_row // S.group + offset, tl.minimum((first_row + S.rows - 1) // S.group + offset, kv_len - 1)


@triton.jit
def key_range(item: tl.tuple, scoring: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first key that a row of the item sees, and the start and stop of its share of whole tiles.

    A query sees from `behind` keys before its own to `ahead` after it.
    """
    _, query_len, kv_len, _, first_row, split, splits, _ = item
    behind, ahead = scoring[4], scoring[5]
    earliest, latest = _extremes(query_len, kv_len, first_row, S)
    low = tl.maximum(earliest, behind) - behind
    high = tl.maximum(latest + tl.minimum(ahead, kv_len - 1 - latest) + 1, low)
    tiles = (high + S.keys - 1) // S.keys - low // S.keys
    each, spare = tiles // splits, tiles % splits
    start = (low // S.keys + each * split + tl.minimum(split, spare)) * S.keys
    return low, start, tl.minimum(start + (each + (split < spare)) * S.keys, high)


@triton.jit
def view_of(
    item: tl.tuple, rows: tl.tensor, kv_head: tl.tensor, stop: tl.tensor, scoring: tl.tuple, S: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """What `weigh` needs to know of `rows`, and the factor that turns their dot products into scores."""
    scale, kv_scales, slopes = scoring[0], scoring[2], scoring[3]
    query_len, kv_len = item[1], item[2]
    positions = rows // S.group + (kv_len - query_len)
    factor, heads = _like(rows, scale), kv_head * S.group + rows % S.group
    if kv_scales is not None:
        factor *= tl.load(kv_scales + heads // (S.group // S.bundle))
    slope = 0.0 if slopes is None else tl.load(slopes + heads) * LOG2_E
    return (positions, _extremes(query_len, kv_len, item[4], S), stop, slope), factor


@triton.jit
def as_float16(main: tl.tensor, tail: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bfloat16 queries as float16, and the factor that restores each row's scores.

    fp8 converts far faster to float16 than to bfloat16. Scaling each row by a power of two, to put its largest element
    near 2**14, lets the queries follow without loss.
    """
    largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(tail), 1)).to(tl.float32)
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    factor = (exponent << 23).to(tl.float32, bitcast=True)
    return (main * inverse).to(tl.float16), (tail * inverse).to(tl.float16), factor


@triton.jit
def weigh(
    scores: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    own: tl.tensor,
    view: tl.tuple,
    factor: tl.tensor,
    scoring: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the softmax: the weights of the keys `first + columns`, the decay of earlier sums, peak and total.

    `scores` is `[rows, keys]`. In a bundle, `own` marks those whose row and key have the same KV head.
    `scoring` is the scale, the cap, the cache's scales, the ALiBi slopes, and the reach behind and ahead.
    """
    positions, extremes, stop, slope = view
    earliest, latest = extremes
    cap, behind, ahead = scoring[1], scoring[4], scoring[5]
    # `scores * unit` is the score in base 2. The product is left to the exponential's multiply-add.
    if cap is None:
        unit = factor * LOG2_E
    else:
        scores = tanh(scores * (factor / cap)[:, None], S.hardware_tanh)
        unit = _like(factor, cap * LOG2_E)
    if scoring[3] is not None:
        distance = tl.abs((positions - first)[:, None] - columns[None, :]).to(tl.float32)
        scores = scores * unit[:, None] - slope[:, None] * distance
        unit = _like(factor, 1.0)
    if own is not None:
        scores = tl.where(own, scores, float("-inf"))
    last = first + S.keys - 1
    if (last >= stop) | (last - earliest > ahead) | (latest - first > behind):
        lowest = tl.maximum(positions, behind) - behind - first
        highest = positions + tl.minimum(ahead, stop - 1 - positions) - first
        seen = (columns[None, :] >= lowest[:, None]) & (columns[None, :] <= highest[:, None])
        scores = tl.where(seen, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
    weights = tl.exp2(scores * unit[:, None] - finite(new_peak)[:, None])
    decay = tl.exp2(peak - finite(new_peak))
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)
