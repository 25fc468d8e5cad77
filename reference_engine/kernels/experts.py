"""Triton kernels for a mixture of experts. Every grid follows from the number of tokens, so a graph can replay them.

A pair is one token at one of its experts. Pair `i` belongs to token `i // per_token`, and `ids[i]` is its expert.
"""

import triton
import triton.language as tl

from attnlib.reference_engine.kernels.layers import gated, pdl_wait
from attnlib.reference_engine.kernels.matmul import rows_of

_LAST = tl.constexpr(-1e30)  # below any score, but above padding and what is already chosen


@triton.jit
def _ranks(values: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The places of the `count` largest values, from 0. All others get `count`."""
    index = tl.arange(0, values.shape[0])
    ranks = tl.full(values.shape, count, tl.int32)
    for rank in tl.static_range(count):
        best = index == tl.argmax(values, 0)
        ranks, values = tl.where(best, rank, ranks), tl.where(best, float("-inf"), values)
    return ranks


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    top_k: tl.constexpr,
    normalize: tl.constexpr,
    scale: tl.constexpr,
    groups: tl.constexpr,
    top_groups: tl.constexpr,
    shared: tl.constexpr,
    routed: tl.constexpr,
    block_g: tl.constexpr,
    block_e: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """One program per token. Its ids are distinct and in range even if its logits are NaN, as padding's may be."""
    token, index = tl.program_id(0), tl.arange(0, block_g * block_e)
    group, member = index // block_e, index % block_e
    expert, valid = group * (routed // groups) + member, (group < groups) & (member < routed // groups)
    pdl_wait(use_pdl)
    scores = tl.load(logits + token * routed + expert, valid, float("-inf"))
    if bias is None:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
        choice = scores
    else:
        scores = tl.sigmoid(scores)
        choice = scores + tl.load(bias + expert, valid, 0)
    choice = tl.where(valid, tl.where(choice > _LAST, choice, _LAST), float("-inf"))
    if top_groups < groups:
        table = tl.reshape(choice, [block_g, block_e])
        totals, best = tl.max(table, 1, return_indices=True)
        if bias is not None:
            totals += tl.max(tl.where(tl.arange(0, block_e)[None, :] == best[:, None], float("-inf"), table), 1)
        table = tl.where(_ranks(totals, top_groups)[:, None] < top_groups, table, tl.minimum(table, _LAST))
        choice = tl.reshape(table, [block_g * block_e])
    ranks = _ranks(choice, top_k)
    if normalize:
        scores /= tl.sum(tl.where(ranks < top_k, scores, 0.0)) + 1e-20
    first = token * (top_k + shared)
    tl.store(ids + first + ranks, expert, ranks < top_k)
    tl.store(weights + first + ranks, scores * scale, ranks < top_k)
    for i in tl.static_range(shared):
        tl.store(ids + first + top_k + i, routed + i)
        tl.store(weights + first + top_k + i, 1.0)


@triton.jit(do_not_specialize=["tokens"])
def group_pairs(
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    per_token: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """One program per expert, which lists its pairs in its row of `members`, `[experts, tokens]`."""
    expert, count = tl.program_id(0), 0
    pdl_wait(use_pdl)
    for start in range(0, tokens * per_token, block):
        pair = start + tl.arange(0, block)
        own = tl.load(ids + pair, pair < tokens * per_token, -1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    experts: tl.constexpr,
    pairs_per_row: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    activation: tl.constexpr,
    block_e: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A row of `out` for each pair. A program takes up to `block_m` pairs of one expert, and `block_n` of its rows.

    The grid has room for the most uneven routing, and spare programs end at once. One token needs no `members`.
    """
    tile, place = tl.program_id(1), tl.arange(0, block_m)
    pdl_wait(use_pdl)
    if members is None:
        expert, pair, valid = tl.load(ids + tile), tile + place, place == 0
    else:
        index = tl.arange(0, block_e)
        sizes = tl.load(counts + index, index < experts, 0)
        tiles = (sizes + block_m - 1) // block_m
        expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32))
        if expert >= experts:
            return
        place += (tile - tl.sum(tl.where(index < expert, tiles, 0))) * block_m
        valid = place < tl.load(counts + expert)
        pair = tl.load(members + expert * tokens + place, valid, 0)
    row, offsets = rows_of(tl.program_id(0), outputs, block_n, activation)
    columns = tl.arange(0, block_k)[None, :]
    x += (pair // pairs_per_row).to(tl.int64)[:, None] * inputs + columns
    weight += (expert.to(tl.int64) * (outputs if activation is None else 2 * outputs) + row[:, None]) * inputs + columns
    results = tl.zeros([block_m, block_n], tl.float32)
    for start in range(0, inputs, block_k):
        within = (inputs % block_k == 0) | (start + columns < inputs)
        values = tl.load(x + start, valid[:, None] & within, 0)
        results = tl.dot(values, tl.trans(tl.load(weight + start, within, 0)), results, input_precision="ieee")
    if activation is not None:
        gates, ups = tl.split(tl.reshape(results, [block_m, block_n // 2, 2]))
        results = gated(gates, ups, activation)
    out += pair.to(tl.int64)[:, None] * outputs + offsets[None, :]
    tl.store(out, results, valid[:, None] & (offsets < outputs)[None, :])


@triton.jit
def add_weighted(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    per_token: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """Add a token's pairs to its row of `out`, always in the same order. One program per token and block."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    pdl_wait(use_pdl)
    total = tl.load(out + token * size + columns, columns < size, 0).to(tl.float32)
    for i in tl.static_range(per_token):
        pair = token * per_token + i
        total += tl.load(weights + pair) * tl.load(x + pair * size + columns, columns < size, 0).to(tl.float32)
    tl.store(out + token * size + columns, total, columns < size)
