"""A small decoder, written for FlashAttention as published models are. It knows nothing of attnlib."""

import importlib.metadata
import inspect

import flash_attn
import torch
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func
from flash_attn.layers.rotary import RotaryEmbedding

assert tuple(map(int, flash_attn.__version__.split(".")[:2])) >= (2, 7)
assert importlib.metadata.version("flash-attn") == flash_attn.__version__
assert "window_size" in inspect.signature(flash_attn_func).parameters

HEADS, DIM, WINDOW = 2, 32, 4


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, HEADS * DIM)
        self.qkv = torch.nn.Linear(HEADS * DIM, 3 * HEADS * DIM)
        self.rotary = RotaryEmbedding(DIM)
        self.head = torch.nn.Linear(HEADS * DIM, 50)

    def forward(self, ids, mask=None, cache=None, position=0):
        batch, length = ids.shape
        qkv = self.qkv(self.embedding(ids)).view(batch, length, 3, HEADS, DIM)
        qkv = self.rotary(qkv, seqlen_offset=position, max_seqlen=16)
        options = {"causal": True, "window_size": (WINDOW - 1, WINDOW - 1)}
        if cache is not None:
            q, k, v = qkv.unbind(2)
            out = flash_attn_with_kvcache(q, cache[:, :, 0], cache[:, :, 1], k, v, cache_seqlens=position, **options)
        elif mask is not None:
            tokens, indices, starts, longest, _ = unpad_input(qkv, mask)
            out = pad_input(
                flash_attn_varlen_qkvpacked_func(tokens, starts, longest, **options), indices, batch, length
            )
        else:
            out = flash_attn_func(*qkv.unbind(2), **options)
        return self.head(out.view(batch, length, -1))
