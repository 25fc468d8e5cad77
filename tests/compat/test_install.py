"""`install_flash_attn`: what models then see, and what attnlib itself must not."""

import sys
from contextlib import closing
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, dynamic_module_utils, modeling_flash_attention_utils
from transformers.utils import import_utils

import attnlib
from attnlib.compat import flash_attn as stand_in
from attnlib.compat import install, install_flash_attn
from attnlib.diagnostics import doctor
from attnlib.runtime.support import builds_of
from tests.compat import definition
from tests.compat.absent import without_flash_attn
from tests.compat.calls import assert_close
from tests.core.machine import ABORTS, FLASH_ATTN, SYMBOL, UNDEFINED_SYMBOL, Machine


@pytest.fixture(autouse=True)
def _uninstalled_afterwards():
    with without_flash_attn():
        yield


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "_TRIAL", install._TRIAL.removeprefix("import torch; "))  # for speed
    with closing(Machine(tmp_path, pytest.MonkeyPatch())) as made:
        yield made


def upstream(checkups):
    return next(each for each in checkups if each.library == "flash_attn")


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.float16, marks=pytest.mark.gpu)], ids=str
)
@torch.no_grad()
def test_a_model_that_imports_flash_attn_runs_unchanged(device, dtype):
    sys.modules.pop("tests.compat.flash_model", None)
    with pytest.raises(ImportError, match="flash_attn"):
        import_module("tests.compat.flash_model")
    assert attnlib.compat.install_flash_attn()
    code = import_module("tests.compat.flash_model")
    torch.manual_seed(0)
    model, ids = code.Model().to(device, dtype), torch.randint(50, (2, 9), device=device)

    qkv = model.qkv(model.embedding(ids)).view(2, 9, 3, code.HEADS, code.DIM)
    angles = torch.arange(9, device=device)[:, None] * 10000 ** -torch.arange(0, 1, 2 / code.DIM, device=device)
    q, k = ([definition.rotated(x, angles.cos(), angles.sin(), range(9), False) for x in qkv[:, :, i]] for i in (0, 1))
    out, _ = definition.flash_attn_func(q, k, qkv[:, :, 2], False, window_size=(code.WINDOW - 1, 0))
    want = model.head(out.flatten(2).to(dtype))

    assert_close(model(ids), want, dtype)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), want, dtype)
    mask = torch.arange(9, device=device) < torch.tensor([[9], [5]], device=device)
    assert_close(model(ids, mask)[mask], want[mask], dtype)
    cache = torch.full((2, 16, 2, code.HEADS, code.DIM), torch.nan, dtype=dtype, device=device)
    steps = [model(ids[:, start:end], cache=cache, position=start) for start, end in ((0, 7), (7, 8), (8, 9))]
    assert_close(torch.cat(steps, 1), want, dtype)


def test_the_usual_ways_of_looking_for_it_find_it():
    assert install_flash_attn()
    finders = sys.meta_path[:]
    assert install_flash_attn()
    assert sys.meta_path == finders
    assert import_module("flash_attn") is stand_in
    assert import_module("flash_attn.ops.triton.rotary").apply_rotary is stand_in.layers.rotary.apply_rotary
    assert all(find_spec(name) for name in ("flash_attn", "flash_attn.layers.rotary"))
    assert find_spec("flash_attn.cute") is None
    assert metadata.version("flash_attn") == metadata.version("Flash-Attn") == "2.8.3"
    assert dynamic_module_utils.check_imports(Path(__file__).with_name("flash_model.py")) == []


@torch.no_grad()
def test_transformers_runs_its_flash_attention_on_it(monkeypatch):
    """transformers asks for a GPU, which is all that is faked here."""
    monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    for name in [name for name in vars(modeling_flash_attention_utils) if name.endswith(("_fn", "_implementation"))]:
        monkeypatch.setattr(modeling_flash_attention_utils, name, getattr(modeling_flash_attention_utils, name))
    import_utils.is_flash_attn_2_available.cache_clear()
    assert not import_utils.is_flash_attn_2_available()  # which it remembers
    install_flash_attn()
    assert import_utils.is_flash_attn_2_available()
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=20, num_hidden_layers=1, initializer_range=0.2, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ids, mask = torch.randint(20, (2, 6)), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    want = model(ids, mask).logits
    model.config._attn_implementation = "flash_attention_2"
    torch.testing.assert_close(model(ids, mask).logits[mask.bool()], want[mask.bool()], atol=1e-4, rtol=1e-4)
    assert modeling_flash_attention_utils._flash_varlen_fn is stand_in.flash_attn_varlen_func


def test_an_absent_library_stays_absent_to_attnlib(machine):
    if attnlib.libraries.PathFinder.find_spec("flash_attn"):
        pytest.skip("FlashAttention is installed here")
    assert install_flash_attn()
    checkup = upstream(doctor.examine())
    assert (checkup.state, checkup.version) == ("absent", None)
    with pytest.raises(attnlib.BackendUnavailableError, match="flash_attn is not installed"):
        attnlib.get_backend("fa2")


def test_a_broken_library_stays_broken_to_attnlib(machine, caplog):
    machine.install("flash_attn", {"__init__": UNDEFINED_SYMBOL, "losses": "pure_python = True"}, version="2.7.4")
    assert install_flash_attn()
    assert SYMBOL in caplog.text
    assert metadata.version("flash_attn") == "2.8.3"
    assert import_module("flash_attn.losses").pure_python
    with pytest.raises(attnlib.BackendUnavailableError, match=r"flash_attn 2\.7\.4 is broken: .*undefined symbol"):
        attnlib.get_backend("fa2")


def test_a_probe_that_starts_with_the_stand_in_does_not_take_it_for_the_library(machine):
    machine.install("flash_attn", UNDEFINED_SYMBOL)
    program = "import sys\nif any('attnlib._process' in each for each in sys.orig_argv):\n"
    (machine.site / "sitecustomize.py").write_text(program + "    import attnlib; attnlib.compat.install_flash_attn()")
    checkup = upstream(doctor.examine())
    assert checkup.state == "broken"
    assert "stand-in" in checkup.cause


def test_a_finding_that_the_library_imports_does_not_admit_the_stand_in(machine):
    machine.install("flash_attn", UNDEFINED_SYMBOL)
    install_flash_attn()
    builds = builds_of(attnlib.registry.declared("fa2"))
    builds.findings(builds.presume()).faults["import"] = None
    with pytest.raises(attnlib.BackendUnavailableError, match="stand-in"):
        attnlib.get_backend("fa2")


@pytest.mark.parametrize("source", [f"import os\n{ABORTS}", ""], ids=["it ends the process", "FA4 alone"])
def test_it_replaces_a_library_that_cannot_serve(machine, source):
    machine.install("flash_attn", source)
    assert install_flash_attn()
    assert import_module("flash_attn") is stand_in


def test_a_library_that_loads_is_left_alone(machine):
    machine.install("flash_attn", FLASH_ATTN)
    assert not install_flash_attn()
    assert not install_flash_attn()
    assert Path(import_module("flash_attn").__file__).is_relative_to(machine.site)


def test_xformers_does_not_find_the_stand_in(machine):
    machine.install(
        "xformers", {"__init__": "", "ops": "import importlib.util as u; found = u.find_spec('flash_attn')"}
    )
    install_flash_attn()
    assert import_module("xformers.ops").found is None
