"""Values that make every feature matter.

Random values hide faults: over a thousand keys, one key more or less moves the output by less than a rounding. So most
channels of V are one-hot, which makes the output the attention weights themselves, each with a relative bound.
Three channels of K are structured, and each query chooses the kind of scores it gets by which channels it uses.
A latent V lies in K, so half of its channels hold such values, and queries leave those out.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from random import Random
from typing import TypeAlias

import torch
from torch import Tensor

from attnlib import Spec
from attnlib.conformance.case import SCORES, Case
from attnlib.conformance.generation import masks

Runs: TypeAlias = tuple[tuple[str, int], ...]
"""The runs of keys that a sequence begins with and may share: the group that has each one, and where it ends."""

_LARGEST = 30_000.0  # within float16, even after a kernel folds log2(e) into it
_CONSTANT = 128.0
_MIX = torch.tensor([4.0, 3, 1, 2, 1, 1.5, 2, 1, 1])  # how often each of SCORES appears in a mixed case


@dataclass(frozen=True)
class SequenceValues:
    """Host tensors, `[tokens, heads, head_dim]`. `k` and `v` are as a cache stores them, before its scales."""

    q: Tensor
    k: Tensor
    v: Tensor
    shared: Runs = ()
    ranges: Tensor | None = None
    parents: list[int] | None = None
    bias: Tensor | None = None
    """`[heads, queries, keys]`."""
    indices: Tensor | None = None
    """`[queries, kv_heads or 1, top_k]`."""
    index_block: int = 1
    shift: int = 0
    """An offset to its queries' positions. Only a diagnosis sets it, and the next two."""
    depth_is_index: bool = False
    sees_siblings: bool = False

    def part(self, queries: slice = slice(None), keys: slice = slice(None)) -> "SequenceValues":
        """Some of its queries and keys, with their masks. Neither a tree's queries nor a block's start can be cut."""
        first, last, _ = keys.indices(len(self.k))
        indices = self.indices
        if indices is not None:
            indices = indices[queries] - first // self.index_block
            indices = indices.masked_fill((indices < 0) | (indices * self.index_block >= last - first), -1)
        return replace(
            self,
            q=self.q[queries],
            k=self.k[keys],
            v=self.v[keys],
            shared=() if first else self.shared,
            ranges=None if self.ranges is None else self.ranges[queries].clamp(first, last) - first,
            bias=None if self.bias is None else self.bias[:, queries, keys],
            indices=indices,
        )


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
    """With the `scales` of an existing cache, the next layer's problem: other values for the same plan."""
    spec, seed = case.spec(device), case.seed + (scales is not None)
    sampler = _ValueSampler(replace(case, seed=seed), spec, scales)
    sinks = sampler.normal(case.heads) * 2 + sampler.choose([0, 0, 0, 0, 6, -20, min(case.level, 100)], case.heads)
    slopes = 2 ** (-10 * sampler.uniform(case.heads) ** 1.5)
    sequences = []
    seen: Counter[tuple[int, int]] = Counter()
    common = None
    if case.bias and "s" not in case.bias_dims:
        common = masks.bias(case, max(n for n, _ in case.lengths), max(n for _, n in case.lengths), Random(seed))
    for lengths in case.lengths:
        # A seed for each sequence keeps its values while shrinking removes its neighbours.
        seen[lengths] += 1
        name, (queries, keys) = f"{lengths} {seen[lengths]}", lengths
        for_ranges, for_tree, for_groups = (Random(f"{case.seed} {name} {use}") for use in range(3))
        ranges = masks.key_ranges(case.ranges, queries, keys, for_ranges) if case.key_ranges else None
        parents = masks.parents(case.trees, queries, for_tree) if case.tree else None
        bias = None if common is None else common[:, :queries, :keys]
        if case.bias and bias is None:
            bias = masks.bias(case, queries, keys, Random(f"{seed} {name} bias"))
        sequence = sampler.sequence(name, queries, keys, _runs(case.prefixes, for_groups), ranges)
        indices = masks.indices(case, queries, keys, Random(f"{seed} {name} indices")) if case.top_k else None
        sequences.append(replace(sequence, parents=parents, bias=bias, indices=indices, index_block=case.index_block))
    if case.pages == "shared" and not case.prefixes:
        longest = max(sequences, key=lambda each: len(each.k))
        sequences = [_with_prefix(each, longest, max(len(each.k) - len(each.q), 0)) for each in sequences]
    return Problem(case, spec, sequences, sampler.scales, slopes if case.alibi else None, sinks if case.sinks else None)


