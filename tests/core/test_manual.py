"""The samples on each of these pages form one program, which checks its own results."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md", "docs/meanings.md"])
def test_the_samples_run(page):
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert samples
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for number, sample in enumerate(samples, 1):
            exec(compile(sample, f"{page}, sample {number}", "exec"), names)
