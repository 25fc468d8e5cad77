"""The exact result in float64, and a bound on a correct kernel's rounding error. docs/conformance.md derives it.

The bound needs the attention weights, which no backend returns, so the result is computed here too. A test compares
it with the `reference` backend's.
"""

import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib.conformance.generation.values import Problem, SequenceValues

# A long sequence is compared on a sample of its queries that has about this many scores.
_SCORES = {"cpu": 2**16}
_SCORES_ELSEWHERE = 2**18
# A batch behind long shared prefixes is compared on a sample of its sequences, with about this many key elements.
_ELEMENTS, _FEWEST_SEQUENCES = 2**24, 6


class Expected(NamedTuple):
    rows: Tensor
    """The rows of the batch that are compared. The other fields have one entry for each."""
    out: Tensor
    out_bound: Tensor
    lse: Tensor
    lse_bound: Tensor


@dataclass(frozen=True)
class Roundoff:
    operand: float
    """The unit roundoff of queries, weights and outputs."""
    underflow: float
    """The largest absolute error of such a value below the normal range."""
    accumulator: float
    tanh: float

    @classmethod
    def of(cls, problem: Problem) -> "Roundoff":
        dtype = problem.spec.dtype
        if problem.spec.allow_fp8_query:
            return cls(2**-4, 2**-10, 2**-14, 2**-10.9)  # fp8 tensor cores keep 14 bits of a sum
        if dtype == torch.float64:
            return cls(2**-48, 2**-1000, 2**-48, 0)  # leaves room for this module's own rounding
        # Fast exponentials, PyTorch's among them, flush to 0 somewhat above float32's smallest normal, 2**-126.
        underflow = 2**-25 if dtype == torch.float16 else 2**-120
        return cls(torch.finfo(dtype).eps / 2, underflow, 2**-24, 2**-10.9 if dtype.itemsize == 2 else 0)


