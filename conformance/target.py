"""A backend on one device, and which cases it has promised to get right."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from attnlib import Backend, Region
from attnlib.capabilities import demand_of
from attnlib.conformance.case import Case, Lengths
from attnlib.hardware import hardware_of

EXTREME = 1000
"""Cases with a `level` above this meet an `Exclusion` whose `when` has `"extreme_scores": [True]`."""


@dataclass(frozen=True)
class Subject:
    backend: Backend
    device: torch.device

    @cached_property
    def build(self) -> tuple[str | None, str | None]:
        """The library's build and version."""
        installed = self.backend.installed
        return (installed.library.build, installed.version) if installed else (None, None)

    @cached_property
    def regions(self) -> list[Region]:
        """Those of this device and this build."""
        hardware, build = hardware_of(self.device), self.build[0]
        here = {"device": hardware.device, "arch": hardware.arch}
        ours = [region for region in self.backend.regions if build is None or region.build in (None, build)]
        return [region for region in ours if not region.misses(here)]

    def admits(self, case: Case) -> bool:
        """Whether one region holds the whole case, and no exclusion any of it."""
        demands = list(self._demands(case))
        faults, values = self.backend.exclusions, {"extreme_scores": case.level > EXTREME}
        if any(fault.applies(demand | values, *self.build) for fault in faults for demand in demands):
            return False
        return any(not any(map(region.misses, demands)) for region in self.regions)

    def declares(self, case: Case) -> bool:
        """Whether each sequence lies in some region. A case that does not must be refused."""
        return all(any(not region.misses(demand) for region in self.regions) for demand in self._demands(case))

    def fit(self, case: Case, longest: int | None = None) -> Case | None:
        """The case with the nearest lengths and level that the backend admits, if there are any."""
        if longest:
            case = replace(case, lengths=tuple((min(q, longest), min(k, longest)) for q, k in case.lengths))
        if self.admits(case):
            return case
        mild = replace(case, level=min(case.level, 300))
        shape = self._shape(case)
        for region in (region for region in self.regions if not region.misses(shape)):
            lengths = _within(region, case.lengths)
            for each in (case, mild):
                kept = tuple(pair for pair in lengths if self.admits(replace(each, lengths=(pair,))))
                if kept and self.admits(fitted := replace(each, lengths=kept)):
                    return fitted
        return None

    def _shape(self, case: Case) -> dict[str, Any]:
        return demand_of(case.spec(self.device), case.phase, hardware_of(self.device))  # type: ignore[arg-type]

    def _demands(self, case: Case) -> Iterator[dict[str, Any]]:
        shape = self._shape(case) | {"return_lse": case.return_lse}
        for queries, keys in set(case.lengths):
            lengths = {"query_len": queries, "kv_len": keys, "excess_queries": queries > keys}
            yield shape | lengths | ({"any_lengths": True} if case.device_lengths else {})


def _within(region: Region, lengths: Lengths) -> Lengths:
    pairs = [(queries, _nearest(region.kv_len, keys)) for queries, keys in lengths]
    return tuple((_nearest(region.query_len, q if region.excess_queries else min(q, k)), k) for q, k in pairs)


def _nearest(allowed: Collection[int] | None, wanted: int) -> int:
    if allowed is None or wanted in allowed:
        return wanted
    if isinstance(allowed, range):  # it may be endless in effect
        return allowed[min(max((wanted - allowed.start) // allowed.step, 0), len(allowed) - 1)]
    return min(allowed, key=lambda length: abs(length - wanted))
