"""Kernels with one fault each in their arithmetic. `named` is the diagnosis that the harness should give."""

import math
from dataclasses import replace

import torch

from tests.conformance.kernels import Flash, Plain, Split, highest

# Masks


class WindowTooWide(Plain):
    named = "a window one key too wide"

    def visible(self, distance, o):
        return super().visible(distance, replace(o, sliding_window=o.sliding_window and o.sliding_window + 1))


class LargeWindowTooNarrow(Plain):
    named = "a window one key too narrow"

    def visible(self, distance, o):
        window = o.sliding_window
        return super().visible(distance, replace(o, sliding_window=window and window - (window >= 128)))


class TopLeft(Plain):
    named = "a mask anchored top-left"

    def distance(self, queries, keys):
        return torch.arange(queries)[:, None] - torch.arange(keys)


class WindowLostInPrefix(Plain):
    def visible(self, distance, o):
        queries, keys = distance.shape
        return super().visible(distance, o) | (torch.arange(keys) < keys - queries) & (queries > 1)


class WindowOneSided(Plain):
    """Right when causal, and right without a window."""

    def visible(self, distance, o):
        return super().visible(distance, o) | (distance < 0) & (not o.causal)


class WindowLostUnderCap(Plain):
    named = "a window that is ignored"

    def visible(self, distance, o):
        return super().visible(distance, replace(o, sliding_window=None) if o.soft_cap else o)


class FiniteMask(Plain):
    def mask(self, scores, visible):
        return super().mask(scores.masked_fill(~visible, -50_000), visible.any(-1, keepdim=True))


class LastKeyOfFullTileDropped(Plain):
    def visible(self, distance, o):
        keys = distance.shape[1]
        return super().visible(distance, o) & ((torch.arange(keys) < keys - 1) | (keys % 128 != 0))


class OneKeyDroppedInLongRows(Plain):
    def visible(self, distance, o):
        return super().visible(distance, o) & (torch.arange(distance.shape[1]) != 2048)


class LateQueryTilesSeeAhead(Plain):
    def distance(self, queries, keys):
        return super().distance(queries, keys) + (torch.arange(queries) >= 256)[:, None]


class SurplusQueriesSeeFirstKey(Plain):
    def distance(self, queries, keys):
        return torch.arange(keys - queries, keys).clamp(min=0)[:, None] - torch.arange(keys)


# Scores


class ScaleIgnored(Plain):
    named = "a scale that is ignored"

    def dot(self, q, k, o):
        return q @ k.mT / math.sqrt(q.shape[2])


class HeadDimTruncated(Plain):
    def dot(self, q, k, o):
        width = q.shape[2] // 32 * 32 or q.shape[2]
        return super().dot(q[..., :width], k[..., :width], o)


class ScoresIn16Bits(Plain):
    def dot(self, q, k, o):
        return super().dot(q, k, o).bfloat16().float()


class CapIgnored(Plain):
    named = "a soft-cap that is ignored"

    def cap(self, scores, o):
        return scores


class CapByClamping(Plain):
    def cap(self, scores, o):
        return scores.clamp(-o.soft_cap, o.soft_cap) if o.soft_cap else scores


class TanhFromExponentials(Plain):
    def cap(self, scores, o):
        if not o.soft_cap:
            return scores
        up, down = (scores / o.soft_cap).exp(), (-scores / o.soft_cap).exp()
        return o.soft_cap * (up - down) / (up + down)


class CapAfterAlibi(Plain):
    def cap(self, scores, o):
        return scores

    def bias(self, scores, distance, o):
        return super().cap(super().bias(scores, distance, o), o)


class AlibiWithoutAbs(Plain):
    def bias(self, scores, distance, o):
        return scores if o.alibi_slopes is None else scores - o.alibi_slopes[:, None, None] * distance


class SinksScaled(Plain):
    named = "sinks multiplied by the scale"

    def sink(self, out, lse, o):
        return super().sink(out, lse, o if o.sinks is None else replace(o, sinks=o.sinks * o.scale))


class SinksMissingFromLse(Plain):
    def sink(self, out, lse, o):
        return super().sink(out, lse, o)[0], lse


# The softmax and its sums


class MaximumStartsAtZero(Plain):
    def attend(self, scores, v, o):
        top = highest(scores).clamp(min=0)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True)
        return weights @ v / total.clamp(min=1e-38), (top + total.log())[..., 0]


class NanOnEmptyRows(Plain):
    named = "NaN where there is nothing to see"

    def attend(self, scores, v, o):
        return scores.softmax(-1) @ v, scores.logsumexp(-1)


class LseInBase2(Plain):
    named = "an LSE in base 2"

    def sequence(self, q, k, v, o):
        out, lse = super().sequence(q, k, v, o)
        return out, lse / math.log(2)


class EmptyLseIsPositive(Plain):
    named = "an LSE other than -inf where there is nothing to see"

    def sequence(self, q, k, v, o):
        out, lse = super().sequence(q, k, v, o)
        return out, lse.masked_fill(lse == -math.inf, math.inf)


class LseIn16Bits(Plain):
    def sequence(self, q, k, v, o):
        out, lse = super().sequence(q, k, v, o)
        return out, lse.bfloat16().float()


class NoRescaling(Flash):
    def carry(self, out, kept, o):
        return out


class SumsIn16Bits(Plain):
    """Accuracy falls with length."""

    def mix(self, weights, v, o):
        out = weights.new_zeros(*weights.shape[:2], v.shape[2])
        for start in range(0, v.shape[1], 32):
            out = (out + weights[..., start : start + 32] @ v[:, start : start + 32]).bfloat16().float()
        return out


class WeightsInFp8(Plain):
    def mix(self, weights, v, o):
        return weights.to(torch.float8_e4m3fn).float() @ v


class SmallWeightsFlushed(Plain):
    def mix(self, weights, v, o):
        return weights.masked_fill(weights < 1e-5, 0) @ v


class OutputTwoPercentHigh(Plain):
    def round(self, out, o):
        return (out * 1.02).to(o.dtype)


class OutputThroughFloat16(Plain):
    def round(self, out, o):
        return out.half().to(o.dtype)


class EmptySplitsMergeToNan(Split):
    named = "NaN where there is nothing to see"

    def merge(self, outs, lses):
        return (outs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)


class SplitsAveraged(Split):
    def merge(self, outs, lses):
        used = (lses > -math.inf).sum(0).clamp(min=1)
        return outs.sum(0) / used[..., None], lses.logsumexp(0)


# Heads


class HeadsDealtInTurn(Plain):
    named = "query heads dealt to KV heads in turn, not in blocks"

    def share(self, x, heads):
        return x.repeat(heads // len(x), 1, 1)


class GroupSizeRoundedUp(Plain):
    def share(self, x, heads):
        return x[torch.arange(heads) >> (heads // len(x) - 1).bit_length()]
