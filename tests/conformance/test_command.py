"""`attnlib conformance`, with real child processes."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from attnlib.conformance import records
from tests import commands
from tests.processes import assert_ended

pytestmark = pytest.mark.forks

ROOT = Path(__file__).parents[2]


def test_a_crash_is_a_finding_and_other_backends_finish(tmp_path):
    backends = ["--backend", "tests.conformance.hazards:READS_NULL", "--backend", "torch"]
    options = ["--device", "cpu", "--phase", "decode", "--cases", "6", "--json", "-", "--junit", tmp_path / "out.xml"]
    command = [sys.executable, "-m", "attnlib", "conformance", *backends, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr

    crashed, other = json.loads(done.stdout)["runs"]
    assert (other["backend"], other["status"]) == ("torch", "passed")
    (failure,) = crashed["failures"]
    assert failure["symptom"] == "crash"
    assert "on SIGSEGV, after printing: " in failure["message"]
    assert "a kernel's own chatter" in done.stderr
    assert crashed["totals"] == {"passed": 5, "failed": 1, "refused": 0, "not_run": 0}
    assert len(crashed["seeds"]) == 2, "a new process should run the cases that are left"
    assert ElementTree.parse(tmp_path / "out.xml").find("*/testcase/failure").get("type") == "crash"
    again = subprocess.run([sys.executable, "-c", failure["script"]], cwd=ROOT, capture_output=True)
    assert again.returncode == -signal.SIGSEGV


def test_a_hang_is_a_finding():
    result = commands.run("conformance", "--backend", "tests.conformance.hazards:HANGS", "--cases", 1, "--timeout", 0.5)
    assert result.status == 1
    assert "Hangs: hang: no answer within 0.5 seconds" in result.out
    assert "case = Case(" in result.out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_hung_backend_ends_with_the_command(number):
    command = [sys.executable, "-m", "attnlib", "conformance", "--backend", "tests.conformance.hazards:HANGS"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as parent:
        assert any("hanging" in line for line in parent.stderr)
        children = [each.pid for each in psutil.Process(parent.pid).children(recursive=True)]
        parent.send_signal(number)
        assert_ended([parent.pid, *children])
    assert children


def test_a_saved_report_verifies_what_it_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLIB_CACHE_DIR", str(tmp_path))
    options = "--cases", 4, "--shards", 2, "--seed", 7, "--device", "cpu", "--dtype", "bf16", "--head-dim", "16,24"
    result = commands.run("conformance", "--backend", "torch", "--save", "--feature", "latent,top-k", *options)
    assert result.status == 0, result
    (path,) = records.saved_folder().glob("*.json")
    (run,) = json.loads(path.read_text())["runs"]
    assert (run["seeds"], run["totals"]["passed"]) == ([7, 8], 8)
    (verified,) = records.read(path)
    assert (verified.backend, verified.gpu) == ("torch", "CPU")
    assert (verified.checked["dtype"], verified.checked["head_dim"]) == ({"bfloat16"}, {16, 24})
    assert verified.checked["latent"] == verified.checked["top_k"] == {True}
    assert verified in records.verifications()


def test_a_backend_that_cannot_load_fails_the_run(tmp_path):
    result = commands.run("conformance", "--backend", f"{tmp_path}/absent.py:mine")
    assert result.status == 1
    assert "not run: cannot load" in result.out
    assert "No such file" in result.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--backend", "fa9"], "unknown backend 'fa9'"),
        (["--budget", 0], "budget"),
        (["--cases", -1], "cases"),
        (["--jobs", 0], "jobs"),
        (["--timeout", -1], "timeout"),
        (["--dtype", "int8"], "dtype"),
        (["--head-dim", "wide"], "head_dim"),
        (["--feature", "mla"], "latent"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--json", ROOT], "cannot write a report"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, cause):
    status, out, err = commands.run("conformance", *arguments)
    assert (status, out) == (1, "")
    assert err.startswith("attnlib: ")
    assert cause in err
