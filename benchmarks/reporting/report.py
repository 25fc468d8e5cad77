"""The results of a run, and their JSON form. `attnlib.selection.profiles` reads the same form."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args, get_origin

from attnlib import InvalidInputError
from attnlib.base import checks
from attnlib.benchmarks.workloads import Workload
from attnlib.selection import profiles
from attnlib.selection.profiles import AUTO

Status: TypeAlias = Literal[
    "ok", "refused", "unavailable", "wrong", "failed", "out of memory", "crashed", "hung", "skipped"
]
DECLINED = ("refused", "unavailable")
"""The statuses without a time that are not faults."""


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    """One build of one backend on one workload. Only an "ok" row has times."""

    backend: str
    build: str | None = None
    version: str | None = None
    kernel: str | None = None
    """`"tuned"` or `"portable"`, where the backend has both for this GPU."""
    status: Status = "ok"
    detail: str = ""
    """Why there is no time or, for `auto`, what it chose."""
    us: float = 0.0
    spread_us: float = 0.0
    repeats: int = 0
    eager: bool = False
    """Timed by plain calls, not by graph replays."""
    plan_us: float = 0.0
    host_us: float = 0.0
    select_us: float = 0.0
    """For `auto`, a repeated `select`."""
    error: float = 0.0

    @property
    def key(self) -> tuple[str, str | None]:
        return self.backend, self.build


class Rates(NamedTuple):
    tflops: float
    gbs: float
    share: float
    """The larger of the two rates' shares of the device's measured peaks."""


class Regret(NamedTuple):
    """The time of `auto` over the fastest backend's."""

    workloads: int
    mean: float
    worst: float
    worst_at: str
    select_us: float


@dataclass(kw_only=True)
class BenchReport:
    gpu: str
    date: str
    software: str
    budget_ms: float
    peak_tflops: float
    peak_gbs: float
    results: dict[Workload, list[BenchRow]] = field(default_factory=dict)

    def add(self, workload: Workload, row: BenchRow) -> None:
        """A row replaces an earlier one of the same backend and build, or of the same backend and no known build."""
        earlier = (x for x in self.results.get(workload, ()) if x.key != (row.backend, None) or not row.build)
        self.results[workload] = [*{each.key: each for each in (*earlier, row)}.values()]

    def rows(self) -> Iterator[tuple[Workload, BenchRow]]:
        return ((workload, row) for workload, rows in self.results.items() for row in rows)

    def timed(self) -> list[tuple[Workload, BenchRow]]:
        return [(workload, row) for workload, row in self.rows() if row.status == "ok"]

    def only(self, workloads: Sequence[Workload]) -> "BenchReport":
        return replace(self, results={each: self.results[each] for each in workloads if each in self.results})

    def labels(self) -> dict[tuple[str, str | None], str]:
        """A name for each `BenchRow.key`, `auto` last. It names the build where a backend has several."""
        keys = sorted(dict.fromkeys(row.key for _, row in self.rows()), key=lambda key: (key[0] == AUTO, key[0]))
        names = [name for name, _ in keys]
        return {(name, build): f"{name}:{build}" if build and names.count(name) > 1 else name for name, build in keys}

    def fastest(self, workload: Workload) -> BenchRow | None:
        """The fastest named backend's row, or that of `auto` if no other was timed."""
        timed = (row for row in self.results[workload] if row.status == "ok")
        return min(timed, key=lambda row: (row.backend == AUTO, row.us), default=None)

    def rates(self, workload: Workload, row: BenchRow) -> Rates:
        tflops, gbs = workload.operations / row.us / 1e6, workload.bytes_moved / row.us / 1e3
        return Rates(tflops, gbs, max(tflops / self.peak_tflops, gbs / self.peak_gbs))

    def regret(self, held_out: bool) -> Regret | None:
        ratios = [
            (row.us / best.us, workload.name, row.select_us)
            for workload, row in self.timed()
            if row.backend == AUTO and workload.held_out == held_out
            if (best := self.fastest(workload)) and best is not row
        ]
        if not ratios:
            return None
        mean, select_us = geometric_mean(each[0] for each in ratios), median(each[2] for each in ratios)
        return Regret(len(ratios), mean, *max(ratios)[:2], select_us)

    def to_json(self) -> str:
        """One line per workload. A row leaves out the fields that have their default."""
        head = {"version": profiles.VERSION} | {name: value for name, value in vars(self).items() if name != "results"}
        entries = (
            profiles.stored_fields(workload) | {"rows": [*map(_stored, rows)]}
            for workload, rows in self.results.items()
        )
        lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
        return f'{json.dumps(head)[:-1]}, "workloads": [\n{lines}\n]}}\n'

    def timings(self) -> list[profiles.Timing]:
        """The rows that belong in a profile."""
        return profiles.parse(json.loads(self.to_json()))


def load(source: str | Path) -> BenchReport:
    """A report from its file, or the recorded one of a card such as "H100"."""
    path = Path(source).expanduser()
    try:
        recorded = {each.stem: each for each in profiles.SHIPPED.glob("*.json")}
        path = path if path.exists() else recorded.get(str(source).lower(), path)
        document = json.loads(path.read_bytes())
        profiles.parse(document)  # checks the version, the shapes and the times
        report = BenchReport(**_checked(BenchReport, document))
        for name in ("peak_tflops", "peak_gbs"):
            checks.positive(name, getattr(report, name))
        for entry in document["workloads"]:
            workload = Workload(**_checked(Workload, entry | {"sequences": tuple(map(tuple, entry["sequences"]))}))
            workload.spec("cpu")
            for row in entry["rows"]:
                report.add(workload, BenchRow(**_checked(BenchRow, row | {"backend": profiles.backend_of(row)})))
    except profiles.DAMAGE as error:
        raise InvalidInputError(f"cannot read the bench report {source}: {profiles.describe(error)}") from None
    return report


def merge(reports: Sequence[BenchReport]) -> BenchReport:
    """Join reports from one kind of card. Later rows replace earlier ones; the rest comes from the last run."""
    if len({profiles.card(report.gpu) for report in reports}) > 1:
        cards = " and ".join(dict.fromkeys(report.gpu for report in reports))
        raise InvalidInputError(f"cannot merge reports of {cards}; `attnlib bench compare` sets them side by side")
    merged = replace(reports[-1], results={})
    for report in reports:
        for workload, row in report.rows():
            merged.add(workload, row)
    return merged


def _stored(row: BenchRow) -> dict[str, Any]:
    return {each.name: value for each in fields(BenchRow) if (value := getattr(row, each.name)) != each.default}


def _checked(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The stored values of a dataclass's fields, each of its declared type."""
    found = {}
    for each in fields(kind):
        name, declared = each.name, cast(Any, each.type)
        if name == "results" or (name not in values and kind is not BenchReport):
            continue
        found[name] = value = values[name]
        if get_origin(declared) is Literal:
            checks.one_of(name, value, get_args(declared))
        elif float in (declared, *get_args(declared)) and type(value) in (int, float):
            if not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
        elif name != "sequences" and not isinstance(value, declared):
            raise ValueError(f"{name} cannot be {value!r}")
    return found
