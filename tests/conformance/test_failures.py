"""Failures are shrunk, and their scripts run on their own."""

import subprocess
import sys

import pytest
import torch

from attnlib.conformance import Case, check, reproduce
from tests.conformance.faults import LastKeyOfFullTileDropped, WindowTooWide

pytestmark = pytest.mark.forks

TOP_LEFT = """
import attnlib, torch

def prefill(q, k, v, query_lens, kv_lens, causal, scale):
    parts = zip(*(x.transpose(0, 1).split(n, 1) for x, n in ((q, query_lens), (k, kv_lens), (v, kv_lens))))
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(*part, is_causal=causal, scale=scale) for part in parts], 1).transpose(0, 1)

def make():
    return attnlib.wrap("top left", prefill=prefill, device="cpu", head_dim=range(8, 33, 8), group_size=1, causal=True)
"""
AT_TOP_LEVEL = """
mine = make()
report = attnlib.conformance.check(mine, cases=1)
print(report.failures[0].script)
assert report.passed
"""
UNDER_A_GUARD = """
if __name__ == "__main__":
    mine = make()
    print(attnlib.conformance.check(mine, cases=1).failures[0].script)
"""


def test_a_failure_shrinks_to_what_it_needs():
    (failure,) = check(WindowTooWide.backend(torch.bfloat16), cases=20, max_failures=1).failures
    plainest = {"phase": "prefill", "dtype": "bfloat16", "head_dim": 8, "lengths": ((1, 2),), "sliding_window": 1}
    assert failure.case == Case(**plainest, seed=failure.original.seed)
    assert len(failure.original.lengths) > 1


def test_shrinking_finds_the_length_at_which_a_fault_begins():
    backend = LastKeyOfFullTileDropped.backend(torch.float32)
    (failure,) = check(backend, cases=40, max_failures=1).failures
    assert failure.case.lengths == ((1, 128),)
    with pytest.raises(AssertionError, match="1 queries, 128 keys"):
        reproduce(backend, eval(repr(failure.case)))


def test_one_fault_is_reported_once():
    report = check(WindowTooWide.backend(torch.float32), cases=30, max_len=100)
    assert sum(failure.diagnosis == WindowTooWide.named for failure in report.failures) <= 2
    assert report.runs[0].total("failed") > 2 * len(report.failures)


@pytest.mark.parametrize("ending", [AT_TOP_LEVEL, UNDER_A_GUARD], ids=["top level", "under a guard"])
def test_the_script_reproduces_the_failure_from_another_folder(ending, tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "kernel.py").write_text(TOP_LEFT + ending)
    first = subprocess.run([sys.executable, "kernel.py"], cwd=folder, capture_output=True, text=True)
    (tmp_path / "again.py").write_text(first.stdout)
    again = subprocess.run([sys.executable, "again.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "Violation: the output at sequence 0 (1 queries, 2 keys)" in again.stderr, first.stderr + again.stderr
    assert not again.stdout, "the file's own check should not run again"
