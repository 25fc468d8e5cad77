"""The native decoder, which runs every family of `families.py` on fused weights and kernels."""

from typing import Any

import torch
from torch import Tensor

from attnlib.reference_engine.kernels import Activation, Experts, Linear, Norm, kernels_for
from attnlib.reference_engine.models.base import Attend, ImageRows
from attnlib.reference_engine.models.blocks import GroupedQueryAttention, LatentAttention
from attnlib.reference_engine.models.weights import DenseMLP, WeightLoader


class DecoderLayer:
    def __init__(self, source: Any, load: WeightLoader, cos_sin: Tensor) -> None:
        def norm(name: str) -> Norm:
            return load.norm(getattr(source, name).weight)

        family, attention = load.family, LatentAttention if load.spec.latent else GroupedQueryAttention
        self.attention = attention(source, load)
        self.cos_sin = cos_sin
        self.out = load.row_parallel(source.self_attn.o_proj, load.config.num_attention_heads)
        self.post_attention_norm = norm(family.post_attention_norm) if family.post_attention_norm else None
        self.mlp_norm = norm(family.mlp_norm)
        self.mlp = load.experts(source.mlp) if hasattr(source.mlp, "experts") else load.dense_mlp(source.mlp)
        self.post_mlp_norm = norm(family.post_mlp_norm) if family.post_mlp_norm else None


class Decoder:
    """A `Model`. Under tensor parallelism, each rank has a shard of the heads, and of the MLP or of every expert."""

    def __init__(self, source: Any, load: WeightLoader, max_model_len: int) -> None:
        """`source` is transformers' model. Its layers are removed one by one, to limit peak memory."""
        config, family, spec, device = load.config, load.family, load.spec, load.spec.device
        body = source.model.language_model if family.image_processor else source.model
        self.tp_group, self.kernels = load.tp_group, kernels_for(device)
        self.activation: Activation = getattr(config, family.activation_key)
        self.logit_cap: float | None = getattr(config, family.logit_cap_key) if family.logit_cap_key else None
        tied = source.lm_head.weight is body.embed_tokens.weight
        self.embedding: Tensor = body.embed_tokens.weight.data.to(device)
        self.embedding_scale = torch.tensor(config.hidden_size**family.embedding_exponent, dtype=spec.dtype).item()
        kinds = config.layer_types if family.rope_by_layer_type else [None] * len(body.layers)
        rotary, positions = body.rotary_emb.to(device), torch.arange(max_model_len, device=device)[None]
        positions = positions.expand(3, 1, -1) if family.grid_rope else positions
        tables = {kind: _cos_sin(rotary, kind, positions) for kind in set(kinds)}
        self.rope_axes = _rope_axes(rotary, device) if family.grid_rope else None
        self.layers = [DecoderLayer(body.layers.pop(0), load, tables[kind]) for kind in kinds]
        self.final_norm = load.norm(body.norm.weight)
        self.lm_head = Linear(self.embedding if tied else source.lm_head.weight.data.to(device))
        self.capturable = self.kernels.routes_on_device or all(isinstance(x.mlp, DenseMLP) for x in self.layers)

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> Tensor:
        kernels, x, own_table = self.kernels, self.embedding[tokens], None
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if images:
            x[images.rows] = images.features[0]
            if images.positions is not None:  # the step gets a table of its own, with a row for each token
                table = self.layers[0].cos_sin
                own_table, positions = table[positions], torch.arange(len(x), device=x.device)
                own_table[images.rows] = table.gather(0, images.positions[:, self.rope_axes])
        for level, layer in enumerate(self.layers, 1):
            attended = layer.attention(kernels, x, layer.cos_sin if own_table is None else own_table, positions, attend)
            if rows is not None and not images and layer is self.layers[-1]:  # other tokens needed only their K and V
                x, attended = x[rows], attended[rows]
            self._add_residual(x, attended, layer.out, layer.post_attention_norm)
            if isinstance(layer.mlp, DenseMLP):
                inner = kernels.project(x, layer.mlp.gate_up, norm=layer.mlp_norm, activation=self.activation)
                self._add_residual(x, inner, layer.mlp.down, layer.post_mlp_norm)
            elif len(x):
                self._add_experts(x, layer.mlp, layer.mlp_norm)
            if images and level < len(images.features):
                x[images.rows] += images.features[level]
        return x[rows] if images and rows is not None else x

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


def _cos_sin(rotary: Any, layer_type: str | None, positions: Tensor) -> Tensor:
    """Float32 `[positions, rotary dim]`: RoPE's cosines, then its sines."""
    found = rotary(positions.float(), positions, *([layer_type] if layer_type else []))
    if isinstance(found, Tensor):  # DeepSeek-V2's are complex numbers
        return torch.cat([found[0].real, found[0].imag], dim=1)
    return torch.cat([each[0].chunk(2, dim=1)[0] for each in found], dim=1)  # each has two equal halves


def _rope_axes(rotary: Any, device: torch.device) -> Tensor:
    """For each column of M-RoPE's table, which of time, row and column turns it: the one that gives it a sine."""
    _, sines = _cos_sin(rotary, None, torch.eye(3, dtype=torch.int64, device=device)[:, None]).chunk(2, dim=1)
    return sines.abs().argmax(dim=0).repeat(2)
