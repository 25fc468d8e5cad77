"""A conformance suite for attention backends.

Its names load on first use, so that importing `attnlib.conformance.records` is quick and needs no extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnlib.conformance.case import Case
    from attnlib.conformance.reporting.report import Report
    from attnlib.conformance.reporting.results import Failure
    from attnlib.conformance.runner import check, reproduce

__all__ = ["Case", "Failure", "Report", "check", "reproduce"]
_HOMES = {"Case": "case", "check": "runner", "reproduce": "runner"}
_HOMES |= {"Failure": "reporting.results", "Report": "reporting.report"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
