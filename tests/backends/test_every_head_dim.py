"""Each of our kernels at every declared head dim, over each cache dtype.

A head dim decides the tiles' widths and alignment, and so the machine code: one that works says little of the next.
This compiles some 550 kernels, so give pytest `-n` with every core.
"""

import pytest
import torch

import attnlib
from attnlib import conformance
from attnlib.hardware import hardware_of
from tests.cases import Case

pytestmark = pytest.mark.gpu

BACKEND = attnlib.get_backend("triton")
DTYPES = {
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float32": (torch.float32, torch.float32),
    "e4m3": (torch.bfloat16, torch.float8_e4m3fn),
    "e5m2": (torch.float16, torch.float8_e5m2),
}
# Each has a partial tile, several whole ones, and keys long enough to be split.
SHORT, LONG = [(1, 700), (1, 5), (3, 131)], [(64, 64), (37, 2200), (150, 333)]
LENGTHS = {"short": SHORT, "middle": [(8, 700), (1, 5), (5, 131)], "long": LONG, "hopper": LONG}
LENGTHS["four"] = [(64, 64), (37, 1900), (150, 333)]  # consumers, which only an encoder has, and not for split keys
KERNELS = [(name, kernel) for name in DTYPES for kernel in ("short", "long", "hopper")]
KERNELS.remove(("float32", "hopper"))
NARROW, EVERY_WIDTH = (region.head_dim for region in BACKEND.regions[:2])
CASES = [
    (cache, kernel, head_dim)
    for cache, kernel in KERNELS
    for head_dim in (NARROW if cache == "float32" else EVERY_WIDTH)
    if head_dim in NARROW or kernel != "hopper" or "float" in cache  # its wide kernel reads no fp8
]
for kernel, head_dims in ("middle", range(104, 129, 8)), ("four", range(NARROW[0], 81, 8)):
    CASES += [(cache, kernel, head_dim) for cache in ("float16", "bfloat16") for head_dim in head_dims]


@pytest.mark.parametrize(("cache", "kernel", "head_dim"), CASES)
def test_head_dim(monkeypatch, cache, kernel, head_dim):
    if kernel in ("hopper", "four") and hardware_of(torch.device("cuda")).arch != "sm90":
        pytest.skip("needs a Hopper GPU")
    if kernel == "long":
        monkeypatch.setattr("attnlib.backends.triton.tiles.hopper_tile_for", lambda *_: None)
    if kernel == "four":
        monkeypatch.setattr("attnlib.backends.triton.tiles.best_fit", lambda choices, *_: max(choices))
    dtype, kv_dtype = DTYPES[cache]
    layer = {"heads": (8, 2), "head_dim": head_dim, "dtype": dtype, "kv_dtype": kv_dtype, "causal": kernel != "four"}
    Case(LENGTHS[kernel], gain=1.5, **layer).check(BACKEND, "decode", return_lse=True)


@pytest.mark.parametrize("kernel", ["long", "hopper"])
def test_fp8_heads_that_are_aligned_to_only_eight_bytes(monkeypatch, kernel):
    if kernel == "long":
        monkeypatch.setattr("attnlib.backends.triton.tiles.hopper_tile_for", lambda *_: None)
    layer = {"phase": "decode", "dtype": "bfloat16", "head_dim": 72, "kv_heads": 2}
    prompt = conformance.Case(**layer, heads=8, lengths=((64, 64),), kv_dtype="float8_e4m3fn")
    every_option = conformance.Case(
        **layer,
        heads=12,
        lengths=((1, 8), (5, 3), (8, 8), (16, 64)),
        kv_dtype="float8_e5m2",
        soft_cap=30.0,
        sliding_window=1,
        sinks=True,
        return_lse=True,
        strides="transposed",
        kv_scales="heads",
        pages="shuffled",
        unused="junk",
        seed=8933406,
    )
    for case in (prompt, every_option):
        conformance.reproduce(BACKEND, case, device="cuda:0")
