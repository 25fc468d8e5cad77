"""From a model that transformers has loaded to the native decoder, or to one rank's shard of it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnlib import InvalidInputError, Spec
from attnlib.reference_engine.distributed import TPGroup
from attnlib.reference_engine.kernels import Linear, Norm, kernels_for
from attnlib.reference_engine.models.decoder import Decoder, DecoderLayer
from attnlib.reference_engine.models.families import Family


def shard_spec(spec: Spec, tp_size: int) -> Spec:
    """The spec of one rank's shard of a layer. KV heads are replicated if there are fewer of them than ranks."""
    if spec.num_heads % tp_size or (spec.num_kv_heads % tp_size and tp_size % spec.num_kv_heads):
        raise InvalidInputError(
            f"tensor_parallel_size={tp_size} must divide the model's {spec.num_heads} heads, and either divide its "
            f"{spec.num_kv_heads} KV heads or be a multiple of them"
        )
    return replace(spec, num_heads=spec.num_heads // tp_size, num_kv_heads=max(spec.num_kv_heads // tp_size, 1))


def shard(x: Tensor, heads: int, tp_group: TPGroup | None, dim: int = 0) -> Tensor:
    """This rank's shard of a dimension that holds `heads` heads."""
    if tp_group is None:
        return x
    parts = min(heads, tp_group.size)
    return x.tensor_split(parts, dim)[tp_group.rank * parts // tp_group.size]


@torch.no_grad()
def fuse(model: Any, family: Family, spec: Spec, max_model_len: int, tp_group: TPGroup | None) -> Decoder:
    """`spec` is this rank's. Layers are removed from `model` one by one, to limit peak memory."""
    config, body, device = model.config, model.model, spec.device
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

    def norm(parent: Any, name: str) -> Norm:
        return Norm(getattr(parent, name).weight.data.to(device), config.rms_norm_eps, family.norm_offset)

    def column_parallel(*modules: tuple[Any, int]) -> Linear:
        """Projections of one input, fused. Each comes with its number of heads."""

        def stack(name: str) -> Tensor:
            return torch.cat([shard(getattr(module, name), count, tp_group).to(device) for module, count in modules])

        return Linear(stack("weight"), None if modules[0][0].bias is None else stack("bias"))

    def row_parallel(module: Any) -> Linear:
        """The ranks' outputs are all-reduced, so only rank 0 adds the bias."""
        bias = None if module.bias is None or (tp_group and tp_group.rank) else module.bias.data.to(device)
        return Linear(shard(module.weight.data, heads, tp_group, dim=1).to(device).contiguous(), bias)

    def layer(source: Any) -> DecoderLayer:
        attention, mlp, qk_norm = source.self_attn, source.mlp, None
        if hasattr(attention, "q_norm"):
            rows = [attention.q_norm.weight] * spec.num_heads + [attention.k_norm.weight] * spec.num_kv_heads
            qk_norm = Norm(torch.stack(rows).to(device), config.rms_norm_eps, family.norm_offset)
        return DecoderLayer(
            attention_norm=norm(source, "input_layernorm"),
            qkv=column_parallel((attention.q_proj, heads), (attention.k_proj, kv_heads), (attention.v_proj, kv_heads)),
            qk_norm=qk_norm,
            out=row_parallel(attention.o_proj),
            post_attention_norm=norm(source, family.post_attention_norm) if family.post_attention_norm else None,
            mlp_norm=norm(source, family.mlp_norm),
            gate_up=column_parallel((mlp.gate_proj, heads), (mlp.up_proj, heads)),
            down=row_parallel(mlp.down_proj),
            post_mlp_norm=norm(source, family.post_mlp_norm) if family.post_mlp_norm else None,
        )

    embedding, tied = body.embed_tokens.weight.data.to(device), model.lm_head.weight is body.embed_tokens.weight
    positions = torch.arange(max_model_len, device=device)
    cos, sin = body.rotary_emb.to(device)(positions.float(), positions[None])  # each has two equal halves
    return Decoder(
        embedding=embedding,
        embedding_scale=torch.tensor(config.hidden_size**family.embedding_exponent, dtype=spec.dtype).item(),
        layers=[layer(body.layers.pop(0)) for _ in range(len(body.layers))],
        final_norm=norm(body, "norm"),
        lm_head=Linear(embedding if tied else model.lm_head.weight.data.to(device)),
        logit_cap=getattr(config, family.logit_cap_key) if family.logit_cap_key else None,
        activation=getattr(config, family.activation_key),
        cos_sin=torch.cat([cos[0, :, : spec.head_dim // 2], sin[0, :, : spec.head_dim // 2]], dim=1),
        heads=spec.num_heads,
        kv_heads=spec.num_kv_heads,
        kernels=kernels_for(device),
        tp_group=tp_group,
    )
