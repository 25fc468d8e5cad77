"""What a model asks of attention, and whether the engine can run it right. No weights are needed."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from attnlib import AttnlibError, InvalidInputError, Spec, UnsupportedError
from attnlib.reference_engine.models import hf_model
from attnlib.reference_engine.models.checkpoint import Checkpoint
from attnlib.reference_engine.models.families import FAMILIES
from attnlib.reference_engine.models.masks import OWN_MASK, MaskInfo, Rule

_REFUSED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "add_cross_attention": "it has cross-attention",
    "alibi": "it adds ALiBi outside transformers' attention interface",
}
_TRACED = 3  # tokens
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
# What a layer may pass to attention: options that we honour, then ones that do not affect it.
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"} | {
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


def layer_specs(checkpoint: Checkpoint, dtype: torch.dtype, **fields: Any) -> list[Spec]:
    """A spec for each attention call of a forward pass, in order; or `UnsupportedError` with the model's name.

    The specs come from running the model without weights, since configs spell the same facts in many ways.
    """
    step = "the engine cannot interpret its config"
    try:
        _check_config(checkpoint)
        step = "transformers cannot build a model from its config"
        model = checkpoint.meta_model(dtype)
        step = "its code fails on packed sequences with the engine's attention"
        _check_class(model)
        calls = _trace(model)
        if len(calls) < checkpoint.text_config.num_hidden_layers:
            raise UnsupportedError("not all of its layers use transformers' attention interface")
        return [_spec(call, dtype=dtype, **fields) for call in calls]
    except Exception as error:
        reason = _reason(error, step)
        raise _refusal(checkpoint, reason) from error


def span_rules(checkpoint: Checkpoint, dtype: torch.dtype) -> list[Rule] | None:
    """Each layer's rule where tokens are marked as an image or a prefix; `None` if the marks change no mask."""
    model = checkpoint.meta_model(dtype)
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        return None
    marks, rules = torch.zeros(1, _TRACED, dtype=torch.int64, device="meta"), []
    try:
        for plain, marked in zip(_trace(model), _trace(model, token_type_ids=marks), strict=True):
            rule, mask = _mask_of(plain).rule(), _mask_of(marked)
            options = [rule, rule._replace(wide_spans=True)]
            rules.append(next((each for each in options if mask.follows(each, with_span=True)), None))
            if rules[-1] is None and not mask.follows(rule):
                raise UnsupportedError(OWN_MASK)
        if any(rules) and not all(rules):
            raise UnsupportedError("a span sees itself whole in only some of its layers")
    except Exception as error:
        raise _refusal(checkpoint, _reason(error, "its code fails on marked tokens")) from error
    return [rule for rule in rules if rule] or None


def _refusal(checkpoint: Checkpoint, reason: str) -> UnsupportedError:
    return UnsupportedError(f"cannot run {checkpoint.name} ({checkpoint.config.model_type}): {reason}")


def _reason(error: Exception, step: str) -> str:
    """Why a model cannot run, in a user's words. The error itself stays in the traceback."""
    message = " ".join(str(error).split())
    if isinstance(error, AttnlibError):
        return message
    if MaskInfo.__name__ in message:
        return OWN_MASK
    if "meta tensor" in message:
        return "its code branches on computed values, as some routers of experts do, so its layers cannot be inspected"
    return f"{step}: {message}" if type(error) in (ImportError, ModuleNotFoundError, ValueError) else step


def context_length(checkpoint: Checkpoint, wanted: int | None) -> int:
    """`max_model_len`: what the user wants, or else the most that the model can do."""
    config = checkpoint.text_config
    limit, why = getattr(config, "max_position_embeddings", None), "its config allows no more"
    parameters = getattr(config, "rope_parameters", None) or {}  # one set, or one per layer type
    for rope in (each for each in (parameters, *parameters.values()) if isinstance(each, dict)):
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind == "yarn" and original and rope.get("factor"):
            limit = max(limit or 0, int(original * rope["factor"]))
        elif kind in ("dynamic", "longrope"):
            limit = original if kind == "longrope" and original else limit
            why = f"beyond that, its {kind} RoPE would change with the longest sequence in the batch"
    if limit is None:
        if wanted is None:
            raise InvalidInputError(f"the config of {checkpoint.name} states no context length; pass max_model_len")
        return wanted
    if wanted is not None and wanted > limit:
        raise UnsupportedError(f"max_model_len is {wanted}, but {checkpoint.name} runs up to {limit} tokens: {why}")
    return wanted or int(limit)


