"""What `LLM` accepts, and what it refuses before it reads any weights."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, ByT5Tokenizer

import attnlib
from attnlib.reference_engine import LLM
from attnlib.reference_engine.execution import memory_profile
from attnlib.reference_engine.models.weights import WeightLoader
from tests.reference_engine import models
from tests.reference_engine.models import refused


@pytest.fixture
def config_only(tmp_path):
    models.config("gemma2").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("t5", {}, "encoder-decoder"),
        ("bart", {"is_encoder_decoder": False}, "encoder family"),
        ("roberta", {"is_decoder": True}, "encoder family"),
        ("vit", {}, "not a causal language model"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "MLA.*unquantised"),
        ("deepseek_v2", {"mlp_bias": True}, "MLA.*without MLP biases"),
        ("rwkv", {}, "(recurrent|attention interface)"),
        ("mamba", {}, "linear_attention layers"),
        ("qwen3_next", {}, "linear_attention layers"),
        ("gemma3_text", {"use_bidirectional_attention": True, "num_hidden_layers": 2}, "not causal"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma2", {"use_bidirectional_attention": True, "num_hidden_layers": 2}, "not causal"),
        ("doge", {"num_hidden_layers": 2}, "mask of its own"),
        ("jetmoe", {"num_hidden_layers": 2}, "branches on computed values"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("llama", {"num_hidden_layers": 2, "hidden_act": "nonesuch"}, "cannot build a model from its config$"),
    ],
)
def test_a_model_that_would_run_wrong_is_refused_by_name(tmp_path, family, settings, reason):
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    with refused(rf"cannot run {tmp_path} \({family}\): .*{reason}"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 512),
        ({"rope_type": "longrope", "factor": 16.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}, 32),
    ],
)
def test_rope_that_follows_the_batch_is_refused(tmp_path, rope, limit):
    extra = {"original_max_position_embeddings": limit} if rope["rope_type"] == "longrope" else {}
    models.config("llama", rope_parameters={**rope, **extra, "rope_theta": 1e4}).save_pretrained(tmp_path)
    with refused(f"up to {limit} tokens: .*{rope['rope_type']} RoPE"):
        models.load(tmp_path, max_model_len=limit + 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tensor_parallel_size", 3),
        ("dtype", "int8"),
        ("kv_cache_dtype", "fp4"),
        ("load_format", "gguf"),
        ("backend", "nonesuch"),
        ("device", "abacus"),
        ("max_model_len", 513),
        ("page_size", 0),
        ("num_pages", -1),
        ("max_num_seqs", 0),
        ("max_num_batched_tokens", 1.5),
        ("gpu_memory_utilization", 90),
        ("trust_remote_code", "no"),
        ("seed", "1"),
        ("kv_cache_dtype", "bfloat16"),
        ("gpu_memory_utilization", 10**400),
        ("max_num_seqs", 10**400),
        ("revision", 3),
        ("tokenizer", ""),
        ("hf_token", 1),
        ("override_generation_config", "{}"),
    ],
)
def test_a_bad_argument_is_named(config_only, name, value):
    with refused(name):
        models.load(config_only, **{name: value})


def test_the_backend_is_settled_before_weights_load(config_only):
    without_cap = attnlib.wrap("plain", decode=attnlib.get_backend("torch").decode, device="cpu", sliding_window=True)
    with pytest.raises(attnlib.UnsupportedError, match=r"plain cannot run .*soft.cap"):
        models.load(config_only, backend=without_cap)
    with pytest.raises(attnlib.NoBackendError, match="forced backend triton"):
        models.load(config_only, backend="triton", page_size=3)
    with refused("cannot load the weights"):
        models.load(config_only)


def test_the_page_size_follows_the_backend(checkpoint):
    picky = attnlib.wrap("picky", decode=attnlib.get_backend("torch").decode, device="cpu", page_size=256)
    llms = models.load(checkpoint("llama"), backend=picky), models.load(checkpoint("llama"))
    assert [llm.page_size for llm in llms] == [256, 16]
    first, second = (models.tokens_of(llm.generate(models.prompts(20, 5), models.greedy())) for llm in llms)
    assert first == second


def test_an_unknown_or_damaged_model_is_named(tmp_path, checkpoint):
    with refused("no such folder"):
        LLM(tmp_path / "absent")
    with refused("hub name or a folder"):
        LLM("")
    with refused(f"config of the model {tmp_path}"):
        LLM(tmp_path)
    with refused("config of the model not a/valid/name"):
        LLM("not a/valid/name")
    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    weights = load_file(checkpoint("llama") / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with refused(r"lacks 1 of them, such as model\.norm\.weight"):
        models.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with refused("cannot load the weights"):
        models.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_missing_tokenizer_is_not_invented(checkpoint, family):
    with refused("tokenizer .*skip_tokenizer_init"):
        models.load(checkpoint(family), skip_tokenizer_init=False)


def test_a_tokenizer_in_pure_python_is_refused_and_another_can_be_named(tmp_path, checkpoint, chat_model):
    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    ByT5Tokenizer().save_pretrained(tmp_path)
    with refused("ByT5Tokenizer is written in Python, .*--tokenizer"):
        models.load(tmp_path, skip_tokenizer_init=False)
    assert models.load(tmp_path, skip_tokenizer_init=False, tokenizer=chat_model).get_tokenizer().chat_template


@pytest.mark.parametrize("with_base", [True, False])
def test_a_folder_with_an_adapter_is_refused(tmp_path, checkpoint, with_base):
    if with_base:
        shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    adapter = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(checkpoint("llama"))}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with refused("holds a LoRA .*merge"):
        models.load(tmp_path)


@pytest.mark.parametrize("base", ["weight", "base_layer.weight"])
def test_an_adapter_among_the_weights_is_refused(tmp_path, checkpoint, base):
    model, module = models.judge(checkpoint("llama")), "model.layers.0.self_attn.q_proj"
    weights = model.state_dict() | {f"{module}.lora_A.default.weight": torch.ones(2, 32)}
    weights[f"{module}.{base}"] = weights.pop(f"{module}.weight")
    model.save_pretrained(tmp_path, state_dict=weights)
    with refused("holds a LoRA .*lora_A"):
        models.load(tmp_path)


def test_dummy_weights_follow_the_seed_and_spare_the_global_one(config_only):
    state = torch.get_rng_state()
    llms = [models.load(config_only, load_format="dummy", seed=seed) for seed in (1, 1, 2)]
    first, same, other = (models.tokens_of(llm.generate(models.prompts(9), models.greedy())) for llm in llms)
    assert first == same != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("fp8", torch.float8_e4m3fn), ("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)],
)
def test_an_fp8_cache_equals_attention_over_rounded_keys(checkpoint, name, dtype):
    def rounded(q, cache, *lengths, **options):
        cache = attnlib.KVCache(cache.k.to(dtype).float(), cache.v.to(dtype).float())
        return attnlib.get_backend("reference").decode(q, cache, *lengths, **options)

    def logprob(**options):
        [result] = models.load(checkpoint("llama"), **options).generate(models.prompts(12), models.greedy(logprobs=0))
        return result.outputs[0].cumulative_logprob

    expected = logprob(backend=attnlib.wrap("rounded", decode=rounded, device="cpu"))
    assert logprob(kv_cache_dtype=name) == pytest.approx(expected, abs=1e-3)
    assert logprob() != pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    "names",
    [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("k_proj.output_scale", "v_proj.output_scale")],
)
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, checkpoint, names, shard):
    model = models.judge(checkpoint("gemma2"))
    model.config.quantization_config = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    scales = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(value) * (layer + 1)
        for layer in range(2)
        for name, value in zip(names, (0.25, [0.5, 2.0]), strict=True)
    }
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | scales, max_shard_size=shard)
    caches = models.load(tmp_path, kv_cache_dtype="fp8").engine.runner.attention.caches
    assert [cache.scales.tolist() for cache in caches] == [[[0.25, 0.25], [0.5, 2]], [[0.5, 0.5], [1, 4]]]
    plain, same = (
        models.load(x).generate(models.prompts(9), models.greedy()) for x in (checkpoint("gemma2"), tmp_path)
    )
    assert plain == same


@pytest.mark.parametrize("method", [None, "modelopt", "fp8"])
def test_weights_are_never_loaded_without_their_scales(tmp_path, checkpoint, method):
    model = models.judge(checkpoint("llama"))
    if method:
        model.config.quantization_config = {"quant_method": method, "kv_cache_scheme": "static"}
    name, weights = "model.layers.0.mlp.up_proj.weight", model.state_dict()
    weights |= {name: (weights[name] * 4).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.25)}
    model.save_pretrained(tmp_path, state_dict=weights)
    with refused("cannot load the weights"):
        models.load(tmp_path)


def test_weights_that_do_not_fit_are_named(checkpoint):
    with (
        patch.object(WeightLoader, "row_parallel", side_effect=torch.OutOfMemoryError("out of memory")),
        refused("weights .*out of memory"),
    ):
        models.load(checkpoint("llama"))


def test_the_default_pool_on_a_cpu_is_a_gibibyte_or_one_sequence(llm):
    runner, page_bytes = llm.engine.runner, 2 * 2 * 16 * 2 * 16 * 4
    assert memory_profile.default_pages(runner, None, 512, 0) == 2**30 // page_bytes
    assert memory_profile.default_pages(runner, None, 2**24, 0) == 2**24 // 16


def test_sharded_16_bit_weights_run_in_float32_on_a_cpu(tmp_path, checkpoint):
    models.judge(checkpoint("llama"), torch.bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    llm = models.load(tmp_path)
    [result] = llm.generate(models.prompts(6), models.greedy())
    assert llm.dtype == torch.float32
    assert result.outputs[0].token_ids == models.greedy_tokens(models.judge(tmp_path), result.prompt_token_ids, 8)
