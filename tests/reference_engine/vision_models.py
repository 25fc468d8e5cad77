"""Tiny random checkpoints with a vision tower, and transformers' processors and `generate` as their judge."""

import base64
import io
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

from tests.reference_engine import models

FAMILIES = "qwen2_5_vl", "qwen3_vl", "gemma3"
BEGIN, IMAGE, END = 297, 298, 299
PLACES = dict.fromkeys(FAMILIES, "<begin><image><end>") | {"gemma3": "<begin>"}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '\n' }}{% endfor %}a:"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 24, "patch_size": 2, "initializer_range": 0.3}


def config(family, text=(), tower=()):
    if family == "gemma3":
        text = models.config("gemma3_text", **dict(text)).to_dict()
        tower = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 12} | dict(tower)
        ids = {"boi_token_index": BEGIN, "image_token_index": IMAGE, "eoi_token_index": END}
        ids["tie_word_embeddings"] = False  # or a random model would only repeat its last token
        # An image has more tokens than a window.
        return AutoConfig.for_model(family, text_config=text, vision_config=tower, mm_tokens_per_image=9, **ids)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = models.SIZES | {"hidden_size": 64, "num_key_value_heads": 2, "rope_parameters": rope} | dict(text)
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]} | dict(tower)
    if family == "qwen3_vl":
        text, tower = (
            text | {"head_dim": 16, "num_hidden_layers": 3},
            tower | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        )
    else:
        tower |= {"window_size": 8, "fullatt_block_indexes": [1]}
    ids = {"vision_start_token_id": BEGIN, "image_token_id": IMAGE, "vision_end_token_id": END}
    return AutoConfig.for_model(family, text_config=text, vision_config=tower, **ids)


def save(folder, family, **parts):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config(family, **parts))
        for each in model.parameters():
            if each.dim() == 1 or not each.any():  # these start out as no-ops, or as zeros
                each.data += (0.1 if each.dim() == 1 else 1) * torch.randn_like(each)
        model.save_pretrained(folder)
    newlines = ["ĊĊ", "ĊĊĊ"]  # Gemma's processor adds some, which merge with the template's
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *newlines, *(f"word{i}" for i in range(BEGIN - 258))]
    tokenizer = Tokenizer(BPE({word: i for i, word in enumerate(words)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<begin>", "<image>", "<end>"])
    names = {"boi_token": "<begin>", "image_token": "<image>", "eoi_token": "<end>"}
    template = _TEMPLATE.replace("PLACE", PLACES[family])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, extra_special_tokens=names
    ).save_pretrained(folder)
    if family == "gemma3":
        transformers.Gemma3ImageProcessorPil(size={"height": 12, "width": 12}).save_pretrained(folder)
    else:
        transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=1024).save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return url_of(file.getvalue())


def url_of(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def question(*parts):
    """A conversation. A part is text, a `data:` URL or an image."""

    def part(given):
        if isinstance(given, str) and not given.startswith(("data:", "http:", "file:")):
            return {"type": "text", "text": given}
        return {"type": "image_url", "image_url": {"url": given if isinstance(given, str) else url(given)}}

    return [{"role": "user", "content": [*map(part, parts)]}]


@cache
def judge(folder, dtype=torch.float32):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def processed(folder, text, images, **options):
    family, tokenizer = judge(folder).config.model_type, AutoTokenizer.from_pretrained(folder)
    if family == "gemma3":
        reader = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Gemma3Processor(reader, tokenizer, image_seq_length=9)
    else:
        kind = transformers.Qwen3VLProcessor if family == "qwen3_vl" else transformers.Qwen2_5_VLProcessor
        with patch.object(kind, "check_argument_for_proper_class"):  # it wants one for videos, which needs torchvision
            processor = kind(transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, None)
    return processor(text=[text], images=images or None, return_tensors="pt", **options)


def expected(folder, text, images, max_tokens, **options):
    """The prompt's tokens, the greedy output, and its log-probabilities."""
    inputs = processed(folder, text, images, **options)
    settings = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    found, prompt = judge(folder).generate(**inputs, max_new_tokens=max_tokens, **settings), inputs["input_ids"][0]
    scores = torch.cat(found.logits).log_softmax(dim=1).amax(dim=1)
    return prompt.tolist(), found.sequences[0, len(prompt) :].tolist(), scores
