"""Real runs on the CPU, with workers that crash, hang, run out of memory and answer wrongly."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import attnlib
from attnlib.benchmarks.kernels import runner
from attnlib.benchmarks.kernels.worker import BackendWorker, Measurer
from attnlib.benchmarks.reporting.report import BenchRow, load
from attnlib.selection import profiles
from tests import commands
from tests.benchmarks.support import LAYER, by_kind, save

pytestmark = pytest.mark.forks

CPU = torch.device("cpu")
TINY = "--device", "cpu", "--budget", 1, "--batch", 2


def decode(keys, **layer):
    return replace(LAYER, **layer).with_batch(f"decode-{keys}", ((1, keys, 1),))


def children():
    """A worker joins the process group of its watchdog, and no other child joins another's."""
    return [each for each in psutil.Process().children() if os.getpgid(each.pid) not in (each.pid, os.getpgrp())]


def rows_of(workloads, *names):
    *_, (report, _, _) = runner.run(workloads, runner.blank_rows(names, CPU), CPU, budget_ms=1)
    return {name: [row for _, row in report.rows() if row.backend == name] for name in names}


def test_a_run_writes_every_format_and_a_profile_that_select_then_uses(machine, tmp_path):
    machine.install("alpha")
    outputs = [word for suffix in ("json", "csv", "html", "md") for word in ("-o", tmp_path / "new" / f"run.{suffix}")]
    status, out, err = commands.run(
        "bench", *TINY, "--length", "32,64", "-b", "all,auto", "--save-profile", "--json", *outputs
    )
    assert status == 0
    assert "6/6" in err
    report = load(tmp_path / "new" / "run.json")
    assert (out, json.loads(out)["version"]) == (report.to_json(), 1)
    assert [row.backend for _, row in report.timed()] == ["alpha", "torch", "auto", "auto", "alpha", "torch"]
    assert all(min(row.us, row.plan_us, row.host_us, row.repeats) > 0 for _, row in report.rows())
    assert {(row.detail, row.select_us > 0) for _, row in report.rows() if row.backend == "auto"} == {("alpha", True)}
    with (tmp_path / "new" / "run.csv").open(newline="") as file:
        assert [float(line["us"]) for line in csv.DictReader(file)] == [row.us for _, row in report.rows()]
    assert all("decode-2x64" in (tmp_path / "new" / f"run.{suffix}").read_text() for suffix in ("html", "md"))
    assert f"ranked by {profiles.path_for('CPU')}" in str(attnlib.explain(device="cpu"))


def test_auto_names_the_route_that_it_took(machine):
    machine.install("alpha", "beta")
    save(by_kind({"alpha": 100, "beta": 200}, {"small decode": {"beta": 10}}))
    rows = rows_of([decode(20), LAYER.with_batch("prefill", ((40, 40, 1),))], "auto")
    assert [row.detail for row in rows["auto"]] == ["beta", "alpha"]


def test_each_fault_costs_one_row_and_names_its_cause(machine):
    machine.install("faulty", "missing")
    expected = {
        11: ("crashed", "on SIGKILL, after printing: last words"),
        12: ("out of memory", "allocate"),
        13: ("wrong", "on its first run, a relative error of 0.01"),
        14: ("failed", "RuntimeError: an internal error"),
        16: ("wrong", "when repeated"),
        17: ("unavailable", "this build has no kernel"),
        20: ("ok", ""),
    }
    rows = rows_of([*map(decode, expected), decode(21, soft_cap=5.0)], "faulty", "missing", "torch")
    for row, (status, cause) in zip(rows["faulty"], [*expected.values(), ("refused", "soft_cap")], strict=True):
        assert (row.status, row.us > 0) == (status, status == "ok")
        assert cause in row.detail
    assert {row.status for row in rows["torch"]} == {"ok"}
    assert {(row.status, "is not installed" in row.detail) for row in rows["missing"]} == {("unavailable", True)}
    assert not children()


