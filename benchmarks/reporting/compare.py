"""Two reports side by side: two GPUs, or one GPU before and after a change."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Literal, NamedTuple

from attnlib import InvalidInputError
from attnlib.benchmarks.reporting.report import BenchReport, BenchRow
from attnlib.benchmarks.reporting.tables import Strong, Table, figure, heading

TOLERANCE = 0.05
"""Medians move by a few percent between runs, which the spread within one run does not show."""
_LEAST_US = 1.0  # about the resolution of a GPU's event timer


class Change(NamedTuple):
    workload: str
    backend: str
    a: BenchRow
    b: BenchRow
    verdict: Literal["regression", "faster", "gained", ""]


def compare(a: BenchReport, b: BenchReport, tolerance: float = TOLERANCE) -> list[Change]:
    """The rows that both reports hold and that at least one timed. Workloads match by name and shape."""
    labels, changes = b.labels(), []
    for workload, before in a.results.items():
        for old, new in _pairs(before, b.results.get(workload, [])):
            if "ok" in (old.status, new.status):
                changes.append(Change(workload.name, labels[new.key], old, new, _verdict(old, new, tolerance)))
    if not changes:
        raise InvalidInputError("the two reports have no backend timed on the same workload")
    return changes


def describe(a: BenchReport, b: BenchReport, changes: list[Change]) -> Iterator[Table | str]:
    yield f"A: {heading(a)}"
    yield f"B: {heading(b)}"
    lines = []
    ratios: dict[str, list[float]] = {}
    for workload, backend, old, new, verdict in changes:
        times, ratio = [figure(row.us) if row.us else row.status for row in (old, new)], ""
        if old.us and new.us:
            ratio = f"{new.us / old.us:.2f}"
            versions = f" {old.version} to {new.version}" if old.version != new.version else ""
            ratios.setdefault(backend + versions, []).append(new.us / old.us)
        lines.append([workload, backend, *times, ratio, Strong(verdict) if verdict == "regression" else verdict])
    yield Table(["workload", "backend", "A µs", "B µs", "B / A", "beyond noise"], lines, 2)
    for backend, values in sorted(ratios.items()):
        yield f"{backend}: B / A is {geometric_mean(values):.3f} in the geometric mean of {len(values)}."
    only_a = len(a.timed()) - sum(change.a.status == "ok" for change in changes)
    only_b = len(b.timed()) - sum(change.b.status == "ok" for change in changes)
    if only_a or only_b:
        yield f"Timed rows with no counterpart: {only_a} in A, {only_b} in B."
    yield f"Regressions: {sum(change.verdict == 'regression' for change in changes)} of {len(changes)}."


def _pairs(before: list[BenchRow], after: list[BenchRow]) -> Iterator[tuple[BenchRow, BenchRow]]:
    """Rows of the same build are paired. A backend with one row on each side is paired whatever its builds."""
    for name in sorted({row.backend for row in before}):
        old, new = ([row for row in rows if row.backend == name] for rows in (before, after))
        yield from ((x, y) for x in old for y in new if x.build == y.build or len(old) == len(new) == 1)


def _verdict(old: BenchRow, new: BenchRow, tolerance: float) -> Literal["regression", "faster", "gained", ""]:
    if old.status != new.status:
        return "regression" if old.status == "ok" else "gained"
    if abs(new.us - old.us) <= max(tolerance * old.us, old.spread_us + new.spread_us, _LEAST_US):
        return ""
    return "regression" if new.us > old.us else "faster"
