"""The install page keeps up with the package."""

import re
import tomllib
from pathlib import Path

import attnlib
from attnlib import registry

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "installing.md").read_text(encoding="utf-8")


def test_the_install_page_lists_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    first_cells = re.findall(r"^\| (.+?) \|", PAGE.partition("\n## ")[0], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == set(project["optional-dependencies"])


def test_the_install_page_lists_every_librarys_minimum_version():
    backends = [registry.declared(name) for name in attnlib.backend_names()]
    rows = [
        f"| `{b.name}` | `{each.build}` | `{each.module}` | {each.minimum} |" for b in backends for each in b.libraries
    ]
    assert rows
    assert [row for row in rows if row not in PAGE] == []
