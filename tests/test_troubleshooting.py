"""Each message that docs/troubleshooting.md quotes is raised here, or else stands in a string of the source."""

import ast
import re
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import torch

import attnlib
from attnlib import AttnlibError, Batch, KVCache, Spec
from attnlib.cli.bench import show_report
from attnlib.cli.serve import serve
from tests.core.machine import UNDEFINED_SYMBOL, Machine

pytestmark = pytest.mark.forks

ROOT = Path(__file__).parents[1]
FIRST_CELLS = re.findall(r"^\| (`.+?) \|", (ROOT / "docs" / "troubleshooting.md").read_text("utf-8"), re.MULTILINE)
MESSAGES = re.findall(r"`(.+?)`", " ".join(FIRST_CELLS))

SPEC = Spec(2, 8, device="cpu")
X = torch.zeros(2, 2, 8)


def build(**limits):
    return attnlib.get_backend("torch").build(SPEC, **limits)


def load_a_library_built_for_another_torch():
    with closing(Machine(Path.cwd(), pytest.MonkeyPatch())) as machine:
        machine.install("flash_attn", UNDEFINED_SYMBOL)
        attnlib.get_backend("fa2")


def serve_without_fastapi():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fastapi", None)
        serve("any")


def html_without_matplotlib():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        show_report(["H100"], output=[Path("report.html")])


MISTAKES = {
    "needs the benchmarks extra": html_without_matplotlib,
    "needs the server extra": serve_without_fastapi,
    "undefined symbol": load_a_library_built_for_another_torch,
    "is not in this machine, or this torch cannot use it": lambda: KVCache.allocate(Spec(2, 8, device="cuda:99"), 1),
    "no backend can run": lambda: attnlib.select(device="cuda:99"),
    "the forced backend … cannot run": lambda: attnlib.select(gpu="T4", backend="fa3"),
    "unknown backend": lambda: attnlib.get_backend("fa9"),
    "is not supported (only …)": lambda: attnlib.select(gpu="H100", backend="flashinfer", head_dim=80),
    "is not supported together with": lambda: attnlib.select(
        gpu="H100", backend="flashinfer", causal=False, sliding_window=True
    ),
    "allow_fp8_query=True admits this kernel": lambda: attnlib.select(gpu="H100", backend="fa3", fp8_kv=True),
    "requires gradients, and attnlib has no backward pass": lambda: build().run(X.clone().requires_grad_(), k=X, v=X),
    "q must have shape": lambda: build().run(X[None], k=X, v=X),
    "soft_cap must be a positive, finite number": lambda: Spec(2, 8, soft_cap=True),
    "run needs a plan": lambda: build().run(X, k=X, v=X),
    "but this Attention was built with": lambda: build(max_tokens=1).plan(Batch([2])),
    "but its row of page_table covers": lambda: build().plan(Batch([1], [17], [[0]])),
    "the cache's … is …, but the spec's is": lambda: build().run(X, KVCache(*torch.zeros(2, 1, 2, 16, 8))),
    "slots holds … twice": lambda: KVCache.allocate(SPEC, 1).write(X, X, [0, 0]),
    "has graph_support=…: it takes": lambda: build().plan(Batch([2, 1]), graph=(2, 3, 2)),
    "but its graph bucket has": lambda: build().plan(Batch([1, 1]), graph=(1, 1, 1)),
}


def strings(node):
    """Docstrings are left out, and each field of an f-string becomes an ellipsis."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


@cache
def source_strings():
    folders = "attnlib", "backends", "benchmarks", "conformance", "reference_engine"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return "\n".join(text for path in paths for text in strings(ast.parse(path.read_bytes())))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_the_quoted_message(message, tmp_path, monkeypatch):
    assert message in MESSAGES
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AttnlibError, match=".+".join(map(re.escape, message.split("…")))):
        MISTAKES[message]()


def test_every_other_message_is_in_the_source():
    others = [message for message in MESSAGES if message not in MISTAKES]
    assert others
    assert [message for message in others if message not in source_strings()] == []
