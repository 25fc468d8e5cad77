"""Which backend a profile puts first, and what `explain` says about it. The times are made up."""

from dataclasses import replace
from importlib import metadata

import pytest
import torch

import attnlib
from attnlib import Mask, registry
from attnlib.benchmarks.workloads import FP8, Workload
from attnlib.hardware import hardware_of
from attnlib.selection import profiles, ranking
from tests.benchmarks import plugins
from tests.benchmarks.support import BATCHES, FIELDS, LAYER, by_kind, machine_in, report_of, save


@pytest.fixture(autouse=True)
def machine(tmp_path):
    with machine_in(tmp_path) as machine:
        machine.install("alpha", "beta", "missing", "versioned")
        yield machine


def chosen(**fields):
    name = attnlib.select(**FIELDS | fields).name
    assert attnlib.explain(**FIELDS | fields).chosen == name
    return name


def why(name, **fields):
    (verdict,) = (each for each in attnlib.explain(**FIELDS | fields).verdicts if each.backend == name)
    return f"{verdict.status}: {' '.join(verdict.reasons)}"


def test_with_no_profile_the_default_order_decides_and_is_stated():
    assert chosen() == "alpha"
    assert "default order" in why("alpha")
    assert "no profile" in why("alpha")
    assert why("beta") == "outranked: could run it, but comes after alpha in the default order"
    assert not attnlib.explain(**FIELDS).routes


def test_selecting_runs_and_saves_nothing(machine):
    chosen()
    assert not plugins.RAN
    assert not list(machine.folder.glob("cache/profiles/*"))


def test_a_saved_profile_overturns_the_default_order_at_once():
    assert chosen() == "alpha"
    save(by_kind({"alpha": 200, "beta": 100}))
    assert chosen() == "beta"
    assert attnlib.select(**FIELDS) is plugins.beta


def test_explain_shows_the_figures_their_source_and_the_routes():
    path = save(by_kind({"alpha": 200, "beta": 100}, {"skewed decode": {"alpha": 25}}))
    explanation = attnlib.explain(**FIELDS)
    routes = {route.batches: route for route in explanation.routes}
    assert {kind: route.backend for kind, route in routes.items()} == dict.fromkeys(BATCHES, "beta") | {
        "skewed decode": "alpha"
    }
    assert routes["paged prefill"].figures == "beta 1.00, alpha 2.00 (100.0 µs on prefill-8k)"
    assert routes["skewed decode"].figures.endswith("(25.0 µs on decode-skewed)")
    assert why("alpha") == f"chosen: for skewed decode; ranked by {path}"
    assert all(route.figures in str(explanation) for route in explanation.routes)


def test_a_phase_ranks_by_itself():
    save(by_kind({"alpha": 200, "beta": 100}, {"packed prefill": {"alpha": 50}}))
    assert [chosen(phase=phase) for phase in ("prefill", "decode", None)] == ["alpha", "beta", "beta+alpha"]


def test_a_missing_library_does_not_void_the_other_rows():
    save(by_kind({"missing": 10, "alpha": 200, "beta": 100, "unheard-of": 5}))
    assert chosen() == "beta"
    assert why("missing").startswith("refused: a_library_that_is_not_installed is not installed")


def test_a_newer_library_keeps_its_rows_and_the_others_and_says_so():
    save(by_kind({"versioned": 100}), build="upstream", version="0.1")
    save(by_kind({"alpha": 300, "beta": 200}, {"packed prefill": {"beta": 50}}))
    assert chosen() == "versioned+beta"
    assert why("versioned").endswith(f"which measured 0.1 where this is {metadata.version('packaging')}")


def test_the_rows_of_the_installed_build_come_before_those_of_another():
    save(by_kind({"versioned": 10, "alpha": 100}), build="fork")
    assert chosen() == "versioned"
    save(by_kind({"versioned": 500}), build="upstream")
    assert chosen() == "alpha"


def test_a_backend_that_was_not_measured_keeps_its_place():
    save(by_kind({"beta": 200, "torch": 100}))
    assert chosen() == "alpha"
    assert "keeps its place in the default order" in why("alpha")


def test_a_backend_that_ran_alone_does_not_pass_for_the_fastest():
    save(by_kind({"alpha": 100, "beta": 150, "torch": 90}))
    own = replace(LAYER, name="own", head_dim=128)
    save(by_kind({"beta": 999}, layer=own))
    assert chosen(head_dim=128, phase="decode") == "torch"
    assert "beta 1.67" in attnlib.explain(**FIELDS | {"head_dim": 128}).routes[0].figures


def test_the_nearest_shape_decides():
    save(by_kind({"alpha": 100, "beta": 200}))
    save(by_kind({"alpha": 200, "beta": 100}, layer=replace(LAYER, name="wide", head_dim=256)))
    assert [chosen(head_dim=dim) for dim in (32, 40, 192, 256)] == ["alpha", "alpha", "beta", "beta"]


def test_a_mixed_batch_with_no_row_of_its_own_is_judged_by_both_of_its_parts():
    decode, prefill = LAYER.with_batch("decode-64x4k"), LAYER.with_batch("prefill-8k")
    save({decode: {"alpha": 100, "beta": 110}, prefill: {"alpha": 700, "beta": 100}})
    routes = {route.batches: route.backend for route in attnlib.explain(**FIELDS).routes}
    assert (routes["decode"], routes["mixed"]) == ("alpha", "beta")


