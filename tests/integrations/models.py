"""Small random models, and the comparison of attnlib with transformers' eager attention on the same weights."""

from functools import cache
from inspect import signature
from unittest.mock import patch

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from attnlib.integrations.transformers import register
from tests.reference_engine.models import VOCAB, config

FAMILIES = ["llama", "gemma2", "mistral", "opt", "phi", "gpt_oss"]
IMAGE, VISION_START = VOCAB - 1, VOCAB - 2
# Float32 logits of up to about 10. A window that is one key too wide moves them by more than 0.1.
TOLERANCE = {"atol": 2e-4, "rtol": 0}


def seeded(kind, settings):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return kind.from_config(settings, attn_implementation="eager").eval()


@cache
def decoder(family):
    return seeded(AutoModelForCausalLM, config(family))


@cache
def gemma4(global_head_dim=16):
    """Its last two layers share earlier layers' keys, and are given only the queries whose logits are wanted."""
    heads = {"num_key_value_heads": 2, "head_dim": 8, "global_head_dim": global_head_dim, "sliding_window": 6}
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    inputs = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "pad_token_id": 0}
    return seeded(AutoModelForCausalLM, config("gemma4_text", **heads, **layers, **inputs))


@cache
def deepseek_v3():
    """With the real widths: 128 + 64 for Q and K, and 128 for V."""
    widths = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 8, "kv_lora_rank": 8}
    settings = config("deepseek_v3", **widths, num_key_value_heads=4, initializer_range=0.1)
    return seeded(AutoModelForCausalLM, settings)


@cache
def qwen_vl():
    """With the real head dims: 80 in the tower, and 128 in the language model."""
    text = {
        "vocab_size": VOCAB,
        "hidden_size": 256,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": None,
        "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]},
    }
    tower = {
        "depth": 2,
        "hidden_size": 160,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 256,
        "patch_size": 2,
        "window_size": 8,
        "fullatt_block_indexes": [1],
        "initializer_range": 0.1,
    }
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": VISION_START}
    settings = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=tower, **tokens)
    return seeded(AutoModelForImageTextToText, settings)


@cache
def t5(head_dim=8):
    sizes = {"d_model": 32, "d_kv": head_dim, "d_ff": 32, "num_layers": 2, "num_heads": 4, "vocab_size": VOCAB}
    return _with_large_biases(
        seeded(AutoModelForSeq2SeqLM, AutoConfig.for_model("t5", **sizes, decoder_start_token_id=0))
    )


@cache
def swin(head_dim=8):
    """Every second layer shifts its windows, and gives each a mask of its own."""
    sizes = {"image_size": 16, "patch_size": 1, "window_size": 4, "depths": [2, 2], "num_heads": [2, 4]}
    settings = AutoConfig.for_model("swin", **sizes, embed_dim=2 * head_dim, initializer_range=0.2, num_labels=50)
    return _with_large_biases(seeded(AutoModelForImageClassification, settings))


def _with_large_biases(model):
    """Swin's start as zeros, which would hide a bias that was dropped."""
    for name, weight in model.named_parameters():
        if "relative" in name:
            weight.data.normal_(generator=torch.Generator().manual_seed(3))
    return model


@cache
def llama4(head_dim=8):
    """One layer has chunks of 5 tokens, and the other sees everything."""
    layers = {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 48}
    return seeded(AutoModelForCausalLM, config("llama4_text", **layers, head_dim=head_dim, num_key_value_heads=2))


@cache
def gemma3(head_dim=8):
    """An image is 4 tokens that see one another."""
    layers = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    heads = {"num_key_value_heads": 2, "head_dim": head_dim, "query_pre_attn_scalar": head_dim}
    tower = {"hidden_size": head_dim, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    parts = {
        "text_config": config("gemma3_text", **layers, **heads),
        "vision_config": tower | {"image_size": 8, "patch_size": 2, "vision_use_head": False},
    }
    settings = AutoConfig.for_model("gemma3", **parts, mm_tokens_per_image=4, image_token_index=IMAGE)
    model = seeded(AutoModelForImageTextToText, settings)
    projection = (
        model.model.multi_modal_projector.mm_input_projection_weight
    )  # zeros would make an image's tokens equal
    projection.data.normal_(std=0.5, generator=torch.Generator().manual_seed(3))
    return model


def tokens(*shape):
    return torch.randint(2, VOCAB - 2, shape, generator=torch.Generator().manual_seed(1))


def padded(side, lengths=(19, 4, 11)):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tokens(*mask.shape), "attention_mask": mask.flip(1) if side == "left" else mask}


def with_an_image():
    """A left-padded batch whose first prompt holds an image of 6 x 10 patches, in windows of unequal sizes."""
    inputs = padded("left", (24, 9))
    inputs["input_ids"][0, 3], inputs["input_ids"][0, 4:19] = VISION_START, IMAGE
    return inputs | {
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE).int(),
        "pixel_values": torch.randn(60, 24, generator=torch.Generator().manual_seed(2)),
        "image_grid_thw": torch.tensor([[1, 6, 10]]),
    }


def pixels(images, size):
    return torch.randn(images, 3, size, size, generator=torch.Generator().manual_seed(2))


def with_gemma_images(side, lengths=(19, 12)):
    """One image lies within the first window, and one beyond it."""
    inputs = padded(side, lengths)
    inputs["input_ids"][0, 1:5] = inputs["input_ids"][1, 8:12] = IMAGE
    return inputs | {"token_type_ids": (inputs["input_ids"] == IMAGE).long(), "pixel_values": pixels(2, 8)}


def using(implementation, model):
    register()
    for each in model.modules():  # in transformers 5.17, T5's setting does not reach its two stacks
        if each is model or type(each).__name__ == "T5Stack":
            each.set_attn_implementation(implementation)
            assert each.config._attn_implementation == implementation
    return model


@torch.no_grad()
def assert_like_eager(model, run, **tolerance):
    want = run(using("eager", model))
    torch.testing.assert_close(run(using("attnlib", model)), want, **TOLERANCE | tolerance)


def logits(**inputs):
    """Of every token that sees a key. Left padding sees none, and there eager attention averages hidden keys."""
    mask = inputs.get("attention_mask")
    rows = mask.cumsum(1) > 0 if mask is not None and mask.dim() == 2 else ...
    return lambda model: model(**inputs).logits[rows]


def generated(steps=9, **inputs):
    def run(model):
        options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
        result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        return result.sequences, result.logits

    return run


def batched(model, prompts, steps, **options):
    """The new tokens from continuous batching, with steps so small that they cut prompts."""
    page = "page_size" if "page_size" in signature(ContinuousBatchingConfig).parameters else "block_size"
    batching = ContinuousBatchingConfig(**{page: 4}, num_blocks=64, max_batch_tokens=16, **options)
    sampling = GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1, pad_token_id=0)
    inputs = [each.tolist() for each in prompts]
    results = model.generate_batch(inputs, sampling, continuous_batching_config=batching, progress_bar=False)
    return [each.generated_tokens for each in results.values()]


def watched(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
