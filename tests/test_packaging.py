"""What reaches a user's site-packages."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.installing import environment_with, install, run

ROOT = Path(__file__).parents[1]
LINKED = ["backends", "benchmarks", "conformance", "reference_engine"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A copy of the checkout, with an sdist and the wheel that is built from it, which must therefore be complete."""
    tree = tmp_path_factory.mktemp("tree")
    for folder in ["attnlib", "tests", "docs", *LINKED]:
        shutil.copytree(ROOT / folder, tree / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":  # in a worktree it is a file, which would tie the copy to the real repository
            shutil.copy(file, tree)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tree, check=True)
    return tree


@pytest.fixture(scope="module")
def wheel(tree):
    with zipfile.ZipFile(*tree.glob("dist/*.whl")) as archive:
        return set(archive.namelist())


@pytest.fixture(scope="module")
def site(tree, tmp_path_factory):
    return install(*tree.glob("dist/*.whl"), tmp_path_factory.mktemp("site"))


def test_the_wheel_holds_only_attnlib(wheel):
    package, metadata = sorted({name.split("/")[0] for name in wheel})
    assert package == "attnlib"
    assert metadata.endswith(".dist-info")
    assert {"attnlib/py.typed", f"{metadata}/licenses/LICENSE", f"{metadata}/entry_points.txt"} <= wheel


@pytest.mark.parametrize("folder", ["attnlib/cli", "attnlib/integrations", *LINKED])
def test_the_wheel_holds_every_module_and_data_file(wheel, folder):
    files = [path for pattern in ("*.py", "*.json") for path in (ROOT / folder).rglob(pattern)]
    assert files
    assert {"attnlib/" + path.relative_to(ROOT).as_posix().removeprefix("attnlib/") for path in files} <= wheel


def expanded(requirements):
    """Following attnlib's references to its own extras."""
    for requirement in map(Requirement, requirements):
        if requirement.name != "attnlib":
            yield requirement
        else:
            for extra in requirement.extras:
                yield from expanded(PROJECT["optional-dependencies"][extra])


def packages(requirements):
    return [each.name.lower() for each in expanded(requirements)]


# The newest versions that vLLM allows, from each release's metadata, where it caps a package that we need too.
VLLM_CAPS = {
    "0.26.0": {"torch": "2.11.0", "llguidance": "1.7.6", "fastapi": "0.136.3"},
    "0.31.0": {"torch": "2.13.0", "llguidance": "1.7.6", "fastapi": "0.136.3", "transformers": "5.17.0"},
    "0.34.0": {"torch": "2.14.0", "llguidance": "1.7.6", "transformers": "5.22.2", "flashinfer-python": "0.7.3"},
    "0.35.0": {"torch": "2.14.0", "llguidance": "1.7.6", "transformers": "5.25.1", "flashinfer-python": "0.7.6.post1"},
}


@pytest.mark.parametrize("release", VLLM_CAPS)
def test_the_extras_fit_under_vllms_caps(release):
    wanted = list(expanded([*PROJECT["dependencies"], "attnlib[all,fa3,flashinfer]"]))
    for name, version in {"vllm": release, **VLLM_CAPS[release]}.items():
        assert {version in each.specifier for each in wanted if each.name == name} == {True}, name


@pytest.mark.parametrize("name", ["fa2", "fa3", "fa4", "flashinfer", "xformers", "triton"])
def test_an_extra_has_the_floor_that_its_backend_checks(name):
    [requirement] = expanded([f"attnlib[{name}]"])
    [bound] = requirement.specifier
    libraries = import_module(f"attnlib.backends.{name}").BACKEND.libraries
    assert (requirement.name, bound.version) in {(canonicalize_name(e.distribution), e.minimum) for e in libraries}


def test_all_pulls_in_no_kernel_library_but_triton():
    everything = set(packages([*PROJECT["dependencies"], "attnlib[all]"]))
    assert {"torch", "triton", "transformers", "hypothesis", "fastapi", "matplotlib"} <= everything
    assert not everything & set(packages(["attnlib[fa2,fa3,fa4,flashinfer,xformers]"]))
    assert not [name for name in everything if name.startswith(("flash", "xformers", "vllm", "mslk"))]


