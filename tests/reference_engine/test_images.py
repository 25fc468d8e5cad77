"""Prompts with images give transformers' tokens, and a bad image fails its own request."""

import itertools
import json
import shutil
import struct
import zlib
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

import attnlib
from attnlib.reference_engine.text import images
from tests.reference_engine import models, vision_models
from tests.reference_engine.models import refused
from tests.reference_engine.vision_models import FAMILIES, IMAGE, PLACES, picture, question, url, url_of

WIDE, OTHER, TALL = picture(20, 12), picture(20, 12, seed=1), picture(8, 13)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family: vision_models.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def qwen(folder):
    return load(folder("qwen2_5_vl"), max_model_len=60, limit_mm_per_prompt={"image": 2})


def load(folder, **options):
    return models.load(folder, skip_tokenizer_init=False, **options)


def prompt(family, text, *pictures):
    return {"prompt": text.replace("@", PLACES[family]), "multi_modal_data": {"image": list(pictures)}}


def assert_equals_transformers(folder, prompts, results, **options):
    for given, result in zip(prompts, results, strict=True):
        [output], pictures = result.outputs, given["multi_modal_data"]["image"]
        *tokens, scores = vision_models.expected(folder, given["prompt"], pictures, len(output.token_ids), **options)
        assert [result.prompt_token_ids, output.token_ids] == tokens
        found = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        torch.testing.assert_close(torch.tensor(found), scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers_through_chunking_preemption_and_prefix_hits(folder, family):
    llm = load(folder(family), page_size=4, num_pages=13, max_num_batched_tokens=11)
    cases = [("hi",), ("a\n@b", WIDE), ("a\n@b", OTHER), ("@", TALL), ("abc@d@e", TALL, WIDE)]
    prompts = [prompt(family, *each) for each in cases]
    scheduler, schedule, steps = llm.engine.scheduler, llm.engine.scheduler.schedule, itertools.count(1)

    def preempting():
        """Often at first, so that it also strikes within a prompt."""
        if (step := next(steps)) % 4 == 0 and step < 40 and scheduler.running:
            scheduler.preempt()
        return schedule()

    scheduler.schedule = preempting
    results = llm.generate(prompts, models.greedy(10, logprobs=0))
    assert scheduler.preemptions > 5
    assert_equals_transformers(folder(family), prompts, results)
    assert results[1].outputs[0].token_ids != results[2].outputs[0].token_ids
    llm.engine.overlap = True
    assert models.tokens_of(llm.generate(prompts, models.greedy(10))) == models.tokens_of(results)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prefix_cache_tells_images_apart_and_splits_only_causal_ones(folder, family):
    llm = load(folder(family), page_size=2)
    flipped = Image.frombytes("RGB", (12, 20), WIDE.tobytes())  # the same bytes, and as many tokens
    prompts = [prompt(family, "abcde@fg", each) for each in (WIDE, WIDE, OTHER, flipped)]
    results = [llm.generate(each, models.greedy(3, logprobs=0))[0] for each in prompts]
    assert_equals_transformers(folder(family), prompts, results)
    tokens = results[0].prompt_token_ids
    start, end = tokens.index(IMAGE), tokens.index(IMAGE) + tokens.count(IMAGE)
    assert [each.num_cached_tokens for each in results] == [0, (len(tokens) - 1) // 2 * 2] + [start // 2 * 2] * 2
    # Its last token must run again, and that is the image's.
    [cut] = llm.generate({"prompt_token_ids": tokens[:end], "multi_modal_data": {"image": WIDE}}, models.greedy(1))
    assert cut.num_cached_tokens == (start if family == "gemma3" else end - 1) // 2 * 2


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_chat_takes_images_and_drafts_follow_them(folder, family):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
    llm = load(folder(family), speculative_config=drafts)
    turns = [*question(WIDE), {"role": "assistant", "content": "b"}, *question("c")]
    turns[-1]["content"].append({"type": "image_pil", "image_pil": TALL})
    results = llm.chat(turns, models.greedy(24, logprobs=0))
    assert_equals_transformers(folder(family), [prompt(family, "u:@\na:b\nu:c@\na:", WIDE, TALL)], results)
    assert llm.engine.drafter.drafted


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_on_a_gpu_with_graphs(folder, family):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "num_pages": None}
    llm, prompts = load(folder(family), device="cuda", dtype="float32", **sizes), [prompt(family, "a@b", TALL)]
    assert llm.engine.runner.graphs
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions would round to TF32
        assert_equals_transformers(folder(family), prompts, llm.generate(prompts, models.greedy(4, logprobs=0)))


def test_the_tower_is_selected_for_apart_and_attends_once_in_each_layer(tmp_path):
    torch_backend, calls = attnlib.get_backend("torch"), []

    def prefill(q, k, v, query_lens, kv_lens, **options):
        calls.append(list(query_lens))
        return torch_backend.prefill(q, k, v, query_lens, kv_lens, **options)

    vision_models.save(tmp_path, "qwen2_5_vl", tower={"hidden_size": 160})
    assert [(each.spec.head_dim, each.spec.causal) for each in load(tmp_path).explanations] == [(16, True), (80, False)]
    counted = attnlib.wrap("counted", prefill=prefill, decode=torch_backend.decode, device="cpu")
    load(tmp_path, backend=counted, max_num_batched_tokens=4).chat(question(WIDE), models.greedy(1))
    assert calls == [[16, 16, 8, 8, 8, 4], [60]]


def test_memory_for_a_tower_grows_only_where_its_images_do(folder, qwen):
    growing, fixed = (llm.engine.runner.encoder.tower for llm in (qwen, load(folder("gemma3"))))
    assert growing.peak_bytes(200) == 2 * growing.peak_bytes(100) > 0
    assert fixed.peak_bytes(200) == fixed.peak_bytes(100) > 0


def test_text_needs_no_processor_and_runs_where_images_cannot(folder, tmp_path, caplog):
    shutil.copytree(folder("gemma3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").unlink()
    plain = attnlib.wrap("plain", decode=attnlib.get_backend("torch").decode, device="cpu", sliding_window=True)
    for options, cause in [
        ({}, "cannot load the image processor"),
        ({"backend": plain}, "takes no images: plain cannot run"),
        ({"language_model_only": True}, "takes no images: .* turned them off"),
    ]:
        llm, prompts = load(tmp_path, **options), [prompt("gemma3", "hello")]
        assert_equals_transformers(folder("gemma3"), prompts, llm.generate(prompts, models.greedy(3, logprobs=0)))
        assert bool(llm.engine.runner.encoder) == (not options)
        with refused(cause):
            llm.chat(question(WIDE))
    assert "will take no images" in caplog.text


def test_the_processors_template_and_range_of_pixels_apply(folder, tmp_path):
    shutil.copytree(folder("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    template = tmp_path / "chat_template.jinja"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    results = load(tmp_path, mm_processor_kwargs={"max_pixels": 100}).chat(question(WIDE), models.greedy(2, logprobs=0))
    size = {"shortest_edge": 16, "longest_edge": 100}
    assert_equals_transformers(folder("qwen3_vl"), [prompt("qwen3_vl", "u:@\na:", WIDE)], results, size=size)
    assert results[0].prompt_token_ids.count(IMAGE) == 3


def test_each_form_of_an_image_gives_the_same_output(qwen):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    forms = WIDE, np.asarray(WIDE), WIDE.convert("RGBA"), url(WIDE, "BMP"), url(WIDE.rotate(180), exif=exif)
    results = qwen.generate([prompt("qwen2_5_vl", "@", each) for each in forms], models.greedy())
    assert models.tokens_of(results) == models.tokens_of(results[:1]) * 5


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (30, 1), (3, 30)])
def test_a_side_is_never_taken_for_the_channels(folder, qwen, size):
    prompts = [prompt("qwen2_5_vl", "@", picture(*size))]
    assert_equals_transformers(folder("qwen2_5_vl"), prompts, qwen.generate(prompts, models.greedy(1, logprobs=0)))


def header_only(width, height):
    """A PNG file that states a size, and has no pixels."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    parts = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return url_of(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


BAD = {
    "address": (["http://127.0.0.1:9/a.png"], "image 0: .* fetches nothing"),
    "path": (["file:///a.png"], "fetches nothing"),
    "base64": (["data:image/png;base64,é"], "not base64"),
    "no image": ([WIDE, url_of(b"text")], "image 1: it is damaged, or is not one of PNG"),
    "format": ([url(WIDE, "TIFF")], "is not one of PNG"),
    "cut": ([url(WIDE)[:422]], "it is damaged"),
    "bytes": ([url_of(bytes(images.MAX_BYTES + 1))], "limit of 10485760 bytes"),
    "pixels": ([header_only(6000, 6000)], "6000 x 6000 pixels"),
    "bomb": ([header_only(10**5, 10**5)], "more pixels than the limit"),
    "ratio": ([picture(500, 2)], "aspect ratio"),
    "context": ([picture(32, 32)], "its 64 tokens, after 3, exceed max_model_len=60"),
    "count": ([TALL] * 3, "3 images, and limit_mm_per_prompt allows 2"),
    "stray token": ([TALL, "<image>"], "1 images, but the prompt has places for 2"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_is_refused_with_its_cause(qwen, case):
    parts, cause = BAD[case]
    with refused(f"request 1: .*{cause}"):
        qwen.chat([question("a"), question(*parts)])
    assert not qwen.engine.busy


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompt": "a", "multi_modal_data": {"image": WIDE}}, "places for 0"),
        ({"prompt": "a", "multi_modal_data": {"video": WIDE}}, "multi_modal_data must be"),
        ({"prompt": "<image>", "multi_modal_data": {"image": np.zeros((4, 4, 3))}}, "an image must be"),
        ({"prompt": "<image>", "multi_modal_data": {"image": Image.new("RGB", (0, 4))}}, "0 x 4 pixels"),
        ({"prompt_token_ids": [IMAGE] * 2, "multi_modal_data": {"image": WIDE}}, "takes 15 tokens, but .* has 2"),
    ],
)
def test_bad_multi_modal_data_is_refused(qwen, given, cause):
    with refused(cause):
        qwen.generate(given)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_vl", {"limit_mm_per_prompt": {"video": 1}}, "only images are read"),
        ("qwen3_vl", {"limit_mm_per_prompt": {"image": -1}}, "image must be at least 0"),
        ("qwen3_vl", {"mm_processor_kwargs": {"fps": 2}}, "any key but min_pixels and max_pixels"),
        ("gemma3", {"mm_processor_kwargs": {"max_pixels": 99}}, "only for Qwen's images"),
    ],
)
def test_bad_settings_are_named(folder, family, options, cause):
    with refused(cause):
        load(folder(family), **options)


def test_a_quantised_qwen_is_refused_at_load(tmp_path):
    config = vision_models.config("qwen3_vl")
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(tmp_path)
    with refused("takes no quantised weights"):
        models.load(tmp_path)