def _with_prefix(sequence: SequenceValues, source: SequenceValues, keys: int) -> SequenceValues:
    k, v = torch.cat([source.k[:keys], sequence.k[keys:]]), torch.cat([source.v[:keys], sequence.v[keys:]])
    return replace(sequence, k=k, v=v, shared=(("all", keys),))


def _runs(prefixes: tuple[int, ...], random: Random) -> Runs:
    """At each depth, most sequences join a large group, some a small one, and a few go their own way."""
    path = "".join(random.choices("ab-", (6, 3, 1), k=len(prefixes))).partition("-")[0]
    return tuple((path[: depth + 1], end) for depth, end in enumerate(prefixes[: len(path)]))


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
        free = [channel for channel in range(case.v_dim) if channel not in structured] * case.latent
        self.value_channels = self.random.sample(free, len(free) // 2)
        """The channels of a latent K that are made as V's are."""
        self.scales = self._scales() if scales is None else scales
        if case.latent:
            self.scales = self.scales[[0, 0]]
        self.groups: dict[str, tuple[Tensor, Tensor]] = {}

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

    def sequence(self, name: str, queries: int, keys: int, runs: Runs, ranges: Tensor | None) -> SequenceValues:
        case, parts, start = self.case, [], 0
        for group, end in runs:
            if group not in self.groups:
                self.reseed(f"{case.seed} {group}")
                self.groups[group] = self._stored(end - start, _edges(1, end - start, None, case.page_size))
            parts.append(self.groups[group])
            start = end
        self.reseed(f"{case.seed} {name}")
        ends = [end for _, end in runs]
        ends += [] if ranges is None or not queries else ranges[[-1, 0]].flatten().tolist()
        edges = [key for end in ends for key in (end - 1, end) if 0 <= key < keys]
        edges = list(dict.fromkeys(edges + _edges(queries, keys, case.sliding_window, case.page_size)))
        parts.append(self._stored(max(keys - start, 0), [key - start for key in edges if key >= start]))
        k, v = (torch.cat(column)[:keys] if runs else column[0] for column in zip(*parts, strict=True))
        return SequenceValues(self._queries(queries, k, edges).to(self.spec.dtype), k, v, runs, ranges)

    def _stored(self, keys: int, edges: list[int]) -> tuple[Tensor, Tensor]:
        k, width = self._keys(keys), self.case.v_dim
        if not self.case.latent:
            return self._store(k, self.scales[0]), self._store(self._values(keys, edges, width), self.scales[1])
        k[..., self.value_channels] = self._values(keys, edges, len(self.value_channels))
        k = self._store(k, self.scales[0])
        return k, k[..., :width]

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
            x[..., [*self.structured.values(), *self.value_channels]] = 0
        # Few channels mean little rounding, so the bound on such scores is tight however large they are.
        sparse = q * (q.abs() == q.abs().amax(-1, keepdim=True)) * where(low=0.5, high=0.5, tail=0.02)[..., None]
        needle = target / target.square().sum(-1, keepdim=True).clamp(min=0.1) * where(needle=24)[..., None]
        q = q * (spread / math.sqrt(case.head_dim - len(self.value_channels)))[..., None] + sparse + needle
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

    def _values(self, keys: int, edges: list[int], width: int) -> Tensor:
        heads = self.case.kv_heads
        v = torch.zeros(keys, heads * width, dtype=torch.float32)
        if not keys or not width:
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
