"""A layer's attention. The first layer of each kind works out a step's calls, and the others repeat them."""

from collections.abc import Hashable
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib import InvalidInputError, Spec
from attnlib.integrations.transformers import layout, packing, plans
from attnlib.integrations.transformers.layout import Layout
from attnlib.integrations.transformers.packing import Bounds
from attnlib.integrations.transformers.spans import Spans

_spec = lru_cache(maxsize=64)(Spec)


class Ragged(NamedTuple):
    """Continuous batching's mask: causal sequences, one after another. Rows may be left over after the last."""

    bounds: Bounds
    window: int | None


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Spans | Ragged,
    bounds: Bounds | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Inputs are `[batch, heads, tokens, head_dim]`, and the output is `[batch, tokens, heads, head_dim]`."""
    batch, heads, queries, head_dim = shape = q.shape
    dtype, value_dim = v.dtype, v.shape[3]
    if q.dtype != dtype or k.dtype != dtype:  # some families, and autocast, leave these in float32 after RoPE
        q, k = q.to(dtype), k.to(dtype)
    if value_dim < head_dim:  # as in multi-head latent attention
        v = torch.nn.functional.pad(v, (0, head_dim - value_dim))
    tensors = shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), dtype, q.device
    seen, caller = mask.digest.item() if isinstance(mask, Spans) else mask, plans.caller(q)
    calls = _calls((seen, bounds, tensors, scale, soft_cap, sinks is None, caller))
    if not calls:
        fields = {"num_kv_heads": k.shape[1], "dtype": dtype, "device": q.device, "page_size": None}
        spec = partial(_spec, heads, head_dim, scale=scale, soft_cap=soft_cap, sinks=sinks is not None, **fields)
        calls += [  # all or none, since a selection may fail
            (plans.plans_for(spec(causal=causal, sliding_window=window), each.lengths, caller), each)
            for causal, window, each in _layouts(q, k, v, mask, bounds)
        ]
    out = None
    for kept, (lengths, read_q, read_k, read_v, rows) in calls:
        part = kept.planned(lengths).run(read_q(q), k=read_k(k), v=read_v(v), sinks=sinks)
        if rows is None:
            out = part
        else:
            out = q.new_zeros(batch * queries, heads, head_dim) if out is None else out
            out[rows] = part
    if out is None:  # no query sees a key
        return q.new_zeros(batch, queries, heads, value_dim)
    out = out.view(batch, queries, heads, head_dim)
    return (out[..., :value_dim] if value_dim < head_dim else out).contiguous()


@lru_cache(maxsize=16)
def _calls(_: Hashable) -> list[tuple[plans.Plans, Layout]]:
    """Empty until a layer has filled it."""
    return []


def _layouts(
    q: Tensor, k: Tensor, v: Tensor, mask: Spans | Ragged, bounds: Bounds | None
) -> list[tuple[bool, int | None, Layout]]:
    (batch, _, queries, head_dim), keys = q.shape, k.shape[2]
    if k.shape != v.shape or (k.shape[0], k.shape[3]) != (batch, head_dim):
        raise InvalidInputError(
            f"queries of shape {list(q.shape)} do not fit keys of {list(k.shape)} and values of {list(v.shape)}"
        )
    if isinstance(mask, Ragged):
        query_lens, kv_lens = (tuple(b - a for a, b in pairwise(starts)) for starts in mask.bounds)
        read_q, read_keys = layout.flattened(0, queries), layout.flattened(0, sum(kv_lens))
        return [(True, mask.window, Layout((query_lens, kv_lens), read_q, read_keys, read_keys, None))]
    found = [len(mask.start), 1, mask.start.shape[1], mask.used.shape[1]]
    if found != [batch, 1, queries, keys]:
        raise InvalidInputError(
            f"the attention mask has shape {found}, but the layer needs {[batch, 1, queries, keys]}"
        )
    packs = packing.pack(mask, bounds)
    return [(each.causal, each.window, layout.lay_out(each, q, k, v, len(packs) == 1)) for each in packs]
