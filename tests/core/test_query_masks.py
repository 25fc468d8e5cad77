"""Key ranges, trees and biases in the core: what is refused, what is kept, and what the reference makes of them."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import attnlib
from attnlib import Batch, InvalidInputError, Spec

REFERENCE, TORCH = map(attnlib.get_backend, ("reference", "torch"))
SPEC = Spec(2, 8, device="cpu", causal=False)
# With equal scores and one-hot values, an output row shows its weights.
Q, K, V = torch.zeros(3, 2, 8), torch.zeros(13, 2, 8), torch.eye(8)[[*range(5), *range(8)], None].repeat(1, 2, 1)
LENGTHS = [1, 2], [5, 8]
RANGES, SEEN = [(1, 3), (0, 0), (6, 8)], [[1, 2], [], [6, 7]]
NEVER = attnlib.wrap(
    "never", prefill=lambda *_, **__: pytest.fail("it ran"), device="cpu", key_ranges=True, tree=True, bias=True
)


def seen(out):
    return [row.nonzero().flatten().tolist() for row in out[:, 0]]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("key_ranges", [(-1, 3), *RANGES[1:]], r"key_ranges\[0\] is \(-1, 3\), but needs 0 <= start <= end <= 5"),
        ("key_ranges", [(0, 6), *RANGES[1:]], r"key_ranges\[0\] is \(0, 6\)"),
        ("key_ranges", [*RANGES[:2], (5, 4)], r"key_ranges\[2\] is \(5, 4\), but needs 0 <= start <= end <= 8"),
        ("key_ranges", [*RANGES[:2], (0, 2**32 + 1)], r"key_ranges\[2\] is \(0, 4294967297\)"),
        ("key_ranges", [*RANGES[:2], (0, 2**70)], "key_ranges must be a list of integers"),
        ("key_ranges", RANGES[:2], r"must have shape \[3, 2\], a row for each query, not \[2, 2\]"),
        ("key_ranges", torch.tensor(RANGES).T, r"must have shape \[3, 2\]"),
        ("key_ranges", [(0, 1, 2), (3,), (4, 5)], "but one has 3 entries"),
        ("key_ranges", [0, 1, 2], r"each row of key_ranges must be \(start, end\)"),
        ("key_ranges", [(0, 1.0)] * 3, "key_ranges must be a list of integers"),
        ("key_ranges", [(False, True)] * 3, "holds a bool"),
        ("key_ranges", torch.tensor(RANGES).float(), "key_ranges must be a 2-D int32 or int64 tensor"),
        ("key_ranges", True, "key_ranges must be a list of"),
        ("key_ranges", torch.tensor(RANGES, device="meta"), "key_ranges is on device meta"),
        ("parents", [-1, -1, 1], r"parents\[2\] is 1, but that is query 1 of its sequence"),
        ("parents", [-1, 0, 0], r"parents\[1\] is 0, but that is query 0 of its sequence"),
        ("parents", [-2, -1, 0], r"parents\[0\] is -2"),
        ("parents", [-1, -1], r"parents must have shape \[3\]"),
        ("parents", torch.tensor([[-1, -1, 0]]), "parents must be a 1-D"),
        ("parents", [None, None, 0], "parents must be a list of integers"),
        ("parents", torch.tensor([-1, -1, 0], device="meta"), "parents is on device meta"),
        ("bias", torch.zeros(3, 2, 2, 8), r"\[3, 2, 2, 8\], which does not broadcast to .* = \[2, 2, 2, 8\]"),
        ("bias", torch.zeros(4, 2, 8), "does not broadcast"),
        ("bias", torch.zeros(3, 8), "does not broadcast"),
        ("bias", torch.zeros(7), "does not broadcast"),
        ("bias", torch.zeros(13), "does not broadcast"),
        ("bias", torch.zeros(1, 2, 2, 2, 8), "does not broadcast"),
        ("bias", torch.zeros(8, dtype=torch.int64), "bias must have dtype bool or float16"),
        ("bias", torch.zeros(8, device="meta"), "bias is on device meta"),
        ("bias", torch.zeros(8, requires_grad=True), "bias requires gradients"),
        ("bias", torch.zeros(8).to_sparse(), "bias must be a dense tensor"),
        ("bias", np.zeros(8), "bias must be a Tensor"),
    ],
)
def test_a_bad_mask_is_refused_before_any_kernel(name, value, message):
    with pytest.raises(InvalidInputError, match=message):
        NEVER.prefill(Q, K, V, *LENGTHS, **{name: value})


@pytest.mark.parametrize(
    ("field", "name", "value"),
    [("key_ranges",) * 2 + (RANGES,), ("tree", "parents", [-1] * 3), ("bias", "bias", Q[0, 0])],
)
def test_a_mask_and_its_field_go_together(field, name, value):
    with pytest.raises(InvalidInputError, match=f"{name} is given, but the spec has {field}=False"):
        NEVER.prefill(Q, K, V, *LENGTHS, spec=SPEC, **{name: value})
    with pytest.raises(InvalidInputError, match=f"{name} is missing, but the spec has {field}=True"):
        NEVER.prefill(Q, K, V, *LENGTHS, spec=replace(SPEC, **{field: True}))


def test_only_the_last_64_queries_may_branch():
    assert len(Batch([66], parents=[-1, 0] + [-1] * 64).parents) == 66
    with pytest.raises(InvalidInputError, match=r"parents\[1\] is -1, but must be 0: only a sequence's last 64"):
        Batch([66], parents=[-1] * 66)


@pytest.mark.parametrize("backend", [REFERENCE, TORCH], ids=repr)
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_a_batch_without_queries(backend, lengths):
    masks = {"key_ranges": [], "parents": [], "bias": torch.zeros(1), "indices": torch.zeros(0, 2, dtype=torch.int32)}
    assert backend.prefill(Q[:0], K[:0], V[:0], lengths, **masks).shape == (0, 2, 8)


@pytest.mark.parametrize("form", [lambda x: [*map(list, x)], np.array, torch.tensor])
def test_an_edit_in_place_reaches_the_next_single_call_but_no_batch(form):
    ranges = form(RANGES)
    batch, attention = Batch(*LENGTHS, key_ranges=ranges), TORCH.build(replace(SPEC, key_ranges=True))
    assert seen(TORCH.prefill(Q, K, V, *LENGTHS, causal=False, key_ranges=ranges)) == SEEN
    ranges[1][1] = 1
    assert seen(TORCH.prefill(Q, K, V, *LENGTHS, causal=False, key_ranges=ranges)) == [[1, 2], [0], [6, 7]]
    attention.plan(batch)
    assert seen(attention.run(Q, k=K, v=V)) == SEEN


def test_plan_takes_a_batch_as_it_is_at_that_moment():
    batch = Batch(*LENGTHS, key_ranges=[(0, 5), (6, 8), (6, 8)], parents=[-1, -1, 0])
    attention = REFERENCE.build(replace(SPEC, key_ranges=True, tree=True))
    attention.plan(batch)
    batch.parents[2], batch.key_ranges[0, 0] = -1, 4
    assert seen(attention.run(Q, k=K, v=V)) == [[0, 1, 2, 3, 4], [6], [6, 7]]
    attention.plan(batch)
    assert seen(attention.run(Q, k=K, v=V)) == [[4], [6], [7]]
    batch.kv_lens[1] = 7
    with pytest.raises(InvalidInputError, match="end <= 7"):
        attention.plan(batch)


def test_a_repeated_call_reads_and_checks_its_own_bias():
    for key in (1, 1, 2):
        assert seen(TORCH.prefill(Q, K, V, *LENGTHS, bias=torch.arange(8) == key)) == [[key]] * 3
    with pytest.raises(InvalidInputError, match="does not broadcast"):
        TORCH.prefill(Q, K, V, *LENGTHS, bias=torch.arange(9) == 2)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("bucket", [None, (3, 6, 2)])
def test_a_copy_starts_with_the_same_masks_and_then_has_its_own(clone, bucket):
    def plan(attention, ranges):
        attention.plan(Batch([2, 2], [5, 8], key_ranges=ranges, parents=[-1, 0] * 2), graph=bucket)

    q, first = Q.repeat(2, 1, 1), TORCH.build(replace(SPEC, key_ranges=True, tree=True), max_kv_len=8)
    plan(first, [(0, 1)] * 4)
    second = clone(first)
    plan(first, [(1, 2)] * 4)
    assert seen(second.run(q, k=K, v=V)) == [[0]] * 4 + [[]] * 2
    second.plan(Batch([2, 2], [5, 8], key_ranges=[(2, 3)] * 4, parents=[-1] * 4), graph=bucket)
    assert [seen(each.run(q, k=K, v=V))[0] for each in (first, second)] == [[1], [2]]


def test_a_buckets_bias_may_exceed_its_batch_but_in_its_heads():
    attention, q = TORCH.build(replace(SPEC, bias=True), max_kv_len=16), Q.repeat(2, 1, 1)
    attention.plan(Batch([2, 2], [5, 8]), graph=(3, 6, 2))
    bias = torch.arange(16) == torch.arange(12).view(4, 1, 3, 1)
    assert seen(attention.run(q, k=K, v=V, bias=bias)) == [[0], [1], [3], [4], [], []]
    for wrong in (bias.expand(-1, 3, -1, -1), bias[..., :7]):
        with pytest.raises(InvalidInputError, match="does not broadcast"):
            attention.run(q, k=K, v=V, bias=wrong)


def test_a_wrapped_function_gets_the_masks_that_it_declared():
    def prefill(q, k, v, query_lens, kv_lens, *, causal, scale, key_ranges, parents, bias):
        given.append([None if x is None else x.tolist() for x in (key_ranges, parents, bias)])
        return q

    given, backend = [], attnlib.wrap("mine", prefill=prefill, device="cpu", key_ranges=True, tree=True, bias=True)
    backend.prefill(Q, K, V, *LENGTHS, key_ranges=RANGES, bias=torch.tensor(2.0))
    backend.prefill(Q, K, V, *LENGTHS, parents=[-1, -1, 0])
    assert given == [[[*map(list, RANGES)], None, [[[[2.0]]]]], [None, [-1, -1, 0], None]]


def test_ranges_narrow_what_causality_and_the_window_leave():
    out = REFERENCE.prefill(Q, K, V, *LENGTHS, key_ranges=[(0, 4), (5, 8), (0, 5)], sliding_window=3)
    assert seen(out) == [[2, 3], [5, 6], []]


def test_a_bias_is_added_after_the_cap_and_is_not_scaled():
    bias = torch.tensor([1.0, 3, 0, 4, 0, 0, 0, 0]).log()
    out, lse = REFERENCE.prefill(Q, K, V, *LENGTHS, bias=bias, soft_cap=0.1, scale=5.0, return_lse=True)
    torch.testing.assert_close((out, lse.exp()), (bias.exp().expand(3, 2, 8) / 8, torch.full((3, 2), 8.0)))


@pytest.mark.parametrize("options", [{}, {"causal": False}, {"sliding_window": 3, "alibi_slopes": torch.ones(2) / 3}])
def test_each_path_of_a_tree_is_a_causal_sequence(options):
    parents, paths = [-1, 0, 0, -1, 1, 3, 4], [[0, 1, 4, 6], [0, 2], [3, 5]]
    q, k, v = torch.randn(3, 11, 2, 8, generator=torch.Generator().manual_seed(0))
    out = REFERENCE.prefill(q[:7], k, v, [7], [11], parents=parents, **options)
    for path in paths:
        keys = [0, 1, 2, 3, *(4 + node for node in path)]
        alone = REFERENCE.prefill(q[path], k[keys], v[keys], [len(path)], [len(keys)], **options | {"causal": True})
        torch.testing.assert_close(out[path], alone)
