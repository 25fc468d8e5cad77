"""The native decoder, which runs every family of `families.py` on fused weights and kernels."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from attnlib.reference_engine.kernels import Activation, Linear, Norm, kernels_for
from attnlib.reference_engine.models.base import Attend
from attnlib.reference_engine.models.weights import WeightLoader


class DecoderLayer:
    def __init__(self, source: Any, load: WeightLoader) -> None:
        def norm(name: str) -> Norm:
            return load.norm(getattr(source, name).weight)

        family, spec, attn, mlp = load.family, load.spec, source.self_attn, source.mlp
        heads, kv_heads = load.config.num_attention_heads, load.config.num_key_value_heads
        self.attention_norm, self.mlp_norm = norm("input_layernorm"), norm(family.mlp_norm)
        self.post_attention_norm = norm(family.post_attention_norm) if family.post_attention_norm else None
        self.post_mlp_norm = norm(family.post_mlp_norm) if family.post_mlp_norm else None
        self.qk_norm = None
        if hasattr(attn, "q_norm"):
            rows = [attn.q_norm.weight] * spec.num_heads + [attn.k_norm.weight] * spec.num_kv_heads
            self.qk_norm = load.norm(torch.stack(rows))
        self.qkv = load.column_parallel((attn.q_proj, heads), (attn.k_proj, kv_heads), (attn.v_proj, kv_heads))
        self.out = load.row_parallel(attn.o_proj, heads)
        self.gate_up = load.column_parallel((mlp.gate_proj, heads), (mlp.up_proj, heads))
        self.down = load.row_parallel(mlp.down_proj, heads)


class Decoder:
    """A `Model`. Under tensor parallelism, each rank has a shard of the heads and of the MLP."""

    capturable: ClassVar[bool] = True

    def __init__(self, source: Any, load: WeightLoader, max_model_len: int) -> None:
        """`source` is transformers' model. Its layers are removed one by one, to limit peak memory."""
        config, family, spec, body, device = load.config, load.family, load.spec, source.model, load.spec.device
        self.heads, self.kv_heads, self.tp_group = spec.num_heads, spec.num_kv_heads, load.tp_group
        self.kernels = kernels_for(device)
        self.activation: Activation = getattr(config, family.activation_key)
        self.logit_cap: float | None = getattr(config, family.logit_cap_key) if family.logit_cap_key else None
        tied = source.lm_head.weight is body.embed_tokens.weight
        self.embedding: Tensor = body.embed_tokens.weight.data.to(device)
        self.embedding_scale = torch.tensor(config.hidden_size**family.embedding_exponent, dtype=spec.dtype).item()
        self.layers = [DecoderLayer(body.layers.pop(0), load) for _ in range(len(body.layers))]
        self.final_norm = load.norm(body.norm.weight)
        self.lm_head = Linear(self.embedding if tied else source.lm_head.weight.data.to(device))
        positions = torch.arange(max_model_len, device=device)
        cos, sin = body.rotary_emb.to(device)(positions.float(), positions[None])  # each has two equal halves
        self.cos_sin = torch.cat([cos[0, :, : spec.head_dim // 2], sin[0, :, : spec.head_dim // 2]], dim=1)
        """Float32 `[positions, head_dim]`: RoPE's cosines, then its sines."""

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        kernels, x = self.kernels, self.embedding[tokens]
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        for layer in self.layers:
            qkv = kernels.project(x, layer.qkv, norm=layer.attention_norm).view(len(x), -1, self.cos_sin.shape[1])
            kernels.rope(qkv[:, : self.heads + self.kv_heads], self.cos_sin, positions, layer.qk_norm)
            q, k, v = qkv.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], dim=1)
            attended = attend(q, k, v, None).flatten(1).contiguous()
            if rows is not None and layer is self.layers[-1]:  # other tokens needed only their K and V
                x, attended = x[rows], attended[rows]
            self._add_residual(x, attended, layer.out, layer.post_attention_norm)
            inner = kernels.project(x, layer.gate_up, norm=layer.mlp_norm, activation=self.activation)
            self._add_residual(x, inner, layer.down, layer.post_mlp_norm)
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
