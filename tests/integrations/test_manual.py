import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def test_the_sample_runs():
    [sample] = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        exec(compile(sample, PAGE.name, "exec"), names)
    assert names["tokens"].shape == (2, 10)
