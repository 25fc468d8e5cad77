"""Right kernels, which share no code with the harness. Each step is a method, so that a fault can replace one."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import attnlib

HALF = torch.float16, torch.bfloat16


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype
    causal: bool
    scale: float
    soft_cap: float | None = None
    sliding_window: int | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    return_lse: bool = False


class Plain:
    """Attention in float32. Within a sequence, tensors are `[heads, tokens, head_dim]`."""

    declared: ClassVar = {
        "head_dim": range(8, 129, 8),
        **dict.fromkeys(("soft_cap", "sliding_window", "alibi", "sinks", "return_lse", "fp8_kv"), True),
    }
    dtypes = (*HALF, torch.float32)

    @classmethod
    def backend(cls, *dtypes):
        kernel = cls()
        functions = {"prefill": kernel.prefill, "decode": kernel.decode}
        return attnlib.wrap(cls.__name__, **functions, device="cpu", dtype=dtypes or cls.dtypes, **cls.declared)

    def prefill(self, q, k, v, query_lens, kv_lens, **options):
        pairs = zip(k.float().split(kv_lens), v.float().split(kv_lens), strict=True)
        return self.batch(q, list(pairs), query_lens, Options(q.dtype, **options))

    def decode(self, q, cache, page_table, kv_lens, query_lens, **options):
        pairs = [self.read(cache, row.long(), length) for row, length in zip(page_table, kv_lens, strict=True)]
        return self.batch(q, pairs, query_lens, Options(q.dtype, **options))

    def read(self, cache, pages, length):
        at = torch.arange(length)
        k, v = (self.load(x, pages[at // cache.page_size], at % cache.page_size) for x in (cache.k, cache.v))
        k_scale, v_scale = self.scales(cache)
        return k * k_scale, v * v_scale

    def load(self, pool, pages, offsets):
        return pool[pages, offsets].float()

    def scales(self, cache):
        return (1.0, 1.0) if cache.scales is None else tuple(cache.scales[..., None])

    def batch(self, q, pairs, query_lens, o):
        parts = [
            self.sequence(rows.transpose(0, 1), *(self.share(x.transpose(0, 1), q.shape[1]) for x in pair), o)
            for rows, pair in zip(q.float().split(query_lens), pairs, strict=True)
        ]
        out, lse = (torch.cat(column, 1).transpose(0, 1).contiguous() for column in zip(*parts, strict=True))
        return (self.round(out, o), lse) if o.return_lse else self.round(out, o)

    def share(self, x, heads):
        return x.repeat_interleave(heads // len(x), 0)

    def sequence(self, q, k, v, o):
        distance = self.distance(q.shape[1], k.shape[1])
        scores = self.mask(self.bias(self.cap(self.dot(q, k, o), o), distance, o), self.visible(distance, o))
        return self.sink(*self.attend(scores, v, o), o)

    def distance(self, queries, keys):
        return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)

    def dot(self, q, k, o):
        return q @ k.mT * o.scale

    def cap(self, scores, o):
        return o.soft_cap * torch.tanh(scores / o.soft_cap) if o.soft_cap else scores

    def bias(self, scores, distance, o):
        return scores if o.alibi_slopes is None else scores - o.alibi_slopes[:, None, None] * distance.abs()

    def visible(self, distance, o):
        window = o.sliding_window or 2**40
        return (distance < window) & (distance > (-1 if o.causal else -window))

    def mask(self, scores, visible):
        return scores.masked_fill(~visible, -math.inf)

    def attend(self, scores, v, o):
        """The output and the LSE, before sinks."""
        top = highest(scores)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True)
        return self.mix(weights, v, o) / total.clamp(min=1e-30), (top + total.log())[..., 0]

    def mix(self, weights, v, o):
        return weights @ v

    def sink(self, out, lse, o):
        if o.sinks is None:
            return out, lse
        return out * torch.sigmoid(lse - o.sinks[:, None])[..., None], torch.logaddexp(lse, o.sinks[:, None])

    def round(self, out, o):
        return out.to(o.dtype)


def highest(scores):
    """Each row's largest score, or 0 where it sees nothing."""
    if not scores.shape[-1]:
        return scores.new_zeros(*scores.shape[:-1], 1)
    return scores.amax(-1, keepdim=True).nan_to_num(neginf=0)


class Flash(Plain):
    """As GPU kernels do it: an online softmax in base 2, whose weights are rounded to the queries' dtype."""

    def attend(self, scores, v, o):
        top = scores.new_full((*scores.shape[:2], 1), -math.inf)
        total, out = torch.zeros_like(top), scores.new_zeros(*scores.shape[:2], v.shape[2])
        width = max(64, scores.shape[2] // 32)  # few enough tiles for Python
        for start in range(0, scores.shape[2], width):
            tile = scores[..., start : start + width] * math.log2(math.e)
            raised = torch.maximum(top, tile.amax(-1, keepdim=True))
            base = raised.nan_to_num(neginf=0)
            weights, kept = (tile - base).exp2(), (top - base).exp2()
            total = total * kept + weights.sum(-1, keepdim=True)
            out = self.carry(out, kept, o) + weights.to(o.dtype).float() @ v[:, start : start + width]
            top = raised
        return out / total.clamp(min=1e-30), ((top + total.log2()) * math.log(2))[..., 0]

    def carry(self, out, kept, o):
        return out * kept


class Rounded(Plain):
    """The most rounding that is still right: of scaled queries, dequantised caches and normalised weights."""

    dtypes = HALF

    def dot(self, q, k, o):
        return (q * o.scale).to(o.dtype).float() @ k.to(o.dtype).float().mT

    def attend(self, scores, v, o):
        weights = scores.softmax(-1).nan_to_num().to(o.dtype)
        return weights.float() @ v.to(o.dtype).float(), scores.logsumexp(-1)


class Split(Plain):
    """Flash-decoding: four shares of the keys, with rounded weights and outputs, merged by their LSEs."""

    def attend(self, scores, v, o):
        shares = zip(scores.tensor_split(4, 2), v.tensor_split(4, 1), strict=True)
        outs, lses = zip(*(Plain.attend(self, *share, o) for share in shares), strict=True)
        return self.merge(torch.stack(outs).to(o.dtype), torch.stack(lses))

    def mix(self, weights, v, o):
        return weights.to(o.dtype).float() @ v

    def merge(self, outs, lses):
        return (outs * lses.softmax(0).nan_to_num()[..., None]).sum(0), lses.logsumexp(0)


class Sdpa(Plain):
    """PyTorch's own CPU kernel, in the queries' dtype."""

    declared: ClassVar = {"head_dim": range(8, 129, 8), "sliding_window": True}

    def sequence(self, q, k, v, o):
        visible = self.visible(self.distance(q.shape[1], k.shape[1]), o)
        q, k, v = (x[None].to(o.dtype) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=o.scale)[0]
        return out.float(), out.new_zeros(out.shape[:2])


RIGHT = Plain, Flash, Rounded, Split, Sdpa