def expect(problem: Problem) -> Expected:
    parts, start, unit = [], 0, Roundoff.of(problem)
    count = len(problem.sequences)
    most = max(_ELEMENTS // max(1, *(each.k.numel() for each in problem.sequences)), _FEWEST_SEQUENCES)
    compared = set(Random(problem.case.seed).sample(range(count), min(most, count) if problem.case.prefixes else count))
    for index, sequence in enumerate(problem.sequences):
        if index in compared:
            rows = _sample(problem, sequence)
            parts.append((rows + start, *_attend(problem, sequence, rows, unit)))
        start += len(sequence.q)
    return Expected(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _sample(problem: Problem, sequence: SequenceValues) -> Tensor:
    queries, keys = len(sequence.q), len(sequence.k)
    max_rows = max(_SCORES.get(problem.spec.device.type, _SCORES_ELSEWHERE) // max(keys * problem.spec.num_heads, 1), 8)
    if queries <= max_rows:
        return torch.arange(queries)
    tiles = [2**power - before for power in range(queries.bit_length(), 3, -1) for before in (0, 1)]
    tail = [
        queries - back for back in (2, 64, 33, 65, 32) if sequence.parents and back <= queries
    ]  # where trees branch
    edges = [row for row in dict.fromkeys([queries - 1, 0, *tail, *tiles]) if row < queries][: max_rows // 2]
    return torch.tensor(sorted({*edges, *Random(problem.case.seed).sample(range(queries), max_rows - len(edges))}))


def _geometry(problem: Problem, sequence: SequenceValues, rows: Tensor) -> tuple[Tensor, Tensor]:
    """`[rows, keys]`: how far each key is behind each query, and whether a rule other than the bias hides it."""
    spec, key = problem.spec, torch.arange(len(sequence.k))
    node = key - (len(sequence.k) - len(sequence.q) + sequence.shift)  # negative in the prefix
    distance, masked = rows[:, None] - node, torch.zeros(len(rows), len(key), dtype=torch.bool)
    if parents := sequence.parents:
        depths: list[int] = []
        for parent in parents:
            depths.append(len(depths) if sequence.depth_is_index else 0 if parent < 0 else depths[parent] + 1)
        depth = torch.tensor(depths)
        distance = depth[rows, None] - torch.where(node < 0, node, depth[node.clamp(0, len(depths) - 1)])
        for i, row in enumerate(rows.tolist()):
            path = [n for n in range(row) if parents[n] == parents[row]] if sequence.sees_siblings else []
            while row >= 0:
                path.append(row)
                row = parents[row]
            masked[i] = (node >= 0) & ~torch.isin(node, torch.tensor(path))
    masked |= distance.abs() >= (spec.sliding_window or 2**62)
    if spec.causal:
        masked |= distance < 0
    if sequence.ranges is not None:
        masked |= (key < sequence.ranges[rows, :1]) | (key >= sequence.ranges[rows, 1:])
    return distance, masked


def _times_chosen(sequence: SequenceValues, indices: Tensor) -> Tensor:
    """`[kv_heads or 1, rows, keys]`: how often these rows of indices name each key's block."""
    block = torch.arange(len(sequence.k)) // sequence.index_block
    counts = torch.zeros(*indices.shape[:2], len(block) + 2, dtype=torch.float64)  # the first column counts -1
    counts.scatter_add_(2, indices.long() + 1, counts.new_ones(indices.shape))
    return counts[..., block + 1].transpose(0, 1)


def _attend(problem: Problem, sequence: SequenceValues, rows: Tensor, unit: Roundoff) -> list[Tensor]:
    """The output, its bound, the LSE and its bound. Scores are `[kv_heads, rows * group_size, keys]`."""
    spec, keys = problem.spec, len(sequence.k)
    heads, group, u, u_sum = spec.num_kv_heads, spec.group_size, unit.operand, unit.accumulator

    def per_head(x: Tensor | None, absent: float) -> Tensor:
        x = torch.full((spec.num_heads,), absent) if x is None else x
        return x.double().view(heads, group, 1).repeat(1, len(rows), 1)

    q = sequence.q[rows].double().unflatten(1, (heads, group)).transpose(0, 1).flatten(1, 2) * spec.scale
    k, v = (x.transpose(0, 1).to(torch.float64, copy=True) for x in (sequence.k, sequence.v))
    if spec.fp8_kv:
        k, v = k.mul_(problem.scales[0, :, None, None]), v.mul_(problem.scales[1, :, None, None])
    distance, masked = (x.repeat_interleave(group, 0) for x in _geometry(problem, sequence, rows))
    bias = times = None
    if sequence.indices is not None:
        times = _times_chosen(sequence, sequence.indices[rows]).repeat_interleave(group, 1)
        masked = masked | (times == 0)
    if sequence.bias is not None:
        bias = sequence.bias[:, rows].unflatten(0, (heads, group)).transpose(1, 2).flatten(1, 2).double()
        masked = masked | (bias == (0 if sequence.bias.dtype == torch.bool else -math.inf))
        bias = None if sequence.bias.dtype == torch.bool else bias.masked_fill(masked, 0)
    num_visible = (~masked).sum(-1, keepdim=True).double()

    scores = q @ k.mT
    error, drift = _score_error(problem, q, k, unit)
    if cap := spec.soft_cap:
        nearest = cap * torch.tanh((scores.abs() - error - drift) / cap)  # tanh is steepest towards zero
        scores = cap * torch.tanh(scores / cap)
        error = scores.abs() * (1 + unit.tanh) - nearest + 8 * u_sum * cap * q.any(-1, keepdim=True)
        drift = torch.zeros_like(drift)
    alibi_size = per_head(problem.slopes, 0).abs() * (keys + len(sequence.q))  # some kernels add slope * j
    if problem.slopes is not None:
        scores -= per_head(problem.slopes, 0) * distance.abs()
    flat = ~q.any(-1, keepdim=True) & (problem.slopes is None and problem.sinks is None)
    if bias is not None:  # it is rounded to float32 and scaled, at its own size even where a score cancels it
        scores, error, flat = scores + bias, error + 4 * u_sum * bias.abs(), flat & ~bias.any(-1, keepdim=True)
    if times is not None and (times > 1).any():  # only a diagnosis repeats a block
        scores, flat = scores + times.log(), torch.zeros_like(flat)

    # The sink is one more key, with no value. Shifting all the other scores equals shifting the sink's alone.
    sink = per_head(problem.sinks, -math.inf)
    scores = torch.cat([scores.masked_fill_(masked, -math.inf), sink], -1)
    lse = scores.logsumexp(-1, keepdim=True)
    centre = lse.nan_to_num(neginf=0)
    size = centre.abs() + alibi_size
    # A merge weights each half by its float32 LSE, whose rounding error grows with that half's scores.
    merged = problem.case.check == "merge"
    u_score = max(4 * u_sum, 2**-24 * merged)
    error = torch.cat([error, drift], -1) + u_score * ~flat * (scores.nan_to_num(neginf=0).abs_() + size + 1)
    scores -= centre
    weights, p_error, lse_error = _perturb(scores, error)

    weights, p_error, magnitude = weights[..., :-1], p_error[..., :-1], v.abs()
    out = weights @ v
    sums = u_sum * (2 * num_visible + 6 + (4 + num_visible.sqrt() / 2) * size)
    if merged:  # the halves' LSEs are float32
        sums += 2**-22 * (size + num_visible.log1p())
    # Equal weights are exact until they are normalised, and a single key is copied.
    rounded = torch.where(flat & (num_visible == 1), 0.0, u) if u > u_sum and not spec.allow_fp8_query else u
    inexact_v = bool((problem.scales[1].frexp().mantissa != 0.5).any())
    spread = rounded * (2 + merged) + 2 * u * inexact_v + sums
    bound = (p_error + spread * (weights + p_error)) @ magnitude + rounded * (2 - flat.double()) * out.abs()
    visible = (~masked).double() @ magnitude
    lost = visible * (weights + p_error).amax(-1, keepdim=True) if spec.allow_fp8_query and keys else visible
    bound += unit.underflow * (lost + 3 * max(float(problem.scales[1].max()), 1) * (visible > 0))
    lse_bound = lse_error + drift + sums + ~flat * (u + num_visible * unit.underflow) + 2**-23 * size
    lse_bound = lse_bound.masked_fill(lse == -math.inf, 0)

    def by_row(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (len(rows), group)).transpose(0, 1).flatten(1, 2)

    return [by_row(out), by_row(bound), by_row(lse)[..., 0], by_row(lse_bound)[..., 0]]


def _score_error(problem: Problem, q: Tensor, k: Tensor, unit: Roundoff) -> tuple[Tensor, Tensor]:
    """The error of each score before the cap, apart from a drift that all of a row's scores share."""
    spec, size = problem.spec, k.abs()
    inexact_k = bool((problem.scales[0].frexp().mantissa != 0.5).any())
    floor = unit.underflow * max(spec.scale, 1) / min(float(problem.scales[0].min()), 1)
    if spec.allow_fp8_query:  # the queries share one scale, or have none
        largest = max((float(each.q.abs().max()) for each in problem.sequences if len(each.q)), default=0)
        floor = max(unit.underflow, largest / 2**18) * spec.scale
    rounding = q.abs() * unit.operand * (1 + 2 * inexact_k) + floor * (q != 0)
    summing = q.abs() * unit.accumulator * (2 * (q != 0).sum(-1, keepdim=True).double() + 6)
    # A rounding in a channel where all keys agree moves every score alike, which the softmax ignores.
    agreed = (k == k[:, :1]).all(1, keepdim=True)
    drift = ((rounding * agreed) @ size[:, :1].mT).sum(-1, keepdim=True)
    return (rounding * ~agreed + summing) @ size.mT, drift


def _perturb(scores: Tensor, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of normalised scores, and the worst error of each weight and the LSE if scores err by `error`."""
    ends = []
    for moved in (scores + error, scores - error):
        total = moved.logsumexp(-1, keepdim=True).nan_to_num_(neginf=0)
        ends.append((moved.sub_(total).exp_(), total))
    (high, rise), (low, fall) = ends
    # A weight is largest when its own score rises and all the others fall.
    gap, weights = (fall - rise).exp_(), scores.exp()
    most = (high / (high + gap * (1 - low))).nan_to_num_(nan=1).masked_fill_(scores == -math.inf, 0)
    least = low * gap / (low * gap + (1 + 2**-50 - high))
    return weights, torch.maximum(most - weights, weights - least), torch.maximum(rise, -fall)
