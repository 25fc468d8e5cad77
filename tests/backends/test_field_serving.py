"""Faults of paging, padding and planning that users of other engines have met. A backend is right, or refuses."""

import math
from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib import registry
from attnlib.capabilities import demand_of
from attnlib.hardware import named_gpu
from attnlib.libraries import Installed
from tests.backends.subjects import (
    DTYPE,
    GPU,
    LENGTHS,
    OURS,
    both_phases,
    build,
    capture,
    case_for,
    declares,
    every_backend,
    graph_case_for,
    refuses,
    refuses_buckets,
)
from tests.cases import DEVICE, REFERENCE, assert_close


@every_backend
@pytest.mark.parametrize("listed", [4, 3], ids=["padded by the caller", "padded by the bucket"])
def test_a_padding_row_of_a_graph_is_zero(backend, listed):
    case = graph_case_for(backend, [(1, 5), (1, 17), (1, 33), (1, 0)])
    if refuses(backend, case, "decode"):
        return
    attention, batch = build(backend, case), attnlib.Batch([1] * listed, case.kv_lens[:listed], case.table[:listed])
    if refuses_buckets(attention, batch, (4, 4, 1)):
        return
    attention.plan(batch, graph=(4, 4, 1))
    out = torch.empty_like(case.q)
    replay = capture(lambda: attention.run(case.q, case.cache, out=out))
    out.fill_(math.nan)
    replay()
    assert not out[3].any()
    assert_close(out, case.want("decode"))


@every_backend
def test_unused_slots_have_no_effect(backend):
    """Even NaN, unless the backend says that its library lets it through."""
    lengths = [(1, 32), (1, 64), (1, 96), (1, 48), (1, 37)]
    clean = case_for(backend, lengths, room=128, unused=0.0)
    dirty = case_for(backend, lengths, room=128, unused=math.nan if backend.ignores_unused_nan else 6e4)
    assert backend.ignores_unused_nan or backend.name not in OURS
    if not refuses(backend, dirty, "decode"):
        out = dirty.run(backend, "decode")
        assert torch.equal(out, clean.run(backend, "decode"))
        assert_close(out, clean.want("decode"))


@every_backend
def test_pages_beyond_int32_offsets(backend):
    """The cache spans 4 GiB. A CPU commits only the few pages that are touched."""
    case = case_for(backend, [(1, 37), (1, 70)], heads=(40, 8), head_dim=128)
    if refuses(backend, case, "decode"):
        return
    want, small = case.want("decode"), case.cache
    far = 2**31 // (2 * small.k.stride(0))  # 65,536 for pages of 16
    # Pages of K and V alternate, so that one pool takes both beyond 2**31 elements.
    pool = torch.empty(far + small.num_pages, 2, *small.k.shape[1:], dtype=DTYPE, device=DEVICE)
    pool[: small.num_pages] = pool[far:] = 9
    case.cache = attnlib.KVCache(*pool.unbind(1))
    case.table = [[far + page for page in row] for row in case.table]
    case.write()
    assert torch.equal(pool[far:], torch.stack([small.k, small.v], 1))
    assert (pool[: small.num_pages] == 9).all()
    assert_close(case.run(backend, "decode"), want)
    del pool, case
    torch.cuda.empty_cache()


@every_backend
def test_a_length_beyond_the_page_table_is_an_error(backend):
    case = case_for(backend, [(1, 256)], page_size=256)
    if not refuses(backend, case, "decode"):
        with pytest.raises(attnlib.InvalidInputError, match=r"kv_lens\[0\] is 257.*page_table"):
            backend.decode(case.q, case.cache, case.table, [257])


def test_upstream_fa2_refuses_pages_of_16():
    fa2, card = registry.declared("fa2"), named_gpu("A100")
    upstream = Installed(next(library for library in fa2.libraries if library.build == "upstream"), "2.8.3")
    spec = attnlib.Spec(8, 128, dtype=torch.bfloat16, page_size=16)
    assert "page_size 16" in " ".join(fa2.refusals(demand_of(spec, "decode", card), upstream))
    assert not fa2.refusals(demand_of(replace(spec, page_size=256), "decode", card), upstream)


@every_backend
@pytest.mark.parametrize("page_size", [16, 24])
def test_a_page_size_works_or_is_refused_at_selection(backend, page_size):
    case = case_for(backend, LENGTHS["decode"], page_size=page_size)
    if declares(backend, case, "decode"):
        case.check(backend, "decode", return_lse=False)
    else:
        with pytest.raises(attnlib.NoBackendError):
            attnlib.select(case.spec, phase="decode", backend=backend.name)
        if backend.supports(replace(case.spec, page_size=None), "decode"):
            verdicts = attnlib.explain(case.spec, phase="decode", backend=backend.name).verdicts
            assert "page_size" in " ".join(next(each for each in verdicts if each.backend == backend.name).reasons)


