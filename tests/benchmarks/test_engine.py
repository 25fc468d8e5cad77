"""`attnlib bench engine`, on a tiny model."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from attnlib import Spec
from attnlib.benchmarks.end_to_end import engine
from attnlib.benchmarks.end_to_end.reads import Reads
from attnlib.benchmarks.perplexity import perplexity, topics
from tests import commands
from tests.reference_engine import models

pytestmark = pytest.mark.forks


def test_each_entrant_is_timed_or_says_why_not(tmp_path):
    models.config("llama").save_pretrained(tmp_path)
    options = "-b", "torch,transformers,nonesuch", "-w", "batch_32", "--repeats", 1, "--load-format", "dummy", "--json"
    status, out, _ = commands.run("bench", "engine", tmp_path, *options)
    ours, peer, unknown = json.loads(out)["engines"]
    assert (status, ours["detail"], unknown["runs"]) == (0, "torch", [])
    assert "unknown backend" in unknown["detail"]
    assert min(ours["runs"][0][name] for name in ("tokens_per_s", "first_token_ms", "per_token_ms", "host_mib")) > 0
    assert ours["runs"][0]["read_gb_per_s"] > 0
    assert (peer["runs"][0]["tokens_per_s"] > 0, peer["runs"][0]["first_token_ms"]) == (True, None)


def test_the_table_names_what_did_not_run():
    ran = engine.EngineResult("auto", "triton", 20.0, [engine.WorkloadRun("batch_1", 1234.5, 12.0, None, 900.0)])
    table, *notes = engine.describe([ran, engine.EngineResult("fa3", "not installed")])
    assert table.rows == [["auto", "batch_1", "1,234", "12.0", "", "900", "", ""]]
    assert notes[1] == "fa3: did not run (not installed)"


def test_each_draw_of_shared_traffic_has_one_new_prefix():
    (first, lengths), (second, _) = (engine.TRAFFIC["shared_128"].draw(seed, 50_000) for seed in (0, 1))
    assert (len({tuple(each[:3000]) for each in first}), len({tuple(each[3000:3020]) for each in first})) == (1, 128)
    assert first[0][:16] != second[0][:16]
    assert (lengths, {len(each) for each in first} <= set(range(3020, 3061))) == ([128] * 128, True)


def test_an_unknown_workload_is_refused():
    assert "unknown workload batch_3;" in commands.run("bench", "engine", "llama-8b", "-w", "batch_3").err


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("qwen3-0.6b", 596_049_920),
        ("qwen2.5-3b", 3_085_938_688),
        ("Llama-8B", 8_030_261_248),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("deepseek-v2-lite", 15_706_484_224),
    ],
)
def test_the_shapes_have_the_sizes_of_their_models(shape, parameters):
    with engine.model_of(shape, {}) as options, torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options["model"]))
    assert model.num_parameters() == parameters


def test_the_bytes_that_decoding_must_read():
    with engine.model_of("qwen3-30b-a3b", {}) as options, torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options["model"]))
    reads = Reads.of(model, [Spec(32, 128, num_kv_heads=4, dtype=torch.bfloat16, device="cpu")] * 48)
    expert, key = 2 * 48 * 3 * 2048 * 768, 2 * 48 * 2 * 4 * 128
    dense = 2 * (30_532_122_624 - 151936 * 2048) - 128 * expert
    assert reads.total([9], [2]) == dense + 8 * expert + 10 * key
    # Two tokens have half an expert in common, on average.
    assert reads.total([9, 19], [2, 3], shared=4) == 2 * dense + (15.5 + 8) * expert + (10 + 20 - 4 + 21) * key


@pytest.mark.hub
def test_perplexity_equals_that_of_transformers_loss():
    name = "EleutherAI/pythia-14m"
    ids = AutoTokenizer.from_pretrained(name)(max(topics.values(), key=len), return_tensors="pt").input_ids[:, :40]
    expected = models.judge(name)(ids, labels=ids).loss.exp().item()
    assert perplexity(name, "auto", passages=1, length=40) == pytest.approx(expected, rel=1e-3)
