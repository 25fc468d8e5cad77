"""The oracle: the definition of attention in float64, one sequence and one head at a time."""

from typing import TypeAlias

import torch
from torch import Tensor

from attnlib.backend import Backend
from attnlib.base.checks import FLOAT_DTYPES, FP8_DTYPES
from attnlib.capabilities import Region
from attnlib.kernel import Call, Kernel, Limits, Plan, Result
from attnlib.spec import Phase, Spec

Pair: TypeAlias = tuple[Tensor, Tensor]


def geometry(spec: Spec, kv_len: int, j: Tensor, query_len: int, ranges: Tensor | None, parents: Tensor | None) -> Pair:
    """For one sequence's queries and its keys `j`: their distances, and which pairs are visible."""
    prefix = kv_len - query_len  # the last query sits on the last key
    query_at, key_at = prefix + torch.arange(query_len, device=j.device), j.clone()
    visible = torch.ones(query_len, len(j), dtype=torch.bool, device=j.device)
    if parents is not None:
        for node, parent in enumerate(parents.tolist()):
            query_at[node] = prefix if parent < 0 else query_at[parent] + 1
            key_at[j == prefix + node] = query_at[node]
            visible[node] = (j < prefix if parent < 0 else visible[parent]) | (j == prefix + node)
    distance = query_at[:, None] - key_at[None, :]
    if spec.causal:
        visible &= distance >= 0
    if spec.sliding_window:
        visible &= distance.abs() < spec.sliding_window
    if ranges is not None:
        visible &= (ranges[:, :1] <= j) & (j < ranges[:, 1:])
    return distance, visible


def attend(spec: Spec, q: Tensor, k: Tensor, v: Tensor, added: Tensor, visible: Tensor, sink: float) -> Pair:
    """One head of one sequence: `q` is `[queries, head_dim]`, and `k` and `v` have a row for each key."""
    scores = spec.scale * (q @ k.T)
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    scores = (scores + added).masked_fill(~visible, -torch.inf)

    lse = torch.cat([scores, scores.new_full((len(q), 1), sink)], dim=1).logsumexp(dim=1)
    weights = torch.where(scores == -torch.inf, 0.0, torch.exp(scores - lse[:, None]))
    return weights @ v, lse


class ReferenceKernel(Kernel):
    def run(self, plan: Plan, call: Call) -> Result:
        spec, q = self.spec, call.q.double()
        out, lse = q.new_empty(*q.shape[:2], spec.head_dim_v), q.new_empty(q.shape[:2])
        slopes = [0.0] * spec.num_heads if call.alibi_slopes is None else call.alibi_slopes.tolist()
        sinks = [-torch.inf] * spec.num_heads if call.sinks is None else call.sinks.tolist()
        starts = plan.query_starts.tolist()
        for seq, kv_len in enumerate(plan.kv_lens.tolist()):
            rows, query_len = slice(starts[seq], starts[seq + 1]), starts[seq + 1] - starts[seq]
            # Keys behind every query's window may be gone.
            first = max(kv_len - query_len - spec.sliding_window + 1, 0) if spec.sliding_window else 0
            j = torch.arange(first, kv_len, device=q.device)
            k, v = _keys(plan, call, seq, j)
            ranges, parents = (x if x is None else x[rows] for x in (plan.key_ranges, plan.parents))
            distance, visible = geometry(spec, kv_len, j, query_len, ranges, parents)
            for head in range(spec.num_heads):
                kv_head, added = head // spec.group_size, -slopes[head] * distance.abs().double()
                if call.bias is not None and added.numel():
                    added += _bias(call.bias, seq, head, query_len, kv_len)[:, first:]
                if call.indices is not None:
                    chosen = call.indices[rows] if call.indices.dim() == 2 else call.indices[rows, kv_head]
                    for row, blocks in enumerate(chosen):
                        added[row, ~torch.isin(j // spec.index_block, blocks)] = -torch.inf
                out[rows, head], lse[rows, head] = attend(
                    spec, q[rows, head], k[:, kv_head], v[:, kv_head], added, visible, sinks[head]
                )
        return out.to(spec.dtype), lse.float()


def _bias(bias: Tensor, seq: int, head: int, query_len: int, kv_len: int) -> Tensor:
    """What one head of one sequence adds to its scores, as float64 `[query_len, kv_len]`."""
    own = bias[seq % bias.shape[0], head % bias.shape[1], :query_len, :kv_len].expand(query_len, kv_len).double()
    return own.log() if bias.dtype == torch.bool else own


def _keys(plan: Plan, call: Call, seq: int, positions: Tensor) -> Pair:
    """A sequence's keys and values at these positions, as float64 `[positions, kv_heads, head_dim]`."""
    if call.cache is None or plan.page_table is None:
        rows = plan.kv_starts[seq] + positions
        return call.k[rows].double(), call.v[rows].double()
    slots = plan.page_table[seq, positions // call.cache.page_size].long(), positions % call.cache.page_size
    k, v = call.k[slots].double(), call.v[slots].double()
    scales = call.cache.scales
    return (k, v) if scales is None else (k * scales[0, :, None], v * scales[1, :, None])


class Reference(Backend):
    name = "reference"
    ignores_unused_nan = True
    regions = (
        Region(
            device=None,
            dtype=FLOAT_DTYPES,
            kv_dtype=FP8_DTYPES,
            head_dim=None,
            by_name_only="it is the float64 oracle, and is never chosen automatically",
            soft_cap=True,
            sliding_window=True,
            alibi=True,
            sinks=True,
            key_ranges=True,
            tree=True,
            bias=True,
            head_dim_v=True,
            latent=True,
            top_k=True,
            index_block=True,
            return_lse=True,
            batch_invariant=True,
            device_lengths=True,
        ),
    )

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        return ReferenceKernel(spec, limits, workspace)


BACKEND = Reference()
