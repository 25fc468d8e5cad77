"""Tiny random checkpoints, and transformers as the judge of what they should say."""

from contextlib import contextmanager
from random import Random
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnlib
from attnlib.reference_engine import LLM, CompletionOutput, RequestOutput, SamplingParams
from attnlib.reference_engine.models import families
from attnlib.reference_engine.scheduling.sequence import Sequence

VOCAB = 300
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
# Weights this large make attention sharp, so that a wrong mask, scale or position changes the output.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_MIXED = {**_GROUPED, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    **{"kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 16, "v_head_dim": 10, "num_key_value_heads": 4},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1},
    **{"routed_scaling_factor": 1.5, "rms_norm_eps": 0.01},
}
FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "pad_token_id": 0},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 24, "init_std": 0.3, "pad_token_id": 1},
    "phi": {"hidden_size": 160, "num_attention_heads": 2, "initializer_range": 0.15},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 6},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": _GROUPED,
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0, "query_pre_attn_scalar": 7},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 7},
    "mixtral": {**_GROUPED, "sliding_window": 6, "num_local_experts": 4},
    "qwen3_moe": {**_GROUPED, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None},
    "deepseek_v3": {**_LATENT, "q_lora_rank": 24, "n_group": 3, "topk_group": 2},
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "llama4_text": {
        **_GROUPED,
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
        "floor_scale": 4,
        "attn_scale": 0.5,
        "intermediate_size_mlp": 48,
        "num_local_experts": 4,
    },
    # It states its window in the mask alone.
    "phimoe": {"num_key_value_heads": 2, "sliding_window": 6, "num_local_experts": 4},
}


def config(family, **settings):
    return AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)


def save(folder, family, **settings):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config(family, **settings))
        for vector in (each for each in model.parameters() if each.dim() == 1):  # biases and norms start out as no-ops
            vector.data += 0.1 * torch.randn_like(vector)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2)
        model.save_pretrained(folder)
    return folder


def through_transformers(folder, **options):
    """An engine on transformers' classes, whatever the family."""
    with patch.dict(families.FAMILIES, clear=True):
        return load(folder, **options)


def load(folder, **options):
    defaults = {"device": "cpu", "skip_tokenizer_init": True, "num_pages": 64, "max_model_len": 512}
    return LLM(folder, **defaults | options)


def judge(folder, dtype=torch.float32, attention="eager"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention).eval()


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [{"prompt_token_ids": torch.randint(2, VOCAB, (n,), generator=generator).tolist()} for n in lengths]


def greedy(max_tokens=8, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def greedy_tokens(model, prompt, max_tokens, **options):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, pad_token_id=0, **options
    )
    return output[0, len(prompt) :].tolist()


def assert_greedy_like(model, llm, prompt_lens, output_lens):
    results = llm.generate(prompts(*prompt_lens), [greedy(n) for n in output_lens], use_tqdm=False)
    expected = [greedy_tokens(model, each.prompt_token_ids, n) for each, n in zip(results, output_lens, strict=True)]
    assert tokens_of(results) == expected


@torch.inference_mode()
def forced_logits(model, result):
    """The logits from which each token after the first was predicted, in one plain pass over prompt and output."""
    ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]], device=model.device)
    return model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float().cpu()


@contextmanager
def refused(match):
    with pytest.raises(attnlib.AttnlibError, match=match) as caught:
        yield
    assert isinstance(caught.value, ValueError)


def sequence(prompt, **options):
    """A sequence outside any engine."""
    params, output = SamplingParams(**options), CompletionOutput(0)
    request = RequestOutput("0", None, prompt, [output], None if params.prompt_logprobs is None else [None])
    return Sequence(request, output, params, len(prompt) + params.max_tokens, Random(len(prompt)))
