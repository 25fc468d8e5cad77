"""Any mask gives what SDPA gives under it: as lengths, key ranges or a bias, and on a backend with lengths alone."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import s_
from torch.nn.functional import scaled_dot_product_attention
from transformers import masking_utils

from attnlib import NoBackendError
from attnlib.integrations.transformers import masks, spans
from attnlib.integrations.transformers.attention import attend
from tests.forcing import lengths_alone
from tests.reference_engine.models import refused

# Runs of like moves of a span's start and stop, with jumps between them.
MOVES = st.lists(st.tuples(st.sampled_from([0, 0, 1, 1, 3, -2]), st.sampled_from([0, 1, 1, 4]), st.integers(1, 5)))


# The order in memory of [batch, heads, tokens, head_dim]: a cache's, a projection's, and two that must be copied.
ORDERS = st.sampled_from([(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])


def stored(x, order, margin):
    """The same values, as a slice of a larger tensor that is NaN elsewhere."""
    whole = torch.empty_permuted([n + margin for n in x.shape], order, dtype=x.dtype).fill_(torch.nan)
    return whole[(slice(margin, None),) * 4].copy_(x)


def check(seen, mask, orders=((0, 1, 2, 3),) * 3, margin=0, bias=None, plain_backend=False, **options):
    generator, (batch, _, queries, keys) = torch.Generator().manual_seed(0), seen.shape
    q, k, v = (torch.randn(batch, 2, n, 8, generator=generator, dtype=torch.float64) for n in (queries, keys, keys))
    tensors = [stored(x, order, margin) for x, order in zip((q, k, v), orders, strict=True)]
    want = scaled_dot_product_attention(q, k, v, seen if bias is None else torch.where(seen, bias, -torch.inf))
    with lengths_alone() if plain_backend else nullcontext():
        out, _ = attend(torch.nn.Module(), *tensors, mask, position_bias=bias, **options)
    torch.testing.assert_close(out, want.transpose(1, 2))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(moves=MOVES, holes=st.sets(st.integers(0, 47), max_size=6), width=st.integers(0, 6), plain=st.booleans())
def test_random_spans(moves, holes, width, plain):
    steps = [(0, width), *((behind, ahead) for behind, ahead, count in moves for _ in range(count))]
    start, stop = torch.tensor(steps[:30]).cumsum(0).T[:, :, None]
    real = torch.tensor([key not in holes for key in range(48)]).view(2, 1, 1, 24)
    seen = (torch.arange(24) >= start) & (torch.arange(24) < stop) & real
    check(seen, seen, plain_backend=plain)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 3])
def test_without_a_mask_the_layers_options_hold(causal, window):
    distance = (torch.arange(9)[:, None] - torch.arange(9)).expand(2, 1, 9, 9)
    seen = (distance.abs() < (window or 9)) & (distance >= (0 if causal else -9))
    check(seen, None, is_causal=causal, sliding_window=window)


def test_without_a_mask_an_unknown_alignment_is_refused():
    with refused("either end"):
        check(torch.ones(1, 1, 2, 5, dtype=torch.bool), None, is_causal=True)


def test_a_mask_of_another_shape_is_refused():
    with refused("the layer needs"):
        check(torch.ones(1, 1, 2, 5), masks.create_mask(batch_size=1, q_length=2, kv_length=4))


def test_a_long_mask_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(spans, "_BLOCK", 50)
    real = torch.arange(12) >= torch.tensor([[0], [4]])
    rule = masking_utils.sliding_window_causal_mask_function(12)
    mask = masks.create_mask(
        batch_size=2, q_length=7, kv_length=12, q_offset=5, attention_mask=real, mask_function=rule
    )
    check(torch.ones(7, 12, dtype=torch.bool).tril(5) & real[:, None, None], mask)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    rule=st.sampled_from([masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function]),
    sizes=st.tuples(st.sampled_from([1, 1, 3, 9]), st.sampled_from([1, 9, 12]), st.integers(0, 9), st.integers(0, 2)),
    padding=st.lists(st.tuples(st.integers(0, 4), st.sampled_from([3, 8, 20, 20])), min_size=1, max_size=3),
    orders=st.tuples(ORDERS, ORDERS, ORDERS) | st.tuples(ORDERS, ORDERS).map(lambda pair: (*pair, pair[1])),
    margin=st.integers(0, 1),
    hole=st.sampled_from([5, 20]),
    biased=st.none() | st.tuples(*[st.booleans()] * 4),
)
def test_padded_batches_in_any_layout(rule, sizes, padding, orders, margin, hole, biased):
    start, stop = torch.tensor(padding).T[:, :, None]
    options = dict(zip(("q_length", "kv_length", "q_offset", "kv_offset"), sizes, strict=True))
    real = (torch.arange(11) >= start) & (torch.arange(11) < stop) & (torch.arange(11) != hole)
    options |= {"batch_size": len(padding), "mask_function": rule, "attention_mask": real}
    bias = biased and noise(*(n if full else 1 for n, full in zip((len(padding), 2, *sizes), biased, strict=False)))
    seen = masking_utils.sdpa_mask(**options, allow_is_causal_skip=False)
    check(seen, masks.create_mask(**options), orders, margin, bias)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.parametrize("shape", [(3, 2, 5, 7), (3, 1, 5, 7), (1, 2, 5, 7), (1, 1, 5, 7), (3, 2, 1, 7)])
def test_any_other_tensor_is_a_bias(shape):
    seen, additive = noise(*shape) > 0, noise(*shape).masked_fill(noise(*shape) < -1, -torch.inf)
    check(seen.expand(3, -1, 5, 7), seen, sliding_window=2, is_causal=True)  # the mask is the whole truth
    check(seen.expand(3, -1, 5, 7), seen, bias=noise(1, 2, 5, 7))
    check(additive.expand(3, -1, 5, 7), additive)


def test_a_rule_that_skips_keys_is_a_bias():
    def rule(batch, head, query, key):
        return (key == 0) | ((key <= query) & (key > query - 3))

    options = {"batch_size": 2, "q_length": 9, "kv_length": 9, "mask_function": rule, "dtype": torch.float64}
    check(masking_utils.sdpa_mask(**options, allow_is_causal_skip=False), masks.create_mask(**options))


def test_a_backend_without_a_bias_takes_heads_that_are_alike_and_refuses_others():
    seen = torch.ones(1, 2, 5, 5, dtype=torch.bool).tril()
    check(seen, seen, plain_backend=True)
    seen[0, 1, 4, 0] = False
    with pytest.raises(NoBackendError, match="bias"):
        check(seen, seen, plain_backend=True)


REAL = torch.arange(9) >= torch.tensor([[0], [4], [2]])
PADDED = {"batch_size": 3, "q_length": 9, "kv_length": 9, "attention_mask": REAL}


@pytest.mark.parametrize("index", [s_[:, :, -2:, :], s_[..., :5], s_[1:], s_[:, :1, 1::3, -6:-1], s_[:2, ..., 3:]])
def test_a_mask_can_be_sliced(index):
    check(masking_utils.sdpa_mask(**PADDED)[index], masks.create_mask(**PADDED)[index])


@pytest.mark.parametrize("index", [0, s_[:, 0], s_[..., ::2], s_[:, 1:], s_[None], REAL[:, 0]])
def test_other_indices_of_a_mask_are_refused(index):
    with refused("outside transformers' attention interface"):
        masks.create_mask(**PADDED)[index]


def test_a_mask_that_needs_a_copy_of_the_keys_for_each_query_needs_key_ranges():
    stairs = (torch.arange(400) <= 2 * torch.arange(200)[:, None])[None, None]
    check(stairs, stairs)
    with refused("too irregular"):
        check(stairs, stairs, plain_backend=True)
