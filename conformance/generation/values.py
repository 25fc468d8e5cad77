"""Values that make every feature matter.

Random values hide faults: over a thousand keys, one key more or less moves the output by less than a rounding. So most
channels of V are one-hot, which makes the output the attention weights themselves, each with a relative bound.
Three channels of K are structured, and each query chooses the kind of scores it gets by which channels it uses.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from attnlib import Spec
from attnlib.conformance.case import SCORES, Case

_LARGEST = 30_000.0  # within float16, even after a kernel folds log2(e) into it
_CONSTANT = 128.0
_MIX = torch.tensor([4.0, 3, 1, 2, 1, 1.5, 2, 1, 1])  # how often each of SCORES appears in a mixed case


@dataclass(frozen=True)
class SequenceValues:
    """Host tensors, `[tokens, heads, head_dim]`. `k` and `v` are as a cache stores them, before its scales."""

    q: Tensor
    k: Tensor
    v: Tensor
    shared: int = 0
    """How many of its first keys are the batch's common prefix."""
    shift: int = 0
    """An offset to its queries' positions. Only a diagnosis sets it."""


@dataclass(frozen=True)
class Problem:
    """What is to be computed, independent of its layout in memory."""

    case: Case
    spec: Spec
    sequences: list[SequenceValues]
    scales: Tensor
    """`[2, kv_heads]`: the K and V scales."""
    slopes: Tensor | None
    sinks: Tensor | None

    @property
    def lengths(self) -> tuple[tuple[int, int], ...]:
        return tuple((len(each.q), len(each.k)) for each in self.sequences)


def generate(case: Case, device: torch.device, scales: Tensor | None = None) -> Problem:
    """`scales` replaces the case's own, for values that must go into an existing cache."""
    spec = case.spec(device)
    sampler = _ValueSampler(case, spec, scales)
    sinks = sampler.normal(case.heads) * 2 + sampler.choose([0, 0, 0, 0, 6, -20, min(case.level, 100)], case.heads)
    slopes = 2 ** (-10 * sampler.uniform(case.heads) ** 1.5)
    sequences = []
    seen: Counter[tuple[int, int]] = Counter()
    for lengths in case.lengths:
        # A seed for each sequence keeps its values while shrinking removes its neighbours.
        seen[lengths] += 1
        sampler.reseed(f"{case.seed} {lengths} {seen[lengths]}")
        sequences.append(sampler.sequence(*lengths))
    if case.pages == "shared":
        longest = max(sequences, key=lambda each: len(each.k))
        sequences = [_with_prefix(each, longest, max(len(each.k) - len(each.q), 0)) for each in sequences]
    return Problem(case, spec, sequences, sampler.scales, slopes if case.alibi else None, sinks if case.sinks else None)


def _with_prefix(sequence: SequenceValues, source: SequenceValues, keys: int) -> SequenceValues:
    k, v = torch.cat([source.k[:keys], sequence.k[keys:]]), torch.cat([source.v[:keys], sequence.v[keys:]])
    return replace(sequence, k=k, v=v, shared=keys)


