"""Reports with made-up times: their arithmetic, their formats, and `report` and `compare`."""

import csv
import io
import json
import re
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from attnlib.benchmarks.reporting import tables
from attnlib.benchmarks.reporting.compare import compare
from attnlib.benchmarks.reporting.page import to_html
from attnlib.benchmarks.reporting.plots import plots
from attnlib.benchmarks.reporting.report import BenchRow, load
from attnlib.benchmarks.workloads import sweep
from attnlib.selection import profiles
from tests import commands
from tests.benchmarks.support import LAYER, ROW, edited, report_of

PREFILL, DECODE = LAYER.with_batch("prefill-8k"), LAYER.with_batch("decode-64x4k")
UNSEEN = [replace(LAYER, held_out=True).with_batch(name) for name in ("decode-tail", "prefill-3571")]
HOSTILE = '=<script>alert("x")</script> [bold]$\\frac{$ | *é中* \x1b[31m'


def sample(**row):
    report = report_of({PREFILL: {"a": 20_000, "b": 40_000}, DECODE: {"a": 9000, "b": 4500}}, **row)
    report.add(DECODE, BenchRow(backend="c", status="crashed", detail="Aborted"))
    return report


def hostile():
    report = report_of({replace(PREFILL, name=HOSTILE): {HOSTILE: 5}}, gpu=HOSTILE, version=HOSTILE)
    report.add(DECODE, BenchRow(backend="_c", status="failed", detail=HOSTILE))
    return report


