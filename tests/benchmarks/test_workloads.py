"""The workloads, their counts of work, and the check that comes before every timing."""

import json
from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib import InvalidInputError
from attnlib.base.features import features_on
from attnlib.benchmarks.kernels import timing
from attnlib.benchmarks.kernels.choosing import choose
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.reporting.report import load
from attnlib.benchmarks.workloads import BASELINE, FP8, HELD_OUT, PROFILE, VARIANTS, named
from tests.benchmarks.support import LAYER, report_of

CPU = torch.device("cpu")
RAGGED = LAYER.with_batch("ragged", ((1, 70, 2), (9, 33, 1), (20, 20, 3)))
VARIED = {
    "plain": RAGGED,
    "packed": replace(RAGGED, page_size=None),
    "window": replace(RAGGED, sliding_window=12),
    "cap": replace(RAGGED, soft_cap=30.0),
    "sinks": replace(RAGGED, sinks=True),
    "fp8": replace(RAGGED, dtype="bfloat16", kv_dtype=FP8),
    "spans": replace(LAYER, causal=False, key_ranges=True, span=8).with_batch("", ((29, 29, 2), (20, 20, 1))),
    "tree": replace(RAGGED, tree=True),
    "shared": replace(RAGGED, shared=16),
    "bias": replace(RAGGED, page_size=None, causal=False, bias=True),
    "own-v": replace(RAGGED, page_size=None, head_dim_v=16),
    "latent": replace(RAGGED, head_dim_v=24, latent=True, scale=0.3),
    "sparse": replace(RAGGED, top_k=6),
    "blocks": replace(RAGGED, top_k=3, index_block=4),
}


def output(workload):
    inputs = Inputs(workload, CPU)
    return inputs, inputs.run(inputs.plan(attnlib.get_backend("reference")))


def test_the_suites():
    assert len(BASELINE) == 16
    assert len({each.name for each in PROFILE + HELD_OUT}) == len(PROFILE + HELD_OUT)
    assert len(HELD_OUT) >= 20
    assert not {each.sequences for each in PROFILE} & {each.sequences for each in HELD_OUT}
    assert not {each.layer for each in PROFILE} & {each.layer for each in HELD_OUT}


@pytest.mark.parametrize("name", ["random", "random-1", "Random-20261229"])
def test_a_random_suite_is_repeatable_and_stays_out_of_profiles(name):
    drawn = named(name)
    assert drawn == named(name) != named("random-2")
    assert len({each.name for each in drawn}) == 48
    assert not {each.sequences for each in PROFILE} & {each.sequences for each in drawn}
    assert all(0 < queries <= keys and count for each in drawn for queries, keys, count in each.sequences)
    assert max(each.bytes_moved for each in drawn) < 2**34
    assert not report_of({each: {"a": 100} for each in drawn}).timings()


def test_a_random_workload_has_a_name_of_its_own():
    last = named("random")[-1]
    assert named(last.name) == (last,)
    with pytest.raises(InvalidInputError, match="random-SEED"):
        named("random-x")


@pytest.mark.parametrize("window", [None, 1, 12, 25, 500])
def test_the_work_is_that_of_the_mask(window):
    workload, pairs, keys = replace(RAGGED, sliding_window=window), 0, 0
    for queries, length in zip(workload.query_lens, workload.kv_lens, strict=True):
        mask = torch.ones(queries, length).tril(length - queries).triu(length - queries - (window or length) + 1)
        pairs, keys = pairs + int(mask.sum()), keys + int(mask.any(0).sum())
    assert workload.operations == pairs * 4 * (2 * 32 + 2 * 32)
    assert workload.bytes_moved == (2 * keys * 2 + 2 * sum(workload.query_lens) * 4) * 32 * 4


@pytest.mark.parametrize("workload", VARIED.values(), ids=VARIED)
def test_the_check_agrees_with_the_oracle(workload):
    inputs, out = output(workload)
    assert inputs.error(out) <= inputs.tolerance / 4


@pytest.mark.parametrize("dropped", [{"sliding_window": None}, {"soft_cap": None}, {"sinks": False}], ids=str)
def test_the_check_notices_a_dropped_feature(dropped):
    inputs, _ = output(replace(RAGGED, sliding_window=12, soft_cap=30.0, sinks=True))
    lacking = Inputs(replace(inputs.workload, **dropped), CPU)
    lacking.q = inputs.q
    assert inputs.error(lacking.run(lacking.plan(attnlib.get_backend("reference")))) > inputs.tolerance


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("spans", {"span": 0}),
        ("tree", {"tree": False}),
        ("shared", {"shared": 0}),
        ("bias", {"bias": False}),
        ("latent", {"latent": False}),
        ("sparse", {"top_k": None}),
    ],
)
def test_the_check_notices_a_dropped_variant(name, dropped):
    inputs, _ = output(VARIED[name])
    assert inputs.error(output(replace(inputs.workload, **dropped))[1]) > inputs.tolerance


