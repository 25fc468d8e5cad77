"""transformers' attention interface: select and plan once for each kind of layer, then gather, run and scatter."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnlib
from attnlib import InvalidInputError, Spec, UnsupportedError
from attnlib.integrations.transformers import masks, packing, spans
from attnlib.integrations.transformers.masks import MaskProxy

# A model hands its own keyword arguments down to attention. These ask nothing of it.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "deterministic",  # of the backward pass
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "token_type_ids",
        "use_cache",
    }
)


class _PlannedPack(NamedTuple):
    attention: attnlib.Attention
    queries: Tensor | None
    keys: Tensor | None


# Planning reads the mask on the host, which a compiled graph could not repeat.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Inputs are `[batch, heads, tokens, head_dim]`, and the output is `[batch, tokens, heads, head_dim]`."""
    _refuse_the_rest(**others)
    (batch, heads, queries, head_dim), (_, kv_heads, keys, value_dim) = query.shape, value.shape
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    mask = _mask(attention_mask, batch, queries, keys, causal, sliding_window)
    spec = Spec(
        heads,
        head_dim,
        num_kv_heads=kv_heads,
        dtype=value.dtype,  # some families, and autocast, leave queries and keys in float32 after RoPE
        device=query.device,
        page_size=None,
        scale=scaling,
        soft_cap=softcap,
        sinks=s_aux is not None,
    )
    bounds = tuple(() if x is None else tuple(x.tolist()) for x in (cu_seq_lens_q, cu_seq_lens_k))
    if (spec, bounds) not in mask.plans:
        seen = spans.confine(mask.spans, *bounds) if any(bounds) else mask.spans
        mask.plans[spec, bounds] = [_plan(spec, each) for each in packing.pack(seen)]
    if value_dim < head_dim:  # as in multi-head latent attention
        value = torch.nn.functional.pad(value, (0, head_dim - value_dim))
    q, k, v = (x.to(spec.dtype).transpose(1, 2) for x in (query, key, value))
    out = _run(mask.plans[spec, bounds], q, k, v, s_aux)
    return out.unflatten(0, (batch, queries))[..., :value_dim].contiguous(), None


def _refuse_the_rest(dropout: float = 0.0, output_attentions: bool | None = None, **others: Any) -> None:
    if dropout:
        raise UnsupportedError(f"attnlib has no attention dropout, and this layer asks for {dropout}; use model.eval()")
    if output_attentions:
        raise UnsupportedError('attnlib forms no weights for output_attentions; use attn_implementation="eager"')
    if unknown := sorted(name for name, value in others.items() if value is not None and name not in _BYSTANDERS):
        raise UnsupportedError(f"this model passes {', '.join(unknown)} to attention, which attnlib would have to drop")


def _mask(given: object, batch: int, queries: int, keys: int, causal: bool, window: int | None) -> MaskProxy:
    """As in eager attention, a mask is the whole truth: it already holds the layer's causality and window."""
    if given is None:
        if causal and queries not in (1, keys):
            raise UnsupportedError(
                f"without a mask, {queries} causal queries could align with either end of {keys} keys"
            )
        return MaskProxy(spans.regular(batch, queries, keys, causal, window), batch, queries, keys)
    mask = given if isinstance(given, MaskProxy) else masks.from_tensor(given, batch, queries, keys)
    if mask.shape != (batch, 1, queries, keys):
        raise InvalidInputError(
            f"the attention mask has shape {list(mask.shape)}, but the layer needs {[batch, 1, queries, keys]}"
        )
    return mask


def _plan(spec: Spec, pack: packing.Pack) -> _PlannedPack:
    spec, batch = replace(spec, causal=pack.causal, sliding_window=pack.window), pack.batch
    backend = attnlib.select(spec, phase="prefill")
    attention = backend.build(spec, max_seqs=len(batch), max_tokens=sum(batch.query_lens), max_kv_len=batch.max_kv_len)
    attention.plan(batch)
    return _PlannedPack(attention, *(x if x is None else x.to(spec.device) for x in (pack.queries, pack.keys)))


def _run(calls: list[_PlannedPack], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """From `[batch, tokens, heads, head_dim]` to packed rows. Those that see nothing are 0."""
    parts = [
        (queries, attention.run(_rows(q, queries), k=_rows(k, keys), v=_rows(v, keys), sinks=sinks))
        for attention, queries, keys in calls
    ]
    if parts and parts[0][0] is None:
        return parts[0][1]
    out = q.new_zeros(q.shape).flatten(0, 1)
    for queries, part in parts:
        out[queries] = part
    return out


def _rows(x: Tensor, index: Tensor | None) -> Tensor:
    """Two indices, because flattening a cache would first copy all of it."""
    return x.flatten(0, 1) if index is None else x[index // x.shape[1], index % x.shape[1]]
