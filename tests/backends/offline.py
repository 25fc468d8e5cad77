"""Compiles our Triton kernels for a card that is not here, through the launcher that would run them.

Triton decides on import whether to interpret, so the tests run this as a script, which prints JSON lines:

    python -m tests.backends.offline ARCH [--variants] [--all]
"""

import json
import re
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnlib
from attnlib.attention import Attention
from attnlib.backends.triton import BACKEND, tiles, utilities, work
from attnlib.base.checks import FP8_DTYPES
from attnlib.hardware import Hardware
from attnlib.kernel import Limits
from attnlib.reference_engine.kernels import Linear, Norm
from attnlib.reference_engine.kernels.fused import FusedKernels
from tests.backends import sass

_MASKS = {"key_ranges": True, "tree": True, "bias": True}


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
        for module in (tiles, utilities, work):
            stack.enter_context(patch.object(module, "hardware_of", lambda _: Hardware(arch, "cuda", arch)))
        yield built


def launch_once(spec, query_lens, kv_len=4096, offset=0, shared=False):
    """An `offset` of 1 misaligns the queries, which keeps them from the Hopper kernel."""
    seqs, tokens, pages = len(query_lens), sum(query_lens), -(-kv_len // spec.page_size)
    attention = Attention(BACKEND, spec, Limits(seqs, tokens, kv_len), None)
    q = torch.empty(tokens, spec.num_heads, offset + spec.head_dim, dtype=spec.dtype)[..., offset:]
    cache = attnlib.KVCache.allocate(spec, pages + seqs)
    table = [range(0, pages) if shared else range(i, i + pages) for i in range(seqs)]
    ranges = [(0, kv_len)] * tokens if spec.key_ranges else None
    parents = [i - 1 for n in query_lens for i in range(n)] if spec.tree else None
    with patch.object(BACKEND, "require_lengths"):
        attention.plan(attnlib.Batch(query_lens, [kv_len] * seqs, table, key_ranges=ranges, parents=parents))
    slopes, sinks = (torch.ones(spec.num_heads) if given else None for given in (spec.alibi, spec.sinks))
    bias = q.new_empty(spec.num_heads, max(query_lens), kv_len) if spec.bias else None
    indices = torch.full((tokens, spec.top_k), -1, dtype=torch.int32) if spec.top_k else None
    attention.run(q, cache, alibi_slopes=slopes, sinks=sinks, bias=bias, indices=indices)


def launch_engine_kernels(dtype, arch):
    kernels = FusedKernels(arch in ("sm90", "sm100"), 132 if arch == "sm90" else 0)
    weight = torch.empty(64, 64, dtype=dtype)
    for tokens in (1, 2, 300):
        x = weight.new_empty(tokens, 64)
        kernels.project(x, Linear(weight, weight[0]), norm=Norm(weight[0], 1e-6), activation="silu")
    cache, rows = attnlib.KVCache(*weight.view(2, 1, 8, 4, 64)), torch.arange(4)
    kernels.rope_and_write(weight.view(4, 16, 64), weight.float(), rows, Norm(weight, 1e-6), cache, rows)
    kernels.sample(weight[:1], [1.0], [0], torch.arange(1))


def layers(arch):
    """The rows of the tile table that need the most shared memory, and each path that differs by architecture."""
    half = torch.float16 if arch == "sm75" else torch.bfloat16
    yield {"head_dim": 128, "dtype": half, "kv_dtype": torch.float8_e4m3fn, "soft_cap": 30.0}
    yield {"head_dim": 256, "dtype": half, **_MASKS}
    if arch == "sm90" or "--all" in sys.argv:
        # Every option at once, and a reach of 1, which Triton turns into a constant.
        options = {"soft_cap": 30.0, "sliding_window": 2, "alibi": True, "sinks": True}
        yield {"head_dim": 64, "dtype": half, "kv_dtype": torch.float8_e5m2, **options}
        yield {"head_dim": 96, "dtype": half, "num_kv_heads": 8}
    if "--all" in sys.argv:
        yield from ({"head_dim": dim, "dtype": dtype} for dim in (64, 128, 256) for dtype in (half, torch.float32))
        yield from ({"head_dim": 256, "dtype": half, "kv_dtype": dtype} for dtype in FP8_DTYPES)


def variants():
    """Latent, sparse and wide heads. On sm90, the first three go to Hopper's kernel for wide heads."""
    latent = attnlib.Spec(16, 576, num_kv_heads=1, head_dim_v=512, latent=True, dtype=torch.bfloat16, device="cpu")
    yield latent
    yield replace(latent, top_k=2048)
    yield attnlib.Spec(16, 512, num_kv_heads=2, dtype=torch.bfloat16, device="cpu")
    if "--all" in sys.argv:
        yield replace(latent, num_heads=64, top_k=2048)
        yield replace(latent, kv_dtype=torch.float8_e4m3fn)
        yield replace(latent, latent=False, head_dim_v=576, **_MASKS)
        yield replace(latent, latent=False, head_dim=192, head_dim_v=128)


def facts_of(kernel, arch):
    facts = {"name": kernel.name, "shared": kernel.metadata.shared, "warps": kernel.metadata.num_warps}
    facts["tensor_cores"] = bool(re.search(r"mma[._]|v_mfma", kernel.asm.get("ptx") or kernel.asm["amdgcn"]))
    return facts | {"unset_registers": sass.unset_registers(sass.disassemble(kernel)) if arch == "sm90" else []}


def main_for_variants(arch):
    with compiling_for(arch) as built:
        for spec in variants():
            launch_once(spec, [1, 256])
        launch_once(attnlib.Spec(8, 128, num_kv_heads=2, dtype=torch.bfloat16, device="cpu"), [1] * 8, shared=True)
    for kernel in {kernel.hash: kernel for kernel in built}.values():
        print(json.dumps(facts_of(kernel, arch)))


def main(arch):
    specs = [attnlib.Spec(8, device="cpu", **{"num_kv_heads": 2, **fields}) for fields in layers(arch)]
    with compiling_for(arch) as built:
        for spec in specs:
            launch_once(spec, [1, 256])
        if arch == "sm90":
            odd = replace(specs[0], head_dim=72, soft_cap=None)
            launch_once(odd, [256])
            launch_once(odd, [256], offset=1)
            # Three consumers, with the most shared memory that they take, over pages that the TMA copies.
            launch_once(replace(odd, head_dim=96, kv_dtype=odd.dtype, page_size=128), [256])
            images = replace(odd, head_dim=80, num_kv_heads=8, kv_dtype=odd.dtype, causal=False)
            launch_once(images, [256] * 16, 256)  # and four
        rows = torch.empty(4, 2, 128, dtype=specs[0].dtype)
        utilities.write(attnlib.KVCache.allocate(specs[0], 1), rows, rows, torch.arange(4))
        utilities.merge(rows, rows[..., 0].float(), rows, rows[..., 0].float())
        launch_engine_kernels(specs[0].dtype, arch)
        first = {kernel.hash for kernel in built}
        for query_lens, kv_len in (([1], 1), ([1] * 17, 333), ([77], 77), ([2, 1, 1600], 16000)):
            launch_once(specs[0], query_lens, kv_len)
    for kernel in {kernel.hash: kernel for kernel in built}.values():
        print(json.dumps(facts_of(kernel, arch) | {"for_new_lengths": kernel.hash not in first}))


if __name__ == "__main__":
    (main_for_variants if "--variants" in sys.argv else main)(sys.argv[1])
