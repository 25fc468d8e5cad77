"""The manual stays true. The samples on a page form one program, which checks its own results."""

import re
from pathlib import Path

import pytest
import torch

import attnlib
from attnlib import registry

ROOT = Path(__file__).parents[2]
PROGRAMS = ["README.md", *(f"docs/{name}.md" for name in ("interface", "meanings", "choosing", "writing-a-backend"))]


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_samples_run(page):
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert samples
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for number, sample in enumerate(samples, 1):
            exec(compile(sample, f"{page}, sample {number}", "exec"), names)


def test_the_install_page_lists_every_librarys_minimum_version():
    page = (ROOT / "docs" / "installing.md").read_text(encoding="utf-8")
    backends = [registry.declared(name) for name in attnlib.backend_names()]
    rows = [
        f"| `{b.name}` | `{each.build}` | `{each.module}` | {each.minimum} |" for b in backends for each in b.libraries
    ]
    assert rows
    assert [row for row in rows if row not in page] == []
