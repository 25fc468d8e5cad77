"""Ranking backends for a batch, or a kind of batch: by its measured times, or by a model fitted to the profile."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from math import exp, inf, log
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.base.features import features_on
from attnlib.base.mask import Mask
from attnlib.hardware import Hardware
from attnlib.libraries import Installed
from attnlib.selection import profiles
from attnlib.selection.model import Layer, Model, Points, Size
from attnlib.selection.profiles import Profile, Timing
from attnlib.spec import Phase, Spec

Kind: TypeAlias = Literal[
    "packed prefill",
    "paged prefill",
    "mixed",
    "decode",
    "skewed decode",
    "long decode",
    "small decode",
    "verification",
    "host-bound paged",
    "host-bound packed",
]
KINDS: dict[Phase, tuple[Kind, ...]] = {
    "decode": ("decode", "paged prefill", "mixed", "skewed decode", "long decode", "small decode", "verification"),
    "prefill": ("packed prefill",),
}
HOST_BOUND: dict[Phase, Kind] = {"decode": "host-bound paged", "prefill": "host-bound packed"}
"""A plain plan whose kernels take less time than the host takes to launch them."""
FEW_QUERIES = 16
COMPUTE_BOUND = ("packed prefill", "paged prefill")
OWN_KERNELS = "triton"
"""The backend that skips what a caller's mask hides, and reads a shared prefix once."""
_DOUBT = 1.02  # about the model's error: a smaller gain over our own kernels counts only where it was measured
_OWN_MASKS = frozenset({"key_ranges", "tree", "bias"})
_RUNS_PER_PLAN = 32  # a model's layers

_Sequences: TypeAlias = tuple[tuple[int, int, int], ...]
_TYPICAL: dict[Kind, _Sequences] = {
    "packed prefill": ((2048, 2048, 4),),
    "paged prefill": ((2048, 4096, 2),),
    "mixed": ((1, 4096, 63), (2048, 2048, 1)),
    "decode": ((1, 4096, 64),),
    "skewed decode": ((1, 65536, 1), (1, 512, 63)),
    "long decode": ((1, 32768, 1),),
    "small decode": ((1, 1024, 1),),
    "verification": ((4, 4096, 32),),
}
"""Each stands for a kind that the profile lacks."""


class Sample(NamedTuple):
    """One batch, where a `Kind` is all of its like."""

    kind: Kind
    size: Size
    dense: bool = False
    """Packed sequences of equal lengths, in a plain plan."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind} like {self.name}"


Batches: TypeAlias = Kind | Sample


class Estimate(NamedTuple):
    slowdown: float
    """The time expected, over that of the fastest backend that was measured. Host-bound: the host's µs."""
    nearest: Timing
    measured: bool = True
    """False where any of it comes from the model."""


class Work(NamedTuple):
    """What a batch asks of the device, for each head."""

    keys: float
    pairs: float


def kind_of(query_lens: Sequence[int], kv_lens: Sequence[int], mask: Mask) -> Kind:
    """The kind of a paged batch."""
    most = mask.max_keys(1)
    keys = [min(n, most) for n in kv_lens] if most else kv_lens
    total, longest_query = sum(keys), max(query_lens, default=0)
    if longest_query > FEW_QUERIES:
        decoded = sum(n for q, n in zip(query_lens, keys, strict=True) if q <= FEW_QUERIES)
        return "mixed" if 4 * decoded > total else "paged prefill"
    if total <= 16384:  # so few that launches and merges take as long as the reads
        return "small decode"
    if max(keys) * len(keys) > 4 * total:
        return "skewed decode"
    if len(keys) <= 4:  # too few to fill the card, unless their keys are split
        return "long decode"
    return "verification" if longest_query > 1 else "decode"


def possible_kinds(seqs: int, max_query_len: int) -> tuple[Kind, ...]:
    """What a paged batch may turn out to be when its KV lengths are unknown, as in a graph bucket."""
    if max_query_len > FEW_QUERIES:
        return "paged prefill", "mixed"
    if seqs <= 4:
        return "small decode", "long decode"
    return "verification" if max_query_len > 1 else "decode", "skewed decode"


def has_own_mask(spec: Spec) -> bool:
    """Libraries serve these through a dense mask, so their times without one say nothing."""
    return bool(_OWN_MASKS & features_on(spec).keys())


