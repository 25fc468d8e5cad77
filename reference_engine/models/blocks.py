"""The native decoder's two kinds of attention. Each goes from the residual stream to the input of `o_proj`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnlib.reference_engine.kernels import Kernels, Linear
from attnlib.reference_engine.models.base import Attend
from attnlib.reference_engine.models.weights import WeightLoader


class GroupedQueryAttention:
    def __init__(self, source: Any, load: WeightLoader) -> None:
        attn, heads, kv_heads = source.self_attn, load.config.num_attention_heads, load.config.num_key_value_heads
        self.heads, self.kv_heads = load.spec.num_heads, load.spec.num_kv_heads
        self.norm = load.norm(source.input_layernorm.weight)
        self.qkv = load.column_parallel((attn.q_proj, heads), (attn.k_proj, kv_heads), (attn.v_proj, kv_heads))
        self.qk_norm = None
        if hasattr(attn, "q_norm"):
            rows = [attn.q_norm.weight] * self.heads + [attn.k_norm.weight] * self.kv_heads
            self.qk_norm = load.norm(torch.stack(rows))

    def __call__(self, kernels: Kernels, x: Tensor, cos_sin: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        qkv = kernels.project(x, self.qkv, norm=self.norm).view(len(x), -1, cos_sin.shape[1])
        q, k, v = qkv.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], dim=1)
        write = partial(kernels.rope_and_write, qkv, cos_sin, positions, self.qk_norm)
        return attend(q, k, v, None, write).flatten(1).contiguous()


class LatentAttention:
    """DeepSeek's MLA with absorbed weights: the matrices that expand a latent act on the query and the output instead.

    So the cache holds one head for each token, a latent and a rotary key, and prompts use the same form as decoding.
    """

    def __init__(self, source: Any, load: WeightLoader) -> None:
        attn, config, heads = source.self_attn, load.config, load.config.num_attention_heads
        self.heads, self.rank = load.spec.num_heads, config.kv_lora_rank
        self.content, self.rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
        to_queries = attn.q_b_proj if config.q_lora_rank else attn.q_proj
        if load.family.interleaved_rope(config):
            _split_pairs(to_queries, heads, self.rotary)
            _split_pairs(attn.kv_a_proj_with_mqa, 1, self.rotary)
        self.norm = load.norm(source.input_layernorm.weight)
        # The inner norms do not take the config's epsilon.
        self.latent_norm = load.norm(attn.kv_a_layernorm.weight)._replace(eps=attn.kv_a_layernorm.variance_epsilon)
        self.q_up: Linear | None = None
        if config.q_lora_rank:
            self.q_norm = load.norm(attn.q_a_layernorm.weight)._replace(eps=attn.q_a_layernorm.variance_epsilon)
            self.q_up = load.column_parallel((to_queries, heads))
        first = (attn.q_a_proj, 1) if config.q_lora_rank else (to_queries, heads)
        self.qk = load.column_parallel(first, (attn.kv_a_proj_with_mqa, 1))
        expand = load.column_parallel((attn.kv_b_proj, heads)).weight.view(self.heads, -1, self.rank)
        self.to_keys, self.to_values = expand[:, : self.content], expand[:, self.content :].mT

    def __call__(self, kernels: Kernels, x: Tensor, cos_sin: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        q, k = kernels.project(x, self.qk, norm=self.norm).tensor_split([-self.rank - self.rotary], dim=1)
        if self.q_up:
            q = kernels.project(q.contiguous(), self.q_up, norm=self.q_norm)
        content, rotary = q.unflatten(1, (self.heads, -1)).split_with_sizes([self.content, self.rotary], dim=2)
        absorbed = kernels.latent_rope(rotary, k, cos_sin, positions, self.latent_norm)
        q, k = absorbed.split_with_sizes([self.heads, 1], dim=1)
        torch.bmm(content.transpose(0, 1), self.to_keys, out=q[:, :, : self.rank].transpose(0, 1))
        latents, out = attend(q, k, k[:, :, : self.rank], None), x.new_empty(*q.shape[:2], self.to_values.shape[2])
        torch.bmm(latents.transpose(0, 1), self.to_values, out=out.transpose(0, 1))
        return out.flatten(1)


def _split_pairs(module: Any, heads: int, rotary: int) -> None:
    """Reorder the last `rotary` outputs of each head from adjacent pairs to two halves, as the kernels rotate them."""
    order = torch.arange(len(module.weight), device=module.weight.device).view(heads, -1)
    order[:, -rotary:] = torch.cat([order[:, -rotary::2], order[:, 1 - rotary :: 2]], dim=1)
    for parameter in module.parameters():
        parameter.data = parameter.data[order.flatten()]
