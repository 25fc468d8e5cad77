"""vLLM's throughput on attnlib's plug-in and on its own attention. The two engines need a Hopper card with 40 GB.

python -m attnlib.benchmarks.in_vllm
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from statistics import median

from attnlib.benchmarks.end_to_end.engine import TRAFFIC, model_of, vllm_rate
from attnlib.benchmarks.end_to_end.vllm_process import VllmProcess

ENGINES = {"attnlib": "CUSTOM", "vllm": "FLASH_ATTN"}  # each one's attention_backend
WORKLOADS, ROUNDS = ("batch_256", "batch_1"), 3
_SIZES = {"max_model_len": 4096, "max_num_seqs": 256, "kv_cache_memory_bytes": 7 * 2**30}


@contextmanager
def warm_engines() -> Iterator[dict[str, VllmProcess]]:
    with model_of("qwen2.5-3b", _SIZES) as options, ExitStack() as stack:
        engines = {
            name: stack.enter_context(closing(VllmProcess({}, attention_backend=backend, **options)))
            for name, backend in ENGINES.items()
        }
        warm_ups = [x.submit(vllm_rate, TRAFFIC[w].warm_up, ROUNDS) for x, w in product(engines.values(), WORKLOADS)]
        for name, engine in engines.items():
            print(f"{name}: {engine.started.result()}", flush=True)
        for warm_up in warm_ups:
            warm_up.result()
        yield engines


def compare(engines: dict[str, VllmProcess]) -> None:
    """In each round, the engines take turns to serve the same requests."""
    rates: dict[tuple[str, str], list[float]] = {}
    for seed, workload, name in product(range(ROUNDS), WORKLOADS, engines):
        rate = engines[name].submit(vllm_rate, TRAFFIC[workload], seed).result()
        rates.setdefault((workload, name), []).append(rate)
        print(f"round {seed}, {workload}, {name}: {rate:,.0f} output tokens/s", flush=True)
    for workload in WORKLOADS:
        ratio = median(a / b for a, b in zip(rates[workload, "attnlib"], rates[workload, "vllm"], strict=True))
        print(f"{workload}, attnlib over vllm: a median ratio of {ratio:.3f}")


if __name__ == "__main__":
    with warm_engines() as started:
        compare(started)