def test_torch_is_the_only_heavy_requirement():
    assert set(packages(PROJECT["dependencies"])) & set(packages(["attnlib[all]"])) <= {"torch"}


def installed_files(site):
    """The package, the command and the entry points. The rest records where pip found them."""
    paths = [*(site / "attnlib").rglob("*"), site / "bin" / "attnlib", *site.glob("*.dist-info/entry_points.txt")]
    return {path.relative_to(site): path.read_bytes() for path in paths if path.is_file()}


def test_an_sdist_installs_what_the_wheel_does(tree, site, tmp_path):
    assert installed_files(install(*tree.glob("dist/*.tar.gz"), tmp_path)) == installed_files(site)


def test_a_git_url_installs_what_the_wheel_does(tree, site, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:  # a hook's, which name the real repository
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for command in ("init", "add --all", "-c user.name=test -c user.email=test@example.com commit --message=test"):
        subprocess.run(["git", *command.split()], cwd=tree, check=True)
    assert installed_files(install(f"git+{tree.as_uri()}", tmp_path)) == installed_files(site)


def test_the_installed_command_generates_with_the_engine_extra_alone(site, tmp_path):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    from tests.reference_engine import models

    folder = models.save(tmp_path / "model", "llama")
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(models.VOCAB)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    python = environment_with([*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["engine"]], tmp_path / "env")
    options = ["--max-tokens=3", "--dtype=float32", "--json"]
    result = run([site / "bin" / "attnlib", "generate", folder, "w7", *options], [site], tmp_path, python)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["token_ids"] == models.greedy_tokens(models.judge(folder), [7], 3)


BARE = """
import contextlib, importlib.metadata, importlib.util, io, json, sys
import torch, attnlib, attnlib.cli, attnlib.integrations.transformers

def outcome(*arguments):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            attnlib.cli.main()
        except SystemExit as stop:
            return stop.code, err.getvalue()

v = torch.arange(3.0)[:, None, None].expand(3, 1, 80)
backend = attnlib.select(head_dim=80, soft_cap=True, device="cpu")
[plugin] = importlib.metadata.entry_points(group="vllm.general_plugins")
facts = {
    "file": attnlib.__file__,
    "extras": [name for name in ("transformers", "hypothesis", "matplotlib", "vllm") if importlib.util.find_spec(name)],
    "prefill": backend.prefill(0 * v, v, v, [3], soft_cap=30.0)[:, 0, 0].tolist(),
    "plugin": plugin.load().__module__,
    **{command: outcome(*command.split()) for command in json.loads(sys.argv[1])},
}
try:
    attnlib.integrations.transformers.register()
except attnlib.AttnlibError as error:
    facts["register"] = str(error)
print(json.dumps(facts))
"""
NEEDS = {
    "select --head-dim 80": None,
    "matrix": None,
    "generate model text": "engine",
    "conformance --backend torch": "conformance",
    "bench --output report.html": "benchmarks",
}


@pytest.fixture(scope="module")
def bare(site, tmp_path_factory):
    """What a Python with attnlib and its requirements, but no extra, has to say."""
    folder = tmp_path_factory.mktemp("bare")
    result = run(["-c", BARE, json.dumps([*NEEDS])], [site], folder, environment_with(PROJECT["dependencies"], folder))
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    assert Path(facts["file"]).is_relative_to(site)
    assert not facts["extras"]
    return facts


def test_with_no_extras_select_and_prefill_work(bare):
    assert bare["prefill"] == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize(("command", "extra"), NEEDS.items())
def test_with_no_extras_a_command_runs_or_names_the_one_that_it_needs(bare, command, extra):
    status, message = bare[command]
    assert bool(status) == bool(extra), message
    assert extra is None or f"attnlib[{extra}]" in message


def test_with_no_extras_the_integrations_import(bare):
    assert bare["plugin"] == "attnlib.integrations.vllm"
    assert "attnlib[engine]" in bare["register"]
