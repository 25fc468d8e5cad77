"""`Mask`, against the keys that the oracle really attends to."""

import pytest
import torch

import attnlib
from attnlib import InvalidInputError, Mask, Spec


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 3, 8, 2**31 - 1])
@pytest.mark.parametrize(("queries", "keys"), [(1, 8), (3, 8), (8, 8), (13, 8)])
def test_it_names_the_keys_that_the_oracle_attends_to(causal, window, queries, keys):
    q, k, v = torch.zeros(queries, 1, keys), torch.zeros(keys, 1, keys), torch.eye(keys)[:, None]
    seen = attnlib.get_backend("reference").prefill(q, k, v, [queries], [keys], causal=causal, sliding_window=window)
    seen = seen[:, 0] > 0
    mask, positions = Spec(1, keys, causal=causal, sliding_window=window).mask, torch.arange(keys - queries, keys)

    ranges = [mask.key_range(position, keys) for position in positions.tolist()]
    assert [[*range(*each)] for each in ranges] == [row.nonzero().flatten().tolist() for row in seen]
    for dtype in (torch.int32, torch.int64):
        assert [*zip(*(x.tolist() for x in mask.key_range(positions.to(dtype), keys)), strict=True)] == ranges
    assert mask.first_key(keys - queries) == seen.any(0).nonzero().min()
    assert min(keys, mask.max_keys(queries) or keys) == seen.any(0).sum()


@pytest.mark.parametrize("fields", [{"sliding_window": 0}, {"sliding_window": True}, {"causal": None}])
def test_it_refuses_what_a_spec_would(fields):
    with pytest.raises(InvalidInputError, match=next(iter(fields))):
        Mask(**fields)