def _check_config(checkpoint: Checkpoint) -> None:
    config = checkpoint.text_config
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(config, setting, None) or getattr(checkpoint.config, setting, None):
            raise UnsupportedError(reason)
    if getattr(config, "kv_lora_rank", None) and not checkpoint.family:
        raise UnsupportedError(
            "it uses multi-head latent attention (MLA), which runs only on the native decoder: "
            "for DeepSeek-V2 and V3, unquantised, without MLP biases and without trust_remote_code"
        )
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedError(f"it has {' and '.join(sorted(others))} layers, which are not plain attention")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("its attention is not causal")
    if type(checkpoint.config) in MODEL_FOR_MASKED_LM_MAPPING:  # even as decoders, some count positions from 2
        raise UnsupportedError("it belongs to an encoder family")
    if type(checkpoint.config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        _check_interface(MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)], config)
    elif not (checkpoint.has_tower or hasattr(checkpoint.config, "auto_map")):
        if checkpoint.config.model_type in FAMILIES:
            raise UnsupportedError("its family runs only on the native decoder, which takes no quantised weights")
        raise UnsupportedError("it is not a causal language model")


def _check_interface(kind: Any, config: Any) -> None:
    # The flag is a whole family's, so `layer_types` overrules it. Newer releases drop it, and the other checks remain.
    if getattr(kind, "_is_stateful", False) and not getattr(config, "layer_types", None):
        raise UnsupportedError("it has recurrent layers, whose state is not a KV cache")
    if not kind.is_backend_compatible():
        raise UnsupportedError(f"{kind.__name__} does not use transformers' attention interface")


def _check_class(model: Any) -> None:
    _check_interface(type(model), model.config.get_text_config())  # remote code's class is unknown until it is built
    if missing := {"position_ids", "logits_to_keep"} - inspect.signature(model.forward).parameters.keys():
        raise UnsupportedError(
            f"{type(model).__name__} takes no {' or '.join(sorted(missing))}, which packed sequences need"
        )
    if any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules()):
        raise UnsupportedError("it has convolutions over tokens, whose state is not a KV cache")


def _trace(model: Any, **inputs: Tensor) -> list[hf_model.LayerCall]:
    calls = []

    def record(call: hf_model.LayerCall) -> Tensor:
        calls.append(call)
        return call.q.new_empty(*call.q.shape[:2], call.v.shape[2])

    for module in model.modules():
        # Length-dependent RoPE reads the positions, and meta tensors have no values.
        if isinstance(kind := getattr(module, "rope_type", None), str | dict):
            module.rope_type = "default" if isinstance(kind, str) else dict.fromkeys(kind, "default")
    tokens = torch.zeros(_TRACED, dtype=torch.int64, device="meta")
    with torch.inference_mode():
        hf_model.forward(model, tokens, tokens, tokens, record, **inputs)
    return calls


def _mask_of(call: hf_model.LayerCall) -> MaskInfo:
    if not isinstance(call.mask, MaskInfo):
        raise UnsupportedError(OWN_MASK)
    return call.mask


def _spec(call: hf_model.LayerCall, **fields: Any) -> Spec:
    options = {name: value for name, value in call.options.items() if value is not None}
    if unknown := options.keys() - _KNOWN_OPTIONS:
        raise UnsupportedError(f"its attention takes {', '.join(sorted(unknown))}, which the engine would have to drop")
    if not options.get("is_causal", getattr(call.module, "is_causal", True)):
        raise UnsupportedError("its attention is not causal")
    rule = _mask_of(call).rule()
    if rank := getattr(call.module, "kv_lora_rank", None):  # transformers expands the heads, and the decoder does not
        latent = call.k.new_empty(len(call.k), 1, rank + call.module.config.qk_rope_head_dim)
        call = call._replace(q=latent.expand(-1, call.q.shape[1], -1), k=latent, v=latent)
        fields |= {"head_dim_v": rank, "latent": True}
    if call.k.shape != call.v.shape or call.q.shape[::2] != call.k.shape[::2]:
        raise UnsupportedError("its queries, keys and values differ in length or head dim")
    _, heads, head_dim = call.q.shape
    return Spec(
        heads,
        head_dim,
        num_kv_heads=call.k.shape[1],
        scale=options.get("scaling"),
        soft_cap=options.get("softcap"),
        sliding_window=rule.window,  # a chunk lies inside the window of its size, so pages behind that are freed
        key_ranges=rule.chunked,
        sinks=call.sinks is not None,
        **fields,
    )
