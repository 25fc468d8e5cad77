"""transformers' attention interface: what a layer asks for, when eager, when compiled and in `generate_batch`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from attnlib import InvalidInputError, UnsupportedError
from attnlib.integrations.transformers import masks, plans, readings, spans, steps
from attnlib.integrations.transformers.masks import MaskProxy
from attnlib.integrations.transformers.spans import ADVICE, Spans

# A model hands its own keyword arguments down to attention. These ask nothing of it.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "deterministic",  # of the backward pass
        "logits_indices",
        "logits_processor_args",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "max_seqlen_k",
        "max_seqlen_q",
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


def attend(
    module: Module,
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
    position_bias: Tensor | None = None,
    dropout: float = 0.0,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Inputs are `[batch, heads, tokens, head_dim]`, and the output is `[batch, tokens, heads, head_dim]`."""
    if dropout:
        raise UnsupportedError(f"attnlib has no attention dropout, and this layer asks for {dropout}; use model.eval()")
    if output_attentions:
        raise UnsupportedError('attnlib forms no weights for output_attentions; use attn_implementation="eager"')
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, s_aux)):
        raise InvalidInputError("this layer requires gradients, and attnlib has no backward pass; use torch.no_grad()")
    if "read_index" in others:
        others["position_bias"] = position_bias  # to be refused
        return _continuous(
            module, query, key, value, cu_seq_lens_q, cu_seq_lens_k, scaling, softcap, s_aux, **others
        ), None
    if not _BYSTANDERS.issuperset(others):
        _refuse_the_rest(others)
    seen, tensor, causal = None, None, False
    if isinstance(attention_mask, MaskProxy):
        seen = attention_mask.spans
    elif isinstance(attention_mask, Tensor):
        tensor = attention_mask
    elif attention_mask is None:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    else:
        raise UnsupportedError(f"attnlib cannot read an attention mask of type {type(attention_mask).__name__}")
    masking = tensor, position_bias, causal, sliding_window, cu_seq_lens_q, cu_seq_lens_k
    if torch.compiler.is_compiling():
        return _attend_op(list(seen or ()), query, key, value, *masking, scaling, softcap, s_aux), None
    return _attend(module, seen, query, key, value, *masking, scaling, softcap, s_aux), None


def _refuse_the_rest(others: dict[str, Any]) -> None:
    if unknown := [name for name, value in others.items() if value is not None and name not in _BYSTANDERS]:
        raise UnsupportedError(
            f"this model passes {', '.join(sorted(unknown))} to attention, which attnlib would have to drop; {ADVICE}"
        )


def _attend(
    layer: Module | None,
    seen: Spans | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    window: int | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """As in eager attention, a mask is the whole truth: it already holds the layer's causality and window."""
    if seen is None or bias is not None:
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        if bias is not None:
            masks.check("position_bias", bias, (batch, heads, queries, keys))
        if mask is not None:
            masks.check("attention_mask", mask, (batch, heads, queries, keys))
            # Swin makes a mask for each head in each layer, and reading them would wait for the GPU every time.
            unread = mask.shape[1] > 1 and mask.stride(1) > 0
            if unread:
                spec = steps.spec_of(q, v, scale, soft_cap, sinks, causal=False, bias=True)
                unread = plans.can_run(spec, plans.caller(q))
            seen = None if unread else readings.once(layer, mask, masks.from_tensor, batch, queries, keys)
            if seen is None:
                bias, window = mask if bias is None else masks.add(mask, bias), None
        elif causal and queries not in (1, keys):
            raise UnsupportedError(
                f"without a mask, {queries} causal queries could align with either end of {keys} keys"
            )
        seen = seen or spans.unpadded(batch, queries, keys, keys - queries, causal, window or None)
    bounds = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        query_starts = readings.starts(cu_seq_lens_q, layer)
        bounds = query_starts, query_starts if cu_seq_lens_k is cu_seq_lens_q else readings.starts(cu_seq_lens_k, layer)
    return steps.run(q, k, v, seen, bias, bounds, scale, soft_cap, sinks)


# It plans on the host, which the compiler's own CUDA graphs could not repeat.
@torch.library.custom_op("attnlib::transformers_attend", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend_op(
    seen: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    window: int | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    rest = mask, bias, causal, window, cu_seq_lens_q, cu_seq_lens_k, scale, soft_cap, sinks
    return _attend(None, Spans(*seen) if seen else None, q, k, v, *rest)


@_attend_op.register_fake
def _shape(seen: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _continuous(
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Any,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
    *,
    read_index: list[Tensor],
    write_index: list[Tensor],
    cache: Any = None,
    **others: Any,
) -> Tensor:
    """Continuous batching has no mask. Its cache takes a layer's window from the config, so this does too."""
    _refuse_the_rest(others)
    window, kinds = getattr(layer.config, "sliding_window", None), getattr(layer.config, "layer_types", None)
    kind = kinds[layer.layer_idx] if kinds else "full_attention" if window is None else "sliding_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedError(f"attnlib has no continuous batching for layers of {kind}; use generate")
    if cache is not None:  # older releases leave the cache to the attention function
        k, v = (x.transpose(0, 1)[None] for x in cache.update(k, v, layer.layer_idx, read_index, write_index))
        cu_seq_lens_k = cu_seq_lens_k[kind] if isinstance(cu_seq_lens_k, dict) else cu_seq_lens_k
    bounds = readings.starts(cu_seq_lens_q, layer), readings.starts(cu_seq_lens_k, layer)
    mask = steps.Ragged(bounds, window if kind == "sliding_attention" else None)
    return steps.run(q, k, v, mask, None, None, scale, soft_cap, sinks)
