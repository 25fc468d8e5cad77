"""One `Attention` over several backends: which of them runs each plan, and that the results are right."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import attnlib
from attnlib import Batch
from attnlib.selection import ranking, router
from attnlib.selection.ranking import COMPUTE_BOUND
from tests.benchmarks import plugins
from tests.benchmarks.support import FIELDS, LAYER, by_kind, machine_in, save
from tests.cases import Case, assert_close, assert_lse_close

pytestmark = pytest.mark.forks

LENGTHS = {
    "paged prefill": [(40, 40), (20, 90)],
    "mixed": [(1, 300), (1, 200), (40, 40)],
    "decode": [(1, 2100)] * 8,
    "skewed decode": [(1, 17000)] + [(1, 30)] * 7,
    "long decode": [(1, 17000)],
    "small decode": [(1, 50), (1, 9)],
    "verification": [(3, 2100)] * 8,
}


@pytest.fixture(autouse=True)
def machine(tmp_path):
    with machine_in(tmp_path) as machine:
        machine.install("alpha", "beta", "eager", "hosted", "plain")
        yield machine


def case_of(lengths, **fields):
    return Case(lengths, device="cpu", dtype=torch.float32, **fields)


def favour(rival, *kinds):
    """A profile in which `rival` wins these kinds of batch, and alpha the others."""
    save(by_kind({"alpha": 100, rival: 200}, {kind: {rival: 10} for kind in kinds}))


def ran(attention, case, batch=None, graph=None):
    """The backend that runs the case, which it must get right."""
    attention.plan(case.batch() if batch is None else batch, graph=graph)
    plugins.RAN.clear()
    assert_close(attention.run(case.q, case.cache), case.want("decode"))
    (name,) = plugins.RAN
    return name


def test_each_plan_takes_the_route_that_explain_shows():
    favour("beta", "paged prefill", "skewed decode", "verification", "packed prefill")
    cases = {kind: case_of(lengths) for kind, lengths in LENGTHS.items()}
    spec = cases["decode"].spec
    backend = attnlib.select(spec)
    attention = backend.build(spec)
    taken = {kind: ran(attention, case) for kind, case in cases.items()}
    plugins.RAN.clear()
    cases["mixed"].check(backend, "prefill")
    taken["packed prefill"] = plugins.RAN[0]
    assert backend.name == "alpha+beta"
    assert [kind for kind, name in taken.items() if name == "alpha"] == [
        "mixed",
        "decode",
        "long decode",
        "small decode",
    ]
    assert taken == {route.batches: route.backend for route in attnlib.explain(spec).routes}


def test_a_decode_loop_changes_its_route_soon_after_it_has_changed_its_kind():
    favour("beta", "decode")
    case = case_of([(1, 2400)] * 8)
    attention, taken = attnlib.select(case.spec).build(case.spec), []
    for length in (1000, 2000, 2001, 2200, 2400, 1000):
        case.kv_lens = [length] * 8
        taken.append(ran(attention, case))
    assert taken == ["alpha", "alpha", "alpha", "beta", "beta", "alpha"]


def test_a_slight_gain_brings_in_no_second_backend_but_is_taken_from_one_in_use():
    save(by_kind({"alpha": 100, "beta": 101}, {"decode": {"beta": 99.5}, "mixed": {"beta": 99.5}}))
    assert attnlib.select(**FIELDS) is plugins.alpha
    save(by_kind({"alpha": 100, "beta": 101}, {"mixed": {"beta": 99.5}, "packed prefill": {"beta": 50}}))
    case = case_of(LENGTHS["mixed"])
    shown = {route.batches: route.backend for route in attnlib.explain(case.spec).routes}
    assert ran(attnlib.select(case.spec).build(case.spec), case) == shown["mixed"] == "beta"


def packed(length, count=1):
    return replace(LAYER, page_size=None).with_batch(f"{count}x{length}", ((length, length, count),))


def member_of(backend, *lengths, **options):
    rows = torch.zeros(sum(lengths), 4, 32)
    backend.prefill(rows, rows[:, :2], rows[:, :2], lengths, lengths, **options)
    return plugins.RAN[-1]


def test_within_a_kind_a_plan_follows_its_measured_times_or_else_the_model():
    short, long = {"alpha": 10, "beta": 20}, {"alpha": 130, "beta": 100}
    save({packed(20): short, packed(90): short, packed(300): long, packed(600): short, packed(4000): long})
    backend, shown = attnlib.select(**FIELDS, phase="prefill"), attnlib.explain(**FIELDS, phase="prefill")
    assert [(route.batches, route.backend) for route in shown.routes] == [
        ("packed prefill", "alpha"),
        ("packed prefill like 1x300", "beta"),
        ("packed prefill like 1x4000", "beta"),
    ]
    assert [member_of(backend, n) for n in (300, 600, 50, 4500)] == ["beta", "alpha", "alpha", "beta"]


def test_a_kernel_for_dense_shapes_gets_only_those_that_were_measured_and_no_call_for_an_lse(monkeypatch):
    """Ranked as on a GPU, where beta stands for `torch` with cuDNN."""
    monkeypatch.setattr(plugins.beta, "_compiles_dense_shapes", True)
    estimate = ranking._estimate
    monkeypatch.setattr(ranking, "_estimate", lambda *given: estimate(*given[:4], True, given[5]))
    save({packed(50, 2): {"alpha": 200, "beta": 100}})
    backend = attnlib.select(**FIELDS, phase="prefill")
    assert [member_of(backend, *each) for each in ((50, 50), (49, 51), (50, 50, 50))] == ["beta", "alpha", "alpha"]
    assert member_of(backend, 50, 50, return_lse=True) == "alpha"


def launch_in(alpha, beta, plan_us=0):
    """A profile with these host times. On the device alpha is a little faster, and reads 100 keys in a µs."""
    times = {}
    for workload in by_kind({}):
        us = sum(n * count * max(q / 50, 1) for q, n, count in workload.sequences) / 100
        times[workload] = {
            "alpha": {"us": us, "host_us": alpha},
            "beta": {"us": us * 1.1, "host_us": beta, "plan_us": plan_us},
        }
    save(times)


@pytest.mark.parametrize("phase", ["prefill", "decode", None])
def test_a_plan_that_the_host_bounds_goes_to_the_backend_with_the_least_host_time(phase):
    launch_in(alpha=40, beta=15)
    backend, shown = attnlib.select(**FIELDS, phase=phase), attnlib.explain(**FIELDS, phase=phase)
    assert backend.name == shown.chosen == "alpha+beta"
    assert all((route.backend == "beta") == route.batches.startswith("host-bound") for route in shown.routes)
    assert "beta 1.00, alpha 2.67 (15.0 µs of host time" in str(shown)
    for each in [phase] if phase else ["prefill", "decode"]:
        members = []
        for lengths in ([(128, 128)], [(1, 1000)] * 3, [(1, 1000)] * 5, [(700, 700)]):
            case_of(lengths).check(backend, each)
            members.append(plugins.RAN[-1])
        assert members == ["beta", "beta", "alpha", "alpha"]


def test_host_time_does_not_count_in_a_graph_bucket():
    launch_in(alpha=40, beta=15)
    case = case_of(LENGTHS["small decode"])
    attention = attnlib.select(case.spec).build(case.spec)
    assert (ran(attention, case), ran(attention, case, graph=(2, 2, 1))) == ("beta", "alpha")


@pytest.mark.parametrize("times", [(40, 38), (40, 15, 1000), (0, 15), (40, 0)], ids=str)
def test_a_gain_that_is_slight_or_lost_in_planning_or_unknown_brings_in_no_backend(times):
    launch_in(*times)
    assert attnlib.select(**FIELDS) is plugins.alpha


def prefixed(count, shared, queries=1, **fields):
    """Eight sequences, of which the first `count` have their first `shared` keys in the same pages."""
    case = case_of([(queries, 1100)] * 8, **fields)
    table = torch.randperm(8 * 69, generator=torch.Generator().manual_seed(0)).view(8, 69)
    table[:count, : shared // 16] = table[0, : shared // 16].clone()
    return case.spec, Batch([queries] * 8, [1100] * 8, table)


def member_for(spec, batch, graph=None):
    attention = attnlib.select(**FIELDS).build(spec)
    attention.plan(batch, graph=graph)
    return attention._current.kernel.member.name


def test_long_shared_prefixes_go_to_the_member_that_reads_them_once(monkeypatch):
    monkeypatch.setattr(router, "OWN_KERNELS", "beta")
    favour("beta", "packed prefill")
    assert member_for(*prefixed(8, 1024)) == member_for(*prefixed(3, 1088, queries=4)) == "beta"
    unshared = [prefixed(1, 1024), prefixed(8, 1008), prefixed(8, 1024, queries=40), prefixed(8, 1024, alibi=True)]
    unshared.append(prefixed(1, 0, sliding_window=20))
    unshared.append((unshared[0][0], Batch([1] * 8, [1100] + [9] * 7, unshared[0][1].page_table)))
    assert [member_for(*each) for each in unshared] == ["alpha"] * 6


@pytest.mark.parametrize(("us", "seqs", "member"), [(103, 16, "beta"), (103, 8, "alpha"), (120, 16, "alpha")])
def test_a_large_bucket_goes_to_that_member_if_it_is_nearly_as_fast(us, seqs, member, monkeypatch):
    monkeypatch.setattr(router, "OWN_KERNELS", "beta")
    save(by_kind({"alpha": 100, "beta": us}, {"packed prefill": {"beta": 10}}))
    assert member_for(*prefixed(1, 0), graph=(seqs, seqs, 1)) == member


def test_a_graph_bucket_keeps_one_route():
    favour("beta", "skewed decode", "decode")
    skewed, small = case_of(LENGTHS["skewed decode"]), case_of([(1, 30)] * 8)
    pair = case_of(LENGTHS["small decode"])
    attention = attnlib.select(small.spec).build(small.spec)
    assert (ran(attention, skewed), ran(attention, small)) == ("beta", "alpha")
    assert ran(attention, small, graph=(8, 8, 1)) == "beta"
    assert ran(attention, pair, graph=(2, 2, 1)) == "alpha"
    favour("beta", "packed prefill")
    attention.backend.route.cache_clear()
    assert ran(attention, skewed) == "alpha"
    assert ran(attention, skewed, graph=(8, 8, 1)) == "beta"


def test_a_bucket_avoids_a_member_that_cannot_replay():
    favour("eager", "small decode", "long decode")
    case = case_of(LENGTHS["small decode"])
    attention = attnlib.select(case.spec).build(case.spec)
    assert attention.graph_support == "uniform"
    assert (ran(attention, case), ran(attention, case, graph=(2, 2, 1))) == ("eager", "alpha")


def test_lengths_on_the_device_avoid_a_member_that_needs_them_on_the_host():
    favour("hosted", "small decode", "long decode")
    case = case_of(LENGTHS["small decode"])
    backend = attnlib.select(case.spec)
    kinds = ("small decode", "long decode")
    assert backend.route(case.spec, "decode", kinds) is plugins.hosted
    assert backend.route(case.spec, "decode", kinds, device_lengths=True) is plugins.alpha


def test_a_member_without_an_lse_is_neither_shown_nor_run_beside_one_that_has_it():
    favour("plain", "small decode")
    case = case_of(LENGTHS["small decode"])
    attention = attnlib.select(case.spec).build(case.spec)
    shown = {route.batches: route.backend for route in attnlib.explain(case.spec).routes}
    assert ran(attention, case) == shown["small decode"] == "alpha"
    lse = attention.run(case.q, case.cache, return_lse=True)[1]
    assert_lse_close(lse, case.run(plugins.TORCH, "decode", return_lse=True)[1], torch.float32)


def test_a_member_without_an_lse_takes_every_route_if_it_is_the_best_on_the_whole():
    save(by_kind({"alpha": 200, "plain": 100}, {"mixed": {"alpha": 90}}))
    case = case_of(LENGTHS["mixed"])
    assert ran(attnlib.select(case.spec).build(case.spec), case) == "plain"


@pytest.mark.parametrize("how", ["argument", "environment"])
def test_a_forced_backend_is_never_routed(how, monkeypatch):
    favour("beta", "paged prefill")
    forcing = {"backend": "beta"} if how == "argument" else {}
    if not forcing:
        monkeypatch.setenv("ATTNLIB_BACKEND", "BETA")
    assert attnlib.select(**FIELDS, **forcing) is plugins.beta
    explanation = attnlib.explain(**FIELDS, **forcing)
    assert (explanation.chosen, explanation.routes) == ("beta", ())
    assert "forced by name" in str(explanation)


def test_batch_invariance_is_never_routed_across_kernels():
    favour("beta", "paged prefill", "mixed", "decode", "verification")
    explanation = attnlib.explain(**FIELDS, batch_invariant=True)
    assert attnlib.select(**FIELDS, batch_invariant=True) is plugins.beta
    assert {route.backend for route in explanation.routes} == {"beta"}


def test_a_routed_backend_keeps_to_one_kernel_when_it_is_asked_for_invariance():
    favour("beta", "mixed")
    backend = attnlib.select(**FIELDS)
    case = case_of(LENGTHS["mixed"], batch_invariant=True)
    attention = backend.build(case.spec)
    attention.plan(case.batch())
    together = attention.run(case.q, case.cache)
    attention.plan(Batch([1], case.kv_lens[:1], case.table[:1]))
    assert torch.equal(attention.run(case.q[:1], case.cache), together[:1])
    assert (backend.name, plugins.RAN) == ("alpha+beta", ["alpha", "alpha"])


def test_a_routed_backend_refuses_what_no_member_supports():
    favour("beta", "mixed")
    spec = attnlib.Spec(4, 32, device="cpu", batch_invariant=True, device_lengths=True)
    with pytest.raises(attnlib.UnsupportedError, match=r"alpha\+beta cannot run"):
        attnlib.select(**FIELDS).build(spec)


def test_the_routed_backend_passes_conformance():
    for dtype, mask in product(("float32", "float16"), ("", "key_ranges", "tree", "bias")):
        layer = replace(LAYER.in_dtype(dtype), name=dtype + mask, **dict.fromkeys(mask.split(), True))
        save(by_kind({"alpha": 100, "beta": 200}, {kind: {"beta": 10} for kind in COMPUTE_BOUND}, layer))
    report = attnlib.conformance.check(attnlib.select(**FIELDS), cases=60, seed=0)
    assert report.passed, report
    assert set(plugins.RAN) == {"alpha", "beta"}


def test_routing_over_everything_leaves_out_what_select_would_never_choose():
    names = [member.name for member in router.everything("cpu").members]
    assert names == ["alpha", "beta", "eager", "hosted", "plain", "torch"]


@pytest.mark.parametrize("reads_it", [False, True])
def test_only_members_that_can_read_a_cache_ask_for_its_alignment(reads_it):
    """An fp8 head of 72 is aligned to 8 bytes. A library that needs 16 may still serve the same spec's packed keys."""
    strict = plugins.Noting("alpha", phase=("prefill", "decode") if reads_it else ("prefill",))
    strict.alignment = 16
    case = case_of([(3, 40)], heads=(2, 1), head_dim=72, kv_dtype=torch.float8_e5m2)
    routed = router.Routed([strict, attnlib.get_backend("torch")])
    if reads_it:
        with pytest.raises(attnlib.UnsupportedError, match="aligned to 16 bytes"):
            case.run(routed, "decode")
    else:
        assert_close(case.run(routed, "decode"), case.want("decode"))
