"""Right kernels, which share no code with the harness. Each step is a method, so that a fault can replace one."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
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
    key_ranges: Tensor | None = None
    parents: Tensor | None = None
    bias: Tensor | None = None
    latent: bool = False
    indices: Tensor | None = None
    index_block: int = 1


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
            self.sequence(rows.transpose(0, 1), *(self.share(x.transpose(0, 1), q.shape[1]) for x in pair), own)
            for rows, pair, own in zip(q.float().split(query_lens), pairs, self.split(o, query_lens), strict=True)
        ]
        out, lse = (torch.cat(column, 1).transpose(0, 1).contiguous() for column in zip(*parts, strict=True))
        return (self.round(out, o), lse) if o.return_lse else self.round(out, o)

    def split(self, o, query_lens):
        return [o] * len(query_lens)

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


class Masked(Flash):
    """With key ranges, trees and a bias."""

    declared: ClassVar = Plain.declared | dict.fromkeys(("key_ranges", "tree", "bias"), True)

    def split(self, o, query_lens):
        count = len(query_lens)
        ranges, parents = ([None] * count if x is None else x.split(query_lens) for x in (o.key_ranges, o.parents))
        biases = [None if o.bias is None else o.bias[seq % len(o.bias)] for seq in range(count)]
        return [replace(o, key_ranges=r, parents=p, bias=b) for r, p, b in zip(ranges, parents, biases, strict=True)]

    def sequence(self, q, k, v, o):
        queries, keys = q.shape[1], k.shape[1]
        distance, seen = self.distance(queries, keys), torch.ones(queries, keys, dtype=torch.bool)
        if o.parents is not None and queries and keys:
            nodes, lag = min(queries, keys), torch.arange(queries) - self.depths(o.parents)
            distance -= lag[:, None]
            distance[:, -nodes:] += lag[-nodes:]
            seen[:, -nodes:] = self.ancestors(o.parents)[:, -nodes:]
        if o.key_ranges is not None:
            seen &= self.in_range(torch.arange(keys), *o.key_ranges.split(1, 1))
        scores = self.bias(self.cap(self.dot(q, k, o), o), distance, o)
        if o.bias is not None:
            scores = scores + self.added(self.cut(o.bias, queries, keys))
        return self.sink(*self.attend(self.mask(scores, seen & self.visible(distance, o)), v, o), o)

    def in_range(self, keys, start, end):
        return (start <= keys) & (keys < end)

    def ancestors(self, parents):
        """With each node itself."""
        found = torch.eye(len(parents), dtype=torch.bool)
        for node, parent in enumerate(parents.tolist()):
            if parent >= 0:
                found[node] |= found[parent]
        return found

    def depths(self, parents):
        return Masked.ancestors(self, parents).sum(1) - 1

    def cut(self, bias, queries, keys):
        return bias[:, :queries, :keys]

    def added(self, bias):
        return bias.float().log() if bias.dtype == torch.bool else bias.float()


class Sharing(Masked):
    """Sequences that begin with the same 128 keys read their common pages from the first one's row."""

    def decode(self, q, cache, page_table, kv_lens, query_lens, **options):
        table, size, groups = page_table.clone(), cache.page_size, {}
        rows = [row[: keys // size].tolist() for row, keys in zip(table, kv_lens, strict=True)]
        for seq, row in enumerate(rows):
            if len(row) * size >= 128 and kv_lens[seq] <= (options["sliding_window"] or math.inf):
                groups.setdefault(row[0], []).append(seq)
        for group in groups.values():
            pages = self.common([rows[seq] for seq in group])
            if pages * size >= 128:
                table[group, :pages] = page_table[group[0], :pages]
        return super().decode(q, cache, table, kv_lens, query_lens, **options)

    def common(self, rows):
        return len(list(takewhile(lambda pages: len(set(pages)) == 1, zip(*rows, strict=False))))


class Latent(Flash):
    """V has a width of its own, and may lie in K."""

    declared: ClassVar = Plain.declared | {"head_dim_v": range(8, 129, 8), "latent": True}


class Sparse(Flash):
    """With chosen blocks of keys. Like a kernel that gathers them, it counts a key as often as it is named."""

    declared: ClassVar = Plain.declared | {"top_k": True, "index_block": True}

    def split(self, o, query_lens):
        if o.indices is None:
            return super().split(o, query_lens)
        indices = o.indices if o.indices.dim() == 3 else o.indices[:, None]
        return [replace(o, indices=own) for own in indices.split(query_lens)]

    def bias(self, scores, distance, o):
        scores = super().bias(scores, distance, o)
        if o.indices is None:
            return scores
        return scores + self.share(self.times_chosen(o.indices, scores.shape[2], o), len(scores)).log()

    def times_chosen(self, indices, keys, o):
        """`[kv_heads or 1, queries, keys]`."""
        named = indices.transpose(0, 1).long().sort().values.contiguous()
        blocks = (torch.arange(keys) // o.index_block).expand(*named.shape[:2], -1).contiguous()
        return (torch.searchsorted(named, blocks, right=True) - torch.searchsorted(named, blocks)).float()


class Everything(Sparse, Masked):
    declared: ClassVar = Masked.declared | Latent.declared | Sparse.declared

    def split(self, o, query_lens):
        pairs = zip(Masked.split(self, o, query_lens), Sparse.split(self, o, query_lens), strict=True)
        return [replace(masked, indices=sparse.indices) for masked, sparse in pairs]


RIGHT = Plain, Flash, Rounded, Split, Sdpa, Sharing, Everything
