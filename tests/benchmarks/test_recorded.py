"""The shipped recordings, and the part of the manual that is made from them. Nothing here needs a GPU."""

import re
from pathlib import Path
from statistics import geometric_mean

import pytest

import attnlib
from attnlib import registry
from attnlib.benchmarks import manual
from attnlib.benchmarks.reporting.report import load
from attnlib.benchmarks.workloads import BASELINE
from attnlib.hardware import named_gpu
from attnlib.selection import profiles, ranking
from tests.benchmarks.support import report_of

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
CARDS = sorted(path.stem for path in profiles.SHIPPED.glob("*.json"))


def first_ranked(card, workload, names):
    spec, kinds = workload.spec("cpu"), ranking.KINDS["prefill"]
    if workload.page_size:
        kinds = (ranking.kind_of(workload.query_lens, workload.kv_lens, workload.spec("cpu").mask),)
    backends = [registry.declared(name) for name in attnlib.backend_names() if name in names]
    return ranking.rank({x.name: ranking.estimate(x, None, spec, named_gpu(card), kinds) for x in backends})[0]


@pytest.mark.parametrize("card", CARDS)
def test_the_ranking_holds_on_shapes_that_the_profile_lacks(card):
    report, ratios = load(profiles.SHIPPED / f"{card}.json"), {}
    assert profiles.card(report.gpu) == card
    for workload, rows in report.results.items():
        times = {row.backend: row.us for row in rows if row.status == "ok" and row.backend != profiles.AUTO}
        if workload.held_out and times:
            ratios[workload.name] = times[first_ranked(card, workload, times)] / min(times.values())
    assert len(ratios) >= 20
    mean, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.get)
    print(f"{card}: {mean:.3f} in the geometric mean of {len(ratios)}, and at worst {ratios[worst]:.3f} ({worst})")
    assert mean <= 1.10


def test_the_manual_shows_the_recordings():
    """If this fails, run `python -m attnlib.benchmarks.manual docs/benchmarks.md`."""
    files = manual.render(PAGE)
    assert files[PAGE] == PAGE.read_text(encoding="utf-8")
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


def test_a_page_without_the_marks_is_left_alone(tmp_path):
    (page := tmp_path / "page.md").write_text("Notes.\n")
    with pytest.raises(SystemExit, match="must hold the line"):
        manual.main([str(page)])
    assert page.read_text() == "Notes.\n"


@pytest.mark.parametrize("card", CARDS)
def test_an_open_page_size_is_ranked_at_the_size_that_would_run(card):
    fields = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "phase": "decode", "gpu": card}
    assert attnlib.select(**fields, page_size=None).name == attnlib.select(**fields, page_size=16).name
