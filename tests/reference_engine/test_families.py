"""Float32 output equals transformers', for real checkpoints and for a tiny one of each family."""

import json

import pytest
import torch

import attnlib
from attnlib.reference_engine import LLM
from attnlib.reference_engine.models.decoder import Decoder
from attnlib.reference_engine.models.families import FAMILIES
from tests.reference_engine import models

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.707}


def assert_equals_transformers(folder, results, max_tokens):
    judge = models.judge(folder)
    for result in results:
        [output] = result.outputs
        assert output.token_ids == models.greedy_tokens(judge, result.prompt_token_ids, max_tokens)
        tokens = result.prompt_token_ids[1:] + output.token_ids
        found = [
            entry[token].logprob
            for entry, token in zip(result.prompt_logprobs[1:] + output.logprobs, tokens, strict=True)
        ]
        expected = models.forced_logits(judge, result).log_softmax(dim=1)[range(len(tokens)), tokens]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


def scored(max_tokens):
    return models.greedy(max_tokens, logprobs=0, prompt_logprobs=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-14m"]
)
def test_real_models_equal_transformers(name):
    prompts = [
        "Hello",
        "The three largest cities of Japan are",
        "def fibonacci(n):\n    '''Return the nth term, naïvely.'''\n    if",
    ]
    llm = LLM(name, device="cpu", num_pages=16)
    results, tokenizer = llm.generate(prompts, models.greedy(12), use_tqdm=False), llm.get_tokenizer()
    judge = models.judge(name)
    for prompt, result in zip(prompts, results, strict=True):
        expected = models.greedy_tokens(judge, tokenizer.encode(prompt), 12)
        assert result.outputs[0].token_ids == expected
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    if tokenizer.chat_template:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        [answer] = llm.chat(question, models.greedy(20), use_tqdm=False)[0].outputs
        assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")


@pytest.mark.parametrize("family", models.FAMILIES | {name: x for name, x in FAMILIES.items() if not x.image_processor})
def test_each_family_equals_transformers_through_chunking_preemption_and_prefix_hits(checkpoint, family):
    llm = models.load(checkpoint(family), page_size=4, num_pages=8, max_num_batched_tokens=7)
    assert isinstance(llm.engine.runner.model, Decoder) == (family in FAMILIES)
    prompts = models.prompts(3, 2, 4, 1, 19, 11)
    results = llm.generate(prompts, scored(10), use_tqdm=False)
    assert llm.engine.scheduler.preemptions
    assert_equals_transformers(checkpoint(family), results, 10)
    llm.engine.overlap = True  # as on a GPU
    again = llm.generate(prompts[-1:] * 2 + prompts, models.greedy(10), use_tqdm=False)
    assert again[1].num_cached_tokens in (4, 8)  # a window's pages are evicted sooner
    assert models.tokens_of(again) == models.tokens_of(results[-1:] * 2 + results)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("llama", {"hidden_act": "relu"}),
        ("qwen2", {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}),
        ("gemma2", {"final_logit_softcapping": None, "attn_logit_softcapping": None}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "q_lora_rank": 8}),
        ("deepseek_v2", {"rope_parameters": YARN, "attention_bias": True, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"rope_parameters": YARN, "rope_interleave": False, "norm_topk_prob": False}),
        ("gemma3_text", {"final_logit_softcapping": 9.0, "tie_word_embeddings": True}),
        ("nemotron", {"num_key_value_heads": 2}),  # its layers drop keyword arguments
        # Hybrid families, with attention in every layer.
        ("lfm2", {"num_key_value_heads": 2}),
        ("granitemoehybrid", {"num_key_value_heads": 2, "layer_types": ["attention"] * 2, "mamba_n_heads": 4}),
    ],
)
def test_less_common_settings(tmp_path, family, settings):
    llm = models.load(models.save(tmp_path, family, **settings), page_size=2)
    assert_equals_transformers(tmp_path, llm.generate(models.prompts(14, 2), scored(5), use_tqdm=False), 5)


@pytest.mark.parametrize("load", [models.load, models.through_transformers])
def test_a_model_gives_the_rows_that_are_asked_for_or_else_all(checkpoint, load):
    runner, tokens = load(checkpoint("gemma2")).engine.runner, torch.arange(5)
    with torch.inference_mode():
        every, some = (
            runner.model.logits(runner.model.hidden(tokens, tokens, lambda q, *_: q, rows))
            for rows in (None, torch.tensor([4, 1]))
        )
    torch.testing.assert_close(some, every[[4, 1]], atol=1e-4, rtol=1e-4)
    assert runner.dummy_run(5, 2).shape == (2, models.VOCAB)


def test_the_old_spelling_of_scaled_rope_means_the_same(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 32
    path = models.save(tmp_path, "llama", rope_parameters={**rope, "rope_theta": 500.0}) / "config.json"
    config, found = json.loads(path.read_text()), []
    old = {name: value for name, value in config.items() if name != "rope_parameters"} | {"rope_theta": 500.0}
    for each in (config, old | {"rope_scaling": rope}, old):
        path.write_text(json.dumps(each))
        found.append(models.tokens_of(models.load(tmp_path).generate(models.prompts(40), models.greedy())))
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "factor": 16.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope(tmp_path, rope):
    models.save(tmp_path, "llama", rope_parameters={**rope, "rope_theta": 1e4, "original_max_position_embeddings": 32})
    llm = models.load(tmp_path, max_model_len=None)
    assert llm.max_model_len == (32 if rope["rope_type"] == "longrope" else 512)
    assert_equals_transformers(tmp_path, llm.generate(models.prompts(27, 20), scored(5), use_tqdm=False), 5)


def test_a_sequence_resumes_on_large_pages(checkpoint):
    llm = models.load(checkpoint("llama"), page_size=256, num_pages=3)
    results = llm.generate(models.prompts(254, 257), scored(6), use_tqdm=False)
    assert llm.engine.scheduler.preemptions
    assert_equals_transformers(checkpoint("llama"), results, 6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")
def test_the_interpreted_triton_kernels_run_a_model(checkpoint):
    pytest.importorskip("triton")
    llm = models.load(checkpoint("gemma2"), backend="triton", max_num_batched_tokens=8)
    assert {backend.name for backend in llm.backends.values()} == {"triton"}
    assert_equals_transformers(checkpoint("gemma2"), llm.generate(models.prompts(3, 10), scored(3), use_tqdm=False), 3)


def test_a_latent_cache_holds_one_head_in_one_tensor(checkpoint):
    attention = models.load(checkpoint("deepseek_v2"), page_size=4).engine.runner.attention
    assert [(cache.latent, cache.k.shape) for cache in attention.caches] == [(True, (64, 4, 1, 48))] * 2
    assert 64 * attention.page_bytes == sum(cache.k.nbytes for cache in attention.caches)


def test_each_layers_options_reach_attnlib(checkpoint):
    gemma, oss, llama = (models.load(checkpoint(family)) for family in ("gemma2", "gpt_oss", "llama"))
    assert [(s.sliding_window, s.soft_cap, s.scale) for s in gemma.backends] == [(6, 2, 7**-0.5), (None, 2, 7**-0.5)]
    assert [(s.sliding_window, s.sinks) for s in oss.backends] == [(6, True), (None, True)]
    assert [(e.spec, e.chosen) for e in gemma.explanations] == [(spec, "torch") for spec in gemma.backends]
    assert list(llama.backends) == [attnlib.Spec(4, 16, num_kv_heads=2, device="cpu")]
    assert (len(llama.engine.runner.attention.attentions), len(llama.engine.runner.attention.caches)) == (1, 2)
