"""The kernels of experts and of latent attention, against their plain twins."""

import pytest
import torch

from attnlib.reference_engine.kernels import Experts, Kernels, Linear, Norm, Routing
from tests.reference_engine.models import DEVICE, normal

GPU = pytest.mark.gpu


def experts(routed, routing, shared=0, hidden=40, inner=24, bias=False, dtype=torch.float32):
    gate_up, down = normal(routed + shared, 2 * inner, hidden), normal(routed + shared, hidden, inner)
    weights = (gate_up / hidden**0.5).to(dtype), (down / inner**0.5).to(dtype)
    return Experts(*weights, Linear(normal(routed, hidden)), routing, normal(routed) if bias else None)


@pytest.mark.parametrize(
    ("routed", "routing", "shared", "bias"),
    [
        (6, Routing(3, True), 0, False),
        (12, Routing(4, False, 1.5, 3, 2), 2, False),
        (15, Routing(4, True, 2.5, 5, 2), 1, True),
    ],
)
def test_routing(kernels, routed, routing, shared, bias):
    mixture, logits = experts(routed, routing, shared, bias=bias), normal(9, routed)
    logits[-1] = torch.nan  # a graph's padding may hold anything
    (ids, weights), (wanted_ids, wanted_weights) = (each.route(logits, mixture) for each in (kernels, Kernels()))
    assert ids[:-1].equal(wanted_ids[:-1])
    torch.testing.assert_close(weights[:-1], wanted_weights[:-1])
    assert len(set(ids[-1].tolist()) & set(range(routed + shared))) == routing.top_k + shared


@pytest.mark.parametrize(
    ("tokens", "routed", "dtype", "sizes"),
    [
        (1, 5, torch.float32, {}),
        (40, 5, torch.float32, {}),
        *((tokens, 5, torch.float16, {"hidden": 136}) for tokens in (1, 2, 16, 70, 140)),  # each tile of sm90
        *(pytest.param(n, 32, torch.bfloat16, {"hidden": 2048, "inner": 768}, marks=GPU) for n in (1, 8, 256, 3000)),
    ],
)
def test_experts_are_added_however_uneven_the_routing(kernels, tokens, routed, dtype, sizes):
    mixture, logits = experts(routed, Routing(2, True), 1, dtype=dtype, **sizes), normal(tokens, routed)
    logits[:, 0], logits[1:, 3] = -99, 3  # one expert gets no token, and one nearly all
    ids, weights = Kernels().route(logits, mixture)
    x, found = (normal(tokens + 1, mixture.down.shape[1]).to(dtype) for _ in range(2))
    expected = found.to(torch.float32, copy=True)
    wide = mixture._replace(gate_up=mixture.gate_up.float(), down=mixture.down.float())
    kernels.add_experts(x[:-1], mixture, ids, weights, "silu", found[:-1])
    Kernels().add_experts(x[:-1].float(), wide, ids, weights, "silu", expected[:-1])
    # In 16 bits, the activations, each expert's output and the sum are rounded.
    bound = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(found.float(), expected, atol=bound, rtol=bound)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_routers_logits_are_not_rounded_to_16_bits(kernels, tokens):
    x, router = normal(tokens, 64).half(), Linear(normal(6, 64).half())
    expected = x.float() @ router.weight.float().T
    for each in (kernels, Kernels()):
        torch.testing.assert_close(each.project(x, router, dtype=torch.float32), expected, atol=1e-4, rtol=0)


def test_latent_rope(kernels):
    heads, rank, rotary, positions = 3, 24, 12, torch.tensor([8, 0, 3, 3], device=DEVICE)
    q, k = normal(4, heads, 5 + rotary)[:, :, 5:], normal(4, 7 + rank + rotary)[:, 7:]
    arguments = q, k, normal(9, rotary), positions, Norm(normal(rank), 0.1)
    found, expected = (each.latent_rope(*arguments) for each in (kernels, Kernels()))
    torch.testing.assert_close(found[:, :, rank:], expected[:, :, rank:])
    torch.testing.assert_close(found[:, -1], expected[:, -1])
