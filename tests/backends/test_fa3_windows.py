"""The windows that vLLM's FA3 gets wrong are refused. Which those are follows from the bounds of its three loops."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import attnlib
from attnlib import registry
from attnlib.backends import fa3
from attnlib.capabilities import demand_of
from attnlib.hardware import named_gpu
from attnlib.libraries import Installed

BACKEND = registry.declared("fa3")
FOUND = attnlib.Spec(6, 144, num_kv_heads=2, sliding_window=264, dtype=torch.float16, device="cpu")
"""The layer on which conformance met the fault on an H100."""


def excluded(spec, build="vllm", **lengths):
    library = next(each for each in BACKEND.libraries if each.build == build)
    demand = demand_of(spec, "decode", named_gpu("H100")) | (lengths or {"any_lengths": True})
    return any("known fault" in reason for reason in BACKEND.refusals(demand, Installed(library, "0.26.0")))


def unmasked_end(position, queries, keys, window, causal):
    """Where the unmasked tiles end, for a tile of `queries` from `position` on, in a longer sequence."""
    left, right = window - 1, 0 if causal else window - 1
    offset = max(position - left, 0)
    tiles = -(-(position + queries + right - offset) // keys)
    first, stop = max(-(-(position + queries - left) // keys), 0), min(tiles - 1, (position + right) // keys)
    return offset + stop * keys if first < stop else 0


def test_the_loops_give_what_the_card_gave():
    """Queries 0 to 23 of a sequence of 150 over 548 keys saw up to key 422. Over 820 keys, all were right."""
    assert unmasked_end(548 - 150, 43, 96, 264, True) == 423
    assert unmasked_end(820 - 150, 43, 96, 264, True) == 0


@pytest.mark.parametrize("fp8", [False, True])
def test_every_layer_whose_queries_could_see_later_keys_is_excluded(fp8):
    tiles, leaks = fa3._FP8_WINDOW_TILES if fp8 else fa3._WINDOW_TILES, 0
    windows = 1, 33, 64, 65, 67, 96, 99, 128, 131, 160, 192, 264, 320, 384, 512, 1024
    for (head_dim, (rows, keys)), group, window, causal in product(tiles.items(), (1, 2, 3, 8), windows, (True, False)):
        spec = replace(FOUND, head_dim=head_dim, num_heads=2 * group, sliding_window=window, causal=causal)
        spec = replace(spec, kv_dtype=torch.float8_e4m3fn, allow_fp8_query=True) if fp8 else spec
        queries, reach = -(-rows // group) + (rows % group > 0), 1 if causal else window
        if any(unmasked_end(at, queries, keys, window, causal) > at + reach for at in range(3 * window + rows)):
            leaks += 1
            assert excluded(spec), spec
    assert leaks > 100


def test_one_query_and_the_upstream_build_are_spared():
    assert excluded(FOUND)
    assert excluded(FOUND, query_len=2, kv_len=548)
    assert not excluded(FOUND, query_len=1, kv_len=548)
    assert not excluded(FOUND, "upstream")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "refused"),
    [
        pytest.param(32, 8, 128, 4096, False, id="Mistral-7B"),
        pytest.param(16, 8, 256, 4096, False, id="Gemma-2-9B"),
        pytest.param(8, 4, 256, 1024, False, id="Gemma-3-4B"),
        pytest.param(64, 8, 64, 128, False, id="gpt-oss"),
        pytest.param(32, 32, 96, 2047, True, id="Phi-3-mini"),
    ],
)
def test_real_models(heads, kv_heads, head_dim, window, refused):
    spec = attnlib.Spec(heads, head_dim, num_kv_heads=kv_heads, sliding_window=window, dtype=torch.float16)
    assert excluded(spec) == refused
