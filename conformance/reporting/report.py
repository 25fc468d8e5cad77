"""The results of every backend, with their verdict: as JSON, for a terminal, and as JUnit XML."""

import json
import re
from dataclasses import dataclass
from io import StringIO
from typing import Any
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Table

from attnlib.conformance.records import FORMAT
from attnlib.conformance.reporting.results import OUTCOMES, Failure, Run

_REASONS_SHOWN = 3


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
        return json.dumps(head | {"runs": [_as_json(run) for run in self.runs]}, indent=1, allow_nan=False) + "\n"

    def junit(self) -> str:
        """A suite for each backend, and a test for each property."""
        root = ElementTree.Element("testsuites", name="attnlib conformance")
        for run in self.runs:
            suite = _add(root, "testsuite", name=run.backend, time=f"{run.seconds:.1f}")
            properties = _add(suite, "properties")
            facts = {"gpu": run.gpu, "arch": run.arch, "build": run.build, "version": run.version, "seeds": run.seeds}
            for name, value in (facts | self.environment).items():
                _add(properties, "property", name=name, value=str(value))
            _add_tests(suite, run, self.passed)
            for attribute, tag in (("tests", "testcase"), ("failures", "testcase[failure]"), ("skipped", "*/skipped")):
                suite.set(attribute, str(len(suite.findall(tag))))
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"

    def __str__(self) -> str:
        table = Table("backend", "library", "device", "result", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in (*OUTCOMES, "shapes", "bound used", "seconds"):
            table.add_column(heading.replace("_", " "), justify="right")
        for run in self.runs:
            library = " ".join(filter(None, [run.build if run.build != "upstream" else None, run.version]))
            used = f"{max(run.bound_used.values()):.0%}" if run.bound_used else ""
            counts = [str(run.total(outcome)) for outcome in OUTCOMES]
            table.add_row(
                run.backend, library, run.gpu, run.status, *counts, str(run.shapes), used, f"{run.seconds:.1f}"
            )
        page = StringIO()
        Console(file=page, width=160, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        lines = [f"{failure}\n" for failure in self.failures] + [line.rstrip() for line in page.getvalue().splitlines()]
        for run in self.runs:
            lines += [f"{run.backend}, not run: {reason}" for reason, _ in run.not_run.most_common(_REASONS_SHOWN)]
            if (hidden := len(run.not_run) - _REASONS_SHOWN) > 0:
                lines.append(f"{run.backend}, not run: {hidden} more reasons are in the JSON")
        versions = ", ".join(f"{name} {self.environment[name]}" for name in ("attnlib", "torch"))
        verdict = "Passed" if self.passed else "FAILED" if self.failures else "FAILED: a backend had nothing checked"
        return "\n".join([*lines, f"{verdict} ({versions})"])

    def __repr__(self) -> str:
        return f"<conformance report: {', '.join(f'{run.backend} {run.status}' for run in self.runs)}>"


def _as_json(run: Run) -> dict[str, Any]:
    fields = {name: value for name, value in vars(run).items() if name != "optional"}
    evidence: dict[str, list[Any]] = {}
    for (name, value), (cases, shapes) in sorted(run.evidence.items()):
        evidence.setdefault(name, []).append([value, cases, " ".join(sorted(shapes))])
    return fields | {
        "evidence": evidence,
        "status": run.status,
        "seconds": round(run.seconds, 1),
        "totals": {outcome: run.total(outcome) for outcome in OUTCOMES},
        "bound_used": dict(sorted(run.bound_used.items())),
        "checked": {name: sorted(values) for name, values in sorted(run.checked.items())},
        "failures": [vars(each) | {"case": repr(each.case), "original": repr(each.original)} for each in run.failures],
    }


def _add_tests(suite: ElementTree.Element, run: Run, report_passed: bool) -> None:
    reasons = "; ".join(run.not_run)
    if run.status == "not run":
        test = _add(suite, "testcase", classname=run.backend, name="anything checked")
        _add(test, "skipped" if run.optional and report_passed else "failure", message=reasons)
        return
    for name, counts in sorted(run.counts.items()):
        test = _add(suite, "testcase", classname=run.backend, name=name)
        own = [failure for failure in run.failures if failure.original.check == name]
        for failure in own:
            _add(test, "failure", str(failure), type=failure.symptom, message=failure.message)
        if counts["failed"] and not own:
            _add(test, "failure", message=f"{counts['failed']} cases met a fault reported under another property")
        elif not counts["failed"] + counts["passed"] + counts["refused"]:
            _add(test, "skipped", message=reasons)
        _add(test, "system-out", ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))


def _add(parent: ElementTree.Element, tag: str, body: str = "", **attributes: str) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    element.text = _legal(body)
    return element


def _legal(value: str) -> str:
    """Compilers colour their errors, and XML cannot hold control characters even when escaped."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", value)
