"""Outcomes, formats, and what a report verifies."""

import json
from xml.etree import ElementTree

import pytest
import torch

import attnlib
from attnlib import BackendUnavailableError, InvalidInputError, UnsupportedError
from attnlib.conformance import Report, check, records
from tests.conformance.faults import WindowTooWide
from tests.conformance.kernels import Plain
from tests.conformance.serving_faults import Planned

SHORT = {"cases": 20, "max_len": 40}


@pytest.fixture(scope="module")
def report():
    right, wrong = check(Plain.backend(), **SHORT), check(WindowTooWide.backend(), **SHORT)
    return Report(right.runs + wrong.runs, right.environment)


def test_json_tells_outcomes_apart_and_names_versions(report):
    document = json.loads(report.json())
    assert (document["format"], document["passed"]) == (1, False)
    assert (document["attnlib"], document["torch"]) == (attnlib.__version__, torch.__version__)
    right, wrong = document["runs"]
    assert (right["status"], right["gpu"], wrong["status"]) == ("passed", "CPU", "failed")
    assert right["totals"] == {"passed": 19, "failed": 0, "refused": 1, "not_run": 0}
    assert 0 < right["bound_used"]["bfloat16 output"] < 1
    assert sum(failure["count"] for failure in wrong["failures"]) == wrong["totals"]["failed"]
    assert wrong["failures"][0]["diagnosis"] == "a window one key too wide"


def test_junit_has_a_suite_for_each_backend(report):
    right, wrong = ElementTree.fromstring(report.junit())
    assert (right.get("name"), right.get("failures")) == ("Plain", "0")
    assert {"bound", "repeat", "refusal"} <= {test.get("name") for test in right.iter("testcase")}
    assert int(wrong.get("failures")) == len(wrong.findall("testcase[failure]")) > 0
    assert "reproduce(backend, case" in wrong.find("testcase/failure[@type]").text


def test_text_has_the_failure_the_table_and_the_verdict(report):
    lines = str(report).splitlines()
    assert "It matches a window one key too wide." in lines
    assert ["Plain", "CPU", "passed", "19", "0", "1", "0"] in [line.split()[:7] for line in lines]
    assert lines[-1].startswith("FAILED")


def test_only_a_backend_that_passed_is_verified(report, tmp_path):
    (path := tmp_path / "report.json").write_text(report.json())
    assert [each.backend for each in records.read(path)] == ["Plain"]


@pytest.mark.parametrize(("text", "cause"), [("[]", "not a conformance report"), ('{"format": 99}', "format 99")])
def test_an_unreadable_report_verifies_nothing(text, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLIB_CACHE_DIR", str(tmp_path))
    shipped = records.verifications()
    records.saved_folder().mkdir()
    (records.saved_folder() / "bad.json").write_text(text)
    with pytest.warns(UserWarning, match=cause):
        assert records.verifications() == shipped


def test_a_coloured_error_leaves_junit_well_formed():
    class Raises(Plain):
        def batch(self, *arguments):
            raise RuntimeError("\x1b[31mptxas <fatal>")

    failure = ElementTree.fromstring(check(Raises.backend(), cases=1).junit()).find("*/testcase/failure")
    assert failure.get("type") == "RuntimeError"
    assert "ptxas <fatal>" in failure.get("message")


class CapCompiledOut(Plain):
    def cap(self, scores, o):
        if o.soft_cap:
            raise BackendUnavailableError("this build has no soft-cap")
        return scores


@pytest.mark.parametrize("shapes", [None, 2])
def test_a_kernel_that_is_compiled_out_is_not_run(shapes):
    report = check(CapCompiledOut.backend(), cases=90, max_len=20, shapes=shapes, seed=1)
    (run,) = report.runs
    assert report.passed, str(report)
    assert run.not_run == {"this build has no soft-cap": run.total("not_run")}
    assert run.checked["soft_cap"] == {False}


def test_a_declined_graph_bucket_is_not_run():
    class Declines(Planned):
        def prepare(self, plan):
            if plan.graph:
                raise UnsupportedError("not this bucket")

    (run,) = check(Declines.backend(), **SHORT).runs
    assert (run.status, list(run.not_run), list(run.counts["graph"])) == ("passed", ["not this bucket"], ["not_run"])


def test_refusing_a_declared_case_fails():
    class Refuses(Plain):
        def read(self, cache, pages, length):
            raise UnsupportedError("no pages after all")

    assert check(Refuses.backend(), **SHORT).failures[0].symptom == "refused a declared case"


def test_a_run_that_checked_nothing_fails():
    report = check(Plain.backend(torch.float32), cases=5, only={"dtype": torch.float16})
    assert (report.passed, report.failures, report.runs[0].status) == (False, [], "not run")
    assert "declares nothing on CPU that the narrowing leaves" in str(report)
    assert ElementTree.fromstring(report.junit()).find("*/testcase/failure") is not None


@pytest.mark.parametrize(
    ("backend", "options", "cause"),
    [
        (len, {}, "attnlib.wrap"),
        ("math:pi", {}, "not a Backend"),
        ("torch", {"budget": -1}, "budget"),
        ("torch", {"seed": "0"}, "seed"),
        ("torch", {"bugdet": 1}, "bugdet"),
        ("torch", {"only": {"heads": 2}}, "heads"),
        ("torch", {"only": ["decode"]}, "only"),
    ],
)
def test_bad_arguments_name_their_cause(backend, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        check(backend, **options)
