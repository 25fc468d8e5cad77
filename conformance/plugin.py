"""The pytest plug-in. A project turns it on with `pytest_plugins = ["attnlib.conformance.plugin"]` in `conftest.py`.

It has no entry point, which would make every pytest run in the environment import torch.
"""

from collections.abc import Callable
from typing import Any

import pytest

from attnlib import Backend
from attnlib.conformance.reporting.report import Report
from attnlib.conformance.runner import check


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attnlib conformance")
    group.addoption("--conformance-budget", type=float, metavar="SECONDS", help="replaces each test's budget or cases")
    group.addoption("--conformance-cases", type=int, metavar="N", help="replaces each test's budget or cases")
    group.addoption("--conformance-seed", type=int, metavar="N", help="replaces each test's seed")


@pytest.fixture
def conformance(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """Takes the arguments of `attnlib.conformance.check`, and fails the test unless the report passes."""
    budget, cases, seed = (
        request.config.getoption(f"conformance_{name}", None) for name in ("budget", "cases", "seed")
    )
    overrides = {} if budget is None and cases is None else {"budget": budget, "cases": cases}
    overrides |= {} if seed is None else {"seed": seed}

    def run(backend: Backend | str, **options: Any) -> Report:
        report = check(backend, **options | overrides)
        if not report.passed:
            pytest.fail(str(report), pytrace=False)
        request.node.add_report_section("call", "conformance", str(report))
        return report

    return run
