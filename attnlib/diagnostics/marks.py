"""When conformance reports amount to a mark in the matrix."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.base.features import FEATURES
from attnlib.conformance.records import Evidence, Verification, source_of
from attnlib.diagnostics.rows import MatrixRow
from attnlib.hardware import Hardware
from attnlib.libraries import Installed
from attnlib.selection import profiles
from attnlib.spec import Phase

LEAST_SHAPES, LEAST_CASES = 3, 10
Standing = dict[str, list[Verification]]
"""The reports that count, by the library's build and version."""


def standing(
    backend: Backend, hardware: Hardware, found: Installed | None, records: Iterable[Verification]
) -> Standing:
    """Those of this card, this source and any build that is installed. One failure there outweighs every pass."""
    here, by_build = (backend.name, source_of(backend), profiles.card(hardware.name)), defaultdict(list)
    for each in records:
        same_build = found is None or (each.build, each.version) == (found.library.build, found.version)
        if same_build and (each.backend, each.source, profiles.card(each.gpu)) == here:
            by_build[" ".join(filter(None, [each.build, each.version])) or "its own code"].append(each)
    return {build: _distinct(runs) for build, runs in sorted(by_build.items()) if all(each.passed for each in runs)}


def _distinct(records: list[Verification]) -> list[Verification]:
    """A seed draws the same cases each time, so only its longest run counts."""
    kept: list[Verification] = []
    for record in sorted(records, key=lambda record: -sum(each.cases for each in record.evidence.values())):
        if not any(record.seeds & each.seeds for each in kept):
            kept.append(record)
    return kept


def reports_for(row: MatrixRow, phases: Sequence[Phase], reports: Standing) -> tuple[str, ...]:
    """The files that verify a row, for each build that has enough cases of every one of the row's values."""
    names: set[str] = set()
    for records in reports.values():
        wanted = _values(row, phases, records)
        totals = (reduce(Evidence.plus, (each.evidence.get(key, Evidence()) for each in records)) for key in wanted)
        if all(total.cases >= LEAST_CASES and len(total.shapes) >= LEAST_SHAPES for total in totals):
            names |= {each.report for each in records if each.evidence.keys() & wanted}
    return tuple(sorted(names))


def _values(row: MatrixRow, phases: Sequence[Phase], records: list[Verification]) -> set[tuple[str, Any]]:
    wanted: set[tuple[str, Any]] = {("phase", phase) for phase in phases}
    for name, value in row.change.items():
        # The first only admits kernels, so the cache's type is what there is to check. No report lists the second.
        if name in ("allow_fp8_query", "num_kv_heads"):
            continue
        listed = (each for record in records for each in record.checked.get(name, ()))
        only_on = name in FEATURES and any(each is True for each in listed)
        wanted.add((name, True if only_on else checks.show(value) if name.endswith("dtype") else value))
    return wanted
