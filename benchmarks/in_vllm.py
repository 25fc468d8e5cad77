"""vLLM's throughput on attnlib's plug-in and on its own attention. The four engines need a Hopper card with 80 GB.

python -m attnlib.benchmarks.in_vllm
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from statistics import median
from time import monotonic
from typing import Any

from attnlib.benchmarks.end_to_end.engine import TRAFFIC, Traffic, generate_in_vllm, model_of
from attnlib.benchmarks.end_to_end.vllm_process import VllmProcess

# Each engine's attention_backend, and its ATTNLIB_BACKEND.
ENGINES = {
    "attnlib": ("CUSTOM", "auto"),
    "vllm": ("FLASH_ATTN", "auto"),
    "attnlib triton": ("CUSTOM", "triton"),
    "vllm triton": ("TRITON_ATTN", "auto"),
}
PAIRS = ("attnlib", "vllm"), ("attnlib triton", "vllm"), ("attnlib triton", "vllm triton")
WORKLOADS, ROUNDS = ("batch_256", "batch_1"), 3
_SIZES = {"max_model_len": 4096, "max_num_seqs": 256, "kv_cache_memory_bytes": 7 * 2**30}


@contextmanager
def warm_engines() -> Iterator[dict[str, VllmProcess]]:
    with model_of("qwen2.5-3b", _SIZES) as options, ExitStack() as stack:
        engines = {
            name: stack.enter_context(
                closing(VllmProcess({"ATTNLIB_BACKEND": forced}, attention_backend=backend, **options))
            )
            for name, (backend, forced) in ENGINES.items()
        }
        warm_ups = [engine.submit(_rate, TRAFFIC["batch_256"].warm_up, ROUNDS) for engine in engines.values()]
        for (name, engine), warm_up in zip(engines.items(), warm_ups, strict=True):
            print(f"{name}: {engine.started.result()}", flush=True)
            warm_up.result()
        yield engines


def compare(engines: dict[str, VllmProcess]) -> None:
    """In each round, the engines take turns to serve the same requests."""
    rates: dict[tuple[str, str], list[float]] = {}
    for seed, workload, name in product(range(ROUNDS), WORKLOADS, engines):
        rate = engines[name].submit(_rate, TRAFFIC[workload], seed).result()
        rates.setdefault((workload, name), []).append(rate)
        print(f"round {seed}, {workload}, {name}: {rate:,.0f} output tokens/s", flush=True)
    for workload, (ours, peer) in product(WORKLOADS, PAIRS):
        ratio = median(a / b for a, b in zip(rates[workload, ours], rates[workload, peer], strict=True))
        print(f"{workload}, {ours} over {peer}: a median ratio of {ratio:.3f}")


def _rate(llm: Any, traffic: Traffic, seed: int) -> float:
    prompts, lengths = traffic.draw(seed, llm.llm_engine.model_config.get_vocab_size())
    start = monotonic()
    generate_in_vllm(llm, prompts, lengths)
    return sum(lengths) / (monotonic() - start)


if __name__ == "__main__":
    with warm_engines() as started:
        compare(started)
