"""What `prefill`, `decode` and `run` keep from one call to the next, and that none of it is ever stale."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnlib
from attnlib import InvalidInputError
from attnlib.backends.torch import Torch
from attnlib.backends.torch.attention import TorchKernel
from attnlib.runtime import kept_plans
from tests.backends.subjects import LENGTHS, both_phases, build, case_for, keys_of, our_backends
from tests.cases import DEVICE, REFERENCE, Case, assert_close


class Counting(Torch):
    """The `torch` backend, counting its work. It asks for scratch memory that it never uses."""

    def __init__(self):
        self.counts, self.workspaces = Counter(), []

    def workspace_bytes(self, spec, limits):
        return 64

    def kernel(self, spec, phase, limits, workspace):
        self.counts["built"] += 1
        self.workspaces.append(workspace)
        counts = self.counts

        class Kernel(TorchKernel):
            def prepare(self, plan):
                counts["planned"] += 1
                super().prepare(plan)

        return Kernel(spec, limits, workspace)


def fresh(case, phase):
    """The reference's answer, by a path that keeps nothing."""
    attention = build(REFERENCE, case)
    attention.plan(case.batch(phase))
    return attention.run(case.q, **keys_of(case, phase))


@both_phases
def test_a_repeated_call_neither_builds_nor_plans(phase):
    backend = Counting()
    for seed in range(3):
        case = Case(LENGTHS[phase], soft_cap=5.0)
        case.q = case.q * (seed + 1)
        assert_close(case.run(backend, phase), fresh(case, phase))
    assert backend.counts == {"built": 1, "planned": 1}


def test_alternating_batches_keep_their_plans_and_share_a_workspace():
    backend, cases = Counting(), [Case([(9, 9)]), Case([(9, 30)]), Case([(9, 9)], causal=False)]
    for case in cases * 3:
        assert_close(case.run(backend, "prefill"), fresh(case, "prefill"))
    assert backend.counts == {"built": 3, "planned": 3}
    assert len({each.data_ptr() for each in backend.workspaces}) == 1


@our_backends
def test_a_decode_loop_is_right_at_every_length(backend):
    case = case_for(backend, [(1, 40), (1, 9)])
    for step in range(12):  # past a power of two, and round the kept plans several times
        case.kv_lens = [28 + step, 1 + step % 9]
        assert_close(case.run(backend, "decode"), fresh(case, "decode"))


def test_a_decode_loop_stops_building():
    backend, case = Counting(), Case([(1, 64)])
    for length in range(33, 65):
        case.kv_lens = [length]
        case.run(backend, "decode")
    assert backend.counts == {"built": kept_plans.BATCHES_PER_SPEC, "planned": 32}


@our_backends
@pytest.mark.parametrize("bound", [None, 48])
@pytest.mark.parametrize("kind", ["list", "cpu", "device"])
def test_values_that_are_edited_in_place_are_followed(backend, kind, bound):
    case = case_for(backend, [(1, 40), (1, 33)])
    lengths, table = copy.deepcopy((case.kv_lens, case.table))
    if kind != "list":
        lengths, table = (torch.tensor(x, device=DEVICE if kind == "device" else "cpu") for x in (lengths, table))
    for edit in ("nothing", "a length", "a page"):
        if edit == "a length":
            case.kv_lens[1] = 7
            (lengths if kind == "list" else lengths.data)[1] = 7  # through `data`, torch does not count the edit
        if edit == "a page":
            case.table[0][0] = case.table[1][0]
            (table if kind == "list" else table.data)[0][0] = case.table[1][0]
        assert_close(backend.decode(case.q, case.cache, table, lengths, max_kv_len=bound), fresh(case, "decode"))


def test_a_repeat_is_validated_like_a_first_call():
    backend, case = attnlib.get_backend("torch"), Case([(1, 16)])
    good = {"q": case.q, "cache": case.cache, "page_table": case.table, "kv_lens": [16], "soft_cap": 1}
    bad = [
        ({"soft_cap": True}, "soft_cap"),
        ({"soft_cap": [1]}, "soft_cap"),
        ({"kv_lens": [16.0]}, "kv_lens"),
        ({"query_lens": [True]}, "bool"),
        ({"max_kv_len": 15}, "max_kv_len"),
        ({"page_table": None}, "page_table"),
        ({"page_table": [[2**70]]}, "page_table"),
        ({"cache": attnlib.KVCache.allocate(case.spec, 1)}, "the cache has pages"),
        ({"q": case.q[:0]}, "q has 0 rows"),
        ({"q": case.q.clone().requires_grad_()}, "gradients"),
        ({"return_lse": 0}, "return_lse"),
    ]
    for change, cause in bad:
        assert_close(backend.decode(**good), REFERENCE.decode(**good))
        with pytest.raises(InvalidInputError, match=cause):
            backend.decode(**good | change)


