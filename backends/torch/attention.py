"""Whole batches where SDPA can express them, and otherwise blocks of bounded size.

For blocks, like sequences are padded into one call, and long ones are cut by query.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib.backends.torch import sdpa
from attnlib.base import memory
from attnlib.kernel import Call, Kernel, Plan, Result
from attnlib.spec import Spec

# The most scores, or gathered key elements, in one block. One query of one sequence may exceed it.
_CPU_BLOCK, _GPU_BLOCK = 2**22, 2**27


class _Keys(NamedTuple):
    """Where a group's keys are."""

    places: tuple[Tensor, ...]  # each [seqs, width]: rows of packed keys, or pages and offsets
    counts: Tensor  # [seqs, 1, 1]: how many are real


@dataclass(frozen=True)
class _Group:
    """Sequences with one query length, and the last `width` or fewer keys of each."""

    seqs: Tensor
    rows: Tensor  # [seqs, query_len], into q
    width: int
    fewest_keys: int  # a lower bound


class TorchKernel(Kernel):
    groups: tuple[_Group, ...] = ()
    keys: list[_Keys | None]
    """Found once for all layers, but for a bucket, whose graph must find them anew."""

    def prepare(self, plan: Plan) -> None:
        if plan.graph and self.groups:
            return  # a uniform bucket always has the same groups, and a graph holds their addresses
        spec, starts = self.spec, list(accumulate(plan.host_query_lens, initial=0))
        exact = None if plan.graph else plan.host_kv_lens
        widths = [
            min(keys, spec.mask.max_keys(queries) or keys)
            for queries, keys in zip(plan.host_query_lens, exact or [plan.max_kv_len] * len(starts), strict=False)
        ]
        groups = []
        for seqs in _like_sequences(spec, plan.host_query_lens, widths):
            first_rows = torch.tensor([starts[seq] for seq in seqs], device="cpu")
            rows = first_rows[:, None] + torch.arange(plan.host_query_lens[seqs[0]], device="cpu")
            indices = (memory.upload(x, spec.device) for x in (torch.tensor(seqs, device="cpu"), rows))
            groups.append(_Group(next(indices), next(indices), widths[seqs[0]], widths[seqs[-1]] if exact else 0))
        self.groups = tuple(groups)
        self.keys = [None if plan.graph else _locate(spec, plan, group) for group in self.groups]

    def run(self, plan: Plan, call: Call) -> Result:
        q = call.q
        with torch.autocast(q.device.type, enabled=False):
            if (out := self._whole_batch(plan, call)) is not None:
                return out, None
            out = q.new_empty(q.shape) if call.out is None else call.out
            lse = q.new_empty(q.shape[:2], dtype=torch.float32) if call.return_lse else None
            for group, keys in zip(self.groups, self.keys, strict=True):
                for rows, (block_out, block_lse) in self._blocks(call, group, keys or _locate(self.spec, plan, group)):
                    out[rows] = block_out.to(out.dtype)
                    if lse is not None and block_lse is not None:
                        lse[rows] = block_lse.float()
        return out, lse

    def _whole_batch(self, plan: Plan, call: Call) -> Tensor | None:
        """Packed sequences that are all alike are a dense batch, which SDPA reads in place."""
        spec, seqs = self.spec, len(plan.host_query_lens)
        if call.cache or plan.graph or spec.batch_invariant or not _fusable(spec, call):
            return None
        if len(set(plan.host_query_lens)) != 1 or len(set(plan.host_kv_lens or ())) != 1:
            return None
        lengths = plan.max_query_len, plan.max_kv_len, plan.max_kv_len
        tensors = zip((call.q, call.k, call.v), lengths, strict=True)
        out = sdpa.dense(spec, *(x[: seqs * n].unflatten(0, (seqs, n)).transpose(1, 2) for x, n in tensors))
        return None if out is None else out.transpose(1, 2).contiguous().flatten(0, 1)

    def _blocks(self, call: Call, group: _Group, found: _Keys) -> Iterator[tuple[Tensor, Result]]:
        spec, (seqs, query_len) = self.spec, group.rows.shape
        fused, dequantised = _fusable(spec, call), call.cache is not None and spec.fp8_kv
        dtype = spec.dtype if fused and not dequantised else torch.promote_types(spec.dtype, torch.float32)
        (k, v), kv_lens = _gather(call, found.places, dtype), found.counts
        if query_len == 1 and fused and group.fewest_keys:  # a lone query sees every real key that was gathered
            q = call.q[group.rows].to(dtype).reshape(seqs, spec.num_kv_heads, spec.group_size, -1)
            out = sdpa.masked(q, k, v, (torch.arange(group.width, device=k.device) < kv_lens)[:, None], spec.scale)
            yield group.rows, (out.reshape(seqs, 1, spec.num_heads, -1), None)
            return
        if fused and group.fewest_keys == group.width:
            whole = sdpa.dense(spec, call.q[group.rows].to(dtype).transpose(1, 2), k, v)
            if whole is not None:
                yield group.rows, (whole.transpose(1, 2), None)
                return
        mask = spec.mask
        left, right = (group.width + query_len if n is None else n for n in (mask.window_left, mask.window_right))
        step = max(_block_size(spec) // (seqs * spec.num_heads * max(group.width, 1)), 1)
        for first in range(0, query_len, step):
            rows = group.rows[:, first : first + step]
            last = first + rows.shape[1]
            # Query i sits on key i + kv_len - query_len. Skip the keys that no query of the block can see.
            start = mask.first_key(first + group.fewest_keys - query_len)
            stop = max(mask.key_range(last - 1 + group.width - query_len, group.width)[1], start)
            keys = torch.arange(start, stop, device=k.device)
            distance = torch.arange(first, last, device=k.device)[:, None] + (kv_lens - query_len) - keys
            visible = (keys < kv_lens) & (distance >= -right) & (distance <= left)
            # A KV head's query heads become rows of one matrix: [seqs, kv_heads, group_size, queries, head_dim].
            q = call.q[rows].to(dtype).unflatten(2, (spec.num_kv_heads, -1)).permute(0, 2, 3, 1, 4)
            block = q, k[:, :, start:stop], v[:, :, start:stop], visible[:, None, None]
            out, lse = _sdpa(spec, *block) if fused and stop > start else _explicit(spec, call, *block, distance)
            out = out.masked_fill(~visible.any(-1)[:, None, None, :, None], 0)
            yield rows, (out.flatten(1, 2).transpose(1, 2), None if lse is None else lse.flatten(1, 2).transpose(1, 2))


def _fusable(spec: Spec, call: Call) -> bool:
    """Whether SDPA has an argument for everything that is asked."""
    return not (spec.soft_cap or spec.alibi or spec.sinks or call.return_lse)


def _block_size(spec: Spec) -> int:
    return _CPU_BLOCK if spec.device.type == "cpu" else _GPU_BLOCK


def _like_sequences(spec: Spec, query_lens: list[int], widths: list[int]) -> Iterator[list[int]]:
    """Groups of sequences, widest first, that waste at most half of a padded block."""
    group: list[int] = []
    for seq in sorted((i for i, n in enumerate(query_lens) if n), key=lambda i: (query_lens[i], -widths[i])):
        if group:
            width = widths[group[0]]
            each = width * max(query_lens[seq] * spec.num_heads, spec.num_kv_heads * spec.head_dim)
            alike = query_lens[seq] == query_lens[group[0]] and 2 * widths[seq] >= width
            if spec.batch_invariant or not alike or (len(group) + 1) * each > _block_size(spec):
                yield group
                group = []
        group.append(seq)
    if group:
        yield group


def _locate(spec: Spec, plan: Plan, group: _Group) -> _Keys:
    ends = plan.kv_lens[group.seqs, None].long()
    counts = ends.clamp(max=group.width)
    # Padding repeats the last real key, so that no unused slot is read: NaN there would survive a weight of zero.
    positions = ends - counts + torch.arange(group.width, device=ends.device)
    positions = torch.minimum(positions, ends - 1).clamp(min=0)
    if plan.page_table is None or spec.page_size is None:
        return _Keys((plan.kv_starts[group.seqs, None] + positions,), counts[:, :, None])
    pages = plan.page_table[group.seqs[:, None], positions // spec.page_size]
    return _Keys((pages.long(), positions % spec.page_size), counts[:, :, None])


def _gather(call: Call, places: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values as `[seqs, kv_heads, width, head_dim]`."""
    if not len(call.k):
        k = v = call.k.new_zeros(*places[0].shape, *call.k.shape[1:], dtype=dtype)
    else:
        places = places if call.cache else (places[0].clamp(max=len(call.k) - 1),)
        k, v = _rows(call.k, places).to(dtype), _rows(call.v, places).to(dtype)
    if call.cache is not None and call.cache.scales is not None:
        k, v = k * call.cache.scales[0, :, None], v * call.cache.scales[1, :, None]
    return k.transpose(1, 2), v.transpose(1, 2)


def _rows(x: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    """`x[index]`. Where slots are evenly spaced, `index_select` copies whole rows, five times as fast on a CPU."""
    if not x.is_cpu or (len(index) == 2 and x.stride(0) != x.shape[1] * x.stride(1)):
        return x[index]
    slots = index[0] * x.shape[1] + index[1] if len(index) == 2 else index[0]
    return x.flatten(0, -3).index_select(0, slots.flatten()).view(*slots.shape, *x.shape[-2:])


def _sdpa(spec: Spec, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Result:
    out = sdpa.masked(q.flatten(2, 3), k, v, visible.expand(-1, -1, spec.group_size, -1, -1).flatten(2, 3), spec.scale)
    return out.unflatten(2, (spec.group_size, -1)), None


def _explicit(spec: Spec, call: Call, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, distance: Tensor) -> Result:
    """What SDPA has no argument for. Scores are `[seqs, kv_heads, group_size, queries, keys]`."""
    per_head = (spec.num_kv_heads, spec.group_size, 1, 1)
    scores = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4]).mul_(spec.scale)
    if spec.soft_cap:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    if call.alibi_slopes is not None:
        scores.addcmul_(call.alibi_slopes.view(per_head), distance.abs()[:, None, None].to(scores.dtype), value=-1)
    scores.masked_fill_(~visible, -torch.inf)
    sinks = scores.new_full(per_head, -torch.inf) if call.sinks is None else call.sinks.view(per_head)
    row_max = torch.maximum(scores.amax(-1, keepdim=True), sinks) if k.shape[2] else sinks.expand(*q.shape[:-1], 1)
    row_max = row_max.masked_fill(row_max == -torch.inf, 0)
    p = scores.sub_(row_max).exp_()
    row_sum = p.sum(-1, keepdim=True) + (sinks - row_max).exp()
    out = (p.flatten(2, 3) @ v).unflatten(2, q.shape[2:4]) / row_sum
    return out, (row_max + row_sum.log()).squeeze(-1)
