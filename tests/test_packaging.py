"""What reaches a user's site-packages."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LINKED = ["backends", "benchmarks", "conformance", "reference_engine"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The names in a wheel that is built by way of an sdist, which must therefore be complete too."""
    tree = tmp_path_factory.mktemp("tree")
    for folder in ["attnlib", "tests", "docs", *LINKED]:
        shutil.copytree(ROOT / folder, tree / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, tree)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tree, check=True)
    (built,) = tree.glob("dist/*.whl")
    with zipfile.ZipFile(built) as archive:
        return set(archive.namelist())


def test_the_wheel_holds_only_attnlib(wheel):
    package, metadata = sorted({name.split("/")[0] for name in wheel})
    assert package == "attnlib"
    assert metadata.endswith(".dist-info")
    assert {"attnlib/py.typed", f"{metadata}/licenses/LICENSE", f"{metadata}/entry_points.txt"} <= wheel


@pytest.mark.parametrize("folder", ["attnlib/cli", *LINKED])
def test_the_wheel_holds_every_module_and_data_file(wheel, folder):
    files = [path for pattern in ("*.py", "*.json") for path in (ROOT / folder).rglob(pattern)]
    assert files
    assert {"attnlib/" + path.relative_to(ROOT).as_posix().removeprefix("attnlib/") for path in files} <= wheel


def packages(requirements):
    """The distributions that these name, following attnlib's references to its own extras."""
    for requirement in map(Requirement, requirements):
        if requirement.name != "attnlib":
            yield requirement.name.lower()
        else:
            for extra in requirement.extras:
                yield from packages(PROJECT["optional-dependencies"][extra])


def test_all_pulls_in_no_kernel_library_but_triton():
    everything = set(packages([*PROJECT["dependencies"], "attnlib[all]"]))
    assert {"torch", "triton", "transformers", "hypothesis", "fastapi", "matplotlib"} <= everything
    assert not everything & set(packages(["attnlib[fa2,fa3,flashinfer,xformers]"]))
    assert not [name for name in everything if name.startswith(("flash", "xformers", "vllm", "mslk"))]


def test_torch_is_the_only_heavy_requirement():
    assert set(packages(PROJECT["dependencies"])) & set(packages(["attnlib[all]"])) <= {"torch"}
