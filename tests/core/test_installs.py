"""Selection on machines whose libraries are absent, old, broken or partly compiled."""

import logging
import os
import time

import pytest
import torch

import attnlib
from attnlib import BackendUnavailableError, InvalidInputError, NoBackendError, registry
from attnlib.probing.cache import TIMEOUT
from attnlib.reference_engine import LLM
from tests import commands
from tests.core import machine as faults
from tests.reference_engine import models

pytestmark = pytest.mark.forks


@pytest.fixture(autouse=True)
def _adapters_first(machine):
    machine.rank_adapters_first()


def against(name, **fields):
    [verdict] = [each for each in attnlib.explain(page_size=None, **fields).verdicts if each.backend == name]
    assert verdict.status == "refused"
    return "\n".join(verdict.reasons)


def logged(caplog):
    return [(record.levelno, record.getMessage()) for record in caplog.records if record.name == "attnlib"]


def test_a_model_runs_where_flash_attn_is_missing(tmp_path):
    folder = models.save(tmp_path / "model", "llama")
    llm = models.load(folder)
    [result] = llm.generate(models.prompts(6), models.greedy(), use_tqdm=False)
    assert result.outputs[0].token_ids == models.greedy_tokens(models.judge(folder), result.prompt_token_ids, 8)
    assert [backend.name for backend in llm.backends.values()] == ["torch"]
    assert "flash_attn is not installed" in str(llm.explanations[0])


@pytest.mark.parametrize(("version", "cause"), [(None, "not installed"), ("0.2.5", "0.2.5 is too old")])
def test_gemma_2_without_flashinfer_is_refused_before_weights_load(machine, tmp_path, version, cause):
    if version:
        machine.install("flashinfer", "BatchPrefillWithPagedKVCacheWrapper = None", version)
    models.config("gemma2", head_dim=64).save_pretrained(tmp_path / "no-weights")
    with pytest.raises(NoBackendError, match=rf"(?s)soft_cap.*flashinfer .*{cause}.*pip install"):
        LLM(tmp_path / "no-weights", backend="FLASHINFER")
    llm = models.load(tmp_path / "no-weights", load_format="dummy")
    assert {(spec.soft_cap, backend.name) for spec, backend in llm.backends.items()} == {(2.0, "torch")}
    assert not machine.importers("flashinfer")


def test_an_undefined_symbol_is_broken_and_never_missing(machine):
    machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
    assert attnlib.select(page_size=None).name == "torch"
    with pytest.raises(BackendUnavailableError) as by_name:
        attnlib.get_backend("fa2")
    for text in (against("fa2"), str(by_name.value)):
        assert f"flash_attn 2.8.3 is broken: ImportError: {faults.SYMBOL}" in text
        assert f"compiles it for torch {torch.__version__.partition('+')[0]}" in text
        assert "not installed" not in text
        assert "not found" not in text
    with pytest.raises(NoBackendError, match="undefined symbol"):
        attnlib.select(page_size=None, backend="fa2")


def test_an_import_may_raise_anything_abort_or_hang(machine, monkeypatch):
    monkeypatch.setenv(TIMEOUT, "3")
    machine.install("flash_attn_interface", faults.HANGS)
    machine.install("flash_attn", faults.ABORTS)
    machine.install("flashinfer", "raise SystemExit('no driver')")
    machine.install("xformers", "try: import mslk_absent\nexcept ImportError: raise KeyboardInterrupt")
    assert "did not finish in 3 s" in against("fa3")
    assert "SIGABRT, after printing: free(): invalid pointer" in against("fa2")
    assert "SystemExit: no driver" in against("flashinfer")
    assert "is broken: KeyboardInterrupt" in against("xformers")
    assert "No module named 'mslk_absent'" in against("xformers")
    assert attnlib.select(page_size=None).name == "torch"
    [hung] = machine.importers("flash_attn_interface")
    with pytest.raises(ProcessLookupError):
        os.kill(hung, 0)

    # A hang may say more about the moment than about the build, so it alone is tried again later.
    machine.restart()
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert "did not finish in 3 s" in against("fa3")
    assert [len(machine.importers(name)) for name in ("flash_attn_interface", "flash_attn")] == [2, 1]


def test_flashinfer_with_no_compiler_and_no_module(machine):
    machine.install("flashinfer", faults.FLASHINFER_WITHOUT_MODULES)
    assert attnlib.select().name == "torch"
    assert "no nvcc" in against("flashinfer")
    assert "flashinfer download-kernels" in against("flashinfer")


def test_xformers_without_its_operators(machine):
    machine.install("xformers", faults.XFORMERS_WITHOUT_OPERATORS, "0.0.36")
    assert attnlib.select().name == "torch"
    assert "xformers 0.0.36 is broken" in against("xformers")
    assert "mslk" in against("xformers")
    assert "xformers==0.0.35" in against("xformers")


def test_head_dim_80_meets_a_build_with_multiples_of_32(machine):
    machine.install("flash_attn", faults.FLASH_ATTN)
    tower = {"head_dim": 80, "causal": False, "phase": "prefill", "dtype": torch.bfloat16}
    assert attnlib.select(**tower).name == "torch"
    assert faults.UNEVEN in against("fa2", **tower)
    x = torch.zeros(3, 2, 80, dtype=torch.bfloat16)
    with pytest.raises(BackendUnavailableError, match=faults.UNEVEN):
        attnlib.get_backend("fa2").prefill(x, x, x, [3])


