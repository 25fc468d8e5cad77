"""What is drawn, and what it is held to."""

import math
from dataclasses import replace
from hashlib import sha256
from itertools import islice

import pytest
import torch

import attnlib
from attnlib import Exclusion, registry
from attnlib.base.features import features_on
from attnlib.base.memory import is_aligned
from attnlib.conformance import Case, check, reproduce, target
from attnlib.conformance.case import BIAS_DTYPES, BIAS_STRIDES, BIAS_VALUES, CHOICES, RANGES, STRIDES, TREES, VARIANTS
from attnlib.conformance.checking.diagnosis import diagnose
from attnlib.conformance.checking.oracle import expect
from attnlib.conformance.checking.properties import PROPERTIES
from attnlib.conformance.checking.serving import moved_up
from attnlib.conformance.generation.layout import bits, overshooting, place
from attnlib.conformance.generation.schedule import Schedule
from attnlib.conformance.generation.shapes import ShapeSampler, shape_of
from attnlib.conformance.generation.values import generate
from attnlib.conformance.settings import CheckSettings
from attnlib.conformance.target import BackendUnderTest
from attnlib.hardware import named_gpu
from tests.conformance.faults import CapIgnored, FiniteMask
from tests.conformance.kernels import Everything, Masked, Plain, Rounded

CPU = torch.device("cpu")


def drawn(backend, count, **settings):
    return list(
        islice(Schedule(BackendUnderTest(backend, CPU), CheckSettings(cases=count, **settings), lambda: 0), count)
    )


def test_a_run_meets_the_edges():
    cases = drawn(Plain.backend(), 220)
    pairs = {pair for case in cases for pair in case.lengths}
    assert {(0, 0), (1, 0), (1, 16), (1, 17)} <= pairs
    assert any(queries > keys > 0 for queries, keys in pairs)
    assert max(keys for _, keys in pairs) > 32768
    assert {3, 5, 7} <= {case.heads // case.kv_heads for case in cases}
    assert {case.pages for case in cases} == {"ordered", "shuffled", "shared"}
    assert any(case.soft_cap and case.sliding_window and not case.causal and case.kv_dtype for case in cases)
    assert {case.check for case in cases} == set(PROPERTIES) - {"far_pages"}


def test_a_run_meets_every_kind_of_mask():
    cases = drawn(Masked.backend(), 176)
    biased, shared = [case for case in cases if case.bias], [case for case in cases if case.prefixes]
    assert {case.ranges for case in cases if case.key_ranges} == {"mixed", *RANGES[1:]}
    assert {case.trees for case in cases if case.tree} == {"mixed", *TREES[1:]}
    assert {case.masks_on_device for case in cases if case.tree} == {False, True}
    assert {case.bias_dtype for case in biased} == set(BIAS_DTYPES)
    assert {case.bias_strides for case in biased} == set(BIAS_STRIDES)
    assert {case.bias_values for case in biased} == set(BIAS_VALUES)
    assert all({dim in case.bias_dims for case in biased} == {False, True} for dim in "shqk")
    assert any(case.tree and case.key_ranges and case.bias and case.sliding_window and case.alibi for case in cases)
    assert {len(case.prefixes) for case in shared} == {1, 2, 3}
    assert any(case.tree for case in shared)
    assert any(case.check == "graph" for case in shared)


@pytest.mark.parametrize("seed", range(5))
def test_the_first_round_replays_each_mask_in_a_graph(seed):
    replayed = [case for case in drawn(Masked.backend(), 28, seed=seed) if case.check == "graph"]
    assert all(any(getattr(case, name) for case in replayed) for name in ("key_ranges", "tree", "bias"))


def test_a_run_pairs_latent_and_sparse_attention_with_the_other_features():
    cases = drawn(Everything.backend(), 190)
    for name in VARIANTS:
        own = [case for case in cases if name in features_on(case)]
        assert {case.phase for case in own} == {"prefill", "decode"}
        for other in ("kv_dtype", "soft_cap", "sliding_window", "alibi", "sinks", "key_ranges", "tree", "bias"):
            assert any(getattr(case, other) for case in own), (name, other)
        assert any(case.check == "graph" and case.kv_dtype for case in own)
    assert {case.choices for case in cases if case.top_k} == {"mixed", *CHOICES[1:]}
    assert any(case.choices_per_head and case.kv_heads > 1 for case in cases)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("triton", {(16, 576, 512, 2048), (64, 576, 512, 2048), (64, 576, 512, None), (16, 512, 512, None)}),
        ("fa3", {(64, 576, 512, None), (32, 320, 256, None)}),
    ],
)
def test_a_quarter_of_a_gpus_shapes_are_variants_and_models_layers_among_them(name, layers, monkeypatch):
    monkeypatch.setattr(target, "hardware_of", lambda device: named_gpu("H100"))
    monkeypatch.setattr(BackendUnderTest, "build", (None, None))
    tested = BackendUnderTest(registry.declared(name), torch.device("cuda:0"))
    shards = [ShapeSampler(tested, CheckSettings(seed=seed)) for seed in range(16)]
    shapes = [shard.new() for shard in shards for _ in range(4)]
    assert 14 <= sum(bool(features_on(shape).keys() & VARIANTS) for shape in shapes) <= 16
    found = {(shape.heads, shape.head_dim, shape.v_dim, shape.top_k) for shape in shapes}
    assert layers | {(16, 576, 512, None), (128, 576, 512, None), (8, 192, 128, None)} <= found


