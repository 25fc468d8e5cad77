"""What only a fresh interpreter shows: the cost of `import attnlib`, and plug-ins found through entry points."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "extra-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n",
    "extra-1.0.dist-info/entry_points.txt": """
[attnlib.backends]
Mine = extra:BACKEND
broken = extra_broken:BACKEND
stranger = extra:ones
torch = extra:BACKEND
""",
    "extra.py": """
import attnlib

def ones(q, *arguments, **options):
    return q.new_ones(q.shape)

BACKEND = attnlib.wrap("mine", prefill=ones, decode=ones, device="cpu", head_dim=24)
""",
    "extra_broken.py": "raise ImportError('undefined symbol: _ZN3c10')",
    # Importable, so that importing one would be seen.
    **dict.fromkeys(["flash_attn.py", "flash_attn_interface.py", "flashinfer.py", "xformers.py", "vllm.py"], ""),
}

SCRIPT = """
import json, sys
import torch
before = set(sys.modules)
import attnlib
facts = {"imported": sorted(set(sys.modules) - before), "cuda": torch.cuda.is_initialized()}

facts["names"] = attnlib.backend_names()
facts["chosen"] = [attnlib.select(head_dim=dim, device="cpu").name for dim in (24, 32)]
facts["selecting"] = sorted(sys.modules)
facts["explained"] = str(attnlib.explain(head_dim=32, device="cpu"))
x = torch.zeros(2, 1, 24)
facts["sum"] = attnlib.get_backend("MINE").prefill(x, x, x, [2]).sum().item()
for name in ("torch", "broken", "stranger"):
    try:
        facts[name] = attnlib.get_backend(name).name
    except attnlib.BackendUnavailableError as error:
        facts[name] = str(error)
facts["conformance"] = attnlib.conformance.__name__
print(json.dumps(facts))
"""

HEAVY = {"flash_attn", "flash_attn_interface", "flashinfer", "xformers", "vllm", "triton", "transformers", "hypothesis"}


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    path = os.pathsep.join([str(site), str(Path(__file__).parents[2]), *sys.path])
    command = [sys.executable, "-c", SCRIPT]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path}, cwd=site)
    return json.loads(output)


def test_importing_loads_nothing_heavy_and_creates_no_cuda_context(facts):
    assert not HEAVY & {name.split(".")[0] for name in facts["imported"]}
    assert not {"attnlib.backends", "attnlib.conformance", "extra", "torch._dynamo"} & set(facts["imported"])
    assert not facts["cuda"]


def test_selecting_for_a_cpu_imports_no_gpu_library(facts):
    assert not HEAVY & set(facts["selecting"])


def test_conformance_loads_on_first_use(facts):
    assert facts["conformance"] == "attnlib.conformance"


def test_a_plug_in_is_chosen_where_it_declares_support_and_runs(facts):
    assert facts["chosen"] == ["mine", "torch"]
    assert facts["sum"] == 48


def test_a_plug_in_cannot_take_a_built_in_name(facts):
    assert facts["torch"] == "torch"
    assert facts["names"].count("torch") == 1


def test_a_broken_plug_in_is_reported_and_harms_no_other(facts):
    assert "undefined symbol: _ZN3c10" in facts["broken"]
    assert "undefined symbol: _ZN3c10" in facts["explained"]
    assert "not a Backend" in facts["stranger"]
