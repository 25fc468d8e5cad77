"""The examples of docs/conformance.md, run as another project would: the pytest plug-in among them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.forks

MANUAL = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL, re.DOTALL))
WRONG = """
import attnlib
from mine import prefill

def test_scale_ignored(conformance):
    wrong = lambda *tensors, causal, scale: prefill(*tensors, causal, 1.0)
    conformance(attnlib.wrap("wrong", prefill=wrong, device="cpu", head_dim=32), cases=1)
"""


def test_a_function_becomes_a_report_in_under_15_lines():
    assert len((EXAMPLES["mine.py"] + EXAMPLES["report.py"]).splitlines()) < 15


def test_the_plugin_passes_a_right_kernel_and_fails_a_wrong_one(tmp_path):
    for name, text in (EXAMPLES | {"test_wrong.py": WRONG}).items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-rA", "--conformance-cases", "20", "--conformance-seed", "3"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output, output
    assert re.search(r"mine +CPU +passed +19 +0 +1 ", output)
    assert "It matches scores that are not scaled." in output
