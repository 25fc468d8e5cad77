"""A result never rests on state that changed after it was checked, or that a copy shares."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import attnlib
from attnlib import Batch, InvalidInputError, KVCache, Spec
from tests.backends.subjects import DEVICE

SPEC = Spec(2, 16, dtype=torch.float32, device=DEVICE)


def randn(*shape):
    return torch.randn(*shape, 2, 16, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def filled_cache():
    return KVCache(*randn(2, 3, 16))


def built(name="torch", spec=SPEC):
    return attnlib.get_backend(name).build(spec, max_seqs=4, max_tokens=8, max_kv_len=48)


def want(q, cache, *batch):
    attention = built("reference", replace(SPEC, kv_dtype=cache.dtype))
    attention.plan(Batch(*batch))
    return attention.run(q, cache)


CHANGES = {
    "a longer sequence": (lambda batch: batch.kv_lens.__setitem__(0, 20), [1], [20], [[0, 1]]),
    "a shorter one": (lambda batch: batch.kv_lens.__setitem__(0, 3), [1], [3], [[0, 1]]),
    "other lengths": (lambda batch: setattr(batch, "kv_lens", torch.tensor([30])), [1], [30], [[0, 1]]),
    "more queries": (lambda batch: batch.query_lens.__setitem__(0, 2), [2], [16], [[0, 1]]),
    "another page": (lambda batch: batch.page_table.fill_(2), [1], [16], [[2]]),
    "another table": (lambda batch: setattr(batch, "page_table", [[2]]), [1], [16], [[2]]),
    "a lower bound": (lambda batch: setattr(batch, "max_kv_len", 1), [1], [16], [[0, 1]]),
}


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_batch_is_planned_as_it_is_now(name, change):
    if name == "triton":
        pytest.importorskip("triton")
    edit, *meant = CHANGES[change]
    batch, attention, cache, q = Batch([1], [16], [[0, 1]]), built(name), filled_cache(), randn(2)
    edit(batch)
    attention.plan(batch)
    assert_close(attention.run(q, cache), want(q, cache, *meant), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("message", "edit"),
    [
        ("must not be negative", lambda batch: batch.kv_lens.__setitem__(0, -1)),
        ("kv_lens has 3 sequences", lambda batch: batch.kv_lens.append(1)),
        ("its row of page_table covers 16", lambda batch: batch.kv_lens.__setitem__(1, 17)),
        ("its row of page_table covers 16", lambda batch: batch.page_table.resize_(2, 1)),
        ("page_table has 1 sequences", lambda batch: batch.page_table.resize_(1, 2)),
        ("its row of page_table covers 32", lambda batch: vars(batch).update(kv_lens=[40, 16], pages_per_row=[3, 1])),
    ],
)
def test_a_batch_that_was_changed_is_validated_again(message, edit):
    batch = Batch([1, 1], [20, 16], [[0, 1], [2]])
    edit(batch)
    with pytest.raises(InvalidInputError, match=message):
        built().plan(batch)


def test_changing_a_batch_leaves_its_plan_alone():
    def prefill(q, k, v, query_lens, kv_lens, **options):
        return attnlib.get_backend("torch").prefill(q, k, v, query_lens, kv_lens, **options)

    attention = attnlib.wrap("late", prefill=prefill, device=DEVICE, dtype=SPEC.dtype).build(SPEC)
    batch, x = Batch([1, 3]), randn(4)
    attention.plan(batch)
    before = attention.run(x, k=x, v=x)
    batch.query_lens.reverse()
    batch.page_table = [[0], [1]]
    assert torch.equal(attention.run(x, k=x, v=x), before)


def test_a_cache_follows_a_new_scale_or_new_pages():
    k, v = randn(2, 3, 16).to(torch.float8_e4m3fn)
    cache, q = KVCache(k, k, k_scale=torch.tensor([1.0, 2.0])), randn(1)
    cache.k_scale.mul_(0.5)
    cache.v, cache.v_scale = v, 4.0
    meant = KVCache(k, v, torch.tensor([0.5, 1.0]), 4.0)
    assert torch.equal(want(q, cache, [1], [16], [[1]]), want(q, meant, [1], [16], [[1]]))


@pytest.mark.parametrize(("name", "value"), [("k", randn(1, 16)), ("page_size", 8), ("k_scale", 2.0)])
def test_a_cache_refuses_a_change_that_would_make_it_inconsistent(name, value):
    cache = filled_cache()
    before = getattr(cache, name)
    with pytest.raises(InvalidInputError):
        setattr(cache, name, value)
    assert getattr(cache, name) is before


@pytest.mark.parametrize(
    "edit",
    [
        lambda k, v: k.resize_(1, 16, 2, 16),
        lambda k, v: v.transpose_(1, 2),
        lambda k, v: setattr(v, "data", v.half()),
    ],
)
def test_a_cache_refuses_pages_that_were_changed_in_place(edit):
    k, v, q, attention = randn(3, 16), randn(3, 16), randn(1), built()
    cache = KVCache(k, v)
    attention.plan(Batch([1], [5], [[0]]))
    edit(k, v)
    for call in (lambda: attention.run(q, cache), lambda: cache.write(q, q, [40])):
        with pytest.raises(InvalidInputError, match="changed their shape or dtype"):
            call()


@pytest.mark.parametrize("name", ["spec", "backend"])
def test_an_attention_keeps_what_its_kernels_were_made_for(name):
    with pytest.raises(AttributeError):
        setattr(built(), name, None)


@pytest.mark.parametrize("graph", [None, (1, 1, 1)])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_attention_starts_with_its_plan_and_then_keeps_its_own(duplicate, graph):
    original, cache, q = built(), filled_cache(), randn(1)
    batches = [([1], [length], [[0, 1]]) for length in (5, 20, 30)]
    original.plan(Batch(*batches[0]), graph)
    replanned, untouched = duplicate(original), duplicate(original)
    replanned.plan(Batch(*batches[1]), graph)
    assert_close(original.run(q, cache), want(q, cache, *batches[0]))
    original.plan(Batch(*batches[2]), graph)
    for attention, batch in zip((untouched, replanned, original), batches, strict=True):
        assert_close(attention.run(q, cache), want(q, cache, *batch))
    assert replanned.workspace is not original.workspace


def test_a_copy_of_a_backend_answers_for_its_own_regions():
    original = attnlib.wrap("original", prefill=print, device=DEVICE, dtype=SPEC.dtype)
    assert original.supports(SPEC, "prefill")
    narrowed = copy.copy(original)
    narrowed.regions = [replace(original.regions[0], head_dim=(64,))]
    assert not narrowed.supports(SPEC, "prefill")
    assert original.supports(SPEC, "prefill")


def test_the_previous_plan_outlives_an_error_in_batch_but_not_one_in_plan():
    attention, cache, q = built(), filled_cache(), randn(1)
    attention.plan(Batch([1], [5], [[0]]))
    with pytest.raises(InvalidInputError, match="negative"):
        attention.plan(Batch([1], [-1], [[0]]))
    assert_close(attention.run(q, cache), want(q, cache, [1], [5], [[0]]))
    with pytest.raises(InvalidInputError, match="page_table covers"):
        attention.plan(Batch([1], [17], [[0]]))
    with pytest.raises(InvalidInputError, match="run needs a plan"):
        attention.run(q, cache)
