"""A vLLM engine in a process of its own, so that several can start at once and then take turns."""

import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import numpy as np

_llm = None  # in an engine's process


class Engine:
    def __init__(self, folder, environment, **options):
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._compiled = TemporaryDirectory()  # engines with equal settings would write the same files at once
        self.started = self.submit(
            _start, str(folder), {"VLLM_CACHE_ROOT": self._compiled.name, **environment}, options
        )

    def submit(self, function, *arguments):
        return self._pool.submit(function, *arguments)

    def close(self):
        self.submit(_stop)
        self._pool.shutdown()
        self._compiled.cleanup()


class Witness:
    """vLLM mixes this into its worker."""

    def describe_attention(self):
        settings = self.vllm_config.compilation_config
        builders = [group.get_metadata_builder(0) for groups in self.model_runner.attn_groups for group in groups]
        ours = [each for builder in builders for each in getattr(builder, "attentions", {}).values()]
        return {
            "layers": sorted({type(layer.impl).__name__ for layer in settings.static_forward_context.values()}),
            "backends": sorted({each.backend.name for each in ours}),
            "graphs": settings.cudagraph_mode.name,
        }


def _start(folder, environment, options):
    global _llm
    os.environ.update(environment)
    start = time.perf_counter()
    from vllm import LLM

    # The cache's size is given in bytes, so this share is only what must be free at the start.
    shared = {"skip_tokenizer_init": True, "gpu_memory_utilization": 0.02, "seed": 0}
    _llm = LLM(folder, worker_extension_cls=f"{__name__}.Witness", **shared, **options)
    return _llm.collective_rpc("describe_attention")[0] | {"start_s": round(time.perf_counter() - start)}


def _stop():
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()


def log_probabilities(prompts, steps):
    """For each prompt, its greedy continuation, and the whole distribution before every token but the first."""
    from vllm import SamplingParams

    vocab = _llm.llm_engine.model_config.get_vocab_size()
    params = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, logprobs=vocab, prompt_logprobs=vocab)
    results = []
    for result in _llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False):
        [output] = result.outputs
        rows = [[row[token].logprob for token in range(vocab)] for row in result.prompt_logprobs[1:] + output.logprobs]
        results.append((list(output.token_ids), np.array(rows)))
    return results


def throughput(seed, count, prompt_lengths, output_lengths):
    """Output tokens per second, over requests whose lengths are drawn from these ranges."""
    from vllm import SamplingParams

    draw = random.Random(seed)
    prompts = [{"prompt_token_ids": draw.choices(range(100), k=draw.randint(*prompt_lengths))} for _ in range(count)]
    params = [
        SamplingParams(temperature=0.6, ignore_eos=True, max_tokens=draw.randint(*output_lengths)) for _ in prompts
    ]
    start = time.perf_counter()
    results = _llm.generate(prompts, params, use_tqdm=False)
    return round(sum(len(each.outputs[0].token_ids) for each in results) / (time.perf_counter() - start))
