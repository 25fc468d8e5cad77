"""Graph buckets. On a GPU the graphs are captured; on a CPU the same plans run eagerly."""

import pytest
import torch

import attnlib
from tests.backends.subjects import (
    GPU,
    LENGTHS,
    both_phases,
    build,
    capture,
    case_for,
    declares,
    device_batch,
    every_backend,
    graph_case_for,
    keys_of,
    our_backends,
    refuses,
)
from tests.cases import DEVICE, REFERENCE, assert_close

# The support that a bucket needs, the bucket, and the (query lengths, KV lengths) of its steps.
BUCKETS = {
    "decode": ((3, 3, 1), [([1, 1, 1], [5, 70, 33]), ([1], [64]), ([], []), ([1, 1], [1, 17])]),
    "uniform": ((3, 9, 3), [([3, 3], [5, 70]), ([3, 3, 3], [64, 3, 20])]),
    "any": ((3, 24, 20), [([1, 2], [5, 9]), ([20, 1, 3], [70, 33, 3]), ([0, 9, 1], [4, 9, 70])]),
}
SUPPORT = ["none", *BUCKETS]


@every_backend
@pytest.mark.parametrize("kind", BUCKETS)
def test_a_graph_follows_every_plan_for_its_bucket_whatever_ran_between(backend, kind):
    bucket, steps = BUCKETS[kind]
    case = graph_case_for(backend, [(bucket[1] // 3, 70)] * 3)
    if refuses(backend, case, "decode"):
        return
    attention, replay = build(backend, case), None
    neighbour = build(backend, case, workspace=attention.workspace)
    for query_lens, kv_lens in steps:
        table = case.table[::-1][: len(kv_lens)]
        batch = attnlib.Batch(query_lens, kv_lens, table)
        if SUPPORT.index(attention.graph_support) < SUPPORT.index(kind):
            with pytest.raises(attnlib.UnsupportedError, match="graph_support"):
                attention.plan(batch, graph=bucket)
            continue
        if replay:
            for other, graph in ((attention, None), (attention, (1, 1, 1)), (neighbour, None)):
                other.plan(attnlib.Batch([1], [9], case.table[:1]), graph=graph)
                other.run(case.q[:1], case.cache)
        attention.plan(batch, graph=bucket)
        replay = replay or capture(lambda: attention.run(case.q, case.cache))
        case.q.copy_(case.q.roll(1, 0))
        rows = sum(query_lens)
        assert_close(replay()[:rows], REFERENCE.decode(case.q[:rows], case.cache, table, kv_lens, query_lens))


@every_backend
def test_two_buckets_planned_ahead_share_a_workspace(backend):
    case = graph_case_for(backend, [(1, 600), (1, 520)])
    if refuses(backend, case, "decode") or backend.graph_support(case.spec) == "none":
        pytest.skip("no graph buckets")
    attention, replays, want = build(backend, case, max_kv_len=600), {}, case.want("decode")
    for n in (2, 1):
        attention.plan(attnlib.Batch([1] * n, case.kv_lens[:n], case.table[:n]), graph=(n, n, 1))
        replays[n] = capture(lambda n=n: attention.run(case.q[:n], case.cache))
    for n in (1, 2, 1) if GPU else (1,):  # an eager run follows the latest plan
        assert_close(replays[n](), want[:n])


@every_backend
def test_rows_that_no_sequence_of_a_bucket_owns_are_zero(backend):
    case = case_for(backend, [(1, 20), (1, 5)])
    if refuses(backend, case, "decode"):
        return
    attention, q = build(backend, case), case.q.repeat(4, 1, 1)
    if attention.graph_support != "any":
        with pytest.raises(attnlib.UnsupportedError, match="graph_support"):
            attention.plan(case.batch(), graph=(2, 8, 4))
        return
    attention.plan(case.batch(), graph=(2, 8, 4))
    out = attention.run(q, case.cache, out=torch.full_like(q, torch.nan))
    assert_close(out[:2], case.want("decode"))
    assert not out[2:].any()


@our_backends
def test_a_bucket_of_packed_keys(backend):
    case = case_for(backend, [(12, 30), (12, 12)])
    attention, replay = build(backend, case), None
    for kv_lens in ([30, 12], [20]):
        query_lens = [12] * len(kv_lens)
        attention.plan(attnlib.Batch(query_lens, kv_lens), graph=(2, 24, 12))
        replay = replay or capture(lambda: attention.run(case.q, k=case.k, v=case.v))
        keys = sum(kv_lens)
        assert_close(replay(), REFERENCE.prefill(case.q, case.k[:keys], case.v[:keys], query_lens, kv_lens))


@our_backends
@both_phases
def test_a_plain_plan_may_be_captured(backend, phase):
    case = case_for(backend, LENGTHS[phase])
    attention = build(backend, case)
    attention.plan(case.batch(phase))
    replay = capture(lambda: attention.run(case.q, **keys_of(case, phase)))
    case.q.neg_()
    assert_close(replay(), case.want(phase))


@every_backend
@pytest.mark.parametrize("window", [None, 20])
def test_a_uniform_plan_of_device_values_may_be_captured_with_its_run(backend, window):
    case = case_for(backend, [(2, 70)] * 3, sliding_window=window)
    if not declares(backend, case, "decode", device_lengths=True, any_lengths=True):
        pytest.skip("it needs lengths on the host")
    attention, batch = build(backend, case), device_batch(case, "decode", max_kv_len=70)

    def step():
        attention.plan(batch, graph=(3, 6, 2))
        return attention.run(case.q, case.cache)

    replay = capture(step)
    for case.kv_lens in ([70, 70, 70], [5, 0, 64], [33, 70, 2]):
        case.table = case.table[1:] + case.table[:1]
        batch.kv_lens.copy_(torch.tensor(case.kv_lens))
        batch.page_table.copy_(torch.tensor(case.table))
        assert_close(replay(), case.want("decode"))


@our_backends
def test_a_bucket_of_device_lengths_forgets_the_sequences_that_have_left(backend):
    case = case_for(backend, LENGTHS["decode"])
    attention = build(backend, case)
    attention.plan(case.batch(), graph=(3, 3, 1))
    want = case.want("decode")
    case.query_lens, case.kv_lens, case.table = case.query_lens[:2], case.kv_lens[:2], case.table[:2]
    attention.plan(device_batch(case, "decode", max_kv_len=70), graph=(3, 3, 1))
    out = attention.run(case.q, case.cache)
    assert_close(out[:2], want[:2])
    assert not out[2].any()


@our_backends
def test_a_bucket_reads_the_latest_table_though_it_copies_only_those_that_change(backend):
    case = case_for(backend, [(1, 32), (1, 32)], page_size=16)
    attention, [(a, b), (c, d)] = build(backend, case), case.table

    def check(table, kv_lens, device="cpu"):
        queries, pages = [1] * len(kv_lens), torch.tensor(table, dtype=torch.int32, device=device)
        attention.plan(attnlib.Batch(queries, kv_lens, pages), graph=(2, 2, 1))
        want = REFERENCE.decode(case.q[: len(queries)], case.cache, table, kv_lens, queries)
        assert_close(attention.run(case.q, case.cache)[: len(queries)], want)

    check([[a, b]], [20])
    check([[a, b]], [21])
    check([[a], [b]], [9, 16])  # the same numbers, in another shape
    check([[c], [d]], [9, 16], DEVICE)
    check([[a], [b]], [9, 16])
    if GPU:
        other = attnlib.Batch([1, 1], *(torch.tensor(x, device=DEVICE) for x in ([9, 16], [[c], [d]])), max_kv_len=16)
        attention.plan(other, graph=(2, 2, 1))
        replay = capture(lambda: attention.plan(other, graph=(2, 2, 1)) or case.q)
        for _ in range(2):
            check([[a], [b]], [9, 16])
            replay()


@our_backends
def test_a_bucket_made_in_inference_mode_is_refilled_outside_it(backend):
    case = case_for(backend, LENGTHS["decode"])
    with torch.inference_mode():
        attention = build(backend, case)
        attention.plan(attnlib.Batch([1], [3], case.table[:1]), graph=(3, 3, 1))
    attention.plan(case.batch(), graph=(3, 3, 1))
    assert_close(attention.run(case.q, case.cache), case.want("decode"))


@pytest.mark.gpu
@our_backends
def test_a_plan_may_not_name_pages_beyond_the_captured_cache(backend):
    case = case_for(backend, LENGTHS["decode"])
    attention = build(backend, case)
    attention.plan(case.batch(), graph=(3, 3, 1))
    capture(lambda: attention.run(case.q, case.cache))
    with pytest.raises(attnlib.InvalidInputError, match="page_table"):
        attention.plan(attnlib.Batch([1], [1], [[case.cache.num_pages]]), graph=(3, 3, 1))


@pytest.mark.gpu
@every_backend
def test_a_step_never_waits_for_the_device(backend):
    case = case_for(backend, LENGTHS["decode"])
    if refuses(backend, case, "decode"):
        return
    attention, slots = build(backend, case), torch.tensor(case.slots, device=DEVICE)
    trusts_device = declares(backend, case, "decode", device_lengths=True, any_lengths=True)
    batch = device_batch(case, "decode", max_kv_len=70) if trusts_device else case.batch()
    try:
        for mode in ("default", "error"):
            attention.plan(batch)
            torch.cuda.set_sync_debug_mode(mode)
            if trusts_device:
                attention.plan(batch)
            case.cache.write(case.k, case.v, slots)
            out = attention.run(case.q, case.cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(out, case.want("decode"))
