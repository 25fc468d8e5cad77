"""The oracle: the definition of attention in float64, one sequence and one head at a time."""

import torch
from torch import Tensor

from attnlib.backend import Backend
from attnlib.base.checks import FLOAT_DTYPES, FP8_DTYPES
from attnlib.capabilities import Region
from attnlib.kernel import Call, Kernel, Limits, Plan, Result
from attnlib.spec import Phase, Spec


def attend(spec: Spec, q: Tensor, k: Tensor, v: Tensor, slope: float, sink: float) -> tuple[Tensor, Tensor]:
    """One head of one sequence: `q` is `[queries, head_dim]`, and `k` and `v` are `[keys, head_dim]`."""
    i = torch.arange(len(q), device=q.device)[:, None]
    j = torch.arange(len(k), device=q.device)[None, :]
    distance = (i + len(k) - len(q)) - j  # the last query sits on the last key

    scores = spec.scale * (q @ k.T)
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    scores = scores - slope * distance.abs().double()
    if spec.causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if spec.sliding_window:
        scores = scores.masked_fill(distance.abs() >= spec.sliding_window, -torch.inf)

    lse = torch.cat([scores, scores.new_full((len(q), 1), sink)], dim=1).logsumexp(dim=1)
    weights = torch.where(scores == -torch.inf, 0.0, torch.exp(scores - lse[:, None]))
    return weights @ v, lse


class ReferenceKernel(Kernel):
    def run(self, plan: Plan, call: Call) -> Result:
        spec, q = self.spec, call.q.double()
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2])
        slopes = [0.0] * spec.num_heads if call.alibi_slopes is None else call.alibi_slopes.tolist()
        sinks = [-torch.inf] * spec.num_heads if call.sinks is None else call.sinks.tolist()
        starts = plan.query_starts.tolist()
        for seq, kv_len in enumerate(plan.kv_lens.tolist()):
            rows = slice(starts[seq], starts[seq + 1])
            # Keys behind every query's window may be gone, and dropping them moves no distance.
            first = max(kv_len - len(q[rows]) - spec.sliding_window + 1, 0) if spec.sliding_window else 0
            k, v = _keys(plan, call, seq, torch.arange(first, kv_len, device=q.device))
            for head in range(spec.num_heads):
                kv_head = head // spec.group_size
                out[rows, head], lse[rows, head] = attend(
                    spec, q[rows, head], k[:, kv_head], v[:, kv_head], slopes[head], sinks[head]
                )
        return out.to(spec.dtype), lse.float()


def _keys(plan: Plan, call: Call, seq: int, positions: Tensor) -> tuple[Tensor, Tensor]:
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
            return_lse=True,
            batch_invariant=True,
            device_lengths=True,
        ),
    )

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        return ReferenceKernel(spec, limits, workspace)


BACKEND = Reference()
