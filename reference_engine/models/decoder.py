"""The native decoder, which runs every family of `families.py` on fused weights and kernels."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from attnlib.reference_engine.distributed import TPGroup
from attnlib.reference_engine.kernels import Activation, Kernels, Linear, Norm
from attnlib.reference_engine.models.base import Attend


class DecoderLayer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    qk_norm: Norm | None
    out: Linear
    post_attention_norm: Norm | None
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    post_mlp_norm: Norm | None


@dataclass
class Decoder:
    """A `Model`. Under tensor parallelism, each rank has a shard of the heads and of the MLP."""

    capturable: ClassVar[bool] = True
    embedding: Tensor
    embedding_scale: float
    layers: list[DecoderLayer]
    final_norm: Norm
    lm_head: Linear
    logit_cap: float | None
    activation: Activation
    cos_sin: Tensor
    """Float32 `[positions, head_dim]`: RoPE's cosines, then its sines."""
    heads: int
    kv_heads: int
    kernels: Kernels
    tp_group: TPGroup | None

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
