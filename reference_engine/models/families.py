"""The families that run on the native decoder, and how each differs from Llama."""

from typing import Any, NamedTuple, get_args

from attnlib.reference_engine.kernels import Activation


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


# Biases and QK norms are read from the modules, and windows and attention's soft-cap from each layer's `Spec`.
FAMILIES = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Family()) | {
    "gemma2": Family(
        activation_key="hidden_activation",
        logit_cap_key="final_logit_softcapping",
        post_attention_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        post_mlp_norm="post_feedforward_layernorm",
        norm_offset=1.0,
        embedding_exponent=0.5,
    ),
}


def native_family(config: Any, trust_remote_code: bool) -> Family | None:
    """`None` if the model must run through transformers' classes."""
    family, own_code = FAMILIES.get(config.model_type), trust_remote_code and hasattr(config, "auto_map")
    if family is None or own_code or getattr(config, "quantization_config", None):
        return None
    return family if getattr(config, family.activation_key) in get_args(Activation) else None