def test_a_hung_worker_is_ended_and_replaced(machine):
    machine.install("faulty")
    worker = BackendWorker(Measurer(BenchRow(backend="faulty"), CPU, 1), 0.2)
    try:
        assert (worker.ask("measure", decode(15)).status, worker.alive) == ("hung", False)
        worker.timeout = 120
        assert worker.ask("measure", decode(20)).status == "ok"
    finally:
        worker.stop()


def test_a_backend_that_keeps_crashing_is_given_up_and_the_run_fails(machine):
    machine.install("doomed")
    status, out, err = commands.run("bench", *TINY, "--length", "1,2,3", "-b", "doomed")
    assert status == 1
    assert "doomed, crashed (decode-2x1, decode-2x2): it ended the process with status 3" in out
    assert "doomed, skipped (decode-2x3)" in out
    assert err.endswith("attnlib: no backend ran any of the workloads\n")


def test_extra_processes_warm_up_for_a_slow_worker_and_then_end(machine, monkeypatch):
    asked, ask = [], BackendWorker.ask

    def noted(worker, method, workload):
        asked.append((workload, row := ask(worker, method, workload)))
        return row

    monkeypatch.setattr(runner, "_COMPILING_SECONDS", 0)
    monkeypatch.setattr(BackendWorker, "ask", noted)
    workloads = [decode(keys, head_dim=dim) for dim in (16, 32, 64) for keys in (20, 30)]
    worker = BackendWorker(Measurer(BenchRow(backend="auto"), CPU, 1), 120)
    try:
        runner.warm_up([worker], workloads, spare=2)
        assert len(children()) == worker.alive == 1
    finally:
        worker.stop()
    assert (len(asked), dict(asked)) == (6, dict.fromkeys(workloads, BenchRow(backend="auto")))


def test_an_interrupted_run_keeps_and_shows_its_rows(machine, monkeypatch, tmp_path):
    measure = runner._measure

    def interrupted(worker, workload, losses):
        if workload.kv_lens[0] == 64:
            raise KeyboardInterrupt
        return measure(worker, workload, losses)

    monkeypatch.setattr(runner, "_measure", interrupted)
    status, out, _ = commands.run("bench", *TINY, "--length", "32,64", "-b", "torch", "-o", tmp_path / "part.csv")
    assert status != 0
    assert all("decode-2x32" in text for text in (out, (tmp_path / "part.csv").read_text()))
    assert not children()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-b", "nonesuch"], "unknown backend 'nonesuch'"),
        (["-b", "fa3:nonesuch"], "fa3 has no build 'nonesuch'"),
        (["-w", "nonesuch"], "unknown workload 'nonesuch'"),
        (["--sweep", "sideways"], "--sweep"),
        (["--dtype", "int4"], "--dtype"),
        (["--page-size", "0"], "--page-size"),
        (["--budget", "nan"], "--budget"),
        (["--device", "cuda:99"], "is not in this machine"),
        (["-o", "report.xlsx"], "cannot tell the format"),
        (["-o", f"{__file__}/report.json"], "is not a folder"),
        (["--json", "list"], "put it after"),
    ],
)
def test_a_mistake_ends_with_one_message_before_anything_runs(arguments, cause):
    status, out, err = commands.run("bench", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_the_workloads_run_under_pytest_benchmark(tmp_path, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn the child's benchmarks off
    results, chosen = tmp_path / "results.json", "select or (torch and (host or decode-1x1k))"
    options = "-k", chosen, "--benchmark-max-time=0.01", f"--benchmark-json={results}", "-p", "no:cacheprovider"
    subprocess.run([sys.executable, "-m", "pytest", "benchmarks", *options], cwd=Path(__file__).parents[2], check=True)
    groups = {each["group"].removesuffix("-small") for each in json.loads(results.read_text())["benchmarks"]}
    assert groups == {"a repeated select", "decode-1x1k", "host time of plan", "host time of run"}
