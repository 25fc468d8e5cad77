"""`torch` and `triton` against the oracle, over features, head dims, pages and types."""

import math
from importlib.util import find_spec

import pytest
import torch

import attnlib
from tests.backends.subjects import DTYPE, GPU, LENGTHS, both_phases, case_for, our_backends
from tests.cases import Case, assert_close

# Chunked prefill, decode, speculative verification, an idle sequence, no keys, and more queries than keys.
MIXED = [(19, 83), (1, 65), (3, 16), (0, 9), (2, 0), (11, 4), (0, 0)]
EVERYTHING = {"soft_cap": 5.0, "sliding_window": 21, "alibi": True, "sinks": True, "scale": 0.2}


@our_backends
@both_phases
@pytest.mark.parametrize(
    "fields", [{}, {"causal": False}, {"sliding_window": 1}, {"causal": False, "sliding_window": 5}], ids=str
)
def test_masks_over_a_mixed_batch(backend, phase, fields):
    case_for(backend, MIXED, **fields).check(backend, phase, return_lse=True)


@our_backends
@both_phases
@pytest.mark.parametrize("causal", [True, False])
def test_every_feature_at_once(backend, phase, causal):
    lengths = [*LENGTHS[phase], (9, 2) if phase == "prefill" else (3, 2), (LENGTHS[phase][1][0], 0)]
    case_for(backend, lengths, causal=causal, **EVERYTHING).check(backend, phase, return_lse=True)


@our_backends
@pytest.mark.parametrize(("phase", "feature"), [("prefill", "alibi"), ("decode", "sinks")])
def test_alibi_and_sinks_alone(backend, phase, feature):
    case_for(backend, LENGTHS[phase], **{feature: True}).check(backend, phase, return_lse=False)


@our_backends
@both_phases
def test_the_widest_window_is_no_window(backend, phase):
    case = case_for(backend, LENGTHS[phase], causal=False)
    assert_close(case.run(backend, phase, sliding_window=2**31 - 1), case.want(phase))


@our_backends
@both_phases
@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 8, "heads": (3, 3), "page_size": 1, "dtype": torch.float16},
        {"head_dim": 256, "heads": (6, 2), "page_size": 256, "layout": "HND"},
        {"head_dim": 136, "heads": (32, 1), "page_size": 4, "dtype": torch.float32},
    ],
    ids=["dim 8, ungrouped, pages of 1", "dim 256, HND pages of 256", "dim 136, one KV head, float32"],
)
def test_extreme_shapes(backend, phase, fields):
    lengths = [(40 if fields["heads"][0] < 32 else 5, 45)] if phase == "prefill" else [(1, 290), (1, 3)]
    case_for(backend, lengths, **fields).check(backend, phase, return_lse=False)


@our_backends
@pytest.mark.parametrize(
    ("kv_dtype", "lengths", "layout"),
    [
        (torch.float8_e4m3fn, [(1, 70), (12, 40)], "NHD"),
        (torch.float8_e5m2, [(1, 70), (2, 40)], "HND"),
    ],
    ids=["e4m3", "e5m2"],
)
def test_fp8_with_a_scale_per_head(backend, kv_dtype, lengths, layout):
    scales = torch.tensor([0.02, 0.3]), torch.tensor([1.7, 0.05])
    case = case_for(backend, lengths, kv_dtype=kv_dtype, layout=layout, scales=scales)
    case.check(backend, "decode", return_lse=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 80, "heads": (4, 4), **EVERYTHING, "sliding_window": None},
        {"head_dim": 96, "heads": (4, 2), "kv_dtype": torch.float8_e4m3fn, "scales": [torch.tensor([0.02, 0.3])] * 2},
    ],
    ids=["every feature", "a scale per head"],
)
def test_a_program_that_reads_two_kv_heads_keeps_them_apart(monkeypatch, fields):
    tiles = pytest.importorskip("attnlib.backends.triton.tiles")
    usual, backend = tiles.tile_for, attnlib.get_backend("triton")
    heads = {"short": 2, "long": 1}
    monkeypatch.setattr(tiles, "tile_for", lambda *key: usual(*key)._replace(kv_heads_per_cta=heads[key[1]]))
    case_for(backend, [(1, 600), (3, 21), (2, 0)], **fields).check(backend, "decode", return_lse=True)


@our_backends
@pytest.mark.parametrize(("head_dim", "offset"), [(80, 0), (104, 0), (80, 1)])
def test_fp8_values_at_even_and_odd_addresses(backend, head_dim, offset):
    case = case_for(backend, [(1, 70), (2, 40)], head_dim=head_dim, kv_dtype=torch.float8_e4m3fn)
    v = case.cache.v
    moved = v.new_empty(v.numel() + offset)[offset:].view(v.shape).copy_(v)
    case.cache = attnlib.KVCache(case.cache.k, moved)
    case.check(backend, "decode", return_lse=False)


@our_backends
def test_fp8_keeps_queries_that_fp8_could_not_hold(backend):
    case = case_for(backend, LENGTHS["decode"], kv_dtype=torch.float8_e4m3fn, scales=(2.0**-12, 1.0))
    case.q, case.k = case.q * 2**12, case.k * 2**-12
    case.write()
    case.check(backend, "decode", return_lse=False)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 40])
def test_fp8_keeps_weights_that_float16_could_not_hold(queries):
    backend = attnlib.get_backend("triton")
    case = case_for(backend, [(queries, 2)], kv_dtype=torch.float8_e4m3fn, causal=False, scale=1.0)
    for x in (case.q, case.k, case.v):
        x.zero_()
    case.q[..., 0], case.k[0, :, 0], case.v[1] = 1, 32, 1
    case.write()
    out = case.run(backend, "decode")
    torch.testing.assert_close(out, torch.full_like(out, math.exp(-32)), atol=0, rtol=2**-7)


@our_backends
@pytest.mark.parametrize(
    ("phase", "lengths", "fields"),
    [
        ("decode", [(1, 1100), (1, 5)], {}),
        ("decode", [(3, 1100)], {"sliding_window": 700}),
        ("decode", [(1, 800)], EVERYTHING | {"sliding_window": None}),
        ("prefill", [(9, 2100)], {}),
    ],
    ids=["one long", "windowed", "with a sink", "packed"],
)
def test_keys_long_enough_to_be_split(backend, phase, lengths, fields):
    case_for(backend, lengths, gain=1.5, **fields).check(backend, phase, return_lse=True)


@both_phases
def test_select_serves_head_dim_80_with_a_soft_cap(phase):
    backend = attnlib.select(head_dim=80, soft_cap=True)
    if not any(map(find_spec, ["flash_attn", "flash_attn_interface", "flashinfer", "vllm", "xformers"])) or not GPU:
        assert backend.name == ("triton" if GPU else "torch")
    dtype = DTYPE if GPU else torch.float32
    case = Case(LENGTHS[phase], heads=(8, 2), head_dim=80, soft_cap=30.0, gain=4.0, dtype=dtype)
    case.check(backend, phase, return_lse=False)