@pytest.mark.parametrize("wanted", [["latent"], ["index_block"], ["head_dim_v", "tree"]], ids=str)
def test_a_run_can_be_aimed_at_features(wanted):
    on = [features_on(case).keys() & wanted for case in drawn(Everything.backend(), 60, only={"feature": wanted})]
    assert all(on)
    assert set().union(*on) == set(wanted)


def test_a_run_aimed_at_an_undeclared_feature_checks_nothing_and_fails():
    report = check(Plain.backend(), cases=5, only={"feature": "latent"})
    assert not report.passed
    assert "that the narrowing leaves" in str(report)


@pytest.mark.parametrize("fields", [{}, {"head_dim_v": 8}, {"head_dim_v": 40}, {"head_dim_v": 8, "latent": True}])
@pytest.mark.parametrize("strides", STRIDES)
def test_a_cache_keeps_its_pages_when_they_are_moved_up(fields, strides):
    """`far_pages` itself needs CUDA."""
    shape = Case(phase="decode", dtype="float16", head_dim=24, heads=2, kv_heads=2, layout="HND", strides=strides)
    case = replace(shape, kv_dtype="float8_e4m3fn", kv_scales="heads", lengths=((1, 40),), **fields)
    near = place(generate(case, CPU), 16).cache
    far = moved_up(near, 5)
    assert (far.latent, far.layout) == (case.latent, "HND")
    assert all(bits(a[5:]).equal(bits(b)) for a, b in ((far.k, near.k), (far.v, near.v)))
    assert all(is_aligned(pages, 16) for pages in (near.k, near.v, far.k, far.v))


def test_indices_that_overshoot_lie_past_their_sequence_and_do_not_repeat():
    """Only a GPU is given these."""
    case = Case(phase="decode", dtype="float16", head_dim=8, lengths=((2, 9), (0, 3), (1, 0)), top_k=5, index_block=4)
    problem = generate(case, CPU)
    indices = overshooting(torch.cat([each.indices for each in problem.sequences]), problem)
    assert indices[:, 0].tolist() == [[1, 0, 4, -1, 5], [2, 1, 0, -1, 5], [0, -1, 1, -1, 2]]


def test_nested_groups_share_whole_pages_and_a_fork_its_last_one_too():
    lengths = ((1, 70),) * 12 + ((1, 40),) * 4
    case = Case(phase="decode", dtype="float32", head_dim=8, lengths=lengths, prefixes=(20, 48), seed=2)
    table = place(generate(case, CPU), 1).table
    groups = [len({tuple(row[: pages + 1]) for row in table[:12]}) for pages in range(4)]
    assert 1 < groups[0] < groups[1] == groups[2] < groups[3] == 12
    assert any(fork[:3] == row[:3] for fork in table[12:] for row in table[:12])


def test_cases_stay_inside_narrow_regions():
    declared = {"head_dim": 64, "page_size": [32, 256], "group_size": [1, 4], "causal": True, "query_len": 1}
    cases = drawn(attnlib.wrap("narrow", decode=Plain().decode, device="cpu", **declared), 200)
    assert len(cases) == 200
    assert {(case.phase, case.head_dim, case.causal, case.soft_cap) for case in cases} == {("decode", 64, True, None)}
    assert {case.page_size for case in cases} == {32, 256}
    assert {queries for case in cases for queries, _ in case.lengths} == {1}


def test_a_run_compiles_no_more_shapes_than_it_is_allowed():
    assert len({shape_of(case) for case in drawn(Plain.backend(), 300, shapes=3)}) == 3


def test_the_seed_decides_the_cases():
    first, again, other = (drawn(Plain.backend(), 30, seed=seed) for seed in (4, 4, 5))
    assert first == again != other


