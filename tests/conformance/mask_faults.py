"""Kernels with one fault each in key ranges, trees, biases or shared prefixes."""

import math
from dataclasses import replace

import torch

from tests.conformance.kernels import Masked, Sharing
from tests.conformance.serving_faults import Planned, PlannedBackend

# Key ranges


class RangeEndIncluded(Masked):
    named = "a key range that ends one key too late"

    def in_range(self, keys, start, end):
        return super().in_range(keys, start, end + 1)


class RangeStartExcluded(Masked):
    named = "a key range that starts one key too late"

    def in_range(self, keys, start, end):
        return super().in_range(keys, start + 1, end)


class TilesSkippedByFirstRow(Masked):
    """It takes ranges to move forward from one query to the next, as a window does."""

    def in_range(self, keys, start, end):
        first = start[torch.arange(len(start)) // 16 * 16] // 64 * 64
        return super().in_range(keys, torch.maximum(start, first), end)


class EmptyRangeSeesAll(Masked):
    def in_range(self, keys, start, end):
        return super().in_range(keys, start, end) | (start == end)


# Trees


class NodeSeesSiblings(Masked):
    named = "a node that sees its siblings"

    def ancestors(self, parents):
        return super().ancestors(parents) | (parents[:, None] == parents).tril()


class PositionFromIndex(Masked):
    named = "a node placed by its index, not its depth"

    def depths(self, parents):
        return torch.arange(len(parents))


class AncestorsIn32Bits(Masked):
    def ancestors(self, parents):
        ancestors = super().ancestors(parents)
        ancestors[:, -64:][:, 32:] = torch.ones_like(ancestors).tril()[:, -64:][:, 32:]
        return ancestors


class ChainAlwaysSeen(Masked):
    """It takes the last 64 nodes to hang from the end of the chain before them."""

    def ancestors(self, parents):
        ancestors = super().ancestors(parents)
        ancestors[-64:, :-64] = True
        return ancestors


# Biases


class BiasOfKvHead(Masked):
    named = "a bias on the wrong head"

    def batch(self, q, pairs, query_lens, o):
        if o.bias is not None and o.bias.shape[1] > 1:
            o = replace(o, bias=o.bias[:, torch.arange(q.shape[1]) * pairs[0][0].shape[1] // q.shape[1]])
        return super().batch(q, pairs, query_lens, o)


class BiasAlignedWithLastKey(Masked):
    def cut(self, bias, queries, keys):
        return bias[:, :queries, max(bias.shape[2] - keys, 0) :]


class BiasAssumedContiguous(Masked):
    def batch(self, q, pairs, query_lens, o):
        if o.bias is not None and o.bias.stride(3) > 1:
            o = replace(o, bias=o.bias.as_strided(o.bias.shape, (*o.bias.stride()[:3], 1)))
        return super().batch(q, pairs, query_lens, o)


class BiasIn16Bits(Masked):
    def added(self, bias):
        return super().added(bias).bfloat16().float()


class FalseIsFinite(Masked):
    def added(self, bias):
        return super().added(bias).clamp(min=-1e30 if bias.dtype == torch.bool else -math.inf)


# Shared prefixes


class SharedOnePageTooFar(Sharing):
    named = "a prefix shared one page too far"

    def common(self, rows):
        return min(super().common(rows) + 1, *map(len, rows))


class SharedAsFarAsTheFirstTwo(Sharing):
    def common(self, rows):
        return super().common(rows[:2])


class ParentsFrozenAtCapture(Planned):
    named = "a tree read as a chain"
    first = None

    @classmethod
    def backend(cls, *dtypes):
        return PlannedBackend(cls, Masked.backend(*dtypes))

    def run(self, plan, call):
        if plan.graph and plan.parents is not None:
            self.first = plan.parents.clone() if self.first is None else self.first
            plan = replace(plan, parents=self.first)
        return super().run(plan, call)
