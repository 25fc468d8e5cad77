"""One decoder for Llama, Mistral, Qwen2, Qwen3 and Gemma-2, on fused weights and kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib.reference_engine.distributed import Ranks
from attnlib.reference_engine.kernels import Activation, Kernels, Linear, Norm
from attnlib.reference_engine.models.base import Attend


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    head_norm: Norm | None
    out: Linear
    after_attention: Norm | None
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    after_mlp: Norm | None


@dataclass
class Decoder:
    """With several `ranks`, each has a share of the heads and of the MLP, and their outputs add up."""

    embedding: Tensor
    embedding_scale: float
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    logit_cap: float | None
    activation: Activation
    angles: Tensor
    """Float32 `[positions, head_dim]`: RoPE's cosines, then its sines."""
    heads: int
    kv_heads: int
    kernels: Kernels
    ranks: Ranks | None

    def forward(self, tokens: Tensor, positions: Tensor, rows: Tensor, attend: Attend) -> Tensor:
        """The logits of `rows`, for tokens of any number of sequences laid end to end."""
        return self.logits(self.hidden(tokens, positions, attend, rows))

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        kernels, x = self.kernels, self.embedding[tokens]
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        for layer in self.layers:
            qkv = kernels.project(x, layer.qkv, norm=layer.attention_norm).view(len(x), -1, self.angles.shape[1])
            kernels.rope(qkv[:, : self.heads + self.kv_heads], self.angles, positions, layer.head_norm)
            q, k, v = qkv.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], dim=1)
            mixed = attend(q, k, v, None).flatten(1).contiguous()
            if rows is not None and layer is self.layers[-1]:  # of the other tokens, only keys and values were needed
                x, mixed = x[rows], mixed[rows]
            self._add(x, mixed, layer.out, layer.after_attention)
            inner = kernels.project(x, layer.gate_up, norm=layer.mlp_norm, activation=self.activation)
            self._add(x, inner, layer.down, layer.after_mlp)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.project(hidden, self.head, norm=self.final_norm)
        return logits.float().div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits

    def _add(self, x: Tensor, inner: Tensor, linear: Linear, norm: Norm | None) -> None:
        """Add a block's output to the residual stream, in place."""
        if norm is None and self.ranks is None:
            self.kernels.project(inner, linear, add_to=x)
            return
        update = self.kernels.project(inner, linear)
        if self.ranks and len(update):
            self.ranks.add_up(update)
        torch.add(x, self.kernels.rms_norm(update, norm) if norm else update, out=x)
