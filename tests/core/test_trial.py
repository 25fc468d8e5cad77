"""Tuned kernels on a release that they were not tested on, and the profile rows that count for each kernel."""

import importlib
import json
import os
from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib import registry
from attnlib.backends.torch.attention import TorchKernel
from attnlib.hardware import Hardware, named_gpu
from attnlib.kernel import TunedKernels
from attnlib.runtime.support import builds_of
from attnlib.selection import profiles
from tests import commands
from tests.benchmarks.support import LAYER, by_kind, save
from tests.core import machine as faults

pytestmark = pytest.mark.forks

WORKS = "def tune(spec, out): return out"
BROKEN = {
    "module 'os' has no attribute 'barrier'": "def tune(spec, out): os.barrier()",
    "wrong result": "def tune(spec, out): return out * (1.1 if spec.head_dim == 128 else 1)",
    "SIGKILL": "def tune(spec, out): os.kill(os.getpid(), 9)",
}
SPEC = attnlib.Spec(4, 128, device="cpu")


class _TunedKernel(TorchKernel):
    def run(self, plan, call):
        out, lse = super().run(plan, call)
        return importlib.import_module("gate").tune(self.spec, out), lse


class Tunable(faults.Gated):
    """The `torch` backend's real kernel. Its tuned form hands the output to a library, which may spoil it."""

    name, third_party = "tunable", False
    trials = [{"num_heads": 2, "head_dim": dim, "page_size": 16} for dim in (80, 128)]  # noqa: RUF012
    _tuned_kernels = TunedKernels(arch="cpu", tested="<2", trials=trials, fix="install gate 1")

    def kernel(self, spec, phase, limits, workspace):
        return (_TunedKernel if builds_of(self).tuned(spec.device) else TorchKernel)(spec, limits, workspace)


def install(machine, source, version="2.0"):
    machine.install("gate", source, version)
    machine.install_plug_in("tunable", f"{__name__}:Tunable")


def children(machine):
    return [pid for pid in machine.importers("gate") if pid != os.getpid()]


def attends_rightly(backend):
    q, k, v = torch.randn(3, 40, 4, 128)
    got, want = (each.prefill(q, k, v, [40]) for each in (backend, attnlib.get_backend("reference")))
    return torch.allclose(got, want, atol=1e-4)


def serving():
    return builds_of(registry.declared("tunable")).kernel_name(Hardware("CPU", "cpu", "cpu"))


@pytest.mark.parametrize(("version", "trials"), [("1.5", 0), ("2.0", 1)])
def test_a_working_kernel_serves_and_is_tried_once_if_the_release_is_untested(machine, caplog, version, trials):
    install(machine, WORKS, version)
    for _ in range(2):
        assert attends_rightly(attnlib.select(SPEC))
        assert (serving(), len(children(machine))) == ("tuned", trials)
        machine.restart()
    assert not caplog.records


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_kernel_gives_way_with_one_warning_in_each_process(machine, caplog, cause):
    install(machine, BROKEN[cause])
    for first in (lambda: attnlib.get_backend("tunable"), lambda: attnlib.select(SPEC)):
        assert attends_rightly(first())
        assert attnlib.select(head_dim=64).name == "tunable"
        [warning] = caplog.messages
        assert all(words in warning for words in (cause, "gate 2.0", "portable", "install gate 1"))
        assert (serving(), len(children(machine))) == ("portable", 1)
        machine.restart()
        caplog.clear()


def test_the_doctor_reports_the_fault_and_looks_again(machine):
    mended = machine.folder / "mended"
    install(machine, f"def tune(spec, out): open({str(mended)!r}).close(); return out")
    status, out, _ = commands.run("doctor", "--require", "tunable")
    assert status == 0
    assert "its portable kernels serve this card\n  cause: the tuned kernels failed their trial with gate 2.0" in out
    assert "fix: install gate 1" in out
    mended.touch()
    [found] = [x for x in json.loads(commands.run("doctor", "--json").out)["libraries"] if x["backend"] == "tunable"]
    assert (found["kernel"], found["cause"]) == ("tuned", "")


def test_a_backend_that_won_by_its_tuned_rows_loses_when_they_fail(machine, caplog):
    install(machine, BROKEN["wrong result"])
    layer = replace(LAYER, dtype="float32", kv_dtype="float32")
    save(by_kind({"torch": 200}, layer=layer))
    for kernel, us in (("portable", 300), ("tuned", 100)):
        save(by_kind({"tunable": us}, layer=layer), kernel=kernel)
    assert attnlib.select(SPEC).name == "torch"
    assert len(caplog.messages) == 1
    install(machine, WORKS, "1.0")
    assert attnlib.select(SPEC).name == "tunable"


@pytest.mark.parametrize(
    ("gpu", "version", "kernel", "counts"),
    [
        ("H100", "3.6.0", None, True),
        ("H100", "3.7.1", None, False),
        ("H100", "3.9.0", None, False),
        ("H100", "3.9.0", "tuned", True),
        ("H100", "3.10.0", "portable", False),
        ("A100", "3.9.0", None, True),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_row_of_triton_counts_only_for_the_kernel_that_it_timed(machine, gpu, version, kernel, counts):
    workload = replace(LAYER.with_batch("mixed"), name="mine")
    save({workload: {"triton": 1}}, gpu=gpu, version=f"{version}+attnlib.0.1.0", kernel=kernel)
    rows = profiles.timings(named_gpu(gpu)).get("triton", ())
    assert any(row.workload == "mine" for row in rows) == counts


@pytest.mark.parametrize(
    ("version", "tested"),
    [
        ("3.6.0", True),
        ("3.9.2", True),
        ("3.10.0", False),
        ("3.10.0rc1", False),
        ("3.9.0+git1a2b", False),
        (None, False),
    ],
)
def test_which_releases_of_triton_are_tested(version, tested):
    assert registry.declared("triton")._tuned_kernels.tested_on(version) == tested


def test_rows_of_a_plug_in_that_is_gone_do_no_harm(machine):
    save(by_kind({"tunable": 1, "torch": 2}), kernel="tuned")
    assert attnlib.select(SPEC).name == "torch"
