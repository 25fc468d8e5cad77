"""transformers on a GPU's kernels, in bfloat16."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from tests.integrations import models
from tests.integrations.models import padded, using
from tests.reference_engine.models import config

pytestmark = pytest.mark.gpu


@torch.no_grad()
def test_gemma2_at_8192_tokens_is_as_accurate_as_eager_attention():
    settings = Gemma2Config(num_hidden_layers=2, vocab_size=models.VOCAB, initializer_range=0.05)  # Gemma-2-2B's layers
    model, ids = models.seeded(AutoModelForCausalLM, settings).to("cuda", torch.bfloat16), models.tokens(1, 8192).cuda()
    got, eager = (using(name, model)(ids).logits for name in ("attnlib", "eager"))
    want = model.float()(ids).logits
    assert (got - want).norm() <= 1.5 * (eager - want).norm()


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