def test_what_a_build_lacks_is_avoided_and_the_rest_works(machine):
    machine.install_partial_build()
    for _ in range(2):  # the second process reads the first one's findings
        assert attnlib.select(head_dim=64, soft_cap=True, phase="decode").name == "torch"
        assert attnlib.select(head_dim=64).name == "gated"
        assert attnlib.select(head_dim=64, num_heads=6, scale=0.5).name == "gated"  # the same kernels
        assert len([pid for pid in machine.importers("gate") if pid != os.getpid()]) == 2
        machine.restart()


def test_findings_last_until_the_library_changes(machine):
    machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
    assert faults.SYMBOL in against("fa2")
    machine.restart()
    assert faults.SYMBOL in against("fa2")
    assert len(machine.importers("flash_attn")) == 1
    assert os.getpid() not in machine.importers("flash_attn")

    [stored] = (machine.folder / "cache").rglob("*.json")
    stored.write_text('{"version": 1, "steps": [')
    machine.restart()
    assert faults.SYMBOL in against("fa2")

    machine.install("flash_attn", faults.FLASH_ATTN)  # rebuilt, with the same version
    assert attnlib.get_backend("fa2").name == "fa2"


def test_selection_needs_no_cache_folder(machine, monkeypatch):
    monkeypatch.setenv("ATTNLIB_CACHE_DIR", os.path.join(os.devnull, "cache"))
    machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
    assert faults.SYMBOL in against("fa2")


def test_a_broken_build_gives_way_to_the_next(machine, monkeypatch):
    interface = f"FA2_UNAVAILABLE_REASON = {faults.SYMBOL!r}"  # vLLM catches the loader's error
    package = {"vllm_flash_attn/__init__": "from . import flash_attn_interface", "__init__": ""}
    machine.install("vllm", package | {"vllm_flash_attn/flash_attn_interface": interface})
    machine.install("flash_attn", faults.FLASH_ATTN)
    assert str(attnlib.get_backend("fa2").installed) == "flash_attn 2.8.3"

    machine.restart()
    monkeypatch.setenv("ATTNLIB_FA2_BUILD", "vLLM")
    with pytest.raises(BackendUnavailableError, match=faults.SYMBOL):
        attnlib.get_backend("fa2")
    monkeypatch.setenv("ATTNLIB_FA2_BUILD", "fork")
    with pytest.raises(InvalidInputError, match=r"ATTNLIB_FA2_BUILD .*upstream"):
        attnlib.get_backend("fa2")


def test_an_import_that_fails_only_in_this_process(machine):
    machine.install("flash_attn", f"{faults.FLASH_ATTN}\nif os.getpid() == {os.getpid()}: raise OSError('a clash')")
    with pytest.raises(BackendUnavailableError, match="is broken: OSError: a clash"):
        attnlib.get_backend("fa2")
    assert attnlib.select(page_size=None).name == "torch"


def test_one_line_says_what_was_chosen(caplog):
    with caplog.at_level(logging.INFO, "attnlib"):
        backends = [attnlib.select(head_dim=80) for _ in range(3)]
    assert logged(caplog) == [(logging.INFO, f"attnlib chose {backends[0].name} for {attnlib.Spec(32, 80)}")]


def test_an_engine_warns_once_of_a_broken_library(machine, tmp_path, caplog):
    machine.install("flash_attn_interface", "raise RuntimeError('this GPU is not supported')")
    models.config("gemma2").save_pretrained(tmp_path / "model")
    assert len(models.load(tmp_path / "model", load_format="dummy").backends) == 2
    [(level, line)] = logged(caplog)
    assert level == logging.WARNING
    assert line.startswith("attnlib chose torch")
    assert line.endswith("fa3: flash_attn_interface 3.0.0 is broken: RuntimeError: this GPU is not supported")


def test_a_library_that_cannot_start_on_the_device_is_in_the_log(machine, monkeypatch, caplog):
    machine.install_partial_build()
    monkeypatch.setattr(registry.declared("gated"), "third_party", False)
    monkeypatch.setattr(registry.declared("gated"), "obstacle", lambda hardware: "it needs a C compiler")
    assert attnlib.select().name == "torch"
    [(level, line)] = logged(caplog)
    assert (level, line.endswith("gated: it needs a C compiler")) == (logging.WARNING, True)


def test_a_bad_time_limit_is_named(machine, monkeypatch):
    machine.install("flash_attn", faults.HANGS)
    monkeypatch.setenv(TIMEOUT, "soon")
    status, _, err = commands.run("select")
    assert (status, err) == (1, "attnlib: ATTNLIB_PROBE_TIMEOUT must be a number of seconds, up to a day, not 'soon'\n")


@pytest.mark.parametrize(("triton", "support"), [("3.8.0", "decode"), ("3.9.0", "none"), ("3.10.0+git1", "none")])
def test_xformers_split_k_needs_a_triton_with_block_pointers(machine, triton, support):
    machine.install("xformers", faults.XFORMERS_WITHOUT_OPERATORS)
    machine.install_metadata("triton", triton)
    spec = attnlib.Spec(8, 128, dtype=torch.float16, page_size=64)
    assert registry.declared("xformers").graph_support(spec) == support
