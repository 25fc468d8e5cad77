"""Sparse attention: what indices mean, which are refused, and `torch` against the reference with every other field."""

import random
from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib import Batch, InvalidInputError, KVCache, Spec
from attnlib.backends.torch import attention as torch_attention
from attnlib.kernel import Call

REFERENCE, TORCH = map(attnlib.get_backend, ("reference", "torch"))
both = pytest.mark.parametrize("backend", [REFERENCE, TORCH], ids=repr)
SPEC = Spec(2, 8, top_k=2, device="cpu")
# With equal scores and one-hot values, an output row shows which keys were seen.
Q, K, V = torch.zeros(3, 2, 8), torch.zeros(13, 2, 8), torch.eye(8)[[*range(5), *range(8)], None].repeat(1, 2, 1)
LENGTHS = [1, 2], [5, 8]


def seen(out):
    return [[row.nonzero().flatten().tolist() for row in head] for head in out.unbind(1)]


@both
@pytest.mark.parametrize(
    ("indices", "options", "want"),
    [
        ([[4, 0], [-1, 3], [-1, -1]], {}, [[0, 4], [3], []]),
        ([[4, 0], [7, 3], [7, 3]], {}, [[0, 4], [3], [3, 7]]),
        ([[4, 0], [7, 3], [7, 3]], {"causal": False}, [[0, 4], [3, 7], [3, 7]]),
        ([[1], [2], [0]], {"index_block": 3}, [[3, 4], [6], [0, 1, 2]]),
        ([[0], [1], [1]], {"index_block": 3, "sliding_window": 3}, [[2], [4, 5], [5]]),
        ([[0], [0], [-1]], {"index_block": 2**31 - 1, "sliding_window": 2}, [[3, 4], [5, 6], []]),
    ],
)
def test_indices_are_positions_in_the_querys_own_sequence(backend, indices, options, want):
    assert seen(backend.prefill(Q, K, V, *LENGTHS, indices=torch.tensor(indices), **options)) == [want] * 2


@both
def test_each_kv_head_may_have_its_own(backend):
    indices = torch.tensor([[[0], [1]], [[2], [-1]], [[7], [6]]], dtype=torch.int32)
    out = backend.prefill(Q.repeat(1, 2, 1), K, V, *LENGTHS, indices=indices)
    assert seen(out) == [[[0], [2], [7]]] * 2 + [[[1], [], [6]]] * 2


GOOD = torch.tensor([[0, 1]] * 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("message", "indices"),
    [
        ("indices is missing, but the spec has top_k=2", None),
        ("indices must be a Tensor", GOOD.tolist()),
        (r"indices must have shape \[3, 2\]", GOOD[:2]),
        (r"indices must have shape \[3, 2\]", GOOD[:, :1]),
        (r"indices must have shape \[3, 2, 2\]", GOOD[:, None]),
        ("indices must have dtype int32 or int64, not float32", GOOD.float()),
        ("indices is on device meta", GOOD.to("meta")),
        (r"indices\[0\] holds 5, but that query's sequence has 5 keys", [[0, 5], [0, 5], [0, 5]]),
        (r"indices\[2\] holds -2", [[0, 1], [0, 1], [0, -2]]),
        (r"indices\[1\] holds 3 twice", [[-1, -1], [3, 3], [0, 1]]),
        (r"indices\[1\] holds 8", [[[0, 1]] * 2, [[0, 1], [8, 1]], [[0, 1]] * 2]),
        (r"indices\[0\] holds 4294967296", torch.tensor([[2**32, 1]] * 3)),
    ],
)
def test_bad_indices_are_refused_even_after_good_ones(message, indices):
    attention = TORCH.build(SPEC)
    attention.plan(Batch(*LENGTHS))
    attention.run(Q, k=K, v=V, indices=GOOD)
    if isinstance(indices, list) and "holds" in message:
        indices = torch.tensor(indices, dtype=torch.int32)
    with pytest.raises(InvalidInputError, match=message):
        attention.run(Q, k=K, v=V, indices=indices)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("index_block=4 needs top_k", {"index_block": 4}),
        ("has 2 blocks of 4 keys", {"index_block": 4, "indices": GOOD + 1}),
        (r"\[tokens, top_k\] or \[tokens, kv_heads, top_k\], not \[3, 0\]", {"indices": GOOD[:, :0]}),
        ("indices is given, but the spec has top_k=None", {"indices": GOOD, "spec": replace(SPEC, top_k=None)}),
    ],
)
def test_a_bad_single_call(message, options):
    with pytest.raises(InvalidInputError, match=message):
        TORCH.prefill(Q, K, V, *LENGTHS, **options)


def test_a_kernel_gets_dense_int32_indices_without_spare_rows():
    def prefill(q, k, v, query_lens, kv_lens, *, causal, scale, indices, index_block):
        given.append((indices.dtype, indices.is_contiguous(), indices.tolist(), index_block))
        return q

    given, backend = [], attnlib.wrap("mine", prefill=prefill, device="cpu", top_k=True, index_block=[2])
    backend.prefill(Q, K[:5], V[:5], [2], [5], indices=torch.tensor([[0, 1, 99], [2, -1, 99]]).T, index_block=2)
    assert given == [(torch.int32, True, [[0, 2], [1, -1]], 2)]


