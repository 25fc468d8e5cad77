"""Latent, sparse and wide heads, and values of their own width, at the sizes that models have."""

import pytest
import torch

import attnlib
from tests.backends.subjects import GPU, both_phases, build, capture, case_for, every_backend, our_backends, refuses
from tests.cases import REFERENCE, assert_close, assert_lse_close

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MLA = {"heads": (16, 1), "head_dim": 576, "head_dim_v": 512, "latent": True}
SCORES = {"soft_cap": 3.0, "alibi": True, "sinks": True}
LAYERS = {
    "mla": MLA,
    "mla-more-heads-than-a-tile": MLA | {"heads": (80 if GPU else 40, 1)},
    "latent-320": MLA | {"heads": (6, 2), "head_dim": 320, "head_dim_v": 256, "sliding_window": 20, **SCORES},
    "latent-whole": MLA | {"heads": (4, 1), "head_dim": 512},
    "latent-narrow": MLA | {"heads": (4, 1), "head_dim": 96, "head_dim_v": 72, "causal": False},
    "narrower-v": {"heads": (2, 2), "head_dim": 192, "head_dim_v": 128},
    "wider-v": {"heads": (2, 1), "head_dim": 64, "head_dim_v": 288},
    "wide": {"heads": (4, 2), "head_dim": 512, "layout": "HND"},
    "sparse": {"heads": (6, 2), "top_k": 20, "own_indices": True},
    "sparse-blocks": {"heads": (4, 1), "top_k": 5, "index_block": 24, "sliding_window": 50, **SCORES},
    "sparse-mla": MLA | {"top_k": 24},
    "sparse-mla-more-heads-than-a-tile": MLA | {"heads": (80 if GPU else 40, 1), "top_k": 6, "index_block": 4},
}
FP8 = {
    "mla": {"kv_dtype": E4M3, "scales": (0.05, 0.05)},
    "latent-320": {"kv_dtype": E5M2, "scales": (torch.tensor([0.5, 3.0]),) * 2},
    "narrower-v": {"kv_dtype": E4M3, "scales": (0.05, torch.tensor([0.5, 3.0]))},
    "wide": {"kv_dtype": E4M3, "scales": (0.05, 0.3)},
    "sparse": {"kv_dtype": E5M2, "scales": (0.05, 0.3)},
    "sparse-mla": {"kv_dtype": E4M3, "scales": (0.05, 0.05)},
}


def lengths_for(name):
    """One query, no keys, more queries than keys, and more rows than two of the short kernel's tiles."""
    layer = LAYERS[name]
    heads, kv_heads = layer["heads"]
    if GPU:
        return [(1, 700), (2, 0), (3, 2), (0, 9), (4, 131), (150, 333)]
    queries = 3 if "top_k" in layer else 32 * kv_heads // heads + 2
    return [(1, 70), (1, 0), (2, 1), (queries, 37)]


def layer_case(backend, name, lengths, **fields):
    unused = torch.nan if backend.ignores_unused_nan else 9.0
    return case_for(backend, lengths, unused=unused, **LAYERS[name] | fields)


@every_backend
@both_phases
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(backend, name, phase):
    case = layer_case(backend, name, lengths_for(name))
    if not refuses(backend, case, phase, return_lse=True):
        case.check(backend, phase, return_lse=True)


@every_backend
@pytest.mark.parametrize("name", FP8)
def test_an_fp8_cache(backend, name):
    case = layer_case(backend, name, lengths_for(name), **FP8[name])
    if not refuses(backend, case, "decode"):
        case.check(backend, "decode", return_lse=False)


@our_backends
@pytest.mark.parametrize(
    ("name", "queries", "fields"),
    [
        ("mla", 1, {}),
        ("latent-whole", 9, {"sinks": True}),
        ("narrower-v", 1, {"heads": (1, 1)}),
        ("sparse", 1, {"top_k": 520, "heads": (2, 1)}),
        ("sparse-mla", 1, {"top_k": 33, "index_block": 16, **FP8["sparse-mla"]}),
    ],
)
def test_keys_enough_to_be_split(backend, name, queries, fields):
    layer_case(backend, name, [(queries, 9000 if GPU else 530)], **fields).check(backend, "decode", return_lse=True)


@our_backends
@pytest.mark.parametrize("name", ["sparse-blocks", "sparse-mla"])
def test_a_query_that_chooses_nothing_gives_zero_and_unchosen_keys_change_nothing(backend, name):
    case = layer_case(backend, name, [(2, 60)], sinks=False, sliding_window=None)
    case.tensors["indices"][:] = -1
    case.tensors["indices"][1, 3] = 1
    want, chosen = case.want("decode"), slice(case.spec.index_block, 2 * case.spec.index_block)
    for x in (case.k, case.v):
        x[: chosen.start] = x[chosen.stop :] = 100
    case.write()
    out, lse = case.run(backend, "decode", return_lse=True)
    assert_close(out, want)
    assert not out[0].any()
    assert lse.isneginf().all(1).tolist() == [True, False]


@our_backends
def test_two_parts_of_a_choice_merge_into_the_whole(backend, monkeypatch):
    utilities = pytest.importorskip(f"attnlib.backends.{backend.name}.utilities")
    monkeypatch.setattr("attnlib.base.utilities.kernels", lambda device, dtype: utilities)
    case = layer_case(backend, "sparse-mla", [(1, 70), (1, 1)])
    indices = case.tensors["indices"]
    parts = (indices.masked_fill(indices % 2 == parity, -1) for parity in (0, 1))
    odd, even = (case.run(backend, "decode", indices=part, return_lse=True) for part in parts)
    (out, lse), (want, want_lse) = attnlib.merge(*odd, *even), case.run(REFERENCE, "decode", return_lse=True)
    assert_close(out, want)
    assert_lse_close(lse, want_lse, out.dtype)


@our_backends
@pytest.mark.parametrize("name", ["mla", "narrower-v", "wide", "sparse", "sparse-mla"])
def test_a_graph_follows_new_lengths_and_indices(backend, name):
    case = layer_case(backend, name, [(3, 40), (3, 40)])
    attention, replay = build(backend, case), None
    most = 5 if attention.graph_support == "any" else 3
    for query_lens, kv_lens in (([1], [33]), ([5, 1], [40, 7]), ([0, 2], [9, 21])):
        query_lens = query_lens if most == 5 else [3] * len(kv_lens)
        rows, table, tensors = sum(query_lens), case.table[: len(kv_lens)], dict(case.tensors)
        if case.spec.top_k:
            step = layer_case(backend, name, list(zip(query_lens, kv_lens, strict=True)), seed=rows)
            tensors["indices"] = case.tensors["indices"][:rows].copy_(step.tensors["indices"])
        attention.plan(attnlib.Batch(query_lens, kv_lens, table), graph=(2, 6, most))
        replay = replay or capture(lambda: attention.run(case.q, case.cache, **case.tensors))
        out = replay()
        assert_close(out[:rows], REFERENCE.decode(case.q[:rows], case.cache, table, kv_lens, query_lens, **tensors))
        assert not out[rows:].any()
