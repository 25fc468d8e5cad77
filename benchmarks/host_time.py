"""The wall time of small eager calls, where the host is the limit, beside direct calls to SDPA and each library.

python -m attnlib.benchmarks.host_time
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnlib
from attnlib import compat
from attnlib.benchmarks.kernels.inputs import Inputs
from attnlib.benchmarks.kernels.timing import synchronize
from attnlib.benchmarks.workloads import Workload
from attnlib.compat.flash_attn import flash_attn_func
from attnlib.selection.router import candidates

_TOKENS, _ROUNDS, _CALLS = 128, 15, 50
_SDPA: dict[str, Any] = {"is_causal": True, "enable_gqa": True}


def _dense(*packed: Tensor) -> list[Any]:
    return [x.transpose(0, 1)[None] for x in packed]


def _direct_calls(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each library that is installed, as its own users call it."""
    yield "direct: SDPA", partial(scaled_dot_product_attention, *_dense(q, k, v), **_SDPA)
    starts = torch.tensor([0, _TOKENS], dtype=torch.int32, device=q.device)
    with suppress(ImportError):
        varlen = import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
        yield "direct: fa3", partial(varlen, q, k, v, _TOKENS, starts, _TOKENS, starts, causal=True, fa_version=3)
    with suppress(ImportError):
        varlen = import_module("flash_attn").flash_attn_varlen_func
        yield "direct: fa2", partial(varlen, q, k, v, starts, starts, _TOKENS, _TOKENS, causal=True)
    with suppress(ImportError):
        workspace = q.new_zeros(2**27, dtype=torch.uint8)
        wrapper = import_module("flashinfer").BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(starts, starts, q.shape[1], *k.shape[1:], causal=True, q_data_type=q.dtype)
        yield "direct: flashinfer", partial(wrapper.run, q, k, v)
    with suppress(ImportError):
        fmha, grouped = import_module("xformers.ops.fmha"), q.unflatten(1, (k.shape[1], -1))[None]
        inputs = grouped, *(x[None, :, :, None].expand_as(grouped) for x in (k, v))
        mask = fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens([_TOKENS])
        yield "direct: xformers", partial(fmha.memory_efficient_attention_forward, *inputs, mask, op=fmha.cutlass.FwOp)


def _calls(layer: Workload) -> Iterator[tuple[str, Callable[[], object]]]:
    prompt = Inputs(Workload(page_size=None).in_dtype(layer.dtype).with_batch("", ((_TOKENS, _TOKENS, 1),)))
    spec, q, k, v = prompt.spec, prompt.q, prompt.keys["k"], prompt.keys["v"]
    yield from _direct_calls(q, k, v)
    yield "prefill: select", lambda: attnlib.select(spec).prefill(q, k, v, [_TOKENS], spec=spec)
    yield "prefill: the SDPA drop-in", partial(compat.scaled_dot_product_attention, *_dense(q, k, v), **_SDPA)
    yield "prefill: the flash_attn drop-in", partial(flash_attn_func, q[None], k[None], v[None], causal=True)

    step = Inputs(layer.with_batch("", ((1, 1000, 64),)))
    yield "Batch and plan, 64 decodes: select", partial(_plan, step.plan(attnlib.select(step.spec)), step)
    for name in candidates(spec.device):
        with suppress(attnlib.BackendUnavailableError, attnlib.UnsupportedError):
            backend = attnlib.get_backend(name)
            yield f"run: {name}", partial(prompt.plan(backend).run, q, k=k, v=v)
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