@both
def test_what_a_gpu_would_trust_is_not_seen_outside_its_sequence(backend):
    attention = backend.build(replace(SPEC, index_block=2, causal=False))
    attention.plan(Batch(*LENGTHS))
    indices = torch.tensor([[3, 2], [-7, 2**31 - 1], [-(2**31), 0]], dtype=torch.int32)
    state = attention._current
    out, _ = state.kernel.run(state.plan, Call(Q, K, V, None, None, None, None, False, None, indices))
    assert seen(out) == [[[4], [], [0, 1]]] * 2


def test_torch_reads_only_the_keys_that_were_chosen(monkeypatch):
    rows, gathered, k = torch_attention._rows, [], torch.zeros(500, 2, 8)
    monkeypatch.setattr(torch_attention, "_rows", lambda x, index: gathered.append(index[0].numel()) or rows(x, index))
    TORCH.prefill(Q, k, None, [3], [500], indices=GOOD, latent=True, head_dim_v=4)
    assert gathered == [GOOD.numel()]


def drawn(seed):
    """A spec with some of every field, a batch, and the arguments of `run`."""
    draw, normal = random.Random(seed), torch.Generator().manual_seed(seed)
    switches = ("causal", "latent", "alibi", "sinks", "key_ranges", "tree", "bias")
    on = {name: draw.random() < 0.4 for name in (*switches, "paged", "bucket", "lse")}
    top_k, kv_heads = draw.choice([None, 1, 5, 40]), draw.choice([1, 2])
    spec = Spec(
        *(4, 12),
        **{name: on[name] for name in switches},
        head_dim_v=draw.choice([5, 12] if on["latent"] else [5, 12, 20]),
        top_k=top_k,
        index_block=draw.choice([1, 3, 16]) if top_k else 1,
        sliding_window=draw.choice([None, 7]),
        soft_cap=draw.choice([None, None, 2.0]),
        kv_dtype=draw.choice([None, torch.float8_e5m2]) if on["paged"] else None,
        **{"num_kv_heads": kv_heads, "page_size": 4, "layout": draw.choice(["NHD", "HND"]), "device": "cpu"},
    )
    query_lens = [draw.choice([0, 1, 3, 70]) for _ in range(3)]
    query_lens = [3] * 3 if on["bucket"] else query_lens
    kv_lens = [draw.choice([0, 2, 9, 13, 75, 80]) for _ in query_lens]
    keys = [n for n, queries in zip(kv_lens, query_lens, strict=True) for _ in range(queries)]
    ranges = [sorted(draw.randint(0, n) for _ in "ab") for n in keys]
    parents = [i - 1 if i < n - 64 else draw.randrange(-1, i) for n in query_lens for i in range(n)]
    table = torch.randperm(60, generator=normal).view(3, 20) + 1 if on["paged"] else None
    masks = {"key_ranges": ranges if spec.key_ranges else None, "parents": parents if spec.tree else None}

    def randn(*shape):
        return torch.randn(shape, generator=normal)

    rows, k = len(keys) + 3 * on["bucket"], randn(sum(kv_lens), kv_heads, 12)
    v = None if spec.latent else randn(*k.shape[:2], spec.head_dim_v)
    given = {"q": randn(rows, 4, 12), "k": k, "v": v, "return_lse": on["lse"]}
    if on["paged"]:
        cache = KVCache.allocate(spec, 61, torch.tensor([0.5, 3.0][:kv_heads]) if spec.fp8_kv else 1.0)
        cache.k.fill_(torch.nan), cache.v.fill_(torch.nan)
        cache.write(k, v, [table[seq, i // 4] * 4 + i % 4 for seq, n in enumerate(kv_lens) for i in range(n)])
        given |= {"cache": cache, "k": None, "v": None}
    given |= {"alibi_slopes": randn(4).abs() if spec.alibi else None, "sinks": randn(4) if spec.sinks else None}
    if spec.bias:
        bias = randn(*(draw.choice([1, n]) for n in (3, 4, max(query_lens), max(kv_lens))))
        given["bias"] = draw.choice([bias > -1, bias.masked_fill(bias < -1, -torch.inf)])
    if top_k:
        heads, blocks = (
            draw.choice([(), (kv_heads,)]),
            -(-torch.tensor(keys + [0] * (rows - len(keys))) // spec.index_block),
        )
        order = randn(rows, *heads, max(80 // spec.index_block, top_k)).argsort()[..., :top_k]
        given["indices"] = order.masked_fill(order >= blocks.view(-1, *[1] * (order.dim() - 1)), -1)
    return spec, Batch(query_lens, kv_lens, table, **masks), (4, 12, 3) if on["bucket"] else None, given


@pytest.mark.parametrize("block_size", [2**22, 3000])
def test_torch_agrees_with_the_reference_on_every_mix_of_fields(block_size, monkeypatch):
    monkeypatch.setattr(torch_attention, "_CPU_BLOCK", block_size)
    for seed in range(block_size, block_size + 50):
        spec, batch, bucket, given = drawn(seed)
        ours, oracle = (backend.build(spec, max_kv_len=80) for backend in (TORCH, REFERENCE))
        ours.plan(batch, graph=bucket), oracle.plan(batch)
        got, want = (x if isinstance(x, tuple) else (x,) for x in (ours.run(**given), oracle.run(**given)))
        real = slice(sum(batch.query_lens))
        torch.testing.assert_close([x[real] for x in got], [x[real] for x in want], msg=f"seed {seed}: {{}}".format)
        assert not got[0][real.stop :].any()