def test_a_seed_gives_the_sweep_that_it_always_gave():
    """Stored reports name their seeds. These cases come before the first that Hypothesis draws."""
    features = ["soft_cap", "sliding_window", "alibi", "sinks", "return_lse", "batch_invariant", "device_lengths"]
    backend = Plain.backend()
    backend.regions = [
        attnlib.Region(device=None, dtype=[torch.float16], head_dim=None, **dict.fromkeys(features, True))
    ]
    cases = [sorted(case.changes().items()) for case in drawn(backend, 150)]
    assert sha256(repr(cases).encode()).hexdigest()[:16] == "afc6e24d776a0c53"


@pytest.mark.parametrize(("kind", "field"), [(CapIgnored, "soft_cap"), (FiniteMask, "extreme_scores")])
def test_a_known_fault_is_left_out(kind, field):
    backend = kind.backend(torch.float32)
    assert not check(backend, cases=60, max_len=40, max_failures=1).passed
    backend = kind.backend(torch.float32)
    backend.exclusions = [Exclusion({field: [True]}, versions=">=0", reason="known", reproducer="known.py")]
    assert check(backend, cases=60, max_len=40).passed


@pytest.mark.parametrize("only", [{}, {"feature": VARIANTS, "group_size": [1, 3]}], ids=["any", "variants"])
def test_the_expected_result_is_the_reference_backends(only):
    reference = attnlib.get_backend("reference")
    for case in drawn(reference, 24, max_len=100, max_score=300, only={"dtype": "float64"} | only):
        problem = generate(replace(case, return_lse=True), CPU)
        expected, (out, lse) = expect(problem), place(problem, 1).call(reference)
        torch.testing.assert_close(out[expected.rows], expected.out, rtol=1e-7, atol=1e-7)
        torch.testing.assert_close(lse[expected.rows], expected.lse.float())


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_every_diagnosis_can_be_tried_with_every_feature_on(phase):
    sizes = {"head_dim": 16, "head_dim_v": 8, "heads": 4, "kv_heads": 2, "lengths": ((3, 20), (2, 0), (0, 5), (4, 1))}
    switches = dict.fromkeys(("latent", "choices_per_head", "key_ranges", "tree", "bias", "alibi", "sinks"), True)
    problem = generate(Case(phase=phase, dtype="float32", top_k=3, index_block=4, **sizes, **switches), CPU)
    assert diagnose(problem, (torch.full((9, 4, 8), 77.0), None), until=math.inf) == []


def test_a_probe_shows_the_mask_and_allows_nothing_outside_it():
    case = Case(phase="prefill", dtype="bfloat16", head_dim=32, lengths=((8, 8),), sliding_window=4)
    problem = generate(case, CPU)
    expected, v = expect(problem), problem.sequences[0].v[:, 0].double()
    assert not problem.sequences[0].q.any()
    own = [int(((v[key] == 1) & (v.sum(0) == 1)).nonzero()[0]) for key in range(8)]
    assert expected.out[7, 0, own].tolist() == pytest.approx([0] * 4 + [0.25] * 4)
    assert expected.out_bound[7, 0, own[:4]].tolist() == [0] * 4
    assert expected.out_bound[7, 0, own[4:]].max() < 0.25 * 4 * 2**-8


def test_new_values_in_an_old_cache_stay_within_float16():
    shape = Case(phase="decode", dtype="float16", kv_dtype="float8_e5m2", head_dim=16, heads=4, kv_heads=4)
    case = replace(shape, lengths=((1, 49),), values="mixed", kv_scales="heads", check="repeat", seed=780476)
    reproduce(Rounded.backend(), case)


@pytest.mark.parametrize("name", PROPERTIES)
@pytest.mark.parametrize("lengths", [((0, 0),), ((0, 0), (0, 119))])
@pytest.mark.parametrize("fp8_query", [False, True])
def test_a_batch_without_queries_raises_no_false_alarm(name, lengths, fp8_query):
    layer = Case(phase="decode", dtype="bfloat16", kv_dtype="float8_e4m3fn", head_dim=16, return_lse=True)
    case = replace(layer, lengths=lengths, allow_fp8_query=fp8_query, check=name)
    reproduce("torch", case, device="cpu")
    assert expect(generate(case, CPU)).out.shape == (0, case.heads, 16)


def test_an_fp8_cache_earns_fp8_roundoff_only_with_fp8_queries():
    plain = Case(phase="decode", dtype="bfloat16", head_dim=64, lengths=((4, 100),), scores="normal")
    fp8 = replace(plain, kv_dtype="float8_e4m3fn", kv_scales="powers")
    cases = plain, fp8, replace(fp8, allow_fp8_query=True)
    narrow, same, wide = (float(expect(generate(case, CPU)).out_bound.mean()) for case in cases)
    assert same == pytest.approx(narrow, rel=0.1)
    assert wide > 10 * narrow
