"""The keys that each query has chosen. Tensors are `[seqs, queries, 1 or kv_heads, keys]`."""

import torch
from torch import Tensor

from attnlib.spec import Spec


def most_keys(spec: Spec, width: int) -> tuple[int, int]:
    """How many of its blocks can lie among a sequence's last `width` keys, and how many keys of each."""
    return min(spec.top_k or 0, -(-width // spec.index_block) + 1), min(spec.index_block, width)


def chosen_keys(spec: Spec, indices: Tensor, skipped: Tensor, counts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Positions among the `counts` keys that follow `skipped`, and which of them are real. The others are 0."""
    size, (blocks, keys_each) = spec.index_block, most_keys(spec, width)
    skipped, counts = skipped[..., None], counts[..., None]
    starts = (indices if indices.dim() == 4 else indices[:, :, None]).long() * size - skipped
    if blocks < starts.shape[-1]:  # a short sequence leaves most places empty
        starts = starts.masked_fill(starts >= counts, -size).topk(blocks).values
    keys = starts.clamp(min=0)[..., None] + torch.arange(keys_each, device=starts.device)
    real = keys < torch.minimum(starts + size, counts)[..., None]
    return (keys * real).flatten(3), real.flatten(3)


def bias_at(spec: Spec, bias: Tensor, seqs: Tensor, queries: slice, keys: Tensor) -> Tensor:
    """As `[seqs * queries, kv_heads, group_size, 1, keys]`. Clamping broadcasts, and serves a bucket's spare rows."""
    heads = torch.arange(spec.num_heads, device=bias.device).view(spec.num_kv_heads, -1, 1)
    rows = torch.arange(queries.start, queries.stop, device=bias.device)
    index = seqs.view(-1, 1, 1, 1, 1), heads, rows.view(-1, 1, 1, 1), keys[:, :, :, None]
    found = bias[tuple(x.clamp(max=size - 1) for x, size in zip(index, bias.shape, strict=True))]
    return found.flatten(0, 1)[:, :, :, None]
