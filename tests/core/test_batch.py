import numpy as np
import pytest
import torch

from attnlib import Batch, InvalidInputError


def on_device(values):
    """A meta tensor has no values, so reading it back would raise."""
    return torch.tensor(values, device="meta")


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        lambda x: np.array(x, dtype=np.uint32),
        torch.tensor,
        lambda x: torch.tensor(x, dtype=torch.int16),
        lambda x: torch.tensor(x, dtype=torch.uint8),
        lambda x: list(torch.tensor(x)),
    ],
    ids=["list", "tuple", "numpy", "numpy uint32", "tensor", "int16", "uint8", "list of tensors"],
)
def test_every_form_of_host_integers_means_the_same(form):
    batch = Batch(form([1, 3]), form([20, 5]), form([[4, 2], [7, 0]]))
    assert (batch.query_lens, batch.kv_lens, batch.max_kv_len, len(batch)) == ([1, 3], [20, 5], 20, 2)
    assert batch.page_table.tolist() == [[4, 2], [7, 0]]


def test_kv_lens_default_to_query_lens_and_the_page_table_sets_the_phase():
    assert (Batch([2, 3]).kv_lens, Batch([2, 3]).phase) == ([2, 3], "prefill")
    assert Batch([2, 3], None, [[0], [1]]).phase == "decode"


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_host_values_are_copied(form):
    lengths, table = form([1, 3]), form([[4], [7]])
    batch = Batch(lengths, lengths, table)
    lengths[0] = table[0][0] = 99
    assert (batch.query_lens, batch.kv_lens, batch.page_table.tolist()) == ([1, 3], [1, 3], [[4], [7]])


def test_device_values_are_not_read_back():
    kv_lens, table = on_device([20, 5]), on_device([[4, 2], [7, 0]])
    batch = Batch([1, 1], kv_lens, table, max_kv_len=32)
    assert batch.kv_lens is kv_lens
    assert batch.page_table is table
    assert batch.max_kv_len == 32


NOT_INTEGERS = {
    "a number": 2,
    "floats": [1.0, 2.0],
    "bools": [True, True],
    "a bool among integers": [1, True],
    "None inside": [1, None],
    "text": "12",
    "bytes": b"\x01\x02",
    "a set": {1, 2},
    "a dict": {1: 5, 2: 6},
    "nested": [[1], [2]],
    "too large": [1, 2**64],
    "numpy floats": np.ones(2),
    "numpy bools": np.ones(2, dtype=bool),
    "a float tensor": torch.ones(2),
    "a mask": torch.ones(2, dtype=torch.bool),
    "a listed mask": list(torch.ones(2, dtype=torch.bool)),
    "a column": torch.ones(2, 1, dtype=torch.int32),
    "a scalar tensor": torch.tensor(2),
}


@pytest.mark.parametrize("kind", NOT_INTEGERS)
def test_what_is_not_a_list_of_integers(kind):
    value = NOT_INTEGERS[kind]
    for field, arguments in {
        "query_lens": (value,),
        "kv_lens": ([1, 1], value),
        "page_table": ([1], [1], [value]),
    }.items():
        with pytest.raises(InvalidInputError, match=field):
            Batch(*arguments)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("query_lens must not be negative", lambda: Batch([1, -1])),
        ("kv_lens must not be negative", lambda: Batch([1], [-1])),
        ("kv_lens has 1 sequences", lambda: Batch([1, 1], [4])),
        ("page_table has 1 sequences", lambda: Batch([1, 1], [4, 4], [[0]])),
        ("page_table must be a list of rows", lambda: Batch([1], [4], 0)),
        ("page_table must be a list of rows", lambda: Batch([1], [4], {(0,)})),
        ("page_table must be a list of rows", lambda: Batch([1], [4], np.array(0))),
        ("page_table must be a 2-D", lambda: Batch([1], [4], torch.tensor([0]))),
        ("page_table.*one device", lambda: Batch([1, 1], [4, 4], [[0], on_device([1])])),
        ("query_lens must live on the host", lambda: Batch(on_device([1]))),
        ("max_kv_len is required", lambda: Batch([1], on_device([4]))),
        ("above max_kv_len=3", lambda: Batch([1], [4], max_kv_len=3)),
        ("max_kv_len must be an integer", lambda: Batch([1], [1], max_kv_len=True)),
    ],
)
def test_a_bad_batch(message, make):
    with pytest.raises(InvalidInputError, match=message):
        make()