def work_in(us: float, spec: Spec, hardware: Hardware) -> Work:
    """The most that the card does in this time, at the best rates in its profile."""
    key_us = pair_us = inf
    for row in (row for rows in profiles.timings(hardware).values() for row in rows):
        if _same_width(row, spec, spec.fp8_kv) and _family(row) == _family(spec) and row.causal and not row.shared:
            most = row.top_k * row.index_block if row.top_k else row.sliding_window
            seen = [(q, min(n, most or n), count) for q, n, count in row.sequences]
            keys = sum(n * count for _, n, count in seen)
            pairs = sum(q * (n - min(q, n) // 2) * count for q, n, count in seen)
            key_us = min(key_us, row.us / (keys * row.num_kv_heads * row.head_dim))
            pair_us = min(pair_us, row.us / (pairs * row.num_heads * row.head_dim))
    return Work(us / (key_us * spec.num_kv_heads * spec.head_dim), us / (pair_us * spec.num_heads * spec.head_dim))


def kind_in(batches: Batches) -> Kind:
    return batches.kind if isinstance(batches, Sample) else batches


def samples(spec: Spec, hardware: Hardware, kind: Kind) -> list[Sample]:
    """The profile's batches of this kind, on any layer like the spec's."""
    return list(_samples(profiles.timings(hardware), spec, kind))


def estimate(
    backend: Backend, installed: Installed | None, spec: Spec, hardware: Hardware, kinds: Sequence[Batches]
) -> Estimate | None:
    """`None` unless the profile compares this backend with another, on such work and elements as wide as the spec's.

    Rows of any version count. Those of another build count only if this build has none.
    """
    profile, build = profiles.timings(hardware), installed and installed.library.build
    return _mean([_estimate(profile, backend, build, spec, hardware.device != "cpu", each) for each in kinds])


def rank(estimates: Mapping[str, Estimate | None]) -> list[str]:
    """Given in the default order. A backend that was not measured keeps its place, and the others sort around it."""
    known = {name: each for name, each in estimates.items() if each}
    times = {name: each.slowdown for name, each in known.items()}
    if OWN_KERNELS in known:
        times |= {name: x.slowdown * _DOUBT for name, x in known.items() if name != OWN_KERNELS and not x.measured}
    fastest_first = iter(sorted(times, key=times.__getitem__))
    return [next(fastest_first) if name in times else name for name in estimates]


class _Times:
    """One backend's rows that bear on a layer, and the model that is fitted to them."""

    def __init__(self, profile: Profile, backend: Backend, build: str | None, spec: Spec, on_gpu: bool, paged: bool):
        fastest, extra = _fastest(profile), backend.sinks_cost_us * spec.sinks
        compared = _compared(profile, spec, paged)
        rows = [row for row in compared if row.backend == backend.name]
        self.rows = rows = [row for row in rows if build and row.build == build] or rows
        self.layer, self.by_shape = Layer.of(spec, paged), backend._compiles_dense_shapes and on_gpu
        found = {
            row: Estimate((row.us + (0 if row.sinks else extra)) / fastest[_workload(row)], row)
            for row in sorted(rows, key=lambda row: row.dtype == checks.show(spec.dtype))
        }
        self.measured = {_sample(row).size: each for row, each in found.items() if _layer(row) == self.layer}
        self.fitted = [row for row in rows if not (self.by_shape and _sample(row).dense)]
        self.untried = {_sort(_sample(row).kind) for row in compared} - {_sort(_sample(x).kind) for x in self.fitted}
        """Sorts of work on which only other backends were timed. Its times on the rest say nothing of those."""
        if self.fitted:
            points = Points.of([(_layer(row), *_sample(row)[:2]) for row in self.fitted])
            self.model = Model(points, np.log([found[row].slowdown for row in self.fitted]))

    def on(self, sample: Sample) -> Estimate | None:
        known = self.measured.get(sample.size)
        if known and (sample.dense or not (self.by_shape and _sample(known.nearest).dense)):
            return known
        if not self.fitted or _sort(sample.kind) in self.untried:
            return None
        slowdown, nearest = self.model.predict(self.layer, sample.kind, sample.size)
        return Estimate(exp(slowdown), self.fitted[nearest], measured=False)


_times = lru_cache(maxsize=512)(_Times)


@lru_cache(maxsize=8192)
def _estimate(
    profile: Profile, backend: Backend, build: str | None, spec: Spec, on_gpu: bool, batches: Batches
) -> Estimate | None:
    paged = _is_paged(kind_in(batches))
    times = _times(profile, backend, build, spec, on_gpu, paged)
    if isinstance(batches, Sample):
        return times.on(batches)
    if batches in HOST_BOUND.values():
        return _host_time(times.rows, packed=not paged)
    # The layer's own measurements speak for a kind, where it has any.
    listed = _samples(profile, spec, batches)
    chosen = [each for each, own in listed.items() if own] or listed
    sizes = [each.size for each in chosen] or [_size(times.layer, _TYPICAL[batches])]
    return _mean([times.on(Sample(batches, size)) for size in sizes])


def _mean(estimates: Sequence[Estimate | None]) -> Estimate | None:
    known = [each for each in estimates if each]
    if len(known) < len(estimates) or len(known) == 1:
        return known[0] if len(estimates) == len(known) else None
    return Estimate(exp(fmean(log(x.slowdown) for x in known)), known[0].nearest, all(x.measured for x in known))


@lru_cache(maxsize=1024)
def _samples(profile: Profile, spec: Spec, kind: Kind) -> dict[Sample, bool]:
    """Each as this layer would see it, and whether it was measured on this very layer."""
    paged, found = _is_paged(kind), dict[_Sequences, tuple[str, bool]]()
    layer = Layer.of(spec, paged)
    for row in _compared(profile, spec, paged):
        alike = (row.page_size is not None) == paged and row.causal == spec.causal
        if alike and _kind(row.sequences, row.page_size, spec.sliding_window) == kind:
            own = _layer(row) == layer
            if own or row.sequences not in found:
                found[row.sequences] = row.workload, own
    return {Sample(kind, _size(layer, x), not paged and len(x) == 1, name): own for x, (name, own) in found.items()}


@lru_cache(maxsize=256)
def _compared(profile: Profile, spec: Spec, paged: bool) -> list[Timing]:
    fastest, fp8 = _fastest(profile), spec.fp8_kv and paged
    return [row for rows in profile.values() for row in rows if _workload(row) in fastest and _fits(row, spec, fp8)]


def _is_paged(kind: Kind) -> bool:
    return kind not in ("packed prefill", HOST_BOUND["prefill"])


def _sort(kind: Kind) -> str:
    return kind if kind in COMPUTE_BOUND else "few queries"


@lru_cache(maxsize=4096)
def _layer(row: Timing) -> Layer:
    return Layer.of(row, row.page_size is not None)


@lru_cache(maxsize=4096)
def _sample(row: Timing) -> Sample:
    dense = row.page_size is None and len(row.sequences) == 1
    return Sample(_kind(row.sequences, row.page_size, row.sliding_window), _size(_layer(row), row.sequences), dense)


@lru_cache(maxsize=4096)
def _size(layer: Layer, sequences: _Sequences) -> Size:
    return Size.of(layer, *zip(*sequences, strict=True))


def _host_time(rows: list[Timing], packed: bool) -> Estimate | None:
    """It hardly depends on the batch, and noise only adds to it, so the least that was measured counts."""
    timed = [row for row in rows if row.host_us]
    timed = [row for row in timed if (row.page_size is None) == packed] or timed
    costs = (Estimate(row.host_us + row.plan_us / _RUNS_PER_PLAN, row) for row in timed)
    return min(costs, key=lambda each: each.slowdown, default=None)


def _fits(row: Timing, spec: Spec, fp8: bool) -> bool:
    masks, wanted = (_OWN_MASKS & features_on(each).keys() for each in (row, spec))
    if row.shared or not masks <= wanted or (wanted and not masks) or _family(row) != _family(spec):
        return False
    return _same_width(row, spec, fp8)


def _family(layer: Timing | Spec) -> tuple[bool, ...]:
    """Latent, sparse and wide heads and a V of its own width have kernels of their own, so only like times count."""
    own_v = "head_dim_v" in features_on(layer) and not layer.latent
    return layer.latent, layer.top_k is not None, layer.head_dim > 256 and not layer.latent, own_v


def _same_width(row: Timing, spec: Spec, fp8: bool) -> bool:
    half = ("float16", "bfloat16")
    dtype = checks.show(spec.dtype)
    return (row.dtype == dtype or (row.dtype in half and dtype in half)) and (row.kv_dtype != row.dtype) == fp8


@cache
def _kind(sequences: _Sequences, page_size: int | None, window: int | None) -> Kind:
    if page_size is None:
        return "packed prefill"
    lengths = [(q, n) for q, n, count in sequences for _ in range(min(count, 4096))]
    return kind_of([q for q, _ in lengths], [n for _, n in lengths], Mask(sliding_window=window))


def _workload(row: Timing) -> tuple[Any, ...]:
    return row.workload, row.num_heads, row.num_kv_heads, row.head_dim, row.kv_dtype, row.page_size, row.sequences


@lru_cache(maxsize=8)
def _fastest(timings: Profile) -> dict[tuple[Any, ...], float]:
    """The best time on each workload that two backends ran. One that ran alone would pass for the fastest."""
    by_workload = defaultdict(list)
    for rows in timings.values():
        for row in rows:
            by_workload[_workload(row)].append(row)
    compared = {key: rows for key, rows in by_workload.items() if len({row.backend for row in rows}) > 1}
    return {key: min(row.us for row in rows) for key, rows in compared.items()}
