"""Kernels with one fault each in latent or sparse attention, or in a V of its own width."""

from dataclasses import replace

import torch

from tests.conformance.kernels import Latent, Sparse
from tests.conformance.serving_faults import Planned, PlannedBackend

# Widths


class ValuesFromLastChannels(Latent):
    named = "V taken from the last channels of K"

    def batch(self, q, pairs, query_lens, o):
        return super().batch(q, [(k, k[..., -v.shape[2] :] if o.latent else v) for k, v in pairs], query_lens, o)


class RotaryPartLeftOut(Latent):
    named = "scores that leave out the rotary part"

    def sequence(self, q, k, v, o):
        width = v.shape[2] if o.latent else None
        return super().sequence(q[..., :width], k[..., :width], v, o)


class LatentValuesNotScaled(Latent):
    named = "a V scale that is ignored"

    def scales(self, cache):
        k_scale, v_scale = super().scales(cache)
        return k_scale, 1.0 if cache.latent else v_scale


class ValuesAsWideAsKeys(Latent):
    """It accumulates only as many channels as K has."""

    def sequence(self, q, k, v, o):
        return super().sequence(q, k, v * (torch.arange(v.shape[2]) < k.shape[2]), o)


# Indices


class NoneReadAsFirstKey(Sparse):
    named = "-1 read as the first key"

    def times_chosen(self, indices, keys, o):
        return super().times_chosen(indices.clamp(min=0), keys, o)


class NoneReadAsLastKey(Sparse):
    named = "-1 read as the last key"

    def times_chosen(self, indices, keys, o):
        return super().times_chosen(indices.where(indices >= 0, (keys - 1) // o.index_block), keys, o)


class NoneEndsTheRow(Sparse):
    def times_chosen(self, indices, keys, o):
        return super().times_chosen(indices.masked_fill((indices < 0).cumsum(-1) > 0, -1), keys, o)


class IndicesTakenForSlots(Sparse):
    named = "indices taken for slots"

    def decode(self, q, cache, page_table, kv_lens, query_lens, **options):
        if options["indices"] is not None:
            page_table = torch.arange(page_table.shape[1]).expand_as(page_table)
        return super().decode(q, cache, page_table, kv_lens, query_lens, **options)


class IndicesOfFirstKvHead(Sparse):
    named = "the first KV head's indices on every head"

    def times_chosen(self, indices, keys, o):
        return super().times_chosen(indices[:, :1], keys, o)


class PartialBlockDropped(Sparse):
    def times_chosen(self, indices, keys, o):
        return super().times_chosen(indices.masked_fill(indices >= keys // o.index_block, -1), keys, o)


class ChosenKeysNotCausal(Sparse):
    named = "a causal mask that is ignored"

    def visible(self, distance, o):
        return super().visible(distance, replace(o, causal=o.causal and o.indices is None))


class IndicesFrozenAtCapture(Planned):
    first = None

    @classmethod
    def backend(cls, *dtypes):
        return PlannedBackend(cls, Sparse.backend(*dtypes))

    def run(self, plan, call):
        if plan.graph and call.indices is not None:
            self.first = call.indices.clone() if self.first is None else self.first
            call = call._replace(indices=self.first)
        return super().run(plan, call)
