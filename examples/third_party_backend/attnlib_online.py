"""An attnlib backend from two plain functions: attention by an online softmax, a block of keys at a time."""

from typing import Any

import torch
from torch import Tensor

import attnlib

_BLOCK = 256


def _attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, soft_cap: float | None) -> Tensor:
    """One sequence. Tensors are `[tokens, heads, head_dim]`."""
    group = q.shape[1] // k.shape[1]
    own = torch.arange(len(k) - len(q), len(k))[:, None, None]  # the last query sits on the last key
    peak = q.new_full((*q.shape[:2], 1), torch.finfo(q.dtype).min)
    total, out = torch.zeros_like(peak), q.new_zeros(q.shape)
    for first in range(0, len(k), _BLOCK):
        keys, values = (x[first : first + _BLOCK].repeat_interleave(group, dim=1) for x in (k, v))
        scores = scale * torch.einsum("qhd,khd->qhk", q, keys)
        if soft_cap is not None:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if causal:
            scores = scores.masked_fill(first + torch.arange(len(keys)) > own, -torch.inf)
        before, peak = peak, torch.maximum(peak, scores.amax(2, keepdim=True))
        weights, decay = (scores - peak).exp(), (before - peak).exp()
        total = total * decay + weights.sum(2, keepdim=True)
        out = out * decay + torch.einsum("qhk,khd->qhd", weights, values)
    return out / total.clamp(min=1)  # the total is below 1 only in a row that sees nothing, whose output is 0


def prefill(q: Tensor, k: Tensor, v: Tensor, query_lens: list[int], kv_lens: list[int], **options: Any) -> Tensor:
    sequences = zip(q.split(query_lens), k.split(kv_lens), v.split(kv_lens), strict=True)
    return torch.cat([_attend(*each, **options) for each in sequences])


def decode(
    q: Tensor, cache: attnlib.KVCache, page_table: Tensor, kv_lens: list[int], query_lens: list[int], **options: Any
) -> Tensor:
    parts = []
    for queries, pages, length in zip(q.split(query_lens), page_table, kv_lens, strict=True):
        at = torch.arange(length)
        where = pages[at // cache.page_size], at % cache.page_size
        parts.append(_attend(queries, cache.k[where], cache.v[where], **options))
    return torch.cat(parts)


# attnlib refuses whatever is not declared here, such as a sliding window, before these functions are called.
BACKEND = attnlib.wrap(
    "online", prefill=prefill, decode=decode, device="cpu", dtype=torch.float32, head_dim=[32, 64], soft_cap=True
)
