"""DeepSeek's multi-head latent attention (MLA), in both of its forms, over one set of random weights.

A token's keys and values for all heads are linear in one latent vector. Prefill expands them, which takes the least
arithmetic. Decode moves those two matrices to the query and the output instead, and so reads only the latents.
Run it with `python examples/mla_layer.py`.
"""

import torch
from torch import Tensor

import attnlib

HIDDEN, HEADS, LATENT, CONTENT, ROTARY, VALUE = 256, 16, 512, 128, 64, 128
PROMPT, STEPS, PAGE_SIZE = 100, 4, 64

expanded = attnlib.Spec(HEADS, CONTENT + ROTARY, head_dim_v=VALUE)
# The scores are the same in both forms, so the scale is still that of the expanded heads.
absorbed = attnlib.Spec(
    HEADS, LATENT + ROTARY, num_kv_heads=1, head_dim_v=LATENT, latent=True, scale=expanded.scale, page_size=PAGE_SIZE
)
prefiller, decoder = attnlib.select(expanded, phase="prefill"), attnlib.select(absorbed, phase="decode")


def random(*shape: int, fan_in: int = 1) -> Tensor:
    return torch.randn(shape, dtype=expanded.dtype, device=expanded.device) * fan_in**-0.5


to_queries = random(HIDDEN, HEADS * (CONTENT + ROTARY), fan_in=HIDDEN)
to_latents = random(HIDDEN, LATENT + ROTARY, fan_in=HIDDEN)
to_keys, to_values = random(HEADS, LATENT, CONTENT, fan_in=LATENT), random(HEADS, LATENT, VALUE, fan_in=LATENT)
to_output = random(HEADS * VALUE, HIDDEN, fan_in=HEADS * VALUE)


def rotate(x: Tensor, first: int) -> Tensor:
    """RoPE on `[tokens, heads, ROTARY]`, from position `first` on."""
    positions = torch.arange(first, first + len(x), device=x.device)[:, None, None]
    angles = positions * 1e4 ** (torch.arange(0, ROTARY, 2, device=x.device) / -ROTARY)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(x.dtype)


def project(x: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries' two parts, and the latents with the rotary key that all heads share."""
    q, q_rotary = (x @ to_queries).view(len(x), HEADS, -1).split([CONTENT, ROTARY], -1)
    latent, k_rotary = (x @ to_latents)[:, None].split([LATENT, ROTARY], -1)
    return q, rotate(q_rotary, first), torch.rms_norm(latent, [LATENT]), rotate(k_rotary, first)


def prefill(x: Tensor, cache: attnlib.KVCache) -> Tensor:
    q, q_rotary, latent, k_rotary = project(x, 0)
    cache.write(torch.cat([latent, k_rotary], -1), None, list(range(len(x))))  # V is part of K, so it needs no write
    k, v = (torch.einsum("tl,hld->thd", latent[:, 0], weight) for weight in (to_keys, to_values))
    q, k = torch.cat([q, q_rotary], -1), torch.cat([k, k_rotary.expand(-1, HEADS, -1)], -1)
    return prefiller.prefill(q, k, v, [len(x)], spec=expanded).flatten(1) @ to_output


def decode(x: Tensor, position: int, cache: attnlib.KVCache) -> Tensor:
    q, q_rotary, latent, k_rotary = project(x, position)
    cache.write(torch.cat([latent, k_rotary], -1), None, [position])
    q = torch.cat([torch.einsum("thd,hld->thl", q, to_keys), q_rotary], -1)
    mixed_latents = decoder.decode(q, cache, [list(range(cache.num_pages))], [position + 1], spec=absorbed)
    return torch.einsum("thl,hld->thd", mixed_latents, to_values).flatten(1) @ to_output


tokens, cache = random(PROMPT + STEPS, HIDDEN), attnlib.KVCache.allocate(absorbed, num_pages=2)
prefill(tokens[:PROMPT], cache)
decoded = torch.cat([decode(tokens[i : i + 1], i, cache) for i in range(PROMPT, PROMPT + STEPS)])

# One prefill of all the tokens gives the same last rows.
whole = prefill(tokens, attnlib.KVCache.allocate(absorbed, num_pages=2))[PROMPT:]
error = float((decoded - whole).norm() / whole.norm())
assert error < 5 * torch.finfo(expanded.dtype).eps + 1e-5, error
print(f"prefill on {prefiller.name} and decode on {decoder.name} agree, with a relative error of {error:.1g}")
print(f"the cache holds {LATENT + ROTARY} numbers for each token, in place of {HEADS * (CONTENT + ROTARY + VALUE)}")
