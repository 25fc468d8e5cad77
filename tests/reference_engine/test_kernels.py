"""The fused kernels against their plain twins: on the GPU if there is one, and otherwise in Triton's interpreter."""

import math
from random import Random
from unittest.mock import patch

import pytest
import torch

from attnlib import KVCache, Spec
from attnlib.reference_engine.execution import model_runner
from attnlib.reference_engine.kernels import Kernels, Linear, Norm
from attnlib.reference_engine.models import decoder
from tests.cases import assert_close
from tests.reference_engine import models
from tests.reference_engine.models import DEVICE, normal


@pytest.mark.parametrize("tokens", [0, 1, 3])
@pytest.mark.parametrize(("inputs", "outputs"), [(24, 10), (4500, 38)])
@pytest.mark.parametrize("ending", ["plain", "silu", "gelu_pytorch_tanh", "add"])
def test_project(kernels, tokens, inputs, outputs, ending):
    x, residual = normal(tokens, inputs), normal(tokens, outputs)
    linear = Linear(normal(outputs, inputs) / inputs**0.5, None if ending == "silu" else normal(outputs))
    norm = Norm(normal(inputs), 0.1, float(ending == "plain"))

    def run(each):
        if ending == "add":
            return each.project(x, linear, add_to=residual.clone())
        return each.project(x, linear, norm=norm, activation=None if ending == "plain" else ending)

    torch.testing.assert_close(run(kernels), run(Kernels()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "ending"),
    [
        (2, 24, 10, "silu"),
        (65, 300, 38, "plain"),
        (70, 512, 100, "add"),
        (130, 100, 300, "gelu_pytorch_tanh"),
        *(  # an H100's other tiles
            pytest.param(tokens, 1024, 6144, "silu", marks=pytest.mark.gpu) for tokens in (33, 97, 256)
        ),
        pytest.param(255, 3072, 1024, "add", marks=pytest.mark.gpu),
    ],
)
def test_a_few_tokens_are_projected_in_16_bits(kernels, tokens, inputs, outputs, ending):
    # Rows beyond the batch must be neither read nor written.
    x, residual = normal(tokens + 1, inputs).half(), normal(tokens + 1, outputs).half()
    x[-1], before = torch.nan, residual.clone()
    linear = Linear(
        (normal(outputs, inputs) / inputs**0.5).half(), None if ending == "silu" else normal(outputs).half()
    )
    wide = Linear(*(each if each is None else each.float() for each in linear))
    if ending == "add":
        expected = Kernels().project(x[:-1].float(), wide, add_to=residual[:-1].float())
        found = kernels.project(x[:-1], linear, add_to=residual[:-1])
    else:
        norm, activation = Norm(normal(inputs).half(), 0.1), None if ending == "plain" else ending
        normed = kernels.rms_norm(x[:-1], norm)  # rounded to 16 bits, as the product's input is
        expected = Kernels().project(normed.float(), wide, activation=activation)
        found = kernels.project(x[:-1], linear, norm=norm, activation=activation)
    assert_close(found, expected.half())
    assert residual[-1].equal(before[-1])


@pytest.mark.parametrize(("heads", "head_dim", "normed"), [(3, 16, False), (10, 80, True)])
def test_rope_changes_only_the_heads_that_it_is_given(kernels, heads, head_dim, normed):
    found, angles, positions = (
        normal(4, heads + 2, head_dim),
        normal(9, head_dim),
        torch.tensor([8, 0, 3, 3]).to(DEVICE),
    )
    expected, norm = found.clone(), Norm(normal(heads, head_dim), 0.1) if normed else None
    kernels.rope(found[:, :heads], angles, positions, norm)
    Kernels().rope(expected[:, :heads], angles, positions, norm)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "normed"), [(2, 1, 16, False), (9, 3, 80, True)])
def test_rope_and_the_caches_write_together(kernels, heads, kv_heads, head_dim, normed, kv_dtype):
    spec = Spec(heads, head_dim, num_kv_heads=kv_heads, dtype=torch.float32, kv_dtype=kv_dtype, device=DEVICE)
    qkv, angles = normal(4, heads + 2 * kv_heads, head_dim), normal(9, head_dim)
    positions, slots = torch.tensor([[8, 0, 3, 3], [17, -1, 0, 47]], device=DEVICE)
    norm = Norm(normal(heads + kv_heads, head_dim), 0.1) if normed else None

    def run(each):
        cache = KVCache.allocate(spec, 3)
        each.rope_and_write(own := qkv.clone(), angles, positions, norm, cache, slots)
        return own[:, :heads], cache.k.float(), cache.v.float()

    found = run(kernels)
    torch.testing.assert_close(found, run(Kernels()), atol=1e-5, rtol=1e-5)
    assert found[2].flatten(2).any(2).flatten().nonzero().flatten().tolist() == [0, 17, 47]


def draw(kernels, logits, temperatures, seeds):
    kernels.sample(logits, temperatures, seeds, out := torch.empty(len(logits), dtype=torch.int64, device=DEVICE))
    return out.tolist()


def test_draws_follow_the_softmax_across_blocks(kernels):
    rows, shares = 40_000 if DEVICE.type == "cuda" else 400, {0: 0.1, 7: 0.3, 4095: 0.1, 4096: 0.15, 8200: 0.35}
    logits, random = torch.full((8201,), -torch.inf, device=DEVICE), Random(0)
    logits[list(shares)] = torch.tensor(list(shares.values()), device=DEVICE).log() * 0.5 + 30
    seeds = [random.getrandbits(53) for _ in range(rows)]
    tokens = draw(kernels, logits.expand(rows, -1), [0.5] * rows, seeds)
    assert set(tokens) == set(shares)
    for token, share in shares.items():
        assert tokens.count(token) / rows == pytest.approx(share, abs=4 * math.sqrt(share * (1 - share) / rows))
    assert draw(kernels, logits.expand(9, -1), [0.5] * 9, seeds[20:29]) == tokens[20:29]


@pytest.mark.parametrize("temperature", [0.0, 1e-5])
def test_the_likeliest_token_wins_and_bad_rows_are_marked(kernels, temperature):
    logits = normal(5, 9000)
    logits[0, 8999], logits[1, 4100], logits[2, 5], logits[3], logits[4, 17] = 9, torch.nan, torch.inf, -torch.inf, 9
    logits[4, [18, 5000]] = 8.0 if temperature else 9.0  # the first of a tie, as in torch
    for each in (kernels, Kernels()):
        assert draw(each, logits, [temperature] * 5, [1, 2, 3, 4, 5]) == [8999, -1, -1, -1, 17]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "deepseek_v3"])
def test_a_fused_model_equals_transformers(kernels, checkpoint, family):
    with (
        patch.object(decoder, "kernels_for", lambda _: kernels),
        patch.object(model_runner, "kernels_for", lambda _: kernels),
    ):
        llm = models.load(checkpoint(family), device=DEVICE, dtype="float32", max_num_seqs=4)
    assert bool(llm.engine.runner.graphs) == (DEVICE.type == "cuda")
    models.assert_greedy_like(models.judge(checkpoint(family)), llm, (4, 7, 2), (3, 9, 5))
