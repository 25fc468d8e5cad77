"""A report that attnlib 0.1.0 wrote, with rows of several statuses, opens whole. Never write the sample again."""

import csv
import json
from pathlib import Path

from attnlib.benchmarks.reporting.report import load
from tests import commands

SAMPLE = Path(__file__).with_name("samples") / "version-1.json"
STORED = json.loads(SAMPLE.read_bytes())
ROWS = [(entry["name"], row) for entry in STORED["workloads"] for row in entry["rows"]]


def test_every_stored_value_is_read_and_written_again():
    again = json.loads(load(SAMPLE).to_json())
    assert (
        again.items() >= {name: value for name, value in STORED.items() if name not in ("version", "workloads")}.items()
    )
    for old, new in zip(STORED["workloads"], again["workloads"], strict=True):
        assert new.items() >= old.items()
    assert {row.get("status", "ok") for _, row in ROWS} == {"ok", "refused", "unavailable", "wrong", "crashed"}


def test_the_commands_convert_it_compare_it_and_rank_by_it(machine, tmp_path):
    status, _, err = commands.run("bench", "report", SAMPLE, "-o", tmp_path / "out.csv", "--save-profile")
    assert (status, err.partition(" to ")[0]) == (0, "Saved 11 times")
    with (tmp_path / "out.csv").open(newline="") as file:
        lines = [(line["workload"], line["backend"], float(line["us"] or 0)) for line in csv.DictReader(file)]
    assert lines == [(name, row["backend"], row.get("us", 0)) for name, row in ROWS]
    assert commands.run("bench", "compare", SAMPLE, SAMPLE, "--check").status == 0
