"""The results of every backend, with their verdict and their JSON."""

import json
from dataclasses import dataclass
from typing import Any

from attnlib.conformance.records import FORMAT
from attnlib.conformance.reporting import formats
from attnlib.conformance.reporting.results import OUTCOMES, Failure, Run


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
        return formats.junit(self.runs, self.environment, self.passed)

    def __str__(self) -> str:
        return formats.text(self.runs, self.environment, self.passed)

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
