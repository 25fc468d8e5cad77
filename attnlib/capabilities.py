"""Regions: what a backend declares that it can do, and the reasons why a request falls outside."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, make_dataclass
from itertools import groupby
from math import isclose
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from packaging.specifiers import SpecifierSet

from attnlib.base.checks import show
from attnlib.base.features import DECLARED, Features, features_on
from attnlib.hardware import NVIDIA, Hardware
from attnlib.spec import LAYOUTS, PHASES, Phase, Spec

Demand: TypeAlias = Mapping[str, Any]
"""A request as a point: one value for each of `Region`'s fields that matters to it."""

POWERS_OF_TWO = tuple(2**n for n in range(17))

_WORDING = {
    "scale": "a scale other than head_dim ** -0.5",
    "excess_queries": "a query length above the KV length",
    "any_lengths": "every query and KV length",
    "exact_queries": "keeping 16-bit queries (allow_fp8_query=True admits this kernel)",
}


if TYPE_CHECKING:
    _FeatureSwitches = Features  # the same names, and each of its types admits `True`
else:
    _FeatureSwitches = make_dataclass(
        "_FeatureSwitches",
        [(name, bool, False) for name in DECLARED],
        namespace={"__module__": __name__},
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
class Region(_FeatureSwitches):
    """A box of requests in which every combination works. A backend supports the union of its regions.

    A collection lists the allowed values, and `None` allows any. Each feature of a `Spec`, such as `soft_cap`, is
    a switch that is off until the region names it. A true feature may be used; it need not be.
    """

    dtype: Collection[torch.dtype]
    head_dim: Collection[int] | None
    device: Collection[str] | None = ("cuda",)
    arch: Collection[str] | None = None
    phase: Collection[str] = PHASES
    kv_dtype: Collection[torch.dtype] = ()
    """The fp8 types that a cache may have. A cache of the queries' own dtype is always allowed."""
    page_size: Collection[int] | None = None
    layout: Collection[str] = LAYOUTS
    group_size: Collection[int] | None = None
    causal: Collection[bool] = (True, False)
    scale: bool = True
    head_dim_v: bool | Collection[int] = False  # type: ignore[assignment]
    """The widths that V may have besides the head dim, or `True` for any."""
    index_block: bool | Collection[int] = False  # type: ignore[assignment]
    """The sizes that a chosen block may have besides 1, or `True` for any."""
    return_lse: bool = False
    query_len: Collection[int] | None = None
    kv_len: Collection[int] | None = None
    excess_queries: bool = True
    """Whether a sequence may have more queries than keys."""
    exact_queries: bool = True
    """False where queries over an fp8 cache are rounded to fp8, which needs `allow_fp8_query`."""
    build: str | None = None
    """The one build of the library that has this region, where its builds differ."""
    by_name_only: str = ""
    """Why `select` should not pick this region unless the backend is forced."""
    latent_only: bool = False
    """Whether its head dims are only for latent attention, with V of one of the listed widths."""
    own_v_only: bool = False
    """Whether its head dims are only for a V of one of the listed widths."""

    @property
    def any_lengths(self) -> bool:
        return self.query_len is None and self.kv_len is None and self.excess_queries

    @property
    def _window(self) -> None:
        """A region takes every size of window or none. A demand has the size for exclusions alone."""

    def misses(self, demand: Demand) -> list[str]:
        """The fields of the demand that lie outside this region."""
        closed = "head_dim" if self._lacks_its_v(demand) else None
        return [name for name, value in demand.items() if name == closed or not _allows(getattr(self, name), value)]

    def _lacks_its_v(self, demand: Demand) -> bool:
        if self.latent_only or self.own_v_only:
            return "head_dim_v" not in demand or (self.latent_only and not demand.get("latent"))
        return False


@dataclass(frozen=True)
class Exclusion:
    """A known fault of a library: requests inside its regions that some versions get wrong."""

    when: Mapping[str, Collection[Any]]
    """Fields of a demand, and the values that together meet the fault."""
    _: KW_ONLY
    versions: str
    """A version specifier, such as `"<=2.8.3"`."""
    reason: str
    reproducer: str
    """The name of a script in the repository that shows the fault by calling the library directly."""
    build: str | None = None

    def applies(self, demand: Demand, build: str | None, version: str | None) -> bool:
        """An unknown build or version is assumed to have the fault."""
        if None not in (build, self.build) and build != self.build:
            return False
        if version is not None and not SpecifierSet(self.versions).contains(version, prereleases=True):
            return False
        return all(demand.get(field, False) in values for field, values in self.when.items())

    def __str__(self) -> str:
        return f"known fault in versions {self.versions}: {self.reason} (see {self.reproducer})"


def demand_of(spec: Spec, phase: Phase, hardware: Hardware) -> dict[str, Any]:
    demand: dict[str, Any] = {"phase": phase, "device": hardware.device, "arch": hardware.arch}
    demand |= {field: getattr(spec, field) for field in ("dtype", "head_dim", "group_size", "causal")}
    on = features_on(spec)
    demand |= {field: on[field] if each.by_value else True for field, each in DECLARED.items() if field in on}
    demand["scale"] = not isclose(spec.scale, spec.head_dim**-0.5)
    if spec.sliding_window:
        demand["_window"] = spec.sliding_window
    if phase == "decode":
        demand["layout"] = spec.layout
        if spec.page_size is not None:
            demand["page_size"] = spec.page_size
        if spec.fp8_kv:
            demand |= {"kv_dtype": spec.kv_dtype, "exact_queries": not spec.allow_fp8_query}
    return demand


def objections(regions: Sequence[Region], demand: Demand) -> list[str]:
    """Every reason why no region holds the demand; empty if one does."""
    if any(not region.misses(demand) for region in regions):
        return []
    if not regions:
        return ["it declares no region"]
    reasons: list[str] = []
    rest = dict(demand)
    regions = [region for region in regions if not region._lacks_its_v(demand)] or regions
    # Where it runs comes first, so that the other reasons speak of this phase on this hardware.
    for field in ("device", "arch", "phase"):
        value = rest.pop(field)
        if there := [region for region in regions if not region.misses({field: value})]:
            regions = there
        elif field != "arch" or not reasons:
            reasons.append(_never(regions, field, value))
    misses = [region.misses(rest) for region in regions]
    nearest = min(misses, key=len)
    for field in nearest:
        conflicts = [[other for other in missed if other not in nearest] for missed in misses if field not in missed]
        if conflicts:
            others = " and ".join(_name(other, rest[other]) for other in min(conflicts, key=len))
            reasons.append(f"{_name(field, rest[field])} is not supported together with {others}")
        else:
            reasons.append(_never(regions, field, rest[field]))
    return reasons


def describe(values: Iterable[Any]) -> str:
    """A set of allowed values, briefly."""
    items = list(dict.fromkeys(values))
    if len(items) > 3 and all(type(item) is int for item in items):
        first, second, *_, last = items = sorted(items)
        if items == list(range(first, last + 1, second - first)):
            step = second - first
            return f"{first} to {last}" + (f" in steps of {step}" if step > 1 else "")
        if items == [n for n in POWERS_OF_TWO if first <= n <= last]:
            return f"powers of two from {first} to {last}"
    listed, nvidia = set(items), set(NVIDIA)
    runs = [_span(list(run)) for inside, run in groupby(NVIDIA, listed.__contains__) if inside]
    return ", ".join([*runs, *(show(item) for item in items if item not in nvidia)])


def _span(archs: Sequence[str]) -> str:
    if len(archs) == 1:
        return archs[0]
    return f"{archs[0]} and later" if archs[-1] == NVIDIA[-1] else f"{archs[0]} to {archs[-1]}"


def _allows(allowed: bool | Collection[Any] | None, value: Any) -> bool:
    if isinstance(allowed, bool):
        return allowed or not value
    return allowed is None or value in allowed


def _name(field: str, value: Any) -> str:
    switch = field in (*DECLARED, "return_lse") and isinstance(value, bool)
    return _WORDING.get(field) or (field if switch else f"{field} {show(value)}")


def _never(regions: Sequence[Region], field: str, value: Any) -> str:
    declared = [allowed for region in regions if not isinstance(allowed := getattr(region, field), bool)]
    # A declared range may be endless in effect, so name it rather than list it.
    spans = {f"{r[0]} to {r[-1]}": None for r in declared if isinstance(r, range) and r.step == 1 and len(r) > 3}
    listed = (v for r in declared if not (isinstance(r, range) and r.step == 1 and len(r) > 3) for v in r)
    only = ", ".join(filter(None, [*spans, describe(listed)]))
    return f"{_name(field, value)} is not supported" + (f" (only {only})" if only else "")
