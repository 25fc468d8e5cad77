"""The README and every page of docs/: their samples run, and their links resolve.

A page's Python samples form one program. A sample whose first line is `# name.py` is also saved as that file. One whose
first line is `# Needs ...`, such as `# Needs a GPU.`, is only compiled, but `# Needs a running server.` gets one.
A console sample must print what it shows, on the real model. Shell samples install packages or time a GPU, so only
their syntax and names are checked.
"""

import re
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import commands
from tests.compat.absent import without_flash_attn
from tests.reference_engine.server.servers import serving

pytestmark = pytest.mark.forks

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")),
]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
NEEDS, NEEDS_SERVER = "# Needs ", "# Needs a running server"
ADDRESS = re.compile(r"http://(127\.0\.0\.1|localhost):\d+")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def samples(page, *languages):
    found = FENCE.findall(read(page))
    return [re.sub(f"(?m)^{indent}", "", code) for indent, language, code in found if language in languages]


def runnable(page, language):
    return [code for code in samples(page, language) if code.startswith(NEEDS_SERVER) or not code.startswith(NEEDS)]


def pages_that_run(language):
    for page in PAGES:
        if program := "".join(runnable(page, language)):
            downloads = re.search(rf"{MODEL}|LLM\(|from_pretrained\(", program)
            yield pytest.param(page, marks=[pytest.mark.hub] if downloads else [])


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """The manual's model with its own tokenizer and template, but tiny and random, for speed."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 36, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    config = AutoConfig.from_pretrained(MODEL, **sizes, max_position_embeddings=256)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder.as_posix()


@pytest.fixture(scope="module")
def server_url(small_model, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), small_model, "--api-key", "none", "--num-pages", 64) as server:
        yield server.url


@pytest.mark.parametrize("page", list(pages_that_run("python")))
def test_the_python_samples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    names = {"__name__": "__main__"}
    with torch.random.fork_rng(devices=[]), without_flash_attn():
        torch.manual_seed(0)
        for number, code in enumerate(runnable(page, "python"), 1):
            if code.startswith(NEEDS_SERVER):
                code = ADDRESS.sub(request.getfixturevalue("server_url"), code)
            else:
                assert not ADDRESS.search(code), f"begin sample {number} of {page} with `{NEEDS_SERVER}.`"
            if file := re.match(r"# (\w+)\.py\n", code):
                (tmp_path / f"{file[1]}.py").write_text(code, encoding="utf-8")
                request.addfinalizer(lambda module=file[1]: sys.modules.pop(module, None))
            if MODEL in code:
                code = code.replace(MODEL, request.getfixturevalue("small_model"))
            code = re.sub(r"\bbudget=\d+", "budget=1", code)  # seconds
            exec(compile(code, f"{page}, sample {number}", "exec"), names)


@pytest.mark.parametrize("page", list(pages_that_run("console")))
def test_the_console_samples_print_what_they_show(page):
    for line, shown in re.findall(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", "".join(runnable(page, "console")), re.MULTILINE):
        program, *arguments = shlex.split(line.removesuffix("2>/dev/null"))
        assert (program, *commands.run(*arguments)[:2]) == ("attnlib", 0, shown)


@pytest.mark.parametrize("page", [page for page in PAGES if FENCE.search(read(page))])
def test_every_sample_parses(page):
    known = {"python", "console", "sh", "toml", "dockerfile", "json", "text", "mermaid", ""}
    assert {language for _, language, _ in FENCE.findall(read(page))} <= known  # `py` or `bash` would go unchecked
    for code in samples(page, "python"):
        compile(code, page, "exec")
    for code in samples(page, "toml"):
        assert tomllib.loads(code)
    subprocess.run(["bash", "-n"], input="".join(samples(page, "sh")), text=True, check=True)


def test_the_shell_samples_name_real_commands_options_and_files():
    shell = "".join(code for page in PAGES for code in samples(page, "sh", "console", "dockerfile")).replace("\\\n", "")
    lines = set(re.findall(r"(?:^|[ /])attnlib ([a-z][^\n#&|>]*)", re.sub(r"(?m)(^| )# .*", "", shell), re.MULTILINE))
    modules = re.findall(r"python -m ((?:attnlib|tests)[\w.]*)", shell)
    paths = re.findall(r"(?<= )(?:tests|examples)/[\w/.-]+", shell)
    assert all([lines, modules, paths])
    # An unknown command or option is refused before --help is looked at.
    assert [line for line in lines if commands.run(*shlex.split(line), "--help").status] == []
    assert [module for module in modules if not find_spec(module)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", read(page)), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = (ROOT / page).parent / name if name else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_resolves():
    prose = {page: re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page))) for page in PAGES}
    links = [(page, link) for page, text in prose.items() for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", text)]
    assert links
    assert [each for each in links if not resolves(*each)] == []


@pytest.mark.parametrize("link", ["absent.md", "#absent", "installing.md#absent", "conformance.md#minepy"])
def test_a_broken_link_is_noticed(link):
    assert not resolves("docs/choosing.md", link)
