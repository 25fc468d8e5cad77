"""vLLM itself, with its compiler and CUDA graphs, on attnlib and on its own backends. `pytest -s` shows the figures.

It needs vLLM, an installed attnlib for the entry point, and a Hopper card.
"""

import random
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from attnlib.benchmarks.end_to_end.vllm_process import VllmProcess
from tests.integrations.models import seeded

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

# Bounds on the difference of log-probabilities in bfloat16: over a phase, and at its worst entry.
MEAN_BOUND, WORST_BOUND = 0.02, 0.25
WINDOW, STEPS = 24, 40
SHARP = {
    "architectures": ["Gemma2ForCausalLM"],
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "query_pre_attn_scalar": 20,
    "attn_logit_softcapping": 5.0,
    "sliding_window": WINDOW,
    "initializer_range": 0.06,
}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
# Each engine's attention_backend, its ATTNLIB_BACKEND, and its speculation.
OURS = {
    "attnlib": ("CUSTOM", "auto", None),
    "attnlib triton": ("CUSTOM", "triton", None),
    # This brings in lengths on the device, graphs of several queries, and in 0.26 vLLM's other model runner.
    "attnlib fa3 speculating": ("CUSTOM", "fa3", DRAFTS),
}
ENGINES = {"vllm": ("FLASH_ATTN", "auto", None)} | OURS


def sharp_model(**changes):
    """Its weights are large enough that a wrong mask shows."""
    model = seeded(AutoModelForCausalLM, Gemma2Config(**SHARP | changes))
    # With tied embeddings a random model repeats its last token, unless half of the final signs are flipped.
    model.model.norm.weight.data[::2] = -2
    return model.bfloat16()


def prompts():
    draw = random.Random(0)
    return [draw.choices(range(3, 128), k=n) for n in (2, 15, 16, 17, 24, 25, 33, 64, 100, 129, 300, 700, 7)]


def log_probabilities(llm):
    """For each prompt, its greedy continuation, and the whole distribution before every token but the first."""
    from vllm import SamplingParams

    vocab = SHARP["vocab_size"]
    params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=vocab, prompt_logprobs=vocab)
    results = []
    for result in llm.generate([{"prompt_token_ids": each} for each in prompts()], params, use_tqdm=False):
        [output] = result.outputs
        rows = [[row[token].logprob for token in range(vocab)] for row in result.prompt_logprobs[1:] + output.logprobs]
        results.append((list(output.token_ids), np.array(rows)))
    return results


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Each engine, and the future of its log-probabilities."""
    folder = tmp_path_factory.mktemp("sharp")
    sharp_model().save_pretrained(folder)
    # Few tokens in a step, so that prompts are cut into chunks and share their steps with decodes.
    options = {"model": str(folder), "max_model_len": 1024, "max_num_seqs": 16, "max_num_batched_tokens": 192}
    options |= {"kv_cache_memory_bytes": 2**26, "max_logprobs": SHARP["vocab_size"]}
    with ExitStack() as stack:
        started = {}
        for name, (backend, forced, drafts) in ENGINES.items():
            environment = {"ATTNLIB_BACKEND": forced, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            engine = VllmProcess(environment, attention_backend=backend, speculative_config=drafts, **options)
            stack.callback(engine.close)
            started[name] = engine, engine.submit(log_probabilities)
        yield started


def ready(engines, name):
    """An engine's results, once it is known to run the attention that was asked for, in graphs."""
    (engine, results), (backend, forced, _) = engines[name], ENGINES[name]
    attention = engine.started.result()
    print(f"\n{name}: {attention}")
    assert (attention.layers == ["AttnlibImpl"]) == (backend == "CUSTOM")
    assert forced == "auto" or attention.backends == [forced]
    assert attention.graphs == "FULL_AND_PIECEWISE"
    return results.result()


def differences(results, others):
    """The mean and the worst difference in each phase. Decodes count until the two continuations part."""
    phases = {"prefill": [], "decode": []}
    for (tokens, rows), (other_tokens, other_rows) in zip(results, others, strict=True):
        agreed = next((i for i in range(STEPS) if tokens[i] != other_tokens[i]), STEPS)
        gaps, first_decode = np.abs(rows - other_rows), len(rows) - STEPS + 1
        phases["prefill"].append(gaps[:first_decode])
        phases["decode"].append(gaps[first_decode : first_decode + agreed])
    gaps = {phase: np.concatenate(parts) for phase, parts in phases.items()}
    assert len(gaps["decode"]) > len(results) * STEPS / 4
    return {phase: (round(float(each.mean()), 4), round(float(each.max()), 4)) for phase, each in gaps.items()}


@torch.no_grad()
def by_transformers(results, **changes):
    """The same tokens under transformers' eager attention, in float32."""
    model = sharp_model(**changes).float()
    inputs = (torch.tensor([prompt + tokens[:-1]]) for prompt, (tokens, _) in zip(prompts(), results, strict=True))
    return [(tokens, model(x).logits[0].log_softmax(1).numpy()) for x, (tokens, _) in zip(inputs, results, strict=True)]


@pytest.mark.parametrize("name", OURS)
def test_log_probabilities_match_vllms_own(engines, name):
    results = ready(engines, name)
    print(f"{name} against float32, mean and worst: {differences(results, by_transformers(results))}")
    found = differences(results, ready(engines, "vllm"))
    print(f"{name} against vllm, mean and worst: {found}")
    assert all(mean <= MEAN_BOUND and worst <= WORST_BOUND for mean, worst in found.values())


def test_a_window_one_key_too_wide_would_fail_the_bound(engines):
    own = ready(engines, "vllm")
    right, wrong = (differences(own, by_transformers(own, sliding_window=n)) for n in (WINDOW, WINDOW + 1))
    print(f"vllm against float32, mean and worst: {right}; with a window one key too wide: {wrong}")
    assert all(mean <= MEAN_BOUND and worst <= WORST_BOUND for mean, worst in right.values())
    assert all(mean > 2 * MEAN_BOUND and worst > 2 * WORST_BOUND for mean, worst in wrong.values())