def test_times_on_one_sort_of_work_do_not_speak_for_another():
    save(by_kind({"alpha": 100, "beta": 200}, {"packed prefill": {"torch": 10}}))
    assert [chosen(phase=phase) for phase in ("prefill", "decode")] == ["torch", "alpha"]


@pytest.mark.parametrize(("slowdown", "measured", "first"), [(1, True, "a"), (1, False, "triton"), (0.98, False, "a")])
def test_our_kernels_yield_to_a_slight_gain_only_where_it_was_measured(slowdown, measured, first):
    estimates = {"a": ranking.Estimate(slowdown, None, measured), "triton": ranking.Estimate(1.01, None, measured)}
    assert ranking.rank(estimates)[0] == first


def test_rows_of_another_element_width_do_not_count():
    save(by_kind({"alpha": 200, "beta": 100}, layer=LAYER.in_dtype("bfloat16")))
    assert [chosen(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)] == [
        "beta",
        "beta",
        "alpha",
    ]
    request = {"dtype": torch.bfloat16, "fp8_kv": True, "phase": "decode"}
    assert chosen(**request) == "alpha"
    save(by_kind({"alpha": 200, "beta": 100}, layer=replace(LAYER, name="fp8", dtype="bfloat16", kv_dtype=FP8)))
    assert chosen(**request) == "beta"


def test_a_callers_mask_is_ranked_by_its_own_rows_alone_and_shared_pages_rank_nothing():
    def slowdown(**fields):
        spec = attnlib.Spec(**FIELDS | fields)
        found = ranking.estimate(plugins.beta, None, spec, hardware_of(spec.device), ["decode"])
        return found and round(found.slowdown, 6)

    save(by_kind({"alpha": 100, "beta": 200}))
    save(by_kind({"alpha": 100, "beta": 900}, layer=replace(LAYER, name="ranges", key_ranges=True)))
    profile = report_of(by_kind({"alpha": 700, "beta": 100})).timings()
    profiles.save("CPU", [replace(row, workload=f"shared-{row.workload}", shared=512) for row in profile])
    assert [slowdown(), slowdown(key_ranges=True), slowdown(key_ranges=True, bias=True)] == [2, 9, 9]
    assert slowdown(tree=True) is None


def test_latent_sparse_and_wide_heads_are_ranked_only_by_their_own_times():
    latent = {"head_dim": 576, "head_dim_v": 512, "latent": True}
    layers = [{}, latent, latent | {"top_k": 64}, {"head_dim": 512}, {"head_dim_v": 16}]

    def slowdown(fields):
        spec = replace(LAYER, **fields).spec("cpu")
        found = ranking.estimate(registry.declared("beta"), None, spec, hardware_of(spec.device), ["decode"])
        return found and round(found.slowdown, 6)

    for n, fields in enumerate(layers):
        assert slowdown(fields) is None
        save(by_kind({"alpha": 100, "beta": 200 + 100 * n}, layer=replace(LAYER, name=f"layer{n}", **fields)))
    assert [slowdown(fields) for fields in layers] == [2, 3, 4, 5, 6]


def test_the_fastest_cannot_win_what_it_does_not_support():
    save(by_kind({"fa3": 1, "reference": 1, "alpha": 200, "beta": 100}))
    assert chosen() == "beta"


def test_a_named_card_ranks_by_its_own_shipped_profile(machine):
    machine.ship(report_of(by_kind({"fa3": 200, "triton": 100}, layer=Workload()), gpu="NVIDIA H100 80GB HBM3"))
    assert [attnlib.select(gpu=card).name for card in ("H100", "H200")] == ["triton", "fa3"]
    assert "ranked by the shipped H100 profile" in str(attnlib.explain(gpu="H100"))


@pytest.mark.parametrize(("kind", "batch"), [each for each in BATCHES.items() if each[0] != "packed prefill"])
def test_the_kind_of_a_batch(kind, batch):
    workload = LAYER.with_batch(batch)
    assert ranking.kind_of(workload.query_lens, workload.kv_lens, Mask()) == kind


def test_keys_behind_the_window_do_not_make_a_batch_long_or_skewed():
    assert ranking.kind_of([1], [10**5], Mask(sliding_window=128)) == "small decode"
    assert ranking.kind_of([1] * 64, [10**5] + [512] * 63, Mask(sliding_window=512)) == "decode"
    assert ranking.kind_of([], [], Mask()) == "small decode"


@pytest.mark.parametrize(("measured_with_sinks", "winner"), [(False, "alpha"), (True, "beta")])
def test_the_cost_of_sinks_is_added_only_to_times_that_lack_it(measured_with_sinks, winner, monkeypatch):
    monkeypatch.setattr(registry.declared("beta"), "sinks_cost_us", 15.0)
    save(by_kind({"alpha": 110, "beta": 100}, layer=replace(LAYER, sinks=measured_with_sinks)))
    assert chosen(sinks=True) == winner


@pytest.mark.parametrize("field", ["key_ranges", "tree", "bias"])
def test_triton_leads_the_default_order_for_a_callers_mask(field):
    assert attnlib.select(gpu="A100").name != "triton"
    assert attnlib.select(gpu="A100", **{field: True}).name == "triton"
    assert "it comes first for key ranges" in str(attnlib.explain(gpu="A100", **{field: True}))
