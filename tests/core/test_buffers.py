"""The memory that one plan hands on to the next."""

import copy
import pickle

import pytest
import torch

import attnlib
from attnlib import Batch, Spec
from attnlib.runtime.buffers import Buffers

SHAPES = {"odd": (3,), "none": (0,), "table": (2, 5), "last": (1,)}


def fill(buffers, first):
    for value, array in enumerate(buffers.arrays.values(), first):
        array[:] = value
    buffers.upload()


def values(buffers):
    return [x.unique().tolist() for x in buffers.tensors.values()]


def pickled(x):
    return pickle.loads(pickle.dumps(x))


def deep_copy_in_inference_mode(x):
    with torch.inference_mode():
        return copy.deepcopy(x)


def test_tensors_are_dense_aligned_and_apart_and_change_only_on_upload():
    buffers = Buffers(SHAPES, torch.device("cpu"))
    fill(buffers, 1)
    buffers.arrays["odd"][:] = 9
    assert values(buffers) == [[1], [], [3], [4]]
    assert {name: x.shape for name, x in buffers.tensors.items()} == SHAPES
    assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in buffers.tensors.values())


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_a_deep_copy_uploads_to_its_own_tensors(clone):
    first = Buffers(SHAPES, torch.device("cpu"))
    fill(first, 1)
    second = clone(first)
    assert values(second) == values(first)
    fill(second, 5)
    assert (values(first), values(second)) == ([[1], [], [3], [4]], [[5], [], [7], [8]])


@pytest.mark.parametrize("clone", [deep_copy_in_inference_mode, pickled])
def test_a_copied_attention_follows_its_next_plan(clone):
    first, x = attnlib.get_backend("reference").build(Spec(1, 4, device="cpu")), torch.eye(4)[:, None]
    first.plan(Batch([1, 3]))
    second = clone(first)
    second.plan(Batch([3, 1]))
    assert [each.run(x, k=x, v=x).count_nonzero((1, 2)).tolist() for each in (first, second)] == [
        [1, 1, 2, 3],
        [1, 2, 3, 1],
    ]


def test_a_plan_of_the_same_shapes_keeps_its_memory_and_leaves_nothing_stale():
    attention, addresses = attnlib.get_backend("reference").build(Spec(1, 8, page_size=2, device="cpu")), []
    steps = [([1, 2], [4, 3], [[1, 2], [3, 4]]), ([2, 1], [1, 4], [[5, 9], [6, 7]]), ([3], [3], [[1, 2]])]
    for step, (query_lens, kv_lens, table) in enumerate(steps):
        with torch.inference_mode(step == 0):
            attention.plan(Batch(query_lens, kv_lens, table))
        plan = attention._current.plan
        addresses.append(plan.kv_lens.data_ptr())
        assert (plan.query_starts.diff().tolist(), plan.kv_starts.diff().tolist()) == (query_lens, kv_lens)
        assert plan.page_table.tolist() == [[page * (page != 9) for page in row] for row in table]
    assert addresses[0] == addresses[1] != addresses[2]