def _edges(queries: int, keys: int, window: int | None, page_size: int) -> list[int]:
    """The keys that faulty kernels drop, or see when they should not: the likeliest first."""
    last, first = keys - 1, keys - queries  # where the last and first queries sit
    edges = [last, 0, first, first + 1]
    if window:
        edges += [last - window, last - window + 1, first - window, first - window + 1, first + window - 1]
        edges += [first + window]
    for tile in (page_size, 64, 128, 256):
        edges += [last // tile * tile, last // tile * tile - 1]
    edges += [2**power - before for power in range(keys.bit_length(), 3, -1) for before in (0, 1)]
    edges += [page_size - 1, page_size, last - 1, 1, keys // 2, keys // 2 - 1]
    return [key for key in dict.fromkeys(edges) if 0 <= key < keys]


class _ValueSampler:
    def __init__(self, case: Case, spec: Spec, scales: Tensor | None) -> None:
        self.case, self.spec, self.generator = case, spec, torch.Generator()
        self.reseed(str(case.seed))
        # Two channels stay random, however narrow the head.
        structured = self.random.sample(range(case.head_dim), max(min(3, case.head_dim - 2), 0))
        self.structured = dict(zip(("constant", "ramp", "first"), structured, strict=False))
        self.scales = self._scales() if scales is None else scales

    def reseed(self, seed: str) -> None:
        self.random = Random(seed)
        self.generator.manual_seed(self.random.getrandbits(62))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def choose(self, options: list[float], *shape: int) -> Tensor:
        picks = torch.randint(len(options), shape, generator=self.generator)
        return torch.tensor(options, dtype=torch.float32)[picks]

    def sequence(self, queries: int, keys: int) -> SequenceValues:
        edges = _edges(queries, keys, self.case.sliding_window, self.case.page_size)
        k, v = self._store(self._keys(keys), self.scales[0]), self._store(self._values(keys, edges), self.scales[1])
        return SequenceValues(self._queries(queries, k, edges).to(self.spec.dtype), k, v)

    def _scales(self) -> Tensor:
        kind, heads = self.case.kv_scales if self.case.kv_dtype else "one", self.case.kv_heads
        if kind == "heads":
            return 2 ** (self.uniform(2, heads) * 4 - 3)
        # Small scales push stored values to the top of the fp8 range.
        pair = {"one": (1, 1), "powers": (0.25, 0.5), "tensor": (1.7, 0.37), "small": (1 / 160, 1 / 448)}[kind]
        return torch.tensor(pair, dtype=torch.float32)[:, None].repeat(1, heads)

    def _store(self, x: Tensor, scale: Tensor) -> Tensor:
        if not self.spec.fp8_kv:
            return x.to(self.spec.dtype)
        largest = torch.finfo(self.spec.kv_dtype).max
        return (x / scale[:, None]).clamp_(-largest, largest).to(self.spec.kv_dtype)

    def _keys(self, keys: int) -> Tensor:
        k = self.normal(keys, self.case.kv_heads, self.case.head_dim)
        position = torch.arange(keys, dtype=torch.float32)[:, None]
        ramp, first = 1 - (position + 1) / max(keys, 1), (position == 0).float()
        patterns = {"constant": torch.full_like(position, _CONSTANT), "ramp": ramp, "first": first}
        for name, channel in self.structured.items():
            k[:, :, channel] = patterns[name]
        return k

    def _queries(self, queries: int, k: Tensor, edges: list[int]) -> Tensor:
        case, shape = self.case, (queries, self.case.heads)
        q = self.normal(*shape, case.head_dim)
        if not queries or not edges:
            return q * (case.scores != "flat")
        kinds = torch.multinomial(_MIX, queries * case.heads, True, generator=self.generator).view(shape)
        if case.scores != "mixed":
            kinds.fill_(SCORES.index(case.scores))

        def where(**amounts: float) -> Tensor:
            return torch.tensor([amounts.get(kind, 0.0) for kind in SCORES], dtype=torch.float32)[kinds]

        # q is in units of scores until the last line.
        cap, kv_head = case.soft_cap or 0.0, torch.arange(case.heads) // self.spec.group_size
        spread = where(normal=1, sharp=max(4, cap), huge=case.level / 20)
        target = k[self.choose([*edges], *shape).long(), kv_head].float() * self.scales[0, kv_head, None]
        for x in (q, target):
            x[..., list(self.structured.values())] = 0
        # Few channels mean little rounding, so the bound on such scores is tight however large they are.
        sparse = q * (q.abs() == q.abs().amax(-1, keepdim=True)) * where(low=0.5, high=0.5, tail=0.02)[..., None]
        needle = target / target.square().sum(-1, keepdim=True).clamp(min=0.1) * where(needle=24)[..., None]
        q = q * (spread / math.sqrt(case.head_dim))[..., None] + sparse + needle
        amounts = {
            "constant": where(low=-case.level, high=case.level),
            "ramp": where(graded=1) * self.choose([-12, -12, -3, 5, max(cap, 40), -max(cap, 120)], *shape),
            "first": where(tail=math.log(len(k)) + 1) + where(tail=1) * self.choose([0, 2, 4], *shape),
        }
        for name, channel in self.structured.items():
            size = (k[0, :, channel].float() * self.scales[0])[kv_head] if name == "constant" else 1
            q[..., channel] = amounts[name] / size
        largest = _LARGEST / max(self.spec.scale * float(self.scales[0].max()), self.spec.scale, 1)
        return (q / self.spec.scale).clamp_(-largest, largest)

    def _values(self, keys: int, edges: list[int]) -> Tensor:
        heads, width = self.case.kv_heads, self.case.head_dim
        v = torch.zeros(keys, heads * width, dtype=torch.float32)
        if not keys:
            return v.view(keys, heads, width)
        channels = torch.randperm(heads * width, generator=self.generator)
        dense = len(channels) // 4 if self.case.values == "mixed" else 0
        marks, runs = channels[dense:].tensor_split(2)
        # Each edge key gets its own channel, while channels last. Every key also sets one of the other channels.
        marked = torch.tensor(edges + self.random.choices(range(keys), k=max(len(marks) - len(edges), 0)))
        v[marked, marks[torch.arange(len(marked)) % len(marks)]] = 1
        if len(runs):
            position = torch.arange(keys)
            run = self.random.choice([1, -(-keys // len(runs)), -(-keys // len(runs))])
            v[position, runs[position // run % len(runs)]] = 1
        if dense:
            v[:, channels[:dense]] = self.normal(keys, dense) * self.choose([1, 1, 0], dense) + self.normal(dense)
            wide = 2**12 if self.spec.dtype == torch.float16 or self.spec.fp8_kv else 2**20
            v *= self.choose([1, 1, 1, -1, -1, 2, 0.5, 2**-8, wide, 1 / wide], heads * width)
        return v.view(keys, heads, width)
