"""The wall time of small eager calls, where the host is the limit, beside direct calls to SDPA and FlashAttention 3.

python -m attnlib.benchmarks.host_time
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnlib
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.kernels.timing import synchronize
from attnlib.benchmarks.workloads import Workload
from attnlib.selection.router import candidates

_TOKENS, _ROUNDS, _CALLS = 128, 7, 50


def _calls(layer: Workload) -> Iterator[tuple[str, Callable[[], object]]]:
    prompt = Inputs(Workload(page_size=None).in_dtype(layer.dtype).with_batch("", ((_TOKENS, _TOKENS, 1),)))
    spec, q, k, v = prompt.spec, prompt.q, prompt.keys["k"], prompt.keys["v"]
    dense = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    yield "prefill: SDPA", partial(scaled_dot_product_attention, *dense, is_causal=True, enable_gqa=True)
    with suppress(ImportError):
        varlen = import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
        starts = torch.tensor([0, _TOKENS], dtype=torch.int32, device=spec.device)
        yield "prefill: FA3", partial(varlen, q, k, v, _TOKENS, starts, _TOKENS, starts, causal=True, fa_version=3)
    yield "prefill: select", lambda: attnlib.select(spec).prefill(q, k, v, [_TOKENS], spec=spec)

    step = Inputs(layer.with_batch("", ((1, 1000, 64),)))
    for name in candidates(spec.device):
        with suppress(attnlib.BackendUnavailableError, attnlib.UnsupportedError):
            backend = attnlib.get_backend(name)
            yield f"run: {name}", partial(prompt.run, prompt.plan(backend))
            yield f"prefill: {name}", partial(backend.prefill, q, k, v, [_TOKENS], spec=spec)
            yield f"Batch and plan, 64 decodes: {name}", partial(_plan, step.plan(backend), step)


def _plan(attention: attnlib.Attention, step: Inputs) -> None:
    attention.plan(attnlib.Batch(step.query_lens, step.kv_lens, step.batch.page_table))


def _wall_us(call: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = perf_counter()
    for _ in range(_CALLS):
        call()
    synchronize(device)
    return (perf_counter() - start) / _CALLS * 1e6


def main() -> None:
    usual = attnlib.Spec(1, 1)
    calls = dict(_calls(Workload().in_dtype(str(usual.dtype).removeprefix("torch."))))
    # The calls take turns, and the first round is their warm-up.
    rounds = [{name: _wall_us(call, usual.device) for name, call in calls.items()} for _ in range(1 + _ROUNDS)][1:]
    for name in sorted(calls):
        print(f"{name}: {median(each[name] for each in rounds):,.1f} µs")


if __name__ == "__main__":
    main()