@every_backend
@both_phases
def test_the_stride_of_a_lone_kv_head_is_ignored(backend, phase):
    case = case_for(backend, LENGTHS[phase], heads=(4, 1))
    if refuses(backend, case, phase):
        return
    dense = case.run(backend, phase)
    odd = [x.as_strided(x.shape, (*x.stride()[:-2], 1, 1)) for x in (case.k, case.v, case.cache.k, case.cache.v)]
    case.k, case.v, case.cache = odd[0], odd[1], attnlib.KVCache(odd[2], odd[3])
    assert torch.equal(case.run(backend, phase), dense)
    assert_close(dense, case.want(phase))


@every_backend
@pytest.mark.parametrize("full", ["sequences and tokens", "sequences", "keys"])
def test_the_largest_promised_batch_fits(backend, full):
    max_seqs, max_tokens, keys = (256, 8192, 32768) if GPU else (2, 24, 520)
    seqs, queries = 1 if full == "keys" else max_seqs, max_tokens // max_seqs if "tokens" in full else 1
    case = case_for(backend, [(queries, keys)])
    if refuses(backend, case, "decode"):
        return
    attention = backend.build(case.spec, max_seqs=max_seqs, max_tokens=max_tokens, max_kv_len=keys)
    # The sequences are copies that share their pages, so one reference serves them all.
    attention.plan(attnlib.Batch([queries] * seqs, [keys] * seqs, torch.tensor(case.table).expand(seqs, -1)))
    assert_close(attention.run(case.q.repeat(seqs, 1, 1), case.cache), case.want("decode").repeat(seqs, 1, 1))


@every_backend
def test_a_graph_captured_on_short_keys_replays_on_long_ones(backend):
    keys = 8192 if GPU else 1024
    case = graph_case_for(backend, [(1, keys)])
    if refuses(backend, case, "decode"):
        return
    attention, short = build(backend, case, max_kv_len=keys), attnlib.Batch([1], [16], case.table)
    if refuses_buckets(attention, short, (1, 1, 1)):
        return
    attention.plan(short, graph=(1, 1, 1))
    replay = capture(lambda: attention.run(case.q, case.cache))
    assert_close(replay(), REFERENCE.decode(case.q, case.cache, case.table, [16]))
    attention.plan(case.batch(), graph=(1, 1, 1))
    out = replay().clone()
    assert_close(out, case.want("decode"))
    assert_close(out, case.run(backend, "decode"))


@every_backend
@pytest.mark.parametrize("bucket", [None, (3, 3, 1)], ids=["plain", "bucket"])
def test_two_plans_with_no_sync_between_them(backend, bucket):
    case = (graph_case_for if bucket else case_for)(backend, LENGTHS["decode"])
    if refuses(backend, case, "decode"):
        return
    attention, steps = build(backend, case), [(case.table, case.kv_lens), (case.table[::-1], [1, 50, 20])]
    batches = [attnlib.Batch([1] * 3, kv_lens, table) for table, kv_lens in steps]
    if bucket and refuses_buckets(attention, batches[0], bucket):
        return

    def step(batch):
        attention.plan(batch, graph=bucket)
        return attention.run(case.q, case.cache)

    if GPU:
        for batch in batches * 2:  # compile and allocate now, so that the host can run ahead
            step(batch)
        torch.cuda._sleep(200_000_000)
    outs = [step(batch) for batch in batches]
    for out, (table, kv_lens) in zip(outs, steps, strict=True):
        assert_close(out, REFERENCE.decode(case.q, case.cache, table, kv_lens))


@every_backend
@pytest.mark.parametrize(("phase", "queries"), [("prefill", 12), ("decode", 1)])
def test_an_invariant_result_does_not_depend_on_its_neighbours(backend, phase, queries):
    keys, others = (8192, 63) if GPU else (600, 3)
    lengths = [(queries, 20 + 13 * i) for i in range(others)] + [(queries, keys)]
    case = case_for(backend, lengths, batch_invariant=True)
    if refuses(backend, case, phase):
        return
    beside = case.run(backend, phase)[-queries:]
    case.q, case.k, case.v = case.q[-queries:], case.k[-keys:], case.v[-keys:]
    case.query_lens, case.kv_lens, case.table = [queries], [keys], case.table[-1:]
    assert torch.equal(case.run(backend, phase), beside)
    assert_close(beside, case.want(phase))
