"""Any mask of spans, however it is cut into sequences, gives what SDPA gives under that mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from attnlib.integrations.transformers import masks, packing, spans
from attnlib.integrations.transformers.attention import attend
from tests.reference_engine.models import refused

# Runs of like moves of a span's start and stop, with jumps between them.
MOVES = st.lists(st.tuples(st.sampled_from([0, 0, 1, 1, 3, -2]), st.sampled_from([0, 1, 1, 4]), st.integers(1, 5)))


def check(seen, mask, **options):
    generator, (batch, _, queries, keys) = torch.Generator().manual_seed(0), seen.shape
    q, k, v = (torch.randn(batch, 2, n, 8, generator=generator, dtype=torch.float64) for n in (queries, keys, keys))
    out, _ = attend(torch.nn.Module(), q, k, v, mask, **options)
    torch.testing.assert_close(out, scaled_dot_product_attention(q, k, v, seen).transpose(1, 2))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(moves=MOVES, holes=st.sets(st.integers(0, 47), max_size=6), width=st.integers(0, 6))
def test_random_spans(moves, holes, width):
    steps = [(0, width), *((behind, ahead) for behind, ahead, count in moves for _ in range(count))]
    start, stop = torch.tensor(steps[:30]).cumsum(0).T[:, :, None]
    real = torch.tensor([key not in holes for key in range(48)]).view(2, 1, 1, 24)
    seen = (torch.arange(24) >= start) & (torch.arange(24) < stop) & real
    check(seen, seen)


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
    mask = masks.create_mask(batch_size=2, q_length=7, kv_length=12, q_offset=5, attention_mask=real)
    check(torch.ones(7, 12, dtype=torch.bool).tril(5) & real[:, None, None], mask)


@pytest.mark.parametrize("window", [None, 5])
def test_a_plain_batch_is_one_call_with_nothing_gathered(window):
    [pack] = packing.pack(spans.regular(3, 20, 20, True, window))
    assert (pack.causal, pack.window, pack.queries, pack.keys) == (True, window, None, None)
    assert pack.batch.query_lens == [20] * 3


def test_a_mask_that_needs_a_copy_of_the_keys_for_each_query_is_refused():
    stairs = (torch.arange(400) <= 2 * torch.arange(200)[:, None])[None, None]
    with refused("too irregular"):
        check(stairs, stairs)
