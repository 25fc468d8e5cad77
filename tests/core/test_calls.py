"""Bad input to `prefill`, `decode`, `build`, `plan` and `run` is refused by name, before a kernel runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import attnlib
from attnlib import Batch, InvalidInputError, KVCache, Spec, UnsupportedError
from attnlib.kernel import Kernel

SPEC = Spec(4, 8, num_kv_heads=2, page_size=4, device="cpu")
Q, K, HEADS = torch.ones(3, 4, 8), torch.ones(3, 2, 8), torch.ones(4)
CACHE = KVCache.allocate(SPEC, 3)
PAGED = Batch([1, 2], [5, 2], [[0, 1], [2]])
LIMITS = {"max_seqs": 2, "max_tokens": 4, "max_kv_len": 8}


class Tripwire(attnlib.Backend):
    """Declares what `torch` does, and fails the test if its kernel is reached."""

    name = "tripwire"
    regions = attnlib.get_backend("torch").regions

    def kernel(self, spec, phase, limits, workspace):
        return Unreachable(spec, limits, workspace)

    def workspace_bytes(self, spec, limits):
        return 64

    def graph_support(self, spec):
        return "any"


class Unreachable(Kernel):
    def run(self, plan, call):
        pytest.fail("a kernel started")


BACKEND = Tripwire()

EITHER_CALL = [
    ("q must be a Tensor, not ndarray", {"q": Q.numpy()}),
    ("q must have shape", {"q": Q[None]}),
    ("q must have dtype", {"q": Q.int()}),
    ("q must be a dense tensor", {"q": Q.to_sparse()}),
    ("q requires gradients", {"q": Q.clone().requires_grad_()}),
    ("q has 2 rows, but query_lens add up to 3", {"q": Q[:2]}),
    (r"num_heads \(3\) must be a multiple of num_kv_heads \(2\)", {"q": Q[:, :3]}),
    ("query_lens must not be negative", {"query_lens": [4, -1]}),
    ("query_lens must be", {"query_lens": [True, 2]}),
    ("kv_lens has 1 sequences", {"kv_lens": [3]}),
    ("unknown option window_size.*sliding_window", {"window_size": (4, 0)}),
    ("unknown option softcap.*soft_cap", {"softcap": 30.0}),
    ("soft_cap must be", {"soft_cap": True}),
    ("sliding_window must be", {"sliding_window": -1}),
    ("scale must be", {"scale": float("nan")}),
    ("causal must be", {"causal": None}),
    ("return_lse must be", {"return_lse": 1}),
    ("alibi_slopes must have shape", {"alibi_slopes": HEADS[:2]}),
    ("alibi_slopes must be a Tensor", {"alibi_slopes": [0.5] * 4}),
    ("sinks must be a Tensor", {"sinks": True}),
    ("sinks must have dtype", {"sinks": HEADS.long()}),
    ("sinks is on device meta", {"sinks": HEADS.to("meta")}),
]


@pytest.mark.parametrize(
    ("message", "change"),
    [
        *EITHER_CALL,
        ("k must have shape", {"k": K[..., :4]}),
        ("k must have dtype float32", {"k": K.half(), "v": K.half()}),
        ("k is on device meta", {"k": K.to("meta")}),
        ("v must have shape", {"v": K[:2]}),
        ("v must be a Tensor", {"v": None}),
        ("k has 3 rows, but kv_lens add up to 4", {"kv_lens": [2, 2]}),
        ("k has 6 rows, but kv_lens add up to 3", {"k": K.repeat(2, 1, 1), "v": K.repeat(2, 1, 1)}),
    ],
)
def test_a_bad_prefill(message, change):
    with pytest.raises(InvalidInputError, match=message):
        BACKEND.prefill(**{"q": Q, "k": K, "v": K, "query_lens": [1, 2], **change})


@pytest.mark.parametrize(
    ("message", "change"),
    [
        *EITHER_CALL,
        ("cache must be a KVCache", {"cache": (CACHE.k, CACHE.v)}),
        ("head_dim", {"q": Q[..., :4]}),
        ("kv_dtype", {"q": Q.half()}),
        ("the cache's device is meta", {"cache": KVCache(CACHE.k.to("meta"), CACHE.v.to("meta"))}),
        ("kv_lens must be", {"kv_lens": None}),
        ("page_table", {"page_table": None}),
        ("page_table", {"page_table": [0, 1]}),
        (r"kv_lens\[0\] is 9, but its row of page_table covers 8", {"kv_lens": [9, 2]}),
        (r"kv_lens\[1\] is 5, but its row of page_table covers 4", {"kv_lens": [5, 5]}),
        ("page_table holds page 3, but the cache has pages 0 to 2", {"page_table": [[0, 3], [2]]}),
        ("page_table holds page -1", {"page_table": torch.tensor([[0, -1], [2, 0]])}),
        ("page_table holds page 4294967296", {"page_table": np.array([[0, 2**32], [2, 0]])}),
    ],
)
def test_a_bad_decode(message, change):
    good = {"q": Q, "cache": CACHE, "page_table": [[0, 1], [2]], "kv_lens": [5, 2], "query_lens": [1, 2]}
    with pytest.raises(InvalidInputError, match=message):
        BACKEND.decode(**good | change)


@pytest.mark.parametrize(("field", "lengths"), [("query_lens", ([2**30], [3])), ("kv_lens", ([3], [2**30]))])
def test_lengths_beyond_the_tensors_are_refused_before_any_work(field, lengths, monkeypatch):
    monkeypatch.setattr(Unreachable, "prepare", lambda *_: pytest.fail("planned for a billion tokens"))
    with pytest.raises(InvalidInputError, match=field):
        BACKEND.prefill(Q, K, K, *lengths)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("spec must be a Spec", {"spec": None}),
        ("device cuda:99 is not in this machine", {"spec": replace(SPEC, device="cuda:99")}),
        ("max_seqs", {"max_seqs": 0}),
        ("max_tokens", {"max_tokens": 8e3}),
        ("max_kv_len", {"max_kv_len": None}),
        ("workspace must have dtype", {"workspace": torch.empty(64)}),
        ("workspace must be 64 or more", {"workspace": torch.empty(63, dtype=torch.uint8)}),
        ("workspace.*aligned", {"workspace": torch.empty(99, dtype=torch.uint8)[1:]}),
    ],
)
def test_a_bad_build(message, change):
    with pytest.raises(InvalidInputError, match=message):
        BACKEND.build(**{"spec": SPEC, **change})


def test_a_workspace_is_shared_not_copied():
    first = BACKEND.build(SPEC)
    assert BACKEND.build(replace(SPEC, sliding_window=4), workspace=first.workspace).workspace is first.workspace


@pytest.mark.parametrize(
    ("message", "batch", "graph"),
    [
        ("batch must be a Batch", [1, 2], None),
        ("max_seqs=2", Batch([1, 1, 1]), None),
        ("max_tokens=4", Batch([5]), None),
        ("max_kv_len=8", Batch([1], [9]), None),
        ("kv_lens is on device meta", Batch([1], torch.tensor([1], device="meta"), max_kv_len=1), None),
        ("page_table is on device meta", Batch([1], [1], torch.tensor([[1]], device="meta")), None),
        ("graph must be", PAGED, True),
        ("graph must be", PAGED, (2, 3)),
        ("graph's tokens", PAGED, (2, 0, 2)),
        ("graph bucket.*max_seqs=2", PAGED, (3, 4, 2)),
        ("graph bucket has seqs=1", PAGED, (1, 4, 2)),
        ("graph bucket has tokens=2", PAGED, (2, 2, 2)),
        ("graph bucket has max_query_len=1", PAGED, (2, 4, 1)),
    ],
)
def test_a_bad_plan_leaves_no_stale_one(message, batch, graph):
    attention = BACKEND.build(SPEC, **LIMITS)
    attention.plan(PAGED)
    with pytest.raises(InvalidInputError, match=message):
        attention.plan(batch, graph=graph)
    with pytest.raises(InvalidInputError, match="run needs a plan"):
        attention.run(Q, CACHE)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("q must have shape", {"q": Q[:, :2]}),
        ("q must have dtype float32", {"q": Q.double()}),
        ("q is on device meta", {"q": Q.to("meta")}),
        ("either a cache, or k and v", {"cache": None}),
        ("either a cache, or k and v", {"k": K, "v": K}),
        ("run needs a cache", {"cache": None, "k": K, "v": K}),
        ("the cache's page_size is 8", {"cache": KVCache.allocate(replace(SPEC, page_size=8), 3)}),
        ("the cache's num_kv_heads is 4", {"cache": KVCache.allocate(replace(SPEC, num_kv_heads=4), 3)}),
        ("the cache's kv_dtype", {"cache": KVCache.allocate(replace(SPEC, kv_dtype=torch.float8_e5m2), 3)}),
        ("page_table holds page 2", {"cache": KVCache.allocate(SPEC, 2)}),
        ("sinks is given, but the spec has sinks=False", {"sinks": HEADS}),
        ("alibi_slopes is given", {"alibi_slopes": HEADS}),
        ("out must have shape", {"out": Q[:2]}),
        ("out must have dtype", {"out": Q.half()}),
        ("out must not overlap itself", {"out": Q[:1].expand(3, -1, -1)}),
    ],
)
def test_a_bad_run(message, change):
    attention = BACKEND.build(SPEC, **LIMITS)
    attention.plan(PAGED)
    with pytest.raises(InvalidInputError, match=message):
        attention.run(**{"q": Q, "cache": CACHE, **change})


@pytest.mark.parametrize(("field", "tensor"), [("sinks", "sinks"), ("alibi", "alibi_slopes")])
def test_a_feature_of_the_spec_cannot_be_forgotten(field, tensor):
    attention = BACKEND.build(replace(SPEC, **{field: True}))
    attention.plan(PAGED)
    with pytest.raises(InvalidInputError, match=f"{tensor} is missing"):
        attention.run(Q, CACHE)


def test_a_bucket_needs_all_of_its_rows():
    attention = BACKEND.build(SPEC)
    attention.plan(PAGED, graph=(2, 4, 2))
    with pytest.raises(InvalidInputError, match="q has 3 rows, but the graph bucket has 4"):
        attention.run(Q, CACHE)


def test_build_refuses_features_that_are_not_declared_together():
    with pytest.raises(UnsupportedError, match="not supported together"):
        BACKEND.build(replace(SPEC, batch_invariant=True, device_lengths=True))


def test_keys_from_a_padded_projection_may_have_the_surplus_rows_of_q():
    v = torch.tensor([1.0, 3.0, torch.nan]).view(3, 1, 1).expand(3, 2, 8)
    assert attnlib.get_backend("torch").prefill(Q, K, v, [2])[:, 0, 0].tolist() == [1, 2, 0]


def test_parameters_are_accepted_without_gradients():
    with torch.no_grad():
        out = attnlib.get_backend("torch").prefill(Q, 0 * K, K, [1, 2], sinks=torch.nn.Parameter(0 * HEADS))
    assert out[:, 0, 0].tolist() == pytest.approx([1 / 2, 1 / 2, 2 / 3])


@pytest.mark.parametrize("options", [{"causal": False}, {"soft_cap": 0.5}, {"sliding_window": 1}, {"scale": 3.0}])
def test_a_single_call_takes_its_options_from_a_spec(options):
    spec, backend = replace(SPEC, page_size=None, **options), attnlib.get_backend("torch")
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(x.shape, generator=generator) for x in (Q, K))
    cache = KVCache.allocate(replace(SPEC, layout="HND"), 1)
    cache.write(k, k, range(3))
    want = backend.prefill(q, k, k, [3], **options)
    assert not torch.allclose(want, backend.prefill(q, k, k, [3]))
    torch.testing.assert_close(backend.prefill(q, k, k, [3], spec=spec), want)
    torch.testing.assert_close(backend.decode(q, cache, [[0]], [3], [3], spec=spec), want)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("not spec and causal", {"spec": SPEC, "causal": False}),
        ("spec must be a Spec", {"spec": {"causal": False}}),
        ("sinks is missing", {"spec": replace(SPEC, sinks=True)}),
        ("alibi_slopes is given", {"spec": SPEC, "alibi_slopes": HEADS}),
        ("q must have shape", {"spec": replace(SPEC, num_heads=2)}),
        ("the cache's page_size is 4", {"spec": replace(SPEC, page_size=8)}),
    ],
)
def test_a_single_call_refuses_what_contradicts_its_spec(message, options):
    with pytest.raises(InvalidInputError, match=message):
        Tripwire().decode(Q, CACHE, [[0]], [3], [3], **options)
