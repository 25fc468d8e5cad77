"""The oracle against values in closed form. Everything else is compared with it."""

from math import e, inf, log, tanh

import pytest
import torch

import attnlib
from tests.cases import REFERENCE, Case


def attend(scores, queries=1, **options):
    """The weights `[queries, keys]` and LSEs of one head in which key j scores `scores[j]` at a scale of 1."""
    keys = len(scores)
    q, k = torch.zeros(queries, 1, 8, dtype=torch.float64), torch.zeros(keys, 1, 8, dtype=torch.float64)
    q[..., 0], k[:, 0, 0] = 1, torch.tensor(scores, dtype=torch.float64)
    v = torch.eye(keys, 8, dtype=torch.float64)[:, None]
    out, lse = REFERENCE.prefill(q, k, v, [queries], [keys], **{"scale": 1.0, **options}, return_lse=True)
    assert (out.dtype, lse.dtype, lse.shape) == (torch.float64, torch.float32, (queries, 1))
    return out[:, 0, :keys].tolist(), lse[:, 0].tolist()


ONE, LN2 = torch.tensor([1.0]), torch.tensor([log(2)])

# Scores, queries, options, each row's unnormalised weights, and the sink's.
CLOSED_FORMS = {
    "softmax": ([0, log(3)], 1, {}, [[1, 3]], 0),
    "scale": ([0, log(3)], 1, {"scale": 2.0}, [[1, 9]], 0),
    "default scale": ([0, 8**0.5], 1, {"scale": None}, [[1, e]], 0),
    "causal, bottom right": ([0] * 3, 2, {}, [[1, 1, 0], [1, 1, 1]], 0),
    "not causal": ([0] * 3, 2, {"causal": False}, [[1, 1, 1], [1, 1, 1]], 0),
    "more queries than keys": ([0] * 2, 3, {}, [[0, 0], [1, 0], [1, 1]], 0),
    "no keys": ([], 2, {}, [[], []], 0),
    "window": ([0] * 4, 2, {"sliding_window": 2}, [[0, 1, 1, 0], [0, 0, 1, 1]], 0),
    "window of one": ([0] * 2, 2, {"sliding_window": 1}, [[1, 0], [0, 1]], 0),
    "two-sided window": (
        [0] * 5,
        3,
        {"sliding_window": 2, "causal": False},
        [[0, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]],
        0,
    ),
    "two-sided window before the keys": ([0], 3, {"sliding_window": 2, "causal": False}, [[0], [1], [1]], 0),
    "cap after scale": ([0, 1], 1, {"scale": 3.0, "soft_cap": 2.0}, [[1, e ** (2 * tanh(1.5))]], 0),
    "alibi": ([0] * 3, 2, {"alibi_slopes": LN2}, [[1 / 2, 1, 0], [1 / 4, 1 / 2, 1]], 0),
    "alibi both ways": ([0] * 2, 2, {"alibi_slopes": LN2, "causal": False}, [[1, 1 / 2], [1 / 2, 1]], 0),
    "alibi after cap": ([999, 999], 1, {"alibi_slopes": ONE, "soft_cap": 3.0}, [[e**2, e**3]], 0),
    "sink": ([0, 0], 1, {"sinks": LN2}, [[1, 1]], 2),
    "sink neither scaled nor capped": ([0], 1, {"sinks": ONE, "scale": 5.0, "soft_cap": 0.5}, [[1]], e),
    "sink alone": ([0], 2, {"sinks": LN2}, [[0], [1]], 2),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_form(name):
    scores, queries, options, rows, sink = CLOSED_FORMS[name]
    weights, lse = attend(scores, queries, **options)
    for i, row in enumerate(rows):
        total = sum(row) + sink
        assert weights[i] == pytest.approx([weight / (total or 1) for weight in row], abs=1e-7)
        assert lse[i] == pytest.approx(log(total) if total else -inf, abs=1e-6)


def test_neighbouring_query_heads_share_a_kv_head_and_sequences_stay_apart():
    v = torch.tensor([[1.0, 2.0], [10.0, 20.0], [30.0, 40.0]])[:, :, None]
    out = REFERENCE.prefill(torch.zeros(2, 4, 1), torch.zeros(3, 2, 1), v, [1, 1], [1, 2])
    assert out[..., 0].tolist() == [[1, 1, 2, 2], [20, 20, 30, 30]]


def test_pages_are_read_in_table_order_and_scaled():
    k = torch.tensor([[2.0, 0.0], [64.0, 64.0], [0.0, 0.0]]).view(3, 2, 1, 1).to(torch.float8_e4m3fn)
    v = torch.tensor([[16.0, 64.0], [64.0, 64.0], [4.0, 8.0]]).view(3, 2, 1, 1).to(torch.float8_e4m3fn)
    cache = attnlib.KVCache(k, v, k_scale=0.5, v_scale=0.25)
    out = REFERENCE.decode(torch.full((1, 1, 1), log(2)), cache, [[2, 0]], [3])
    assert out.item() == pytest.approx((1 + 2 + 2 * 4) / 4)


@pytest.mark.parametrize("causal", [True, False])
def test_agrees_with_torchs_sdpa(causal):
    case = Case([(9, 9)], dtype=torch.float64, device="cpu", causal=causal)
    q, k, v = (x.transpose(0, 1) for x in (case.q, case.k, case.v))
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    for phase in ("prefill", "decode"):
        torch.testing.assert_close(case.want(phase), want.transpose(0, 1), atol=1e-12, rtol=0)
