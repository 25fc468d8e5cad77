"""From a model that transformers has loaded to the native decoder, or to one rank's share of it."""

from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from attnlib import InvalidInputError, Spec
from attnlib.reference_engine.distributed import Ranks
from attnlib.reference_engine.kernels import Activation, Linear, Norm, kernels_for
from attnlib.reference_engine.models.decoder import Decoder, Layer

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2")


def is_native(config: Any, trust_remote_code: bool) -> bool:
    if config.model_type not in FAMILIES or (trust_remote_code and hasattr(config, "auto_map")):
        return False
    return _activation(config) in get_args(Activation) and not getattr(config, "quantization_config", None)


def share_of(spec: Spec, ranks: int) -> Spec:
    """One rank's layer. Where there are fewer KV heads than ranks, several ranks hold the same one."""
    if spec.num_heads % ranks or (spec.num_kv_heads % ranks and ranks % spec.num_kv_heads):
        raise InvalidInputError(
            f"tensor_parallel_size={ranks} must divide the model's {spec.num_heads} heads, and either divide its "
            f"{spec.num_kv_heads} KV heads or be a multiple of them"
        )
    return replace(spec, num_heads=spec.num_heads // ranks, num_kv_heads=max(spec.num_kv_heads // ranks, 1))


def part(x: Tensor, heads: int, ranks: Ranks | None, dim: int = 0) -> Tensor:
    """This rank's share of a dimension that holds `heads` heads."""
    if ranks is None:
        return x
    parts = min(heads, ranks.size)
    return x.tensor_split(parts, dim)[ranks.rank * parts // ranks.size]


@torch.no_grad()
def fuse(model: Any, spec: Spec, max_model_len: int, ranks: Ranks | None) -> Decoder:
    """`spec` is this rank's. The model gives up its layers one by one, so that no weight is held twice for long."""
    config, body, device = model.config, model.model, spec.device
    heads, kv_heads, gemma = config.num_attention_heads, config.num_key_value_heads, config.model_type == "gemma2"

    def norm(module: Any) -> Norm:
        return Norm(module.weight.data.to(device), config.rms_norm_eps, float(gemma))

    def by_outputs(*modules: tuple[Any, int]) -> Linear:
        """Projections of one input, stacked."""

        def stack(name: str) -> Tensor:
            return torch.cat([part(getattr(module, name), count, ranks).to(device) for module, count in modules])

        return Linear(stack("weight"), None if modules[0][0].bias is None else stack("bias"))

    def by_inputs(module: Any) -> Linear:
        """The ranks' results add up, so only one of them adds the bias."""
        bias = None if module.bias is None or (ranks and ranks.rank) else module.bias.data.to(device)
        return Linear(part(module.weight.data, heads, ranks, dim=1).to(device).contiguous(), bias)

    def layer(source: Any) -> Layer:
        attention, mlp, head_norm = source.self_attn, source.mlp, None
        if hasattr(attention, "q_norm"):
            rows = [attention.q_norm.weight] * spec.num_heads + [attention.k_norm.weight] * spec.num_kv_heads
            head_norm = Norm(torch.stack(rows).to(device), config.rms_norm_eps)
        return Layer(
            attention_norm=norm(source.input_layernorm),
            qkv=by_outputs((attention.q_proj, heads), (attention.k_proj, kv_heads), (attention.v_proj, kv_heads)),
            head_norm=head_norm,
            out=by_inputs(attention.o_proj),
            after_attention=norm(source.post_attention_layernorm) if gemma else None,
            mlp_norm=norm(source.pre_feedforward_layernorm if gemma else source.post_attention_layernorm),
            gate_up=by_outputs((mlp.gate_proj, heads), (mlp.up_proj, heads)),
            down=by_inputs(mlp.down_proj),
            after_mlp=norm(source.post_feedforward_layernorm) if gemma else None,
        )

    embedding, tied = body.embed_tokens.weight.data.to(device), model.lm_head.weight is body.embed_tokens.weight
    positions = torch.arange(max_model_len, device=device)
    cos, sin = body.rotary_emb.to(device)(positions.float(), positions[None])  # each holds its half twice
    return Decoder(
        embedding=embedding,
        embedding_scale=torch.tensor(config.hidden_size**0.5, dtype=spec.dtype).item() if gemma else 1.0,
        layers=[layer(body.layers.pop(0)) for _ in range(len(body.layers))],
        final_norm=norm(body.norm),
        head=Linear(embedding if tied else model.lm_head.weight.data.to(device)),
        logit_cap=config.final_logit_softcapping if gemma else None,
        activation=_activation(config),
        angles=torch.cat([cos[0, :, : spec.head_dim // 2], sin[0, :, : spec.head_dim // 2]], dim=1),
        heads=spec.num_heads,
        kv_heads=spec.num_kv_heads,
        kernels=kernels_for(device),
        ranks=ranks,
    )


def _activation(config: Any) -> Any:
    return config.hidden_activation if config.model_type == "gemma2" else config.hidden_act
