"""What a run found on one backend."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from attnlib.conformance.case import Case
from attnlib.conformance.records import Evidence

OUTCOMES = ("passed", "failed", "refused", "not_run")


@dataclass
class Failure:
    backend: str
    symptom: str
    message: str
    case: Case
    """The simplest case that shrinking found."""
    original: Case
    seed: int
    """The seed of the run that found it."""
    script: str
    """A program that reproduces it."""
    diagnosis: str | None = None
    """The known fault that gives the same result, if there is one."""
    evidence: dict[str, Any] = field(default_factory=dict)
    count: int = 1
    """How many failed cases were attributed to this fault."""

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
    """True if it was not asked for by name, so that the report may pass without it."""
    source: str | None = None
    """A digest of the backend's code."""
    evidence: dict[tuple[str, Any], Evidence] = field(default_factory=dict)
    """For each field and value of `checked`."""

    def total(self, outcome: str) -> int:
        return sum(counts[outcome] for counts in self.counts.values())

    @property
    def status(self) -> str:
        return "failed" if self.failures else "passed" if self.total("passed") else "not run"

    def count(self, case: Case, outcome: str) -> None:
        self.counts.setdefault(case.check, Counter())[outcome] += 1

    def note_bound_used(self, name: str, share: float) -> None:
        self.bound_used[name] = max(self.bound_used.get(name, 0.0), round(share, 3))

    def note_checked(self, name: str, value: Any, evidence: Evidence) -> None:
        self.checked.setdefault(name, set()).add(value)
        self.evidence[name, value] = evidence.plus(self.evidence.get((name, value), Evidence()))

    def merge(self, other: "Run") -> "Run":
        """Add another seed's results for the same backend to this run, and return it."""
        for name in ("build", "version", "gpu", "arch", "source"):
            setattr(self, name, getattr(self, name) or getattr(other, name))
        self.seeds = sorted(self.seeds + other.seeds)
        self.seconds, self.shapes = self.seconds + other.seconds, self.shapes + other.shapes
        self.not_run += other.not_run
        for name, counts in other.counts.items():
            self.counts.setdefault(name, Counter()).update(counts)
        for name, share in other.bound_used.items():
            self.note_bound_used(name, share)
        for name, values in other.checked.items():
            self.checked.setdefault(name, set()).update(values)
        for (name, value), evidence in other.evidence.items():
            self.note_checked(name, value, evidence)
        self.failures += other.failures
        return self