@pytest.mark.parametrize("name", ["spans", "tree", "shared", "bias"])
def test_the_work_of_a_variant_is_what_is_seen(name):
    inputs = Inputs(workload := VARIED[name], CPU)
    seen = [inputs._seen(seq, list(range(count))) for seq, count in enumerate(inputs.query_lens)]
    assert workload.operations == sum(int(each.sum()) for each in seen) * 4 * 4 * 32
    size = workload.page_size or 1
    slots = {
        (int(row[j // size]), j % size) for row, n in zip(inputs._pages, inputs.kv_lens, strict=True) for j in range(n)
    }
    assert (
        workload.bytes_moved == (2 * len(slots) * 2 + 2 * len(inputs.q) * 4) * 32 * 4 + workload.bias * 4 * 20 * 70 * 4
    )


def test_a_sparse_query_chooses_distinct_keys_and_only_those_count():
    inputs = Inputs(workload := replace(VARIED["latent"], top_k=6), CPU)
    positions = [at for q, n in zip(inputs.query_lens, inputs.kv_lens, strict=True) for at in range(n - q, n)]
    for row, position in zip(inputs.keys["indices"].tolist(), positions, strict=True):
        chosen = [key for key in row if key != -1]
        assert len(chosen) == len(set(chosen) & set(range(position + 1))) == min(6, position + 1)
    assert workload.operations == int((inputs.keys["indices"] >= 0).sum()) * 4 * (2 * 32 + 2 * 24)
    assert replace(workload, sequences=((1, 70, 3),)).bytes_moved == 3 * (6 * 2 * 32 + 4 * (32 + 24)) * 4
    assert replace(workload, sequences=((200, 200, 1),)).bytes_moved == (200 * 2 * 32 + 200 * 4 * (32 + 24)) * 4


def test_the_variants_survive_a_report_and_a_profile(tmp_path):
    report = report_of({each: {"a": 100} for each in VARIANTS + BASELINE[:1]})
    (path := tmp_path / "run.json").write_text(report.to_json())
    assert load(path) == report
    for row, workload in zip(report.timings(), report.results, strict=True):
        assert features_on(row) == features_on(workload)
        assert (row.causal, row.span, row.shared) == (workload.causal, workload.span, workload.shared)


def test_the_check_notices_nan_in_any_row():
    inputs, out = output(RAGGED)
    for row in range(len(out)):
        assert inputs.error(out.index_fill(0, torch.tensor(row), torch.nan)) > inputs.tolerance


def test_a_time_is_the_median_and_its_spread_the_interquartile_range(monkeypatch):
    now, costs = [0.0], iter([10, 20, 30, 60, 900] * 1000)

    def work():
        now[0] += next(costs) / 1e6

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    timed = timing.time_eager(work, CPU, budget_ms=20)
    assert (timed.us, timed.spread_us) == pytest.approx((30, 60 - 20), abs=1e-6)
    assert timed.repeats > 50


@pytest.mark.gpu
def test_a_graph_replays_what_it_captured():
    count = torch.zeros((), device="cuda")
    timed = timing.time_graph(lambda: count.add_(1), budget_ms=5)
    assert count.item() > timed.repeats >= 3


def test_a_cpu_gets_small_float32_workloads_under_names_of_their_own():
    chosen = choose(CPU)
    assert [each.name for each in chosen] == [f"{each.name}-small" for each in BASELINE]
    assert {each.dtype for each in chosen} == {"float32"}
    assert choose(CPU, ["Mixed"], small=False)[0].sequences == ((1, 4096, 63), (2048, 2048, 1))


def test_a_sweep_takes_every_size_at_every_length():
    chosen = choose(CPU, sweep="prefill", batch="1, 3", length="100 2K", page_size=64, kv_dtype="fp8")
    assert [each.sequences for each in chosen] == [((n, n, size),) for n in (100, 2048) for size in (1, 3)]
    assert chosen[-1].name == f"prefill-3x2k-{FP8}-page64"
    assert choose(CPU, batch="5", length="7")[0].sequences == ((1, 7, 5),)


@pytest.mark.parametrize("sizes", ["", "0", "-1", "1.5", "4,096", "many", "9999999999k"])
def test_a_bad_size_is_refused(sizes):
    with pytest.raises(InvalidInputError, match="--length"):
        choose(CPU, length=sizes)


def test_a_model_gives_each_of_its_layer_shapes_from_its_config_alone(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "num_hidden_layers": 2, "vocab_size": 64}
    config |= {"hidden_size": 36, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 2}
    config |= {"head_dim": 24, "sliding_window": 48, "attn_logit_softcapping": 20.0}
    (folder := tmp_path / "Tiny").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    chosen = choose(CPU, model=str(folder), batch="2", length="64")
    assert {(each.name, each.sliding_window) for each in chosen} == {
        ("tiny-decode-2x64", None),
        ("tiny-window48-decode-2x64", 48),
    }
    assert {(x.num_heads, x.num_kv_heads, x.head_dim, x.soft_cap) for x in chosen} == {(6, 2, 24, 20.0)}
    assert len(choose(CPU, model=str(folder / "config.json"))) == 20
