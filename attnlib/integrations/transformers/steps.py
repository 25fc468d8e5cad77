"""A layer's attention. The first layer of each kind works out a step's calls, and the others repeat them."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnlib import Batch, InvalidInputError, Mask, Spec, UnsupportedError
from attnlib.integrations.transformers import layout, packing, plans, spans
from attnlib.integrations.transformers.layout import Layout
from attnlib.integrations.transformers.spans import Bounds, Spans

_MOST_COPIES = 64  # of the keys; an irregular mask would need one for each query
_MOST_STEPS = 16
_spec = lru_cache(maxsize=64)(Spec)
_bound: dict[Hashable, Callable[[Tensor, Tensor, Tensor], Tensor | None]] = {}
"""The latest run of each kind of layer, where it read the model's tensors in place."""


class Ragged(NamedTuple):
    """Continuous batching's mask: causal sequences, one after another. Rows may be left over after the last."""

    bounds: Bounds
    window: int | None


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Spans | Ragged,
    bias: Tensor | None,
    bounds: Bounds | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Inputs are `[batch, heads, tokens, head_dim]`, and the output is `[batch, tokens, heads, head_dim]`."""
    dtype = v.dtype
    if q.dtype is not dtype or k.dtype is not dtype:  # some families, and autocast, leave these in float32 after RoPE
        q, k = q.to(dtype), k.to(dtype)
    seen, caller = mask.digest.item() if type(mask) is Spans else mask, plans.caller(q)
    kind = seen, bounds, scale, soft_cap, sinks is None, bias is None, caller
    if (bound := _bound.get(kind)) and (out := bound(q, k, v)) is not None:
        return out
    (batch, heads, queries, head_dim), values = (shape := q.shape), v.shape
    if (width := values[3]) < head_dim and not plans.can_run(spec_of(q, v, scale, soft_cap, sinks), caller):
        v = torch.nn.functional.pad(v, (0, head_dim - width))  # the forced backend has no V of its own width
        return run(q, k, v, mask, bias, bounds, scale, soft_cap, sinks)[..., :width].contiguous()
    calls = _calls((kind, shape, k.shape, values, q.stride(), k.stride(), v.stride(), dtype, q.device))
    if not calls:
        spec = partial(_spec_for, q, v, scale, soft_cap, sinks)
        layouts = _layouts(q, k, v, mask, bias is not None, bounds, lambda each: plans.can_run(spec(each), caller))
        calls += [(plans.plans_for(spec(each), each.batch, caller), each) for each in layouts]  # all or none
    out = None
    for kept, (_, sequences, read_q, read_k, read_v, read_bias, rows) in calls:
        attention, views = kept.planned(sequences), (read_q(q), read_k(k), read_v(v))
        if rows is sinks is None and not read_bias and all(map(_is_view, views, (q, k, v))):
            if len(_bound) >= _MOST_STEPS:
                _bound.clear()
            bound = _bound[kind] = attention.bind((q, k, v), views, (batch, queries, heads, width))
            if (out := bound(q, k, v)) is not None:
                return out
        part = attention.run(views[0], k=views[1], v=views[2], sinks=sinks, bias=read_bias and read_bias(bias))
        if rows is None:
            return part.view(batch, queries, heads, width).contiguous()
        out = q.new_zeros(batch, queries, heads, width) if out is None else out
        out.flatten(0, 1)[rows] = part
    return q.new_zeros(batch, queries, heads, width) if out is None else out


def _is_view(part: Tensor, whole: Tensor) -> bool:
    return part.untyped_storage() is whole.untyped_storage()


def spec_of(
    q: Tensor, v: Tensor, scale: float | None, soft_cap: float | None, sinks: Tensor | None, **fields: Any
) -> Spec:
    fields |= {
        "num_kv_heads": v.shape[1],
        "head_dim_v": v.shape[3],
        "dtype": v.dtype,
        "device": q.device,
        "page_size": None,
    }
    return _spec(q.shape[1], q.shape[3], scale=scale, soft_cap=soft_cap, sinks=sinks is not None, **fields)


def _spec_for(q: Tensor, v: Tensor, scale: float | None, cap: float | None, sinks: Tensor | None, of: Layout) -> Spec:
    switches = {"key_ranges": of.batch.key_ranges is not None, "bias": of.bias is not None}
    return spec_of(q, v, scale, cap, sinks, causal=of.mask.causal, sliding_window=of.mask.sliding_window, **switches)


@lru_cache(maxsize=_MOST_STEPS)
def _calls(_: Hashable) -> list[tuple[plans.Plans, Layout]]:
    """Empty until a layer has filled it."""
    return []


def _layouts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Spans | Ragged,
    biased: bool,
    bounds: Bounds | None,
    can_run: Callable[[Layout], bool],
) -> list[Layout]:
    """Lengths where they are enough, or else key ranges; a copy of the keys only for a backend that lacks those."""
    (batch, _, queries, head_dim), keys = q.shape, k.shape[2]
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (batch, head_dim):
        raise InvalidInputError(
            f"queries of shape {list(q.shape)} do not fit keys of {list(k.shape)} and values of {list(v.shape)}"
        )
    if isinstance(mask, Ragged):
        query_lens, kv_lens = ([b - a for a, b in pairwise(starts)] for starts in mask.bounds)
        read_q, read_keys = layout.flattened(0, queries), layout.flattened(0, sum(kv_lens))
        return [Layout(Mask(True, mask.window), Batch(query_lens, kv_lens), read_q, read_keys, read_keys)]
    found = [len(mask.start), 1, mask.start.shape[1], mask.used.shape[1]]
    if found != [batch, 1, queries, keys]:
        raise InvalidInputError(
            f"the attention mask has shape {found}, but the layer needs {[batch, 1, queries, keys]}"
        )
    runs = spans.runs(mask, bounds)
    if not (runs.end > runs.first).any():
        return []
    packs = [] if biased else packing.pack(runs)
    if len(packs) == 1 and (plain := layout.by_lengths(packs[0], q, k, v)):
        return [plain]
    ranged = layout.by_ranges(runs, mask.used, biased, q, k, v)
    if biased or can_run(ranged):
        return [ranged]
    if sum(len(seen) for each in packs for seen in each.keys) > _MOST_COPIES * len(runs.keys):
        raise UnsupportedError(
            f"this attention mask is too irregular for a backend without key_ranges, which would need over "
            f"{_MOST_COPIES} copies of the keys; unset ATTNLIB_BACKEND"
        )
    return [layout.by_copying(each, q, k) for each in packs]
