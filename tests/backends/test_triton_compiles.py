"""Our kernels compile for each card that the matrix names, with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from attnlib.backends.triton import BACKEND

triton = pytest.importorskip("triton")

# The most that one block may use.
SHARED_KIB = {"sm75": 64, "sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64}
HOPPER_WARPS = 12
ENGINE = {"rms_norm", "act_and_mul", "rope", "gemv", "block_logsumexp", "sample_token"}


def compiled(arch, *flags):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-W", "error::UserWarning", "-m", "tests.backends.offline", arch, *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_KIB[arch] * 1024
    assert not [kernel for kernel in kernels if kernel["unset_registers"]]
    # The backend yields prefill on a T4 because of this.
    assert {kernel["tensor_cores"] for kernel in kernels if kernel["name"] == "attend"} == {arch != "sm75"}
    return kernels


@pytest.mark.parametrize("arch", BACKEND.compiled_for)
def test_kernels_fit_in_shared_memory_and_serve_every_length(arch):
    kernels, engine = compiled(arch), ENGINE | ({"skinny_gemm"} if arch == "sm90" else set())
    assert {kernel["name"] for kernel in kernels} == {"schedule", "fold_masks", "attend", "_write", "_merge"} | engine
    assert not [kernel for kernel in kernels if kernel["for_new_lengths"]]
    hopper = {kernel["warps"] for kernel in kernels if kernel["name"] == "attend" and kernel["warps"] >= HOPPER_WARPS}
    assert hopper == ({12, 16, 20} if arch == "sm90" else set())  # a producer, and two to four consumers


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm120", "gfx942"])
def test_latent_sparse_wide_and_shared_prefixes_fit_in_shared_memory(arch):
    kernels = compiled(arch, "--variants")
    assert {kernel["name"] for kernel in kernels} == {"schedule", "fold_masks", "attend", "merge_splits", "merge_parts"}
    assert sum(kernel["warps"] == HOPPER_WARPS for kernel in kernels) == (4 if arch == "sm90" else 0)


def test_the_scan_of_machine_code_finds_a_descriptor_without_its_address():
    from tests.backends.sass import unset_registers

    product = """/*0010*/ UIADD3 UR42, UP0, UR42, 0x40, URZ ;
                 /*0020*/ HGMMA.64x32x16.F32.BF16 R88, R28, gdesc[UR40].tnspB, R88 ;"""
    assert unset_registers(product) == [42]
    assert unset_registers("/*0000*/ UMOV UR42, 0x400 ;" + product) == []


def test_the_engines_experts_and_filters_compile():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-W", "error::UserWarning", "-m", "tests.reference_engine.offline", "sm80", "sm90"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    names = "route", "group_pairs", "grouped_gemm", "add_weighted", "latent_rope", "penalize", "truncate"
    assert {(arch, name) for arch, name, *_ in kernels} == {(arch, name) for arch in command[-2:] for name in names}
    assert all(shared <= SHARED_KIB[arch] * 1024 and not unset for arch, _, shared, unset in kernels)
