"""Seeded random arguments for FlashAttention's functions.

With `real=True` they stay within what FlashAttention 2.8 takes, and clear of the places where its kernels depart
from its documents, which docs/migrating.md lists.
"""

from itertools import accumulate
from random import Random

import torch


class Calls:
    def __init__(self, seed, device="cpu", real=False, dtype=None):
        self.random, self.device, self.real = Random(seed), device, real
        self.generator, self.pick = torch.Generator().manual_seed(seed), self.random.choice
        self.dtype = dtype or self.pick(
            [torch.float16, torch.bfloat16] if real else [torch.float32] * 3 + [torch.bfloat16]
        )
        self.batch, self.kv_heads = self.pick([1, 2, 3]), self.pick([1, 2, 3])
        self.heads = self.kv_heads * self.pick([1, 1, 2])
        self.dim = self.pick([64, 128] if real else [4, 6, 16])
        self.lengths = [1, 2, 7, 64, 130] if real else [0, 1, 1, 2, 3, 5, 8, 12]

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def strided(self, rows, length, heads, layout):
        """`[rows, length, heads, dim]`, laid out as models have it. Memory that lies between holds NaN."""
        spare = {"slice": 3, "heads first, slice": 4, "slice of 16": -length % 16}.get(layout, 0)
        shape = rows, length + spare, heads * (2 if layout == "fused" else 1), self.dim
        pool = torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)
        if layout.startswith("heads first"):
            pool = pool.transpose(1, 2).contiguous().transpose(1, 2)
        view = pool[:, 1 : length + 1] if layout == "slice" else pool[:, :length, :heads]
        return view.copy_(self.randn(*view.shape))

    def keys(self, rows, length):
        layouts = ["dense", "fused", "slice", "slice of 16", "heads first", "heads first, slice"]
        first = self.pick(layouts)
        return [self.strided(rows, length, self.kv_heads, each) for each in (first, self.pick([first] * 18 + layouts))]

    def options(self):
        sides = [-1, 0, 1, 3, 40] if self.real else [-1, -1, 0, 1, 2, 5, 2**40]
        left = self.pick(sides)
        shape = self.pick([None, None, (self.heads,), (self.batch, self.heads)])
        return {
            "softmax_scale": self.pick([None, 0.1] if self.real else [None, None, 0.7, -0.4, 0.0]),
            "causal": self.pick([False, True]),
            "window_size": self.pick([(-1, -1), (left, left), (left, self.pick(sides))]),
            "softcap": self.pick([0.0, 0.0, 1.5]),
            "alibi_slopes": shape and torch.rand(shape, generator=self.generator).mul(0.3).to(self.device),
        }

    def pair_of_lengths(self, options):
        queries, keys = self.pick(self.lengths), self.pick(self.lengths)
        two_sided = options["window_size"] != (-1, -1) and not options["causal"]
        return sorted([queries, keys]) if self.real and two_sided else (queries, keys)

    def pages(self, width):
        size = 256 if self.real else self.pick([1, 3, 4, 16])
        count = -(-width // size)
        order = self.random.sample(range(self.batch * count + 1), self.batch * count)
        k, v = (self.randn(len(order) + 1, size, self.kv_heads, self.dim) for _ in "kv")
        return k, v, self.ints(order).view(self.batch, count)

    def flash_attn_func(self):
        options = self.options()
        queries, keys = self.pair_of_lengths(options)
        q = self.strided(self.batch, queries, self.heads, self.pick(["dense", "fused", "heads first"]))
        k, v = self.keys(self.batch, keys)
        return options | {"q": q, "k": k, "v": v, "return_attn_probs": self.pick([False, True])}

    def flash_attn_varlen_func(self):
        options, paged = self.options(), self.pick([False, False, True])
        pairs = [self.pair_of_lengths(options) for _ in range(self.batch)]
        # Over pages, the original writes the LSE of a row that sees nothing out of bounds.
        query_lens, kv_lens = zip(*(sorted(pair) if self.real and paged else pair for pair in pairs), strict=True)
        if paged:
            k, v, options["block_table"] = self.pages(max(self.lengths))
        else:
            k, v = self.randn(sum(kv_lens), 2, self.kv_heads, self.dim).unbind(1)
        return options | {
            "q": self.randn(sum(query_lens), self.heads, self.dim),
            "k": k,
            "v": v,
            "cu_seqlens_q": self.ints([*accumulate(query_lens, initial=0)]),
            "cu_seqlens_k": self.ints([*accumulate(kv_lens, initial=0)]),
            "max_seqlen_q": max(*query_lens, 2),  # at 1, the original lays the LSE out in another way
            "max_seqlen_k": max(kv_lens),
            "return_attn_probs": self.pick([False, True]),
        }

    def flash_attn_with_kvcache(self):
        call, batch, queries = self.options(), self.batch, self.pick([1, 1, 2, 5])
        capacity, new = self.pick([200, 256] if self.real else [7, 12, 16]), self.pick([None, queries, queries, 2])
        kind = self.pick(["rows", "indexed", "paged"])
        if kind == "paged":
            k_cache, v_cache, call["block_table"] = self.pages(capacity)
            capacity = call["block_table"].shape[1] * k_cache.shape[1]
        else:
            k_cache, v_cache = self.keys(batch + 2 * (kind == "indexed"), capacity)
        if kind == "indexed":
            call["cache_batch_idx"] = self.ints(self.random.sample(range(batch + 2), batch))
        least, most = queries if self.real else 0, capacity - (max(new, queries) if new else 0)
        lens = [self.random.randint(least, most) for _ in range(batch)]
        form = self.pick(
            ["tensor", "tensor", "tensor" if self.real and kind != "rows" else "int", "tensor" if new else None]
        )
        lens = {"tensor": lens, "int": lens[:1] * batch, None: [capacity] * batch}[form]
        call["cache_seqlens"] = {"tensor": self.ints(lens), "int": lens[0], None: None}[form]
        starts = [0] * batch
        if kind != "paged" and self.pick([False, False, True]):
            starts = [self.random.randint(0, n - least) for n in lens]
            call["cache_leftpad"] = self.ints(starts)
        if new:
            call["k"], call["v"] = (self.randn(batch, new, self.kv_heads, self.dim) for _ in "kv")
        if new and self.pick([False, True]):
            angles = self.randn(capacity, self.pick([8, self.dim // 2] if self.real else [1, self.dim // 2]))
            call |= {
                "rotary_cos": angles.cos(),
                "rotary_sin": angles.sin(),
                "rotary_interleaved": self.pick([False, True]),
            }
        if not self.real:  # as `torch.empty` may leave it
            for b, (start, end) in enumerate(zip(starts, lens, strict=True)):
                for j in (*range(start), *range(end, capacity)):
                    size = k_cache.shape[1]
                    row = (
                        call["block_table"][b, j // size]
                        if kind == "paged"
                        else call.get("cache_batch_idx", range(batch))[b]
                    )
                    k_cache[row, j % size] = v_cache[row, j % size] = torch.nan
        q = self.randn(batch, queries, self.heads, self.dim)
        return call | {"q": q, "k_cache": k_cache, "v_cache": v_cache, "return_softmax_lse": self.pick([False, True])}


def assert_close(got, want, dtype):
    """Within a few roundings of `dtype`, for values near 1."""
    bound = {torch.float64: 1e-6, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(got.double(), want.double(), atol=bound, rtol=bound, equal_nan=True)
