"""What recorded reports have verified. This module needs neither Hypothesis nor pytest."""

import json
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from attnlib._files import cache_folder
from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.errors import InvalidInputError

FORMAT = 1
NAMED_SHAPES = 5
"""For each value, a report names up to so many of its shapes, so that reports add up without counting one twice."""


class Evidence(NamedTuple):
    """The passed cases that had one value of one field."""

    cases: int = 0
    shapes: frozenset[str] = frozenset()

    def plus(self, other: "Evidence") -> "Evidence":
        return Evidence(self.cases + other.cases, frozenset(sorted(self.shapes | other.shapes)[:NAMED_SHAPES]))


@dataclass(frozen=True)
class Verification:
    """A backend that ran the suite on one device."""

    backend: str
    build: str | None
    version: str | None
    gpu: str
    arch: str
    checked: Mapping[str, frozenset[Any]]
    """For each field of a `Region`, the values that passed cases had. Dtypes are strings, such as `"bfloat16"`."""
    source: str | None = None
    """`source_of` the backend, when it ran. The first release's reports have neither this nor `evidence`."""
    evidence: Mapping[tuple[str, Any], Evidence] = field(default_factory=dict)
    passed: bool = True
    seeds: frozenset[int] = field(default=frozenset(), compare=False)
    report: str = field(default="", compare=False)
    """The file's name."""


def source_of(backend: Backend) -> str:
    """A digest of the Python that defines a backend: its classes' modules, or its functions', and their packages."""
    owners = [kind for kind in type(backend).__mro__ if kind not in Backend.__mro__]
    owners += getattr(backend, "functions", {}).values()
    digest = sha256()
    for name in sorted({getattr(each, "__module__", None) or "" for each in owners}):
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        files = path.parent.rglob("*.py") if path.name == "__init__.py" else [path] * path.is_file()
        for file in sorted(files, key=Path.as_posix):
            digest.update(b"\n".join(file.read_bytes().splitlines()))  # the same, however git ends the lines
    return digest.hexdigest()[:16]


def saved_folder() -> Path:
    """Where `attnlib conformance --save` puts reports."""
    return cache_folder() / "conformance"


def verifications(failed: bool = False) -> list[Verification]:
    """From the shipped reports, then the user's. A report that cannot be read verifies nothing, and warns."""
    found: list[Verification] = []
    for folder in (Path(__file__).with_name("recorded"), saved_folder()):
        for path in sorted(folder.glob("*.json")):
            try:
                found += read(path, failed)
            except InvalidInputError as error:
                warnings.warn(str(error), stacklevel=2)
    return found


def read(path: Path, failed: bool = False) -> list[Verification]:
    """The backends that passed in one JSON report and, if asked for, those that failed."""
    wanted = ("passed", "failed") if failed else ("passed",)
    try:
        report = json.loads(path.read_bytes())
        if report["format"] <= FORMAT:
            return [_verification(run, path) for run in report["runs"] if run["status"] in wanted]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidInputError(f"{path} is not a conformance report: {error!r}") from None
    raise InvalidInputError(f"{path} has format {report['format']}, and this attnlib reads up to {FORMAT}; upgrade it")


def _verification(run: dict[str, Any], path: Path) -> Verification:
    backend, gpu, arch = (checks.instance(name, run[name], str) for name in ("backend", "gpu", "arch"))
    build, version = ((run[name] and checks.instance(name, run[name], str)) or None for name in ("build", "version"))
    checked = {name: frozenset(values) for name, values in run["checked"].items()}
    evidence = {
        (name, value): Evidence(checks.count("cases", cases), frozenset(shapes.split()))
        for name, entries in run.get("evidence", {}).items()
        for value, cases, shapes in entries
    }
    outcome = run["status"] == "passed", frozenset(run.get("seeds", ())), path.name
    return Verification(backend, build, version, gpu, arch, checked, run.get("source"), evidence, *outcome)
