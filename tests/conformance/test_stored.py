"""A report that attnlib 0.1.0 wrote, of a right, a wrong and an absent backend. Never write the sample again."""

import json
import shutil
from pathlib import Path

import pytest

from attnlib.conformance import Case, check, records, reproduce
from tests.conformance.faults import WindowTooWide

SAMPLE = Path(__file__).with_name("samples") / "format-1.json"
STORED = json.loads(SAMPLE.read_bytes())
PASSED, FAILED, NOT_RUN = STORED["runs"]


def test_it_verifies_all_that_it_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLIB_CACHE_DIR", str(tmp_path))
    records.saved_folder().mkdir()
    shutil.copy(SAMPLE, records.saved_folder())
    checked = {name: set(values) for name, values in PASSED["checked"].items()}
    assert records.read(SAMPLE) == [records.Verification("torch", None, None, "CPU", PASSED["arch"], checked)]
    assert records.verifications()[-1:] == records.read(SAMPLE)


@pytest.mark.parametrize("field", ["case", "original"])
def test_its_cases_still_reproduce_the_failure(field):
    case = eval(FAILED["failures"][0][field])
    assert isinstance(case, Case)
    with pytest.raises(AssertionError, match="the output"):
        reproduce(WindowTooWide.backend(), case)


def test_its_settings_find_the_same_failure_and_write_the_same_fields():
    again = json.loads(check(WindowTooWide.backend(), **STORED["settings"]).json())
    (run,) = again["runs"]
    assert again.keys() >= STORED.keys()
    assert run.keys() >= FAILED.keys()
    assert run["counts"] == FAILED["counts"]
    for old, new in zip(FAILED["failures"], run["failures"], strict=True):
        assert new.keys() >= old.keys()
        assert (eval(new["original"]), eval(new["case"])) == (eval(old["original"]), eval(old["case"]))
        assert new["diagnosis"] == old["diagnosis"]
