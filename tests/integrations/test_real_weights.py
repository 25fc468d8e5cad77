"""Published checkpoints, loaded with `attn_implementation="attnlib"`, in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForMaskedLM, AutoTokenizer

from attnlib.integrations.transformers import register
from tests.integrations.models import assert_like_eager, generated, logits

pytestmark = pytest.mark.hub


def load(kind, name):
    register()
    model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="attnlib")
    assert model.config._attn_implementation == "attnlib"
    return model


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = AutoTokenizer.from_pretrained(name, padding_side="left"), load(AutoModelForCausalLM, name)
    inputs = tokenizer(["The capital of France is", "One, two, three, four,"], padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    assert_like_eager(model, logits(**inputs), atol=5e-4)  # its logits reach 30, after 30 layers
    assert_like_eager(model, generated(3, **inputs), atol=5e-4)


def test_bert():
    name = "google-bert/bert-base-uncased"
    texts = ["The capital of France is [MASK].", "[MASK] you."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    assert_like_eager(load(AutoModelForMaskedLM, name), logits(**inputs))


def test_vit():
    image = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert_like_eager(load(AutoModelForImageClassification, "google/vit-base-patch16-224"), logits(pixel_values=image))
