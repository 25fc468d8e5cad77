"""Files that attnlib 0.1.0 wrote open whole. Never regenerate the samples; add one for each new format."""

import json
import os
import shutil
from pathlib import Path

import pytest

import attnlib
from attnlib import registry
from attnlib.hardware import Hardware
from attnlib.runtime.support import builds_of
from attnlib.selection import profiles
from tests.benchmarks.support import FIELDS, LAYER, machine_in, save
from tests.core.machine import NO_CAP, UNEVEN

SAMPLES = Path(__file__).with_name("samples")


def install(sample, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLES / sample, path)
    return json.loads(path.read_text())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_profile_of_version_1_keeps_every_value_and_still_ranks(saved_again, tmp_path):
    with machine_in(tmp_path) as machine:
        machine.install("alpha", "beta")
        stored = install("profile-1.json", profiles.path_for("CPU"))
        if saved_again:
            save({LAYER.with_batch("decode-8x2k"): {"other": 1}})
        timings = profiles.timings(Hardware("CPU", "cpu", "cpu"))
        read = {(row.backend, row.workload): row for rows in timings.values() for row in rows}
        assert len(read) == 8 + saved_again
        for entry in stored["workloads"]:
            name, rows = entry.pop("name"), entry.pop("rows")
            entry |= {"sequences": tuple(map(tuple, entry["sequences"])), "soft_cap": entry["soft_cap"] or None}
            for row in rows:
                assert (entry | row).items() <= vars(read[row["backend"], name]).items()
        assert attnlib.select(**FIELDS).name == "beta"


def test_findings_of_version_1_answer_without_another_probe(machine):
    machine.install_partial_build()
    builds = builds_of(registry.declared("gated"))
    stored = install("findings-1.json", builds.findings(builds.presume()).path)
    machine.restart()

    assert UNEVEN in str(attnlib.explain(head_dim=80))
    assert NO_CAP in str(attnlib.explain(head_dim=64, soft_cap=True))
    assert attnlib.select(head_dim=64).name == "gated"
    features = dict.fromkeys(("sliding_window", "alibi", "sinks", "device_lengths"), True)
    assert attnlib.select(head_dim=128, causal=False, layout="HND", **features).name == "gated"
    assert machine.importers("gate") == [os.getpid()]
    builds = builds_of(registry.declared("gated"))
    assert builds.findings(builds.presume()).faults == {step: each["fault"] for step, each in stored["steps"].items()}
