"""Whole batches where SDPA can express them, and otherwise blocks of bounded size.

For blocks, like sequences are padded into one call, and long ones are cut by query. In sparse attention, each
query gathers keys of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib.backends.torch import masks, sdpa, sparse
from attnlib.base import memory
from attnlib.base.mask import Mask
from attnlib.base.per_query import TREE_NODES
from attnlib.kernel import Call, Kernel, Plan, Result
from attnlib.spec import Spec

# The most scores, or gathered key elements, in one block. One query of one sequence may exceed it.
_CPU_BLOCK, _GPU_BLOCK = 2**22, 2**27


class _Keys(NamedTuple):
    """Where a group's keys are."""

    places: tuple[Tensor, ...]  # each [seqs, width]: rows of packed keys, or pages and offsets
    counts: Tensor  # [seqs, 1, 1]: how many are real
    skipped: Tensor  # [seqs, 1, 1]: how many of each sequence's keys come before them
    ranges: Tensor | None  # [seqs, query_len, 2], counted among them
    trees: masks.Trees | None


@dataclass(frozen=True)
class _Group:
    """Sequences with one query length, and the last `width` or fewer keys of each."""

    seqs: Tensor
    rows: Tensor  # [seqs, query_len], into q
    width: int
    fewest_keys: int  # a lower bound
    whole: bool  # whether the host knows that no key is left out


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
        if exact and plan.key_ranges is not None and plan.key_ranges.is_cpu:
            firsts = plan.key_ranges[:, 0].tolist()
            for seq, (start, stop) in enumerate(pairwise(starts)):
                widths[seq] = min(widths[seq], exact[seq] - min(firsts[start:stop], default=0))
        groups = []
        for seqs in _like_sequences(spec, plan.host_query_lens, widths):
            first_rows = torch.tensor([starts[seq] for seq in seqs], device="cpu")
            rows = first_rows[:, None] + torch.arange(plan.host_query_lens[seqs[0]], device="cpu")
            indices = (memory.upload(x, spec.device) for x in (torch.tensor(seqs, device="cpu"), rows))
            width, fewest = widths[seqs[0]], widths[seqs[-1]] if exact else 0
            whole = spec.bias and exact is not None and all(exact[seq] <= width for seq in seqs)
            groups.append(_Group(next(indices), next(indices), width, fewest, whole))
        self.groups = tuple(groups)
        self.keys = [None if plan.graph else _locate(spec, plan, group) for group in self.groups]

    def run(self, plan: Plan, call: Call) -> Result:
        spec, q = self.spec, call.q
        if call.bias is not None:
            call = call._replace(bias=memory.unexpanded(call.bias))
        with torch.autocast(q.device.type, enabled=False):
            if (out := self._whole_batch(plan, call)) is not None:
                return out, None
            out = q.new_empty((q.shape[0], spec.num_heads, spec.head_dim_v)) if call.out is None else call.out
            lse = q.new_empty(q.shape[:2], dtype=torch.float32) if call.return_lse else None
            blocks = self._blocks if call.indices is None else self._sparse_blocks
            for group, keys in zip(self.groups, self.keys, strict=True):
                for rows, (block_out, block_lse) in blocks(call, group, keys or _locate(spec, plan, group)):
                    out[rows] = block_out.to(out.dtype)
                    if lse is not None and block_lse is not None:
                        lse[rows] = block_lse.float()
        return out, lse

    def _whole_batch(self, plan: Plan, call: Call) -> Tensor | None:
        """Packed sequences that are all alike are a dense batch, which SDPA reads in place."""
        spec, seqs = self.spec, len(plan.host_query_lens)
        if call.cache or plan.graph or spec.batch_invariant or spec.key_ranges or spec.tree or spec.top_k:
            return None
        if not _fusable(spec, call) or len(set(plan.host_query_lens)) != 1 or len(set(plan.host_kv_lens or ())) != 1:
            return None
        lengths = plan.max_query_len, plan.max_kv_len, plan.max_kv_len
        tensors = zip((call.q, call.k, call.v), lengths, strict=True)
        q, k, v = (x[: seqs * n].unflatten(0, (seqs, n)).transpose(1, 2) for x, n in tensors)
        out = sdpa.dense(spec, q, k, v) if call.bias is None else sdpa.biased(spec, q, k, v, call.bias)
        return None if out is None else out.transpose(1, 2).contiguous().flatten(0, 1)

    def _blocks(self, call: Call, group: _Group, found: _Keys) -> Iterator[tuple[Tensor, Result]]:
        spec, (seqs, query_len) = self.spec, group.rows.shape
        fused, dtype = _fusable(spec, call), _working_dtype(spec, call)
        (k, v), kv_lens = _gather(spec, call, found.places, dtype), found.counts
        unmasked = fused and not (spec.key_ranges or spec.bias or (spec.tree and query_len > 1))
        if query_len == 1 and unmasked and group.fewest_keys:  # a lone query sees every real key that was gathered
            q = call.q[group.rows].to(dtype).reshape(seqs, spec.num_kv_heads, spec.group_size, -1)
            out = sdpa.masked(q, k, v, (torch.arange(group.width, device=k.device) < kv_lens)[:, None], spec.scale)
            yield group.rows, (out.reshape(seqs, 1, spec.num_heads, -1), None)
            return
        if unmasked and group.fewest_keys == group.width:
            whole = sdpa.dense(spec, call.q[group.rows].to(dtype).transpose(1, 2), k, v)
            if whole is not None:
                yield group.rows, (whole.transpose(1, 2), None)
                return
        step = max(_block_size(spec) // (seqs * spec.num_heads * max(group.width, 1)), 1)
        for first in range(0, query_len, step):
            queries = slice(first, min(first + step, query_len))
            rows, keys = group.rows[:, queries], _reach(spec, group, found, queries)
            distance, visible, added = _mask(spec, call.bias, group, found, queries, keys)
            # A KV head's query heads become rows of one matrix: [seqs, kv_heads, group_size, queries, head_dim].
            q = call.q[rows].to(dtype).unflatten(2, (spec.num_kv_heads, -1)).permute(0, 2, 3, 1, 4)
            yield rows, _attend(spec, call, q, k[:, :, keys], v[:, :, keys], visible, added, distance)

    def _sparse_blocks(self, call: Call, group: _Group, found: _Keys) -> Iterator[tuple[Tensor, Result]]:
        """Each query becomes a sequence of its own, whose keys are those that it chose."""
        assert call.indices is not None
        spec, (seqs, query_len), dtype = self.spec, group.rows.shape, _working_dtype(self.spec, call)
        each = prod(sparse.most_keys(spec, group.width)) * max(spec.num_heads, _key_elements(spec))
        step = max(_block_size(spec) // max(seqs * each, 1), 1)
        for first in range(0, query_len, step):
            queries = slice(first, min(first + step, query_len))
            rows = group.rows[:, queries]
            keys, real = sparse.chosen_keys(spec, call.indices[rows], found.skipped, found.counts, group.width)
            shape = rows.numel(), keys.shape[2], 1, 1, keys.shape[3]
            distance, visible = (x.view(shape) for x in _geometry(spec, group, found, queries, keys.flatten(2)))
            visible, added = visible & real.view(shape), None
            if call.bias is not None and call.bias.numel():
                part = sparse.bias_at(spec, call.bias, group.seqs, queries, keys + found.skipped[..., None])
                visible, added = _with_bias(spec, visible, part)
            places = (x.gather(1, keys.flatten(1)).view_as(keys).flatten(0, 1) for x in found.places)
            k, v = _gather(spec, call, tuple(x.mT.squeeze(2) for x in places), dtype)
            q = call.q[rows].to(dtype).reshape(shape[0], spec.num_kv_heads, spec.group_size, 1, -1)
            yield rows.reshape(-1, 1), _attend(spec, call, q, k, v, visible, added, distance)


def _attend(
    spec: Spec, call: Call, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, added: Tensor | None, distance: Tensor
) -> Result:
    """One block's output and LSE, with queries before heads."""
    block = q, k, v, visible, added
    out, lse = _sdpa(spec, *block) if _fusable(spec, call) and k.shape[2] else _explicit(spec, call, *block, distance)
    out = out.masked_fill(~visible.any(-1, keepdim=True), 0)
    return out.flatten(1, 2).transpose(1, 2), None if lse is None else lse.flatten(1, 2).transpose(1, 2)


def _reach(spec: Spec, group: _Group, found: _Keys, queries: slice) -> slice:
    """The gathered keys that a block of queries may see. Query i sits on key i + kv_len - query_len."""
    query_len, mask = group.rows.shape[1], Mask(spec.causal or spec.tree, spec.sliding_window)
    branches = spec.tree and queries.stop > query_len - TREE_NODES  # such a node may be a root
    start = mask.first_key((0 if branches else queries.start) + group.fewest_keys - query_len)
    stop = mask.key_range(queries.stop - 1 + group.width - query_len, group.width)[1]
    if found.ranges is not None and found.ranges.is_cpu:
        ranges = found.ranges[:, queries]
        start, stop = max(start, int(ranges[..., 0].min())), min(stop, int(ranges[..., 1].max()))
    return slice(start, max(stop, start))


def _mask(
    spec: Spec, bias: Tensor | None, group: _Group, found: _Keys, queries: slice, reach: slice
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A block's distances, what it sees and what a float bias adds. They broadcast to its scores."""
    keys = torch.arange(reach.start, reach.stop, device=found.counts.device)
    distance, visible = (x[:, None, None] for x in _geometry(spec, group, found, queries, keys))
    if bias is None or not bias.numel() or not len(keys):
        return distance, visible, None
    part = masks.bias_block(bias, group.seqs, queries, reach if group.whole else keys + found.skipped)
    return distance, *_with_bias(spec, visible, part.unflatten(1, (min(part.shape[1], spec.num_kv_heads), -1)))


def _geometry(spec: Spec, group: _Group, found: _Keys, queries: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Distances and what is visible, as `[seqs, queries, keys]`, to which `keys` broadcasts."""
    query_len, kv_lens = group.rows.shape[1], found.counts
    nodes, visible = keys - (kv_lens - query_len), keys < kv_lens
    if found.trees is None:
        distance = torch.arange(queries.start, queries.stop, device=keys.device)[:, None] - nodes
    else:
        distance, ancestors = found.trees.block(queries, nodes)
        visible = visible & ancestors
    left, right = (group.width + query_len if n is None else n for n in (spec.mask.window_left, spec.mask.window_right))
    visible = visible & (distance >= -right) & (distance <= left)
    if found.ranges is not None:
        visible &= (keys >= found.ranges[:, queries, :1]) & (keys < found.ranges[:, queries, 1:])
    return distance, visible


def _with_bias(spec: Spec, visible: Tensor, part: Tensor) -> tuple[Tensor, Tensor | None]:
    if part.dtype == torch.bool:
        return visible & part, None
    part = part.float() if part.dtype == torch.float64 != spec.dtype else part  # which may overflow to -inf
    return visible & (part != -torch.inf), part


def _fusable(spec: Spec, call: Call) -> bool:
    """Whether SDPA has an argument for everything that is asked."""
    return not (spec.soft_cap or spec.alibi or spec.sinks or call.return_lse)


def _working_dtype(spec: Spec, call: Call) -> torch.dtype:
    dequantised = call.cache is not None and spec.fp8_kv
    narrow = _fusable(spec, call) and not dequantised and (call.bias is None or sdpa.takes(call.bias, spec.dtype))
    return spec.dtype if narrow else torch.promote_types(spec.dtype, torch.float32)


def _key_elements(spec: Spec) -> int:
    return spec.num_kv_heads * max(spec.head_dim, spec.head_dim_v)


def _block_size(spec: Spec) -> int:
    return _CPU_BLOCK if spec.device.type == "cpu" else _GPU_BLOCK


def _like_sequences(spec: Spec, query_lens: list[int], widths: list[int]) -> Iterator[list[int]]:
    """Groups of sequences, widest first, that waste at most half of a padded block."""
    group: list[int] = []
    key_elements = _key_elements(spec)
    for seq in sorted((i for i, n in enumerate(query_lens) if n), key=lambda i: (query_lens[i], -widths[i])):
        if group:
            width = widths[group[0]]
            each = width * max(query_lens[seq] * spec.num_heads, key_elements)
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
    skipped = ends - counts
    positions = skipped + torch.arange(group.width, device=ends.device)
    positions = torch.minimum(positions, ends - 1).clamp(min=0)
    if plan.page_table is None or spec.page_size is None:
        places: tuple[Tensor, ...] = (plan.kv_starts[group.seqs, None] + positions,)
    else:
        places = plan.page_table[group.seqs[:, None], positions // spec.page_size].long(), positions % spec.page_size
    ranges = None if plan.key_ranges is None else plan.key_ranges[group.rows] - skipped[:, :, None]
    trees = None if plan.parents is None else masks.Trees.of(plan.parents[group.rows])
    return _Keys(places, counts[:, :, None], skipped[:, :, None], ranges, trees)


def _gather(spec: Spec, call: Call, places: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values as `[seqs, kv_heads, width, head_dim]`. Places are `[seqs, width]`, or one for each head."""
    sources, scales = (call.k,) if spec.latent else (call.k, call.v), call.cache.scales if call.cache else None
    if call.cache:
        found = [_rows(x, places).to(dtype=dtype) for x in sources]
    elif keys := call.k.shape[0]:
        places = (places[0].clamp(max=keys - 1),)
        found = [_rows(x, places).to(dtype=dtype) for x in sources]
    else:
        found = [x.new_zeros(*places[0].shape[:2], *x.shape[1:], dtype=dtype) for x in sources]
    if scales is not None:
        found = [x * scales[i, :, None] for i, x in enumerate(found)]
    k = found[0].transpose(1, 2)
    return k, k[..., : spec.head_dim_v] if spec.latent else found[1].transpose(1, 2)


def _rows(x: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    """`x[index]`. Where slots are evenly spaced, `index_select` copies whole rows, five times as fast on a CPU."""
    if index[0].dim() == 3:
        return x[(*index, torch.arange(x.shape[-2], device=x.device))]
    (_, page_size, *_), (page_stride, slot_stride, *_) = x.shape, x.stride()
    if not x.is_cpu or (len(index) == 2 and page_stride != page_size * slot_stride):
        return x[index]
    slots = torch.add(index[1], index[0], alpha=page_size) if len(index) == 2 else index[0]
    return x.flatten(0, -3).index_select(0, slots.flatten()).view(*slots.shape, *x.shape[-2:])


def _sdpa(spec: Spec, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, added: Tensor | None) -> Result:
    mask = visible if added is None else added.where(visible, -torch.inf)
    out = sdpa.masked(q.flatten(2, 3), k, v, mask.expand(-1, -1, spec.group_size, -1, -1).flatten(2, 3), spec.scale)
    return out.unflatten(2, (spec.group_size, -1)), None


def _explicit(
    spec: Spec, call: Call, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, added: Tensor | None, distance: Tensor
) -> Result:
    """What SDPA has no argument for. Scores are `[seqs, kv_heads, group_size, queries, keys]`."""
    per_head = (spec.num_kv_heads, spec.group_size, 1, 1)
    scores = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4]).mul_(spec.scale)
    if spec.soft_cap:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    if call.alibi_slopes is not None:
        scores.addcmul_(call.alibi_slopes.view(per_head), distance.abs().to(scores.dtype), value=-1)
    if added is not None:
        scores.add_(added)
    scores.masked_fill_(~visible, -torch.inf)
    sinks = scores.new_full(per_head, -torch.inf) if call.sinks is None else call.sinks.view(per_head)
    row_max = torch.maximum(scores.amax(-1, keepdim=True), sinks) if k.shape[2] else sinks.expand(*q.shape[:-1], 1)
    row_max = row_max.masked_fill(row_max == -torch.inf, 0)
    p = scores.sub_(row_max).exp_()
    row_sum = p.sum(-1, keepdim=True) + (sinks - row_max).exp()
    out = (p.flatten(2, 3) @ v).unflatten(2, q.shape[2:4]) / row_sum
    return out, (row_max + row_sum.log()).squeeze(-1)
