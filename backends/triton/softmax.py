"""The online softmax, in base 2. Nothing here makes a tensor, so Gluon can call it."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnlib.backends.triton.mask import apply_mask, distances, row_mask, split_columns
from attnlib.backends.triton.numerics import LOG2_E, tanh, zero_if_neg_inf


class RowState(NamedTuple):
    """What stays the same for a tile's rows over all of its keys."""

    mask: tl.tuple
    scale: tl.tensor  # turns a dot product into a score
    alibi_slope: tl.tensor
    bias: tl.tensor  # pointers to each row's first key


@triton.jit
def _like(rows: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.broadcast(tl.cast(value, tl.float32), rows)[0]


@triton.jit
def row_state(item: tl.tuple, rows: tl.tensor, q_scale: tl.tensor, args: tl.tuple, CFG: tl.constexpr) -> RowState:
    scale, heads = _like(rows, args.scale), item.kv_head * CFG.group + rows % CFG.group
    if args.kv_scales is not None:
        scale *= tl.load(args.kv_scales + heads // (CFG.group // CFG.kv_heads_per_cta))
    slope = 0.0 if args.alibi_slopes is None else tl.load(args.alibi_slopes + heads) * LOG2_E
    bias = 0
    if args.bias is not None:
        query = tl.minimum(rows // CFG.group, item.query_len - 1)
        bias = args.bias + item.seq * _stride(args.bias_seq_stride) + heads * _stride(args.bias_head_stride)
        bias += query * _stride(args.bias_query_stride)
    return RowState(row_mask(rows, item, args, CFG), scale * q_scale, slope, bias)


@triton.jit
def _stride(disguised: tl.tensor) -> tl.tensor:
    return (disguised.to(tl.int64) - 3) >> 1


@triton.jit
def _load_bias(
    rows: tl.tuple, first: tl.tensor, columns: tl.tensor, keys: tl.tuple, args: tl.tuple, CFG: tl.constexpr
) -> tl.tensor:
    fixed, origin = split_columns(first, columns)
    at = rows.bias[:, None] + origin.to(tl.int64) * args.bias_key_stride + fixed.to(tl.int64) * args.bias_key_stride
    return tl.load(at, fixed >= 0 if CFG.chosen_keys else fixed < keys.stop - origin, 0)


@triton.jit
def _in_base_2(bias: tl.tensor) -> tl.tensor:
    """A mask of a dtype's lowest value must stay finite: a row of those alone weighs its keys equally."""
    x = bias.to(tl.float32)
    if bias.dtype != tl.float16:
        x = tl.where(x == float("-inf"), x, tl.maximum(x, -2e38))
    return x * LOG2_E


@triton.jit
def as_float16(main: tl.tensor, tail: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bfloat16 queries as float16, and the scale that restores each row's scores.

    fp8 converts far faster to float16 than to bfloat16. Scaling each row by a power of two, to put its largest element
    near 2**14, lets the queries follow without loss.
    """
    largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(tail), 1)).to(tl.float32)
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    q_scale = (exponent << 23).to(tl.float32, bitcast=True)
    return (main * inverse).to(tl.float16), (tail * inverse).to(tl.float16), q_scale


@triton.jit
def final_scores(
    scores: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    same_head: tl.tensor,
    rows: tl.tuple,
    keys: tl.tuple,
    args: tl.tuple,
    CFG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Capped, biased and masked scores for the keys `first + columns`, and each row's `unit` for them.

    `scores * unit` is the score in base 2. The product is left to the exponential's multiply-add.

    `scores` is `[rows, keys]`. Where a tile has several KV heads, `same_head` marks the pairs that belong together.
    Chosen keys come as `columns`, with a `first` of 0.
    """
    if args.soft_cap is None:
        unit = rows.scale * LOG2_E
    else:
        scores = tanh(scores * (rows.scale / args.soft_cap)[:, None], CFG.hardware_tanh)
        unit = _like(rows.scale, args.soft_cap * LOG2_E)
    if args.alibi_slopes is not None:
        distance = distances(rows.mask, first, columns, CFG).to(tl.float32)
        scores = scores * unit[:, None] - rows.alibi_slope[:, None] * distance
        unit = _like(rows.scale, 1.0)
    if args.bias is not None:
        bias = _load_bias(rows, first, columns, keys, args, CFG)
        if bias.dtype == tl.uint8:
            scores = tl.where(bias != 0, scores, float("-inf"))
        else:
            scores, unit = scores * unit[:, None] + _in_base_2(bias), _like(rows.scale, 1.0)
    if same_head is not None:
        scores = tl.where(same_head, scores, float("-inf"))
    return apply_mask(scores, rows.mask, first, columns, keys, args, CFG), unit


@triton.jit
def exponentiate(scores: tl.tensor, unit: tl.tensor, row_max: tl.tensor, new_max: tl.tensor) -> tl.tuple:
    """The weights `p`, and the factor `alpha` for what was summed under `row_max`."""
    offset = zero_if_neg_inf(new_max)
    return tl.exp2(scores * unit[:, None] - offset[:, None]), tl.exp2(row_max - offset)
