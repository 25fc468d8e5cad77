"""A machine with chosen plug-ins and made-up profiles."""

import json
from contextlib import contextmanager

import pytest

from attnlib.base import discovery
from attnlib.benchmarks.reporting.report import BenchReport, BenchRow
from attnlib.benchmarks.workloads import Workload
from attnlib.selection import profiles
from tests.benchmarks import plugins

LAYER = Workload(num_heads=4, num_kv_heads=2, head_dim=32, dtype="float32", kv_dtype="float32")
FIELDS = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 32, "device": "cpu"}
"""`LAYER`, for `select`."""
BATCHES = {
    "paged prefill": "prefill-8k",
    "mixed": "mixed",
    "decode": "decode-64x4k",
    "skewed decode": "decode-skewed",
    "long decode": "decode-1x32k",
    "small decode": "decode-1x1k",
    "verification": "verify-32x4",
    "packed prefill": "prefill-16x1k",
}
ROW = "workloads", 0, "rows", 0
"""The path of a report's first row, for `edited`."""


class Machine:
    def __init__(self, folder, patch):
        self.folder, self.patch = folder, patch
        patch.setenv("ATTNLIB_CACHE_DIR", str(folder / "cache"))
        patch.setattr(profiles, "SHIPPED", folder / "recorded")
        profiles.SHIPPED.mkdir()

    def install(self, *names):
        """Through an entry point, so that worker processes find them too."""
        metadata = self.folder / "site" / "extra-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        entries = (f"{name} = {plugins.__name__}:{name}\n" for name in names)
        (metadata / "entry_points.txt").write_text("[attnlib.backends]\n" + "".join(entries))
        self.patch.syspath_prepend(metadata.parent)
        discovery.plugins.cache_clear()

    def ship(self, report):
        (profiles.SHIPPED / f"{profiles.card(report.gpu)}.json").write_text(report.to_json())
        profiles.forget()


@contextmanager
def machine_in(folder):
    try:
        with pytest.MonkeyPatch.context() as patch:
            plugins.RAN.clear()
            yield Machine(folder, patch)
    finally:
        discovery.plugins.cache_clear()
        discovery.load.cache_clear()
        profiles.forget()


def report_of(times, *, gpu="CPU", **row):
    """`times` maps each workload to each backend's µs, or to its row's figures."""
    report = BenchReport(gpu=gpu, date="2020-01-01", software="made up", budget_ms=1, peak_tflops=2, peak_gbs=50)
    for workload, each in times.items():
        for backend, us in each.items():
            report.add(workload, BenchRow(backend=backend, **(us if isinstance(us, dict) else {"us": us}), **row))
    return report


def by_kind(usual, unusual=None, layer=LAYER):
    """Times for a workload of every kind of batch: the `usual` ones, but for the kinds in `unusual`."""
    packed = Workload(**vars(layer) | {"page_size": None})
    return {
        (packed if kind == "packed prefill" else layer).with_batch(batch): usual | (unusual or {}).get(kind, {})
        for kind, batch in BATCHES.items()
    }


def save(times, *, gpu="CPU", **row):
    return profiles.save(gpu, report_of(times, gpu=gpu, **row).timings())


def edited(report, path, value):
    """The report's JSON with one value replaced, or with `...`, removed."""
    document = place = json.loads(report.to_json())
    for key in path[:-1]:
        place = place[key]
    if value is ...:
        del place[path[-1]]
    else:
        place[path[-1]] = value
    return json.dumps(document)
