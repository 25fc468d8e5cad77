"""Compiles our Triton kernels for a card that is not here, through the launcher that would run them.

Triton decides on import whether to interpret, so the tests run this as a script: offline.py ARCH prints JSON lines.
"""

import json
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnlib
from attnlib.attention import Attention
from attnlib.backends.triton import BACKEND, launch, tiles, utilities
from attnlib.hardware import Hardware
from attnlib.kernel import Limits


@contextmanager
def compiling_for(arch):
    """Within it, a launch compiles the kernel, adds it to the list that is yielded, and runs nothing."""
    target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[2:]), 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: arch, get_current_stream=id)
    triton.runtime.driver.set_active(driver)
    built, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        built.append(run(self, *args, warmup=True, **options))

    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "run", compile_only))
        for module in (launch, tiles):
            stack.enter_context(patch.object(module, "hardware_of", lambda _: Hardware(arch, "cuda", arch)))
        yield built


def launch_once(spec, query_len, paged=True):
    attention = Attention(BACKEND, spec, Limits(1, query_len, 4096), None)
    q = torch.empty(query_len, spec.num_heads, spec.head_dim, dtype=spec.dtype)
    cache = attnlib.KVCache.allocate(spec, 4096 // spec.page_size)
    per_head = torch.zeros(spec.num_heads)
    extras = {"alibi_slopes": per_head if spec.alibi else None, "sinks": per_head if spec.sinks else None}
    keys = {"cache": cache} if paged else {"k": cache.k.flatten(0, 1), "v": cache.v.flatten(0, 1)}
    with patch.object(BACKEND, "require_lengths"):
        attention.plan(attnlib.Batch([query_len], [4096], [range(cache.num_pages)] if paged else None))
    attention.run(q, **keys, **extras)


def main(arch):
    """The tiles that need the most shared memory, and each path that differs by architecture."""
    half = torch.float16 if arch == "sm75" else torch.bfloat16
    layers = [
        {"head_dim": 128, "dtype": half, "kv_dtype": torch.float8_e4m3fn, "soft_cap": 30.0},
        {"head_dim": 256, "dtype": half},
        *([{"head_dim": 128, "dtype": half}, {"head_dim": 256, "dtype": torch.float32}] * ("--all" in sys.argv)),
    ]
    with compiling_for(arch) as built:
        for fields in layers:
            spec = attnlib.Spec(8, num_kv_heads=2, device="cpu", **fields)
            for query_len in (1, 256):
                launch_once(spec, query_len)
        rows = torch.empty(4, 2, 128, dtype=half)
        cache = attnlib.KVCache.allocate(attnlib.Spec(2, device="cpu", **layers[0]), 1)
        utilities.write(cache, rows, rows, torch.arange(4))
        utilities.merge(rows, rows[..., 0].float(), rows, rows[..., 0].float())
    for kernel in built:
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared}))


if __name__ == "__main__":
    main(sys.argv[1])
