"""transformers on a GPU's kernels, in bfloat16. `pytest -s` shows the figures."""

import time

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from tests.integrations import models
from tests.integrations.models import padded, using
from tests.reference_engine.models import config

pytestmark = pytest.mark.gpu


@torch.no_grad()
def measure(run):
    """The result, the best of five times in ms, and the most memory in GiB beyond what was already held."""
    result, times = run(), []
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return result, 1000 * min(times), (torch.cuda.max_memory_allocated() - held) / 2**30


def test_gemma2_at_8192_tokens_is_faster_and_smaller_than_eager():
    torch.manual_seed(0)
    with torch.device("cuda"):  # the config's defaults are Gemma-2-2B's
        model = AutoModelForCausalLM.from_config(Gemma2Config(), dtype=torch.bfloat16).eval()
        ids = torch.randint(3, 10000, (1, 8192))
    found = {}
    for name in ("eager", "attnlib"):
        using(name, model)
        _, ms, gib = found[name] = measure(lambda: model(ids, use_cache=False, logits_to_keep=16).logits.float())
        print(f"\nGemma-2-2B, 8,192 tokens, {name}: {ms:.1f} ms, {gib:.2f} GiB beyond the weights")
    (want, *eager), (got, *ours) = found.values()
    error = float((got - want).norm() / want.norm())
    print(f"relative difference of the logits: {error:.4f}")
    assert error < 0.1
    assert all(mine < theirs for mine, theirs in zip(ours, eager, strict=True))


@pytest.mark.parametrize("cache", ["dynamic", "static"])  # transformers compiles the steps over a static cache
@torch.no_grad()
def test_generating_is_as_accurate_as_eager_attention(cache):
    settings = config("gemma2", head_dim=128, query_pre_attn_scalar=128, initializer_range=0.2)
    model = models.seeded(AutoModelForCausalLM, settings).to("cuda", torch.bfloat16)
    inputs = {name: x.cuda() for name, x in padded("left").items()}
    ids, steps = models.generated(**inputs, cache_implementation=cache)(using("attnlib", model))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(steps) - 1), value=1)
    forced = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": len(steps)}
    eager = using("eager", model)(ids[:, :-1], **forced).logits
    want = model.float()(ids[:, :-1], **forced).logits
    assert (torch.stack(steps, 1) - want).norm() <= 2 * (eager - want).norm()
