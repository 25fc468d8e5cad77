"""The shipped recordings, and the part of the manual that is made from them. Nothing here needs a GPU."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import pytest

import attnlib
from attnlib import registry
from attnlib.benchmarks import manual
from attnlib.benchmarks.end_to_end.engine import EngineResult, WorkloadRun
from attnlib.benchmarks.reporting.report import load
from attnlib.benchmarks.workloads import BASELINE, VARIANTS
from attnlib.hardware import named_gpu
from attnlib.selection import profiles, ranking
from attnlib.selection.model import Layer, Size
from tests.benchmarks.support import report_of

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
CARDS = sorted(path.stem for path in profiles.SHIPPED.glob("*.json"))


def times_in(card):
    found = {}
    for workload, rows in load(profiles.SHIPPED / f"{card}.json").results.items():
        found[workload] = {row.backend: row.us for row in rows if row.status == "ok" and row.backend != profiles.AUTO}
    return {workload: times for workload, times in found.items() if len(times) > 1 and not workload.shared}


def over_the_fastest(card, workload, times):
    """The time of the backend that ranks first for this very batch."""
    spec, paged = workload.spec("cpu"), workload.page_size is not None
    kind = ranking.kind_of(workload.query_lens, workload.kv_lens, spec.mask) if paged else "packed prefill"
    size = Size.of(Layer.of(spec, paged), workload.query_lens, workload.kv_lens)
    batch = [ranking.Sample(kind, size, not paged and len(workload.sequences) == 1)]
    estimates = {x: ranking.estimate(registry.declared(x), None, spec, named_gpu(card), batch) for x in times}
    order = ranking.rank({name: estimates[name] for name in attnlib.backend_names() if name in times})
    return times[order[0]] / min(times.values())


def mean_of(card, ratios):
    mean, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.get)
    print(f"{card}: {mean:.3f} in the geometric mean of {len(ratios)}, and at worst {ratios[worst]:.3f} ({worst})")
    assert len(ratios) >= 20
    return mean


@pytest.mark.parametrize("card", CARDS)
def test_the_ranking_follows_the_times_that_the_profile_has(card):
    ratios = {x.name: over_the_fastest(card, x, each) for x, each in times_in(card).items() if not x.held_out}
    assert mean_of(card, ratios) == 1


@pytest.mark.parametrize("card", CARDS)
def test_the_ranking_holds_on_shapes_that_the_profile_lacks(card):
    assert profiles.card(load(profiles.SHIPPED / f"{card}.json").gpu) == card
    ratios = {x.name: over_the_fastest(card, x, each) for x, each in times_in(card).items() if x.held_out}
    assert mean_of(card, ratios) <= 1.05


@pytest.mark.parametrize("card", CARDS)
def test_the_ranking_holds_on_each_workload_that_is_left_out_of_the_profile(card, monkeypatch):
    """Some variants have a single row, and without it nothing to be ranked by."""
    whole, ratios = profiles.timings(named_gpu(card)), {}
    for workload, times in times_in(card).items():
        rest = profiles.Profile({x: tuple(r for r in rows if r.workload != workload.name) for x, rows in whole.items()})
        if not workload.held_out and workload.name not in {each.name for each in VARIANTS}:
            monkeypatch.setattr(profiles, "timings", lambda _, rest=rest: rest)
            ratios[workload.name] = over_the_fastest(card, workload, times)
    assert mean_of(card, ratios) <= 1.03


@pytest.mark.parametrize("page", [PAGE, PAGE.with_stem(manual.ENGINE_PAGE)], ids=lambda page: page.name)
def test_the_manual_shows_the_recordings(page):
    """If this fails, run `python -m attnlib.benchmarks.manual` on the page."""
    files = manual.render(page)
    assert files[page] == page.read_text(encoding="utf-8")
    assert all(path.exists() for path in files)


def test_the_comparison_is_written_between_the_marks(machine, tmp_path):
    for gpu, scale in (("NVIDIA H100 80GB HBM3", 1), ("NVIDIA H200", 0.5)):
        machine.ship(report_of({each: {"a": 400 * scale, "b": 900 * scale} for each in BASELINE[:2]}, gpu=gpu))
    page = tmp_path / "page.md"
    page.write_text(f"Before.\n{manual.START}\nStale.\n{manual.END}\nAfter.\n")
    manual.main([str(page)])
    text = page.read_text(encoding="utf-8")
    assert re.fullmatch(r"Before\.\n.*\nAfter\.\n", text, re.DOTALL)
    assert "Stale" not in text
    assert "| prefill-8k | a | 400 | a | 200 | 0.50 |" in text
    assert "| prefill-8k | **200** | 450 |" in text
    images = re.findall(r"!\[.*\]\((.*)\)", text)
    assert images == [f"page/{card}-{plot}.svg" for card in ("h100", "h200") for plot in ("times", "roofline")]
    assert all(path.read_text(encoding="utf-8") == again for path, again in manual.render(page).items())


def test_the_engines_table_has_the_median_of_each_workloads_runs(monkeypatch, tmp_path):
    ours = [WorkloadRun("batch_1", rate, 8.0, 5.0, 1.0, 2 * rate) for rate in (100.0, 300.0, 1100.0)]
    peer = [WorkloadRun("batch_1", 200.0, None, None, 1.0)]
    engines = [asdict(EngineResult(name, "", 1.0, runs)) for name, runs in (("auto", ours), ("vllm", peer))]
    drafts = [asdict(EngineResult("auto", "", 1.0, [WorkloadRun("batch_1", 750.0, 8.0, 2.0, 1.0, None, 80.0)]))]
    for name, model, entries in (("a", "tiny", engines), ("b", "alone", engines[:1]), ("c", "tiny", drafts)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"device": "H100", "model": model, "engines": entries}))
    monkeypatch.setattr(manual, "ENGINE_RUNS", tmp_path)
    (page := tmp_path / f"{manual.ENGINE_PAGE}.md").write_text(manual.START + manual.END)
    text, share = manual.render(page)[page], f"{600 / load('H100').peak_gbs:.0%}"
    assert rf"| tiny | batch\_1 | 300 | 200 | 1.50 | 8 | 5 | {share} |" in text
    assert rf"| alone | batch\_1 | 300 | - | - | 8 | 5 | {share} |" in text
    assert r"| tiny | batch\_1 | 750 | 300 | 2.50 | 80% |" in text


def test_a_page_without_the_marks_is_left_alone(tmp_path):
    (page := tmp_path / "page.md").write_text("Notes.\n")
    with pytest.raises(SystemExit, match="must hold the line"):
        manual.main([str(page)])
    assert page.read_text() == "Notes.\n"


@pytest.mark.parametrize("card", CARDS)
def test_an_open_page_size_is_ranked_at_the_size_that_would_run(card):
    fields = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "phase": "decode", "gpu": card}
    assert attnlib.select(**fields, page_size=None).name == attnlib.select(**fields, page_size=16).name
