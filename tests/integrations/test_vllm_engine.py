"""vLLM itself, with its compiler and CUDA graphs, on attnlib and on its own backends. `pytest -s` shows the figures.

It needs vLLM, an installed attnlib for the entry point, and a Hopper card with 80 GB: all the engines start at once.
"""

import random
from concurrent.futures import wait
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config, Qwen2Config

import attnlib
from tests.integrations.models import seeded
from tests.integrations.vllm_engine import Engine, log_probabilities, throughput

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
QWEN_3B = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
# Each engine's attention_backend, and its ATTNLIB_BACKEND.
OWN = {"vllm": ("FLASH_ATTN", "auto")}
OURS = {"attnlib": ("CUSTOM", "auto"), "attnlib triton": ("CUSTOM", "triton")}
TIMED = OWN | OURS | {"vllm triton": ("TRITON_ATTN", "auto")}
# Speculation brings in vLLM's other model runner, lengths on the device, and graphs of several queries.
SPECULATING = {"attnlib fa3 speculating": ("CUSTOM", "fa3")}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
WORKLOADS = {"256 requests": (256, (100, 1024), (100, 1024)), "1 request": (1, (128, 128), (256, 256))}


def sharp_model(**changes):
    """Its weights are large enough that a wrong mask shows."""
    model = seeded(AutoModelForCausalLM, Gemma2Config(**SHARP | changes))
    # With tied embeddings a random model repeats its last token, unless half of the final signs are flipped.
    model.model.norm.weight.data[::2] = -2
    return model.bfloat16()


def prompts():
    draw = random.Random(0)
    return [draw.choices(range(3, 128), k=n) for n in (2, 15, 16, 17, 24, 25, 33, 64, 100, 129, 300, 700, 7)]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    sharp, large = tmp_path_factory.mktemp("sharp"), tmp_path_factory.mktemp("large")
    sharp_model().save_pretrained(sharp)
    Qwen2Config(**QWEN_3B).save_pretrained(large)
    with ExitStack() as stack:

        def start(folder, backend, forced, environment, **options):
            engine = Engine(folder, {"ATTNLIB_BACKEND": forced, **environment}, attention_backend=backend, **options)
            stack.callback(engine.close)
            return engine

        sizes = {"max_model_len": 4096, "max_num_seqs": 256, "kv_cache_memory_bytes": 7 * 2**30}
        timed = {name: start(large, *each, {}, load_format="dummy", **sizes) for name, each in TIMED.items()}
        # Few tokens in a step, so that prompts are cut into chunks and share their steps with decodes.
        sizes = {"max_model_len": 1024, "max_num_seqs": 16, "max_num_batched_tokens": 192}
        sizes |= {"kv_cache_memory_bytes": 2**26, "max_logprobs": 128}
        compared = {
            name: start(
                *(sharp, *each, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}),
                **sizes | ({"speculative_config": DRAFTS} if name in SPECULATING else {}),
            )
            for name, each in (OWN | OURS | SPECULATING).items()
        }
        # While they compile, find out what this install has, which each engine would otherwise wait to do.
        shape = {"head_dim": 128, "num_kv_heads": 2, "device_lengths": True, "phase": "decode"}
        for fields in ({}, {"soft_cap": 5.0}, {"soft_cap": 5.0, "sliding_window": WINDOW}):
            attnlib.select(num_heads=8 if fields else 16, **shape, **fields)
        yield {
            "compared": {
                name: (engine, engine.submit(log_probabilities, prompts(), STEPS)) for name, engine in compared.items()
            },
            "timed": {
                name: (engine, engine.submit(throughput, 9, 256, (100, 1024), (8, 64)))
                for name, engine in timed.items()
            },
        }


def ready(engines, group, name):
    """An engine's first result, once it is known to run the attention that was asked for, in graphs."""
    (engine, first), (backend, forced) = engines[group][name], (TIMED | SPECULATING)[name]
    facts = engine.started.result()
    print(f"\n{group}, {name}: {facts}")
    assert (facts["layers"] == ["AttnlibImpl"]) == (backend == "CUSTOM")
    assert forced == "auto" or facts["backends"] == [forced]
    assert facts["graphs"] == "FULL_AND_PIECEWISE"
    return first.result()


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


@pytest.mark.parametrize("name", OURS | SPECULATING)
def test_log_probabilities_match_vllms_own(engines, name):
    results = ready(engines, "compared", name)
    print(f"{name} against float32, mean and worst: {differences(results, by_transformers(results))}")
    found = differences(results, ready(engines, "compared", "vllm"))
    print(f"{name} against vllm, mean and worst: {found}")
    assert all(mean <= MEAN_BOUND and worst <= WORST_BOUND for mean, worst in found.values())


def test_a_window_one_key_too_wide_would_fail_the_bound(engines):
    own = ready(engines, "compared", "vllm")
    right, wrong = (differences(own, by_transformers(own, sliding_window=n)) for n in (WINDOW, WINDOW + 1))
    print(f"vllm against float32, mean and worst: {right}; with a window one key too wide: {wrong}")
    assert all(mean <= MEAN_BOUND and worst <= WORST_BOUND for mean, worst in right.values())
    assert all(mean > 2 * MEAN_BOUND and worst > 2 * WORST_BOUND for mean, worst in wrong.values())


@pytest.fixture(scope="module")
def rounds(engines):
    """Three rounds, in which the engines take turns to serve the same requests. One's failure spares the others."""
    wait(first for group in engines.values() for _, first in group.values())
    found = {(name, workload): [] for workload in WORKLOADS for name in TIMED}
    for seed in range(3):
        for (name, workload), rates in found.items():
            engine, _ = engines["timed"][name]
            rates.append(rate := engine.submit(throughput, seed, *WORKLOADS[workload]))
            print(f"round {seed}, {workload}, {name}: {rate.exception() or rate.result()} tokens/s")
    return found


@pytest.mark.parametrize("pair", [("attnlib", "vllm"), ("attnlib triton", "vllm triton")], ids=["auto", "triton"])
def test_throughput(engines, rounds, pair):
    for name in pair:
        ready(engines, "timed", name)
    ratios = []
    for workload in WORKLOADS:
        ours, theirs = (median(rate.result() for rate in rounds[name, workload]) for name in pair)
        ratios.append(ours / theirs)
        print(f"{workload}: {pair[0]} {ours}, {pair[1]} {theirs} tokens/s, a ratio of {ratios[-1]:.3f}")
    assert min(ratios) >= 0.97
