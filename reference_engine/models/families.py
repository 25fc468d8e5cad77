"""The families that run on the native decoder, and how each differs from Llama."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from attnlib.reference_engine.kernels import Activation, Routing


class Family(NamedTuple):
    """A `_key` names a setting in transformers' config, and a `_norm` a module in its decoder layer."""

    activation_key: str = "hidden_act"
    logit_cap_key: str | None = None
    post_attention_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    post_mlp_norm: str | None = None
    norm_offset: float = 0.0
    embedding_exponent: float = 0.0
    """Embeddings are multiplied by the hidden size to this power."""
    rope_by_layer_type: bool = False
    interleaved_rope: Callable[[Any], bool] = lambda config: False
    """Whether latent attention rotates adjacent channels together, rather than those half a head apart."""
    routing: Callable[[Any], Routing] | None = None
    """From the config, for the layers that have experts."""
    image_processor: str | None = None
    """transformers' class, if the model has a vision tower."""
    grid_rope: bool = False
    """Whether an image's tokens have a row and a column for positions (M-RoPE)."""


def _deepseek_routing(config: Any, normalize: bool, grouped: bool) -> Routing:
    groups = (config.n_group, config.topk_group) if grouped else ()
    return Routing(config.num_experts_per_tok, normalize, float(config.routed_scaling_factor), *groups)


_GEMMA = Family(
    activation_key="hidden_activation",
    logit_cap_key="final_logit_softcapping",
    post_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    post_mlp_norm="post_feedforward_layernorm",
    norm_offset=1.0,
    embedding_exponent=0.5,
)

# Biases, QK norms and experts are read from the modules. Windows, attention's soft-cap and whether attention is latent
# are read from each layer's `Spec`.
FAMILIES = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Family()) | {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA._replace(rope_by_layer_type=True),
    # With a tower, transformers leaves the logits' cap out.
    "gemma3": _GEMMA._replace(rope_by_layer_type=True, logit_cap_key=None, image_processor="Gemma3ImageProcessorPil"),
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl"], Family(image_processor="Qwen2VLImageProcessorPil", grid_rope=True)),
    "mixtral": Family(routing=lambda config: Routing(config.num_experts_per_tok, normalize=True)),
    "qwen3_moe": Family(routing=lambda config: Routing(config.num_experts_per_tok, bool(config.norm_topk_prob))),
    "deepseek_v2": Family(
        interleaved_rope=lambda config: True,
        routing=lambda config: _deepseek_routing(config, False, grouped=config.topk_method != "greedy"),
    ),
    "deepseek_v3": Family(
        interleaved_rope=lambda config: bool(config.rope_interleave),
        routing=lambda config: _deepseek_routing(config, bool(config.norm_topk_prob), grouped=True),
    ),
}


def native_family(config: Any, trust_remote_code: bool) -> Family | None:
    """`None` if the model must run through transformers' classes."""
    family, own_code = FAMILIES.get(config.model_type), trust_remote_code and hasattr(config, "auto_map")
    if family is None or own_code or getattr(config, "quantization_config", None):
        return None
    if family.routing and getattr(config, "mlp_bias", False):  # experts have no biases
        return None
    return family if getattr(config.get_text_config(), family.activation_key) in get_args(Activation) else None