def test_a_later_layer_is_validated_like_the_first():
    case = Case([(5, 20)])
    attention = build(attnlib.get_backend("torch"), case)
    attention.plan(case.batch())
    reshaped = attnlib.KVCache(case.cache.k.clone(), case.cache.v.clone())
    reshaped.v.transpose_(1, 2)
    bad = [
        {"q": case.q.float()},
        {"q": case.q.to_sparse()},
        {"q": case.q.tolist()},
        {"v": case.v},
        {"k": case.cache.k, "v": case.cache.v},
        {"cache": None},
        {"cache": reshaped},
        {"sinks": torch.zeros(4, device=DEVICE)},
    ]
    for change in bad:
        assert_close(attention.run(case.q, case.cache), fresh(case, "decode"))
        with pytest.raises(InvalidInputError):
            attention.run(**{"q": case.q, "cache": case.cache} | change)
    attention.plan(attnlib.Batch([6], [20], case.table))
    with pytest.raises(InvalidInputError, match="q has 5 rows"):
        attention.run(case.q, case.cache)


def test_a_later_layer_that_is_misaligned_is_copied():
    seen = []

    def prefill(q, k, v, query_lens, kv_lens, **options):
        seen.append(q.data_ptr() % 16)
        return REFERENCE.prefill(q, k, v, query_lens, kv_lens, **options)

    case = Case([(5, 5)])
    backend = attnlib.wrap("aligned", prefill=prefill, dtype=torch.float16)
    backend.alignment = 16
    shifted = case.q.new_empty(case.q.numel() + 1)[1:].view_as(case.q).copy_(case.q)
    for q in (case.q, case.q, shifted):
        backend.prefill(q, case.k, case.v, [5])
    assert seen == [0, 0, 0]


def test_what_is_kept_is_bounded():
    backend, case = Counting(), Case([(2, 2)])
    for scale in [*range(1, kept_plans.SPECS + 2), kept_plans.SPECS + 1, 1]:
        case.run(backend, "prefill", scale=scale)
    assert backend.counts["built"] == kept_plans.SPECS + 2  # the first had to make room


def test_each_thread_and_each_copy_of_a_backend_has_its_own():
    backend, case = Counting(), Case([(2, 2)])
    case.run(backend, "prefill")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(case.run, backend, "prefill").result()
    case.run(copy.copy(backend), "prefill")
    assert len({each.data_ptr() for each in backend.workspaces}) == 3


@pytest.mark.gpu
def test_each_stream_has_its_own_and_a_repeat_never_waits():
    backend, case = Counting(), Case([(9, 9)])
    case.run(backend, "prefill")
    with torch.cuda.stream(torch.cuda.Stream()):
        case.run(backend, "prefill")
        torch.cuda.set_sync_debug_mode("error")
        try:
            case.run(backend, "prefill")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert backend.counts == {"built": 2, "planned": 2}


@our_backends
def test_later_layers_are_right_on_views_and_narrow_sinks(backend):
    """One token of a fused projection has a stride that a kernel must not be shown."""
    case = case_for(backend, [(1, 23)], heads=(8, 1), sinks=True)
    attention, spec = build(backend, case), case.spec
    attention.plan(case.batch("prefill"))
    for _ in range(3):
        q, k, v = (
            torch.randn(rows, 2 * heads + 1, spec.head_dim, device=DEVICE).to(spec.dtype)[:, 1 : 1 + heads]
            for rows, heads in ((1, spec.num_heads), (23, 1), (23, 1))
        )
        sinks = torch.randn(2 * spec.num_heads, device=DEVICE).half()[::2]
        wanted = REFERENCE.prefill(q.clone(), k.clone(), v.clone(), [1], [23], sinks=sinks.float())
        assert_close(attention.run(q, k=k, v=v, sinks=sinks), wanted)
        assert len(attention._current.repeat.adjustments) == 2  # Q and the sinks
