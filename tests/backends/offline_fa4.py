"""Compiles FA4's kernels for a card that is not here, through the adapter, on tensors that have no memory.

It needs `flash-attn-4`, and shows that the library takes each call. It says nothing of the results:

    python -m tests.backends.offline_fa4 ARCH [NAME ...]
"""

import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import attnlib
from attnlib.backends.fa4 import BACKEND
from attnlib.capabilities import demand_of
from attnlib.hardware import Hardware
from attnlib.kernel import Call, Limits, Plan

RAGGED, DECODE, DENSE = [(300, 500), (1, 70)], [(1, 9000), (1, 70)], [(577, 577)] * 2
LATENT = {"head_dim": 576, "head_dim_v": 512, "latent": True, "num_kv_heads": 1}
CASES = {
    "dense": ({"head_dim": 72, "causal": False}, None, DENSE),
    "packed": ({"head_dim": 128, "soft_cap": 30.0, "sliding_window": 100}, None, RAGGED),
    "narrow": ({"head_dim": 8, "causal": False, "sliding_window": 100}, None, RAGGED),
    "group-3": ({"head_dim": 64, "num_heads": 12}, None, RAGGED),
    "paged": ({"head_dim": 80, "num_heads": 12}, 16, RAGGED),
    "decode": ({"head_dim": 128}, 128, DECODE),
    "256": ({"head_dim": 256, "soft_cap": 30.0, "sliding_window": 100}, 16, RAGGED),
    "own-v": ({"head_dim": 192, "head_dim_v": 128}, 16, RAGGED),
    "fp8": ({"head_dim": 128, "kv_dtype": torch.float8_e4m3fn, "allow_fp8_query": True}, 16, DECODE),
    "latent": (LATENT, 64, DECODE),
    "latent-dense": (LATENT, None, DENSE),
}


def launch(spec, page_size, lengths):
    query_lens, kv_lens = ([pair[i] for pair in lengths] for i in (0, 1))
    seqs, tokens, paged = len(lengths), sum(query_lens), page_size is not None
    pages = -(-max(kv_lens) // (page_size or 1))

    def ints(*shape):
        return torch.empty(shape, dtype=torch.int32)

    def rows(*shape, dtype=spec.dtype):
        return torch.empty(shape, dtype=dtype)

    tensors = ints(seqs + 1), ints(seqs), ints(seqs + 1), ints(seqs, pages) if paged else None
    plan = Plan(False, tokens, max(query_lens), max(kv_lens), *tensors, query_lens, kv_lens)
    keys = (seqs * pages, page_size) if paged else (sum(kv_lens),)
    k, v = (rows(*keys, spec.num_kv_heads, n, dtype=spec.kv_dtype) for n in (spec.head_dim, spec.head_dim_v))
    v = k[..., : spec.head_dim_v] if spec.latent else v
    cache = SimpleNamespace(scales=rows(2, spec.num_kv_heads, dtype=torch.float32)) if spec.fp8_kv else None
    kernel = BACKEND._kernels["upstream"](spec, Limits(seqs, tokens, max(kv_lens)), None)
    kernel.prepare(plan)
    q = rows(tokens, spec.num_heads, spec.head_dim)
    out, lse = kernel.run(plan, Call(q, k, v, cache, None, None, None, True))
    assert (out.shape, out.dtype) == ((tokens, spec.num_heads, spec.head_dim_v), spec.dtype)
    assert lse.shape == (tokens, spec.num_heads)


def main(arch, *names):
    target = f"sm_{arch[2:]}"
    os.environ.update(FLASH_ATTENTION_ARCH=target, CUTE_DSL_ARCH=f"{target}a", FLASH_ATTENTION_NUM_SMS="132")
    BACKEND.load(BACKEND.libraries[0])
    # A CPU build of torch cannot slice even a fake CUDA tensor, so only the compiler is shown one.
    helpers = sys.modules["flash_attn.cute.cute_dsl_utils"]
    describe = helpers.from_dlpack
    helpers.from_dlpack = lambda x, **options: describe(
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda"), **options
    )
    card = SimpleNamespace(get_device_multiprocessor_count=lambda: 132)
    for module in ("cutlass.utils", "flash_attn.cute.tile_scheduler"):
        sys.modules[module].HardwareInfo = lambda: card
    for name in names or CASES:
        fields, page_size, lengths = CASES[name]
        fields = {"num_heads": 16, "num_kv_heads": 4, "page_size": page_size} | fields
        spec = attnlib.Spec(**fields, dtype=torch.bfloat16, device="cpu")
        demand = demand_of(spec, "decode" if page_size else "prefill", Hardware(arch, "cuda", arch))
        if reasons := BACKEND.refusals(demand, None):
            print(f"{name}: not declared: {reasons[0]}", flush=True)
            continue
        with FakeTensorMode(), patch.object(FakeTensor, "is_cuda", True, create=True):
            launch(spec, page_size, lengths)
        print(f"{name}: compiled", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
