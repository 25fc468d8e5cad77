"""Kernels with one fault each in how they treat caches, memory, batches and plans."""

from dataclasses import replace
from typing import ClassVar

import torch

import attnlib
from attnlib.kernel import Kernel
from tests.conformance.kernels import Plain

# Caches


class PagesAssumedConsecutive(Plain):
    def read(self, cache, pages, length):
        return super().read(cache, (pages[0] + torch.arange(len(pages))) % cache.num_pages, length)


class PageTableCutAt64(Plain):
    def read(self, cache, pages, length):
        return super().read(cache, pages[torch.arange(len(pages)) % 64], length)


class PageSizeAssumedPowerOfTwo(Plain):
    def load(self, pool, pages, offsets):
        return super().load(pool, pages, offsets & (pool.shape[1] - 1))


class LastPageReadWhole(Plain):
    def read(self, cache, pages, length):
        return super().read(cache, pages, -(-length // cache.page_size) * cache.page_size)


class LayoutAssumedNhd(Plain):
    def load(self, pool, pages, offsets):
        small = min(pool.stride()[1:3])
        hnd = pool.stride(1) < pool.stride(2)
        strides = (pool.stride(0), small * pool.shape[2], small, 1) if hnd else pool.stride()
        return super().load(pool.as_strided(pool.shape, strides), pages, offsets)


class SmallPagesRaise(Plain):
    """It declares what its library refuses."""

    def read(self, cache, pages, length):
        if cache.page_size % 256:
            raise RuntimeError("the page size must be a multiple of 256")
        return super().read(cache, pages, length)


class NanFromUnusedSlots(Plain):
    """It masks by multiplying, and still claims that NaN has no effect."""

    @classmethod
    def backend(cls, *dtypes):
        backend = super().backend(*dtypes)
        backend.ignores_unused_nan = True
        return backend

    def read(self, cache, pages, length):
        k, v = super().read(cache, pages, -(-length // cache.page_size) * cache.page_size)
        return k[:length], v[:length] + 0 * v[length:].sum(0)


class Fp8ScalesSwapped(Plain):
    named = "fp8 scales that are swapped"

    def scales(self, cache):
        return super().scales(cache)[::-1]


class Fp8ScalesIgnored(Plain):
    named = "fp8 scales that are ignored"

    def scales(self, cache):
        return 1.0, 1.0


class Fp8ScalesOfFirstHead(Plain):
    named = "the first head's fp8 scales on every head"

    def scales(self, cache):
        return (1.0, 1.0) if cache.scales is None else tuple(cache.scales[:, 0])


class QueriesRoundedToFp8(Plain):
    def decode(self, q, cache, *lengths, **options):
        if cache.scales is not None:
            scale = q.float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
            q = ((q / scale).to(torch.float8_e4m3fn).float() * scale).to(q.dtype)
        return super().decode(q, cache, *lengths, **options)


# Memory and batches


class StridesAssumedDense(Plain):
    def batch(self, q, *rest):
        return super().batch(q.as_strided(q.shape, (q.shape[1] * q.shape[2], q.shape[2], 1)), *rest)


class OddStrideOfOneHead(Plain):
    """It takes the head's width from the stride of a dimension that may have size 1."""

    @classmethod
    def backend(cls, *dtypes):
        backend = super().backend(*dtypes)
        tidied = backend.prefill  # behind it, the core has already mended such strides

        def prefill(q, k, *rest, **options):
            return tidied(q, k * (torch.arange(k.shape[2]) < k.stride(1)), *rest, **options)

        backend.prefill = prefill
        return backend


class QueriesChanged(Plain):
    def batch(self, q, *rest):
        result = super().batch(q, *rest)
        q.mul_(0.5)
        return result


class UnusedSlotsCleared(Plain):
    def read(self, cache, pages, length):
        if length % cache.page_size and cache.scales is None:
            cache.v[pages[length // cache.page_size], length % cache.page_size :] = 0
        return super().read(cache, pages, length)


class OutputBufferReused(Plain):
    buffer = torch.empty(0)

    def round(self, out, o):
        if (self.buffer.shape, self.buffer.dtype) != (out.shape, o.dtype):
            self.buffer = torch.empty_like(out, dtype=o.dtype)
        return self.buffer.copy_(out)


class NotRepeatable(Plain):
    """Its noise is one rounding, which the bound allows."""

    calls = 0

    def round(self, out, o):
        self.calls += 1
        noise = max(torch.finfo(o.dtype).eps / 2, 2**-23)
        return (out * (1 + self.calls % 2 * noise)).to(o.dtype)


class ScaleCachedByShape(Plain):
    def __init__(self):
        self.scales_seen = {}

    def batch(self, q, pairs, query_lens, o):
        scale = self.scales_seen.setdefault((q.shape, *(len(k) for k, _ in pairs)), o.scale)
        return super().batch(q, pairs, query_lens, replace(o, scale=scale))


class EmptySequenceShiftsTheRest(Plain):
    def batch(self, q, pairs, query_lens, o):
        kept = [length for length in query_lens if length]
        return super().batch(q, pairs[: len(kept)], kept, o)


class WorkspaceHolds32Sequences(Plain):
    def batch(self, q, pairs, query_lens, o):
        return super().batch(q, [pairs[i % 32] for i in range(len(pairs))], query_lens, o)


class DependsOnNeighbours(Plain):
    """It declares batch invariance, and rounds its weights only in a batch."""

    declared: ClassVar = Plain.declared | {"batch_invariant": True}

    def batch(self, q, pairs, query_lens, o):
        self.alone = len(pairs) == 1
        return super().batch(q, pairs, query_lens, o)

    def mix(self, weights, v, o):
        return weights @ v if self.alone else weights.flip(2).to(o.dtype).float() @ v.flip(1)


# Plans


class Planned(Kernel):
    """A right kernel behind `plan` and `run`, with graph buckets."""

    @classmethod
    def backend(cls, *dtypes):
        return PlannedBackend(cls, Plain.backend(*dtypes))

    def __init__(self, inner):
        self.inner = inner

    def run(self, plan, call):
        return self.inner.run(plan, call)


class PlannedBackend(attnlib.Backend):
    def __init__(self, kind, inner):
        self.name, self.regions, self.kind, self.inner = kind.__name__, inner.regions, kind, inner

    def kernel(self, *arguments):
        return self.kind(self.inner.kernel(*arguments))

    def graph_support(self, spec):
        return "any"


class PaddingRowsUnwritten(Planned):
    def run(self, plan, call):
        out, lse = super().run(plan, call)
        if not plan.graph or call.out is None:
            return out, lse
        written = (plan.kv_lens > 0).repeat_interleave(torch.tensor(plan.host_query_lens))
        call.out[written] = out[written]
        return call.out, lse


class LengthFrozenAtCapture(Planned):
    reach = None

    def run(self, plan, call):
        if plan.graph:
            self.reach = self.reach or -(-max(plan.host_kv_lens) // 64) * 64
            plan = replace(plan, host_kv_lens=[min(length, self.reach) for length in plan.host_kv_lens])
        return super().run(plan, call)


class SecondPlanKeepsFirstPages(Planned):
    """What a race between two uploads leaves."""

    first = None

    def run(self, plan, call):
        if plan.page_table is not None:
            self.first = plan.page_table.clone() if self.first is None else self.first
            plan = replace(plan, page_table=self.first) if plan.page_table.shape == self.first.shape else plan
        return super().run(plan, call)


class WritesPastOut(Planned):
    def run(self, plan, call):
        out = call.out
        if out is not None and out.storage_offset():
            out.as_strided((-(-len(out) // 16) * 16 + 4, *out.shape[1:]), out.stride()).zero_()
        return super().run(plan, call)


class LengthBeyondTableAccepted(Plain):
    @classmethod
    def backend(cls, *dtypes):
        backend = super().backend(*dtypes)
        checked = backend.decode

        def decode(q, cache, table, kv_lens, *rest, **options):
            clamped = [min(length, len(row) * cache.page_size) for length, row in zip(kv_lens, table, strict=True)]
            return checked(q, cache, table, clamped, *rest, **options)

        backend.decode = decode
        return backend
