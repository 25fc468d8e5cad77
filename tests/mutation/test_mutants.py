"""The mutation run tells a wrong kernel from a right one, and the manual gives its recorded result."""

import ast
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.mutation import mutants, run

ROOT = Path(__file__).parents[2]
PROGRAM = """
from attnlib.conformance.case import Case
from tests.mutation import mutants, run

run.prepare()
mutant = next(each for each in mutants.every_mutant() if each.old == "dims < v_dim" and each.new.endswith("True"))
case = Case(phase="prefill", dtype="float32", head_dim=8, heads=2, lengths=((3, 5),), check="out")
print(*(run.outcome(mutant._replace(new=new), [(1, case)]) for new in ("dims < v_dim", "dims < v_dim - 1")), sep=",")
"""


def test_a_mutant_changes_its_file_in_one_statement():
    for mutant in mutants.sample(25, seed=1):
        right = ast.unparse(ast.parse(mutants.source_of(mutant.file))).splitlines()
        wrong = mutants.rewritten(mutant.file, {mutant.place: lambda _, new=mutant.new: new}).splitlines()
        assert sum(a != b for a, b in zip(right, wrong, strict=True)) == 1, mutant.name


@pytest.mark.forks
def test_the_right_kernel_survives_and_a_wrong_one_does_not():
    pytest.importorskip("triton")
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout == "survived,wrong result\n"


def test_the_manual_counts_the_recorded_mutants_and_each_survivor_has_a_reason():
    results = json.loads(run.RESULTS.read_text()).values()
    assert all(each["why"] for each in results if each["outcome"] == "survived")
    counts = Counter(each.get("kind", "caught") for each in results)
    assert counts.total() == run.MUTANTS
    page = (ROOT / "docs" / "conformance.md").read_text(encoding="utf-8")
    assert all(f"| {kind} | {count} |" in page for kind, count in counts.items())
