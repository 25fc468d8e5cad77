"""Ranking backends for a kind of batch, by the profile's workloads that are most like it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from math import exp, inf, log, log2
from typing import Any, Literal, NamedTuple, TypeAlias

from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.base.features import FEATURES, features_on
from attnlib.base.mask import Mask
from attnlib.hardware import Hardware
from attnlib.libraries import Installed
from attnlib.selection import profiles
from attnlib.selection.profiles import Timing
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
_OWN_MASKS = frozenset({"key_ranges", "tree", "bias"})
_RUNS_PER_PLAN = 32  # a model's layers


class Estimate(NamedTuple):
    slowdown: float
    """The time expected, over that of the fastest backend that was measured. Host-bound: the host's µs."""
    nearest: Timing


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


def estimate(
    backend: Backend, installed: Installed | None, spec: Spec, hardware: Hardware, kinds: Sequence[Kind]
) -> Estimate | None:
    """`None` unless the profile compares this backend with another, on elements as wide as the spec's.

    Rows of any version count. Those of another build count only if this build has none.
    """
    timings = profiles.timings(hardware)
    fastest, extra = _fastest(timings), backend.sinks_cost_us * spec.sinks
    rows = [row for row in timings.get(backend.name, ()) if _workload(row) in fastest and _fits(row, spec, kinds[0])]
    rows = [row for row in rows if installed and row.build == installed.library.build] or rows
    if kinds[0] in HOST_BOUND.values():
        return _host_time(rows, packed=kinds[0] == HOST_BOUND["prefill"])
    if not rows:
        return None
    logs = [log((row.us + (0 if row.sinks else extra)) / fastest[_workload(row)]) for row in rows]
    means = []
    for kind in kinds:
        distances = [_distance(row, spec, kind) for row in rows]
        weights = [exp(3 * (min(distances) - distance)) for distance in distances]
        means.append(sum(map(float.__mul__, weights, logs)) / sum(weights))
    return Estimate(exp(sum(means) / len(means)), min(rows, key=lambda row: _distance(row, spec, kinds[0])))


def rank(estimates: Mapping[str, Estimate | None]) -> list[str]:
    """Given in the default order. A backend that was not measured keeps its place, and the others sort around it."""
    measured = {name: each.slowdown for name, each in estimates.items() if each}
    fastest_first = iter(sorted(measured, key=measured.__getitem__))
    return [next(fastest_first) if name in measured else name for name in estimates]


def _host_time(rows: list[Timing], packed: bool) -> Estimate | None:
    """It hardly depends on the batch, and noise only adds to it, so the least that was measured counts."""
    timed = [row for row in rows if row.host_us]
    timed = [row for row in timed if (row.page_size is None) == packed] or timed
    costs = (Estimate(row.host_us + row.plan_us / _RUNS_PER_PLAN, row) for row in timed)
    return min(costs, key=lambda each: each.slowdown, default=None)


def _fits(row: Timing, spec: Spec, kind: Kind) -> bool:
    masks, wanted = (_OWN_MASKS & features_on(each).keys() for each in (row, spec))
    if row.shared or not masks <= wanted or (wanted and not masks) or _family(row) != _family(spec):
        return False
    return _same_width(row, spec, spec.fp8_kv and kind not in ("packed prefill", HOST_BOUND["prefill"]))


def _family(layer: Timing | Spec) -> tuple[bool, ...]:
    """Latent, sparse and wide heads and a V of its own width have kernels of their own, so only like times count."""
    own_v = "head_dim_v" in features_on(layer) and not layer.latent
    return layer.latent, layer.top_k is not None, layer.head_dim > 256 and not layer.latent, own_v


def _same_width(row: Timing, spec: Spec, fp8: bool) -> bool:
    half = ("float16", "bfloat16")
    dtype = checks.show(spec.dtype)
    return (row.dtype == dtype or (row.dtype in half and dtype in half)) and (row.kv_dtype != row.dtype) == fp8


def _distance(row: Timing, spec: Spec, kind: Kind) -> float:
    """How unlike a row is, in steps that each make it count about 20 times less."""
    other = _kind(row.sequences, row.page_size, row.sliding_window)
    pages = row.page_size and spec.page_size and (row.page_size >= 64) != (spec.page_size >= 64)
    differing = [name for name in features_on(row).keys() ^ features_on(spec).keys() if FEATURES[name].changes_result]
    return (
        2 * abs(log2(row.head_dim / spec.head_dim))
        + abs(log2(row.num_heads / row.num_kv_heads / spec.group_size)) / 2
        + ((row.head_dim % 64 == 0) != (spec.head_dim % 64 == 0))
        + len(differing) / 2
        + bool(pages)
        + 3 * (other != kind)
        + 6 * (kind != "mixed" and (other in COMPUTE_BOUND) != (kind in COMPUTE_BOUND))
    )


@cache
def _kind(sequences: tuple[tuple[int, int, int], ...], page_size: int | None, window: int | None) -> Kind:
    if page_size is None:
        return "packed prefill"
    lengths = [(q, n) for q, n, count in sequences for _ in range(min(count, 4096))]
    return kind_of([q for q, _ in lengths], [n for _, n in lengths], Mask(sliding_window=window))


def _workload(row: Timing) -> tuple[Any, ...]:
    return row.workload, row.num_heads, row.num_kv_heads, row.head_dim, row.kv_dtype, row.page_size, row.sequences


def _fastest(timings: Mapping[str, Sequence[Timing]]) -> dict[tuple[Any, ...], float]:
    """The best time on each workload that two backends ran. One that ran alone would pass for the fastest."""
    by_workload = defaultdict(list)
    for rows in timings.values():
        for row in rows:
            by_workload[_workload(row)].append(row)
    compared = {key: rows for key, rows in by_workload.items() if len({row.backend for row in rows}) > 1}
    return {key: min(row.us for row in rows) for key, rows in compared.items()}
