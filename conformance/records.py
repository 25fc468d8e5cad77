"""What recorded reports have verified. This module needs neither Hypothesis nor pytest."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnlib._files import cache_folder
from attnlib.errors import InvalidInputError

FORMAT = 1


@dataclass(frozen=True)
class Verification:
    """A backend that ran the suite on one device without a failure."""

    backend: str
    build: str | None
    version: str | None
    gpu: str
    arch: str
    checked: Mapping[str, frozenset[Any]]
    """For each field of a `Region`, the values that passed cases had. Dtypes are strings, such as `"bfloat16"`."""


def saved_folder() -> Path:
    """Where `attnlib conformance --save` puts reports."""
    return cache_folder() / "conformance"


def verifications() -> list[Verification]:
    """From the shipped reports, then the user's. A report that cannot be read verifies nothing, and warns."""
    found: list[Verification] = []
    for folder in (Path(__file__).with_name("recorded"), saved_folder()):
        for path in sorted(folder.glob("*.json")):
            try:
                found += read(path)
            except InvalidInputError as error:
                warnings.warn(str(error), stacklevel=2)
    return found


def read(path: Path) -> list[Verification]:
    """The backends that passed in one JSON report."""
    try:
        report = json.loads(path.read_bytes())
        if report["format"] <= FORMAT:
            return [_verification(run) for run in report["runs"] if run["status"] == "passed"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidInputError(f"{path} is not a conformance report: {error!r}") from None
    raise InvalidInputError(f"{path} has format {report['format']}, and this attnlib reads up to {FORMAT}; upgrade it")


def _verification(run: dict[str, Any]) -> Verification:
    checked = {field: frozenset(values) for field, values in run["checked"].items()}
    return Verification(run["backend"], run["build"], run["version"], run["gpu"], run["arch"], checked)
