"""The native decoder, which runs every family of `families.py` on fused weights and kernels."""

from typing import Any

import torch
from torch import Tensor

from attnlib.reference_engine.kernels import Activation, Experts, Linear, Norm, kernels_for
from attnlib.reference_engine.models.base import Attend
from attnlib.reference_engine.models.blocks import GroupedQueryAttention, LatentAttention
from attnlib.reference_engine.models.weights import DenseMLP, WeightLoader


class DecoderLayer:
    def __init__(self, source: Any, load: WeightLoader, cos_sin: Tensor) -> None:
        def norm(name: str) -> Norm:
            return load.norm(getattr(source, name).weight)

        family, attention = load.family, LatentAttention if load.spec.latent else GroupedQueryAttention
        self.attention = attention(source, load, cos_sin)
        self.out = load.row_parallel(source.self_attn.o_proj, load.config.num_attention_heads)
        self.post_attention_norm = norm(family.post_attention_norm) if family.post_attention_norm else None
        self.mlp_norm = norm(family.mlp_norm)
        self.mlp = load.experts(source.mlp) if hasattr(source.mlp, "experts") else load.dense_mlp(source.mlp)
        self.post_mlp_norm = norm(family.post_mlp_norm) if family.post_mlp_norm else None


class Decoder:
    """A `Model`. Under tensor parallelism, each rank has a shard of the heads, and of the MLP or of every expert."""

    def __init__(self, source: Any, load: WeightLoader, max_model_len: int) -> None:
        """`source` is transformers' model. Its layers are removed one by one, to limit peak memory."""
        config, family, spec, body, device = load.config, load.family, load.spec, source.model, load.spec.device
        self.tp_group, self.kernels = load.tp_group, kernels_for(device)
        self.activation: Activation = getattr(config, family.activation_key)
        self.logit_cap: float | None = getattr(config, family.logit_cap_key) if family.logit_cap_key else None
        tied = source.lm_head.weight is body.embed_tokens.weight
        self.embedding: Tensor = body.embed_tokens.weight.data.to(device)
        self.embedding_scale = torch.tensor(config.hidden_size**family.embedding_exponent, dtype=spec.dtype).item()
        kinds = config.layer_types if family.rope_by_layer_type else [None] * len(body.layers)
        tables = {kind: _cos_sin(body.rotary_emb, kind, max_model_len, device) for kind in set(kinds)}
        self.layers = [DecoderLayer(body.layers.pop(0), load, tables[kind]) for kind in kinds]
        self.final_norm = load.norm(body.norm.weight)
        self.lm_head = Linear(self.embedding if tied else source.lm_head.weight.data.to(device))
        self.capturable = self.kernels.routes_on_device or all(isinstance(x.mlp, DenseMLP) for x in self.layers)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        kernels, x = self.kernels, self.embedding[tokens]
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        for layer in self.layers:
            attended = layer.attention(kernels, x, positions, attend)
            if rows is not None and layer is self.layers[-1]:  # other tokens needed only their K and V
                x, attended = x[rows], attended[rows]
            self._add_residual(x, attended, layer.out, layer.post_attention_norm)
            if isinstance(layer.mlp, DenseMLP):
                inner = kernels.project(x, layer.mlp.gate_up, norm=layer.mlp_norm, activation=self.activation)
                self._add_residual(x, inner, layer.mlp.down, layer.post_mlp_norm)
            elif len(x):
                self._add_experts(x, layer.mlp, layer.mlp_norm)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.project(hidden, self.lm_head, norm=self.final_norm)
        return logits.float().div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits

    def _add_residual(self, x: Tensor, inner: Tensor, linear: Linear, norm: Norm | None) -> None:
        """Add a block's output to the residual stream, in place."""
        if norm is None and self.tp_group is None:
            self.kernels.project(inner, linear, add_to=x)
            return
        update = self.kernels.project(inner, linear)
        if self.tp_group and len(update):
            self.tp_group.all_reduce(update)
        torch.add(x, self.kernels.rms_norm(update, norm) if norm else update, out=x)

    def _add_experts(self, x: Tensor, experts: Experts, norm: Norm) -> None:
        normed, out = self.kernels.rms_norm(x, norm), torch.zeros_like(x) if self.tp_group else x
        ids, weights = self.kernels.route(self.kernels.project(normed, experts.router, dtype=torch.float32), experts)
        self.kernels.add_experts(normed, experts, ids, weights, self.activation, out)
        if self.tp_group:
            self.tp_group.all_reduce(out)
            x += out


def _cos_sin(rotary: Any, layer_type: str | None, length: int, device: torch.device) -> Tensor:
    """Float32 `[positions, rotary dim]`: RoPE's cosines, then its sines."""
    positions = torch.arange(length, device=device)
    found = rotary.to(device)(positions.float(), positions[None], *([layer_type] if layer_type else []))
    if isinstance(found, Tensor):  # DeepSeek-V2's are complex numbers
        return torch.cat([found[0].real, found[0].imag], dim=1)
    return torch.cat([each[0].chunk(2, dim=1)[0] for each in found], dim=1)  # each has two equal halves
