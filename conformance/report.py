"""What a run found."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from attnlib.conformance.cases import Case
from attnlib.conformance.records import FORMAT

OUTCOMES = ("passed", "failed", "refused", "not_run")


@dataclass
class Failure:
    backend: str
    symptom: str
    message: str
    case: Case
    """The plainest case found that shows it."""
    original: Case
    seed: int
    """Of the run that found it."""
    script: str
    """A program that reproduces it."""
    diagnosis: str | None = None
    """The known fault that gives the same result, if there is one."""
    evidence: dict[str, Any] = field(default_factory=dict)
    count: int = 1
    """The failed cases that were put down to it."""

    def __str__(self) -> str:
        lines = [f"{self.backend}: {self.symptom}: {self.message}"]
        lines += [f"It matches {self.diagnosis}."] if self.diagnosis else []
        lines += [f"  {name}: {value}" for name, value in self.evidence.items()]
        return "\n".join([*lines, "To reproduce it:", "", self.script])


@dataclass
class Run:
    """One backend's results."""

    backend: str
    build: str | None = None
    version: str | None = None
    gpu: str = ""
    arch: str = ""
    seeds: list[int] = field(default_factory=list)
    seconds: float = 0.0
    shapes: int = 0
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    """For each property, how many cases had each of `OUTCOMES`."""
    not_run: Counter[str] = field(default_factory=Counter)
    """Why cases, or the whole backend, were not run."""
    bound_used: dict[str, float] = field(default_factory=dict)
    """The largest share of the bound in a passed case, as in `{"bfloat16 output": 0.6}`."""
    checked: dict[str, set[Any]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    optional: bool = False
    """Whether nobody asked for it by name, so that it may be absent."""

    def total(self, outcome: str) -> int:
        return sum(counts[outcome] for counts in self.counts.values())

    @property
    def status(self) -> str:
        return "failed" if self.failures else "passed" if self.total("passed") else "not run"

    def count(self, case: Case, outcome: str) -> None:
        self.counts.setdefault(case.check, Counter())[outcome] += 1

    def note_use(self, name: str, share: float) -> None:
        self.bound_used[name] = max(self.bound_used.get(name, 0.0), round(share, 3))

    def absorb(self, other: "Run") -> None:
        """Add another seed's results for the same backend."""
        for name in ("build", "version", "gpu", "arch"):
            setattr(self, name, getattr(self, name) or getattr(other, name))
        self.seeds = sorted(self.seeds + other.seeds)
        self.seconds, self.shapes = self.seconds + other.seconds, self.shapes + other.shapes
        self.not_run += other.not_run
        for name, counts in other.counts.items():
            self.counts.setdefault(name, Counter()).update(counts)
        for name, share in other.bound_used.items():
            self.note_use(name, share)
        for name, values in other.checked.items():
            self.checked.setdefault(name, set()).update(values)
        self.failures += other.failures


@dataclass
class Report:
    runs: list[Run]
    environment: dict[str, Any]
    """Versions, the date and the settings."""

    @property
    def failures(self) -> list[Failure]:
        return [failure for run in self.runs for failure in run.failures]

    @property
    def passed(self) -> bool:
        """Whether nothing failed, and something was checked on every backend that was asked for."""
        needed = [run for run in self.runs if not run.optional or run.status != "not run"]
        return bool(needed) and all(run.status == "passed" for run in needed)

    def json(self) -> str:
        head = {"format": FORMAT, "passed": self.passed, **self.environment}
        return json.dumps(head | {"runs": [_plain(run) for run in self.runs]}, indent=1, allow_nan=False) + "\n"

    def junit(self) -> str:
        from attnlib.conformance.formats import junit  # it imports this module

        return junit(self)

    def __str__(self) -> str:
        from attnlib.conformance.formats import text

        return text(self)

    def __repr__(self) -> str:
        return f"<conformance report: {', '.join(f'{run.backend} {run.status}' for run in self.runs)}>"


def _plain(run: Run) -> dict[str, Any]:
    fields = {name: value for name, value in vars(run).items() if name != "optional"}
    return fields | {
        "status": run.status,
        "seconds": round(run.seconds, 1),
        "totals": {outcome: run.total(outcome) for outcome in OUTCOMES},
        "bound_used": dict(sorted(run.bound_used.items())),
        "checked": {name: sorted(values) for name, values in sorted(run.checked.items())},
        "failures": [vars(each) | {"case": repr(each.case), "original": repr(each.original)} for each in run.failures],
    }