def written(folder, **reports):
    for name, report in reports.items():
        (folder / f"{name}.json").write_text(report.to_json())
    return [folder / f"{name}.json" for name in reports]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_rates_and_the_share_of_the_limit_that_binds():
    report = sample()
    operations, moved = 4 * (8192 * 8193 // 2) * 4 * 32, 64 * (4096 * 2 + 4) * 2 * 32 * 4
    prefill, decode = (report.rates(each, report.fastest(each)) for each in (PREFILL, DECODE))
    assert (prefill.tflops, prefill.share) == pytest.approx((operations / 0.02 / 1e12, operations / 0.02 / 2e12))
    assert (decode.gbs, decode.share) == pytest.approx((moved / 0.0045 / 1e9, moved / 0.0045 / 50e9))


def test_auto_is_judged_on_held_out_workloads_apart():
    times = {UNSEEN[0]: {"a": 10, "b": 50, "auto": 10}, UNSEEN[1]: {"a": 90, "b": 25, "auto": 36}}
    report = report_of(times | {DECODE: {"a": 10, "auto": 30}, PREFILL: {"auto": 1}})
    assert report.regret(held_out=False)[:3] == pytest.approx((1, 3, 3))
    note = "on 2 held-out workloads: 1.200 in the geometric mean, and at worst 1.440 (prefill-3571)"
    assert note in list(tables.notes(report))[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_comes_back_whole(tmp_path, encoding):
    for report in (sample(version="1", spread_us=0.5, eager=True), hostile()):
        (tmp_path / "a.json").write_text(report.to_json(), encoding=encoding, newline="\r\n")
        assert load(tmp_path / "a.json") == report


def test_csv_has_every_row_and_no_figure_for_one_that_failed():
    lines = list(csv.DictReader(io.StringIO(tables.to_csv(sample()))))
    assert [(line["backend"], line["us"]) for line in lines[2:]] == [("a", "9000"), ("b", "4500"), ("c", "")]
    assert (lines[-1]["detail"], lines[-1]["tflops"], lines[-1]["sequences"]) == ("Aborted", "", "64x1/4096")


def test_the_terminal_table_cuts_no_figure_short(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "20")
    status, out, _ = commands.run("bench", "report", *written(tmp_path, a=sample()), "--brief")
    assert status == 0
    assert "decode-64x4k 9,000 4,500 0.03 29.8 60%" in " ".join(out.split())
    assert "c, crashed (decode-64x4k): Aborted" in out


def test_the_page_is_self_contained_and_holds_its_plots():
    page = Page(to_html(sample()))
    assert not {"script", "link", "iframe"} & page.tags
    assert {"20,000", "c, crashed (decode-64x4k): Aborted"} <= set(page.text)
    times, roofline = (b64decode(link.removeprefix("data:image/svg+xml;base64,")) for link in page.links)
    assert {"prefill-8k", "a", "b"} <= set(ElementTree.fromstring(times).itertext())
    assert "CPU: 50.0 GB/s and 2 TFLOP/s" in set(ElementTree.fromstring(roofline).itertext())


def test_the_page_opens_with_who_wins_and_the_plot():
    times = {PREFILL: {"a": 10, "b": 40, "auto": 11}, DECODE: {"a": 90, "b": 10}, UNSEEN[0]: {"b": 5}}
    rows = [["b", "2", "3", "1.59", "4.00"], ["a", "1", "2", "3.00", "9.00"], ["auto", "0", "1", "1.10", "1.10"]]
    assert tables.winners(report_of(times)).rows == rows
    html = to_html(report_of(times))
    assert html.index("fastest on") < html.index("<img") < html.index("prefill-8k")


@pytest.mark.parametrize(("sizes", "lengths", "axis"), [([2], [8, 16, 64], "length"), ([1, 2, 4], [8], "batch size")])
def test_a_sweep_gets_curves(sizes, lengths, axis):
    *_, plot = plots(report_of({each: {"a": 5} for each in sweep(LAYER, "decode", sizes, lengths)}))
    assert (plot.name, plot.caption) == ("sweep", f"Time by {axis}.")


def test_users_text_stays_text(tmp_path):
    report, shown = hostile(), HOSTILE.replace("\x1b", " ")
    page = Page(to_html(report))
    assert "script" not in page.tags
    assert page.text.count(shown) >= 4
    assert all(shown in set(ElementTree.fromstring(b64decode(x.split(",")[1])).itertext()) for x in page.links)
    assert next(csv.DictReader(io.StringIO(tables.to_csv(report))))["workload"] == f"'{shown}"
    assert not re.search(r"(?<!\\)[<*]", tables.markdown(HOSTILE))
    out = commands.run("bench", "report", *written(tmp_path, a=report)).out
    assert shown in out
    assert "\x1b[31m" not in out


def test_a_report_with_no_times_still_converts(tmp_path):
    report = report_of({DECODE: {"a": 0}}, status="hung")
    assert commands.run("bench", "report", *written(tmp_path, a=report), "-o", tmp_path / "a.html").status == 0
    assert "a, hung (decode-64x4k)" in (tmp_path / "a.html").read_text()


def test_reports_merge_narrow_and_become_a_profile(machine, tmp_path):
    paths = written(tmp_path, a=sample(), b=report_of({DECODE: {"a": 1, "auto": 2}}))
    status, out, _ = commands.run("bench", "report", *paths, "-w", "decode-64x4k", "--json", "--save-profile")
    (entry,) = json.loads(out)["workloads"]
    assert (status, [row.get("us") for row in entry["rows"]]) == (0, [1, 4500, None, 2])
    assert [row.us for row in profiles.parse(json.loads(profiles.path_for("CPU").read_text()))] == [1, 4500]


def test_builds_stand_side_by_side_and_replace_a_row_that_had_none():
    report = report_of({DECODE: {"a": 0}}, status="unavailable")
    for build in ("x", "y", "x"):
        report.add(DECODE, BenchRow(backend="a", build=build, us=1))
    assert list(report.labels().values()) == ["a:x", "a:y"]


def test_reports_of_two_cards_are_not_merged(tmp_path):
    status, _, err = commands.run("bench", "report", *written(tmp_path, a=sample(), b=sample(gpu="NVIDIA H200")))
    assert status == 1
    assert "cannot merge reports of CPU and NVIDIA H200" in err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (tables.to_csv(sample()), "it is not JSON"),
        (edited(sample(), ["version"], 2), "upgrade attnlib"),
        (edited(sample(), ["peak_gbs"], 0), "peak_gbs"),
        (edited(sample(), ["gpu"], ...), "lacks the field 'gpu'"),
        (edited(sample(), [*ROW, "us"], "12,5"), "us must be"),
        (edited(sample(), [*ROW, "spread_us"], -1), "spread_us"),
        (edited(sample(), [*ROW, "status"], "fine"), "status"),
        (None, "No such file"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_report_is_refused_by_name(tmp_path, text, cause):
    if text:
        (tmp_path / "a.json").write_text(text)
    status, out, err = commands.run("bench", "report", tmp_path / "a.json")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert all(words in err for words in (str(tmp_path / "a.json"), cause))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ({"us": 100}, {"us": 104}, ""),
        ({"us": 100}, {"us": 106}, "regression"),
        ({"us": 100}, {"us": 94}, "faster"),
        ({"us": 100, "spread_us": 6}, {"us": 110, "spread_us": 6}, ""),
        ({"us": 8}, {"us": 8.9}, ""),
        ({"us": 100, "build": "x"}, {"us": 200, "build": "y"}, "regression"),
        ({"us": 100}, {"status": "wrong"}, "regression"),
        ({"status": "refused"}, {"us": 100}, "gained"),
    ],
)
def test_only_a_change_beyond_the_noise_is_flagged(before, after, verdict):
    a, b = (replace(sample(), results={DECODE: [BenchRow(backend="a", **row)]}) for row in (before, after))
    assert [change.verdict for change in compare(a, b)] == [verdict]


def test_compare_takes_a_recorded_card_and_can_fail_a_build(machine, tmp_path):
    machine.ship(sample(gpu="NVIDIA H100 80GB HBM3"))
    (slower,) = written(tmp_path, b=report_of({PREFILL: {"a": 30_000, "b": 40_000}}, gpu="NVIDIA H200"))
    status, out, _ = commands.run("bench", "compare", "H100", slower)
    assert status == 0
    assert "prefill-8k a 20,000 30,000 1.50 regression" in " ".join(out.split())
    assert "no counterpart: 2 in A, 0 in B" in out
    status, out, _ = commands.run("bench", "compare", "H100", slower, "--check", "--json")
    assert (status, [each["verdict"] for each in json.loads(out)["changes"]]) == (1, ["regression", ""])
    assert commands.run("bench", "compare", "H100", slower, "--check", "--tolerance", 60).status == 0


def test_workloads_of_one_name_and_two_shapes_are_not_compared(tmp_path):
    other = report_of({replace(PREFILL, head_dim=64): {"a": 1}})
    status, _, err = commands.run("bench", "compare", *written(tmp_path, a=sample(), b=other))
    assert status == 1
    assert "no backend timed on the same workload" in err
