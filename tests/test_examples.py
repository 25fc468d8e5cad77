"""The examples run. Each checks its own results."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.installing import install, run

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def script(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_paged_decode_loop(monkeypatch, capsys):
    names = script("paged_decode.py", monkeypatch)
    assert "matches the reference" in capsys.readouterr().out
    assert sorted(names["free_pages"]) == list(range(names["PAGES"]))


def test_the_compiled_layer(monkeypatch, capsys):
    script("compiled_layer.py", monkeypatch, "aot_eager")  # it traces as Inductor does, without a C++ compiler
    assert "one graph ran 3 plans" in capsys.readouterr().out


def test_the_two_forms_of_an_mla_layer(monkeypatch, capsys):
    script("mla_layer.py", monkeypatch)
    assert "agree" in capsys.readouterr().out


def test_the_third_party_backend_installs_and_passes_its_own_tests(tmp_path):
    project = shutil.copytree(ROOT / "examples" / "third_party_backend", tmp_path / "project")
    site = install(project, tmp_path / "site")
    result = run(["-m", "pytest", project / "tests", "--conformance-cases=30"], [site, ROOT], cwd=tmp_path)
    assert (result.returncode, re.findall(r"\d+ passed", result.stdout)) == (0, ["2 passed"]), result.stdout
