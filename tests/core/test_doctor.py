"""`attnlib doctor`, on machines with faulty stand-ins for the libraries."""

import json
import os
import platform
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attnlib
from attnlib.diagnostics import doctor
from attnlib.hardware import hardware_of, named_gpu
from attnlib.probing.child import launch
from tests import commands
from tests.conformance import variant_faults
from tests.conformance.kernels import Everything
from tests.core import machine as faults

pytestmark = pytest.mark.forks


def checkups(out):
    return {(each["backend"], each["library"]): each for each in json.loads(out)["libraries"]}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """One run where there is no GPU, as in an image build, and which stand-ins this process imported for it."""
    with closing(faults.Machine(tmp_path_factory.mktemp("image"), pytest.MonkeyPatch())) as machine:
        machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
        machine.install("flash_attn_interface", faults.ABORTS)
        machine.install("flashinfer", faults.FLASHINFER_WITHOUT_MODULES)
        machine.install("xformers", faults.XFORMERS_WITHOUT_OPERATORS, "0.0.36")
        machine.install("vllm", {"__init__": "", "vllm_flash_attn/__init__": ""}, "0.9.2")
        machine.install_plug_in("stale", "no_such_package:BACKEND")
        outcome = commands.run("doctor", "--json", "--require", "FLASH_ATTN")
        return outcome, [name for name in faults.DISTRIBUTIONS if os.getpid() in machine.importers(name)]


@pytest.mark.parametrize(
    ("backend", "library", "state", "cause", "fix"),
    [
        ("fa2", "flash_attn", "broken", faults.SYMBOL, f"Python {platform.python_version().rpartition('.')[0]}"),
        ("fa2", "vllm.vllm_flash_attn", "too old", "0.26 or later", f"torch=={torch.__version__.partition('+')[0]}"),
        ("fa3", "flash_attn_interface", "broken", "SIGABRT", "./hopper"),
        ("flashinfer", "flashinfer", "broken", "no nvcc", "download-kernels"),
        ("xformers", "xformers", "broken", "mslk", "xformers==0.0.35"),
        ("stale", "stale", "broken", "No module named 'no_such_package'", "plug-in"),
    ],
)
def test_each_fault_has_its_cause_and_a_fix(image, backend, library, state, cause, fix):
    found = checkups(image[0].out)[backend, library]
    assert (found["state"], found["in_use"]) == (state, False)
    assert cause in found["cause"]
    assert fix in found["fix"]


def test_no_library_enters_the_doctors_own_process(image):
    assert image[1] == []


def test_a_required_library_that_is_broken_fails_the_command(image):
    status, _, err = image[0]
    [line] = err.splitlines()
    assert status == 1
    assert "FLASH_ATTN is required" in line
    assert "flash_attn is broken" in line


def test_absent_libraries_fail_only_when_required(machine):
    status, out, _ = commands.run("doctor", "--require", "torch")
    assert status == 0
    assert "fa2 (flash_attn): absent\n  fix: " in out
    assert commands.run("doctor", "--require", "torch", "--require", "xformers").status == 1
    assert "unknown backend 'fa9'" in commands.run("doctor", "--require", "fa9").err


def test_without_a_gpu_an_import_is_enough_and_the_report_says_so(machine):
    machine.install("flash_attn", faults.FLASH_ATTN)
    status, out, _ = commands.run("doctor", "--require", "fa2")
    assert status == 0
    assert "fa2 (flash_attn 2.8.3): working\n  it imports; no kernel was tried" in out
    assert out.count("has no CUDA") == (torch.version.cuda is None)
    assert out.endswith("For a usual layer, select chooses torch.\n")
    assert f"torch: {torch.__version__}" in out
    assert not [private for private in (str(machine.folder), f"{Path.home()}/") if private in out]


def test_the_doctor_looks_again_where_select_would_not(machine):
    mended = machine.folder / "mended"
    machine.install("flash_attn", f"open({str(mended)!r}).close()\n{faults.FLASH_ATTN}")
    with pytest.raises(attnlib.BackendUnavailableError, match="FileNotFoundError"):
        attnlib.get_backend("fa2")
    mended.touch()
    machine.restart()
    with pytest.raises(attnlib.BackendUnavailableError, match="FileNotFoundError"):
        attnlib.get_backend("fa2")
    assert commands.run("doctor", "--require", "fa2").status == 0


def test_a_build_with_no_kernel_for_the_device_is_broken(machine):
    machine.rank_adapters_first()
    machine.install("flash_attn", faults.FLASH_ATTN)
    status, out, _ = commands.run("doctor", "--json", "--require", "fa2")
    found = checkups(out)["fa2", "flash_attn"]
    assert (status, found["state"]) == (1, "broken")
    assert "no kernel image" in found["cause"]


def test_what_is_compiled_out_reaches_the_report_select_and_the_matrix(machine):
    def usable():
        [column] = [c for c in json.loads(commands.run("matrix", "--json").out)["backends"] if c["backend"] == "gated"]
        return [column["features"][name]["usable"] for name in rows]

    rows = "head dim 64", "head dim 80", "soft-cap", "V of its own width", "latent attention", "sparse, top-k blocks"
    machine.install_partial_build()
    assert usable() == [None] * 6
    status, out, _ = commands.run("doctor", "--require", "gated")
    assert status == 0
    assert "gated (gate 1.0): working, in use" in out
    assert [line for line in out.splitlines() if "missing " in line and "fix:" not in line] == [
        f"  missing head dim 80: RuntimeError: {faults.UNEVEN}",
        f"  missing latent attention; latent and sparse: RuntimeError: {faults.NO_LATENT}",
        f"  missing soft-cap: RuntimeError: {faults.NO_CAP}",
    ]

    machine.restart()
    before = machine.importers("gate")
    assert [attnlib.select(head_dim=dim).name for dim in (80, 64)] == ["torch", "gated"]
    assert usable() == [True, False, False, True, False, True]
    assert machine.importers("gate") == [*before, os.getpid()]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (variant_faults.ValuesFromLastChannels, "latent attention"),
        (variant_faults.RotaryPartLeftOut, "latent attention"),
        (variant_faults.NoneReadAsFirstKey, "sparse, top-k keys"),
        (variant_faults.NoneEndsTheRow, "sparse, top-k blocks"),
        (variant_faults.IndicesTakenForSlots, "sparse, top-k blocks"),
    ],
)
def test_a_trial_launch_finds_a_wrong_latent_or_sparse_kernel(kind, row):
    wrong, right = kind.backend(), Everything.backend()
    for backend in (wrong, right):
        backend.regions = [replace(backend.regions[0], head_dim=None, head_dim_v=backend.regions[0].latent)]
    probe = doctor.trials(wrong, None, hardware_of(torch.device("cpu")))[row][-1]
    launch(right, attnlib.get_backend("reference"), probe)
    with pytest.raises(attnlib.BackendUnavailableError, match="wrong result"):
        launch(wrong, right, probe)


def test_a_t4_is_told_not_to_install_flash_attention(machine, monkeypatch):
    monkeypatch.setattr(doctor, "hardware_of", lambda device: replace(named_gpu("T4"), present=True))
    found = checkups(commands.run("doctor", "--json").out)
    assert "cannot run on T4 (sm75)" in found["fa2", "flash_attn"]["cause"]
    assert "do not install" in found["fa2", "flash_attn"]["fix"]
    assert "pip install" in found["xformers", "xformers"]["fix"]
