"""A conformance suite for attention backends."""

from attnlib.conformance.case import Case
from attnlib.conformance.reporting.report import Report
from attnlib.conformance.reporting.results import Failure
from attnlib.conformance.runner import check, reproduce

__all__ = ["Case", "Failure", "Report", "check", "reproduce"]
