"""Models whose masks need more than one causal sequence for each row: T5, Swin, Llama 4, and Gemma-3 with images."""

import pytest
import torch
import transformers

import attnlib
from attnlib.integrations.transformers import masks, steps
from tests.forcing import lengths_alone
from tests.integrations import models
from tests.integrations.models import assert_like_eager, generated, padded, tokens, using, watched, with_gemma_images

paddings = pytest.mark.parametrize(("side", "lengths"), [("left", (19, 19)), ("left", (19, 12)), ("right", (19, 12))])
either_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])
WITH_INPUTS = {"llama4": (models.llama4, padded), "gemma3": (models.gemma3, with_gemma_images)}
either_decoder = pytest.mark.parametrize("family", WITH_INPUTS)


def real_logits(inputs):
    return lambda model: model(**inputs).logits[inputs["attention_mask"].bool()]


@paddings
def test_t5(side, lengths):
    targets = {f"decoder_{name}": x for name, x in padded("right", (4, 7)).items()}
    assert_like_eager(models.t5(), lambda model: model(**padded(side, lengths), **targets).logits)


@paddings
@either_cache
def test_t5_generates(side, lengths, cache):
    assert_like_eager(models.t5(), generated(5, **padded(side, lengths), cache_implementation=cache))


def test_swin_and_its_masks_are_not_read_back():
    with watched(masks, "from_tensor") as read, watched(attnlib.Attention, "run") as run:
        assert_like_eager(models.swin(), lambda model: model(models.pixels(2, 16)).logits)
    assert (read.call_count, run.call_count) == (0, 4)


@either_decoder
@paddings
def test_forward(family, side, lengths):
    model, inputs = WITH_INPUTS[family]
    assert_like_eager(model(), real_logits(inputs(side, lengths)))


@either_decoder
@either_cache
@pytest.mark.parametrize(("side", "lengths"), [("left", (19, 19)), ("left", (19, 12)), ("right", (19, 17))])
def test_generate(family, side, lengths, cache):
    if (family, cache) == ("llama4", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release cannot make Llama 4's masks for a static cache, for eager attention either")
    model, inputs = WITH_INPUTS[family]
    assert_like_eager(model(), generated(4, **inputs(side, lengths), cache_implementation=cache))


@either_decoder
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_backend_without_key_ranges_runs_them_too(family, side):
    model, inputs = WITH_INPUTS[family]
    with lengths_alone():
        assert_like_eager(model(), real_logits(inputs(side, (19, 12))))
        assert_like_eager(model(), generated(3, **inputs(side, (19, 17))))


@pytest.mark.parametrize(
    ("model", "run", "fields"),
    [
        (models.t5, generated(3, **padded("right")), {"key_ranges", "bias"}),
        (models.swin, lambda model: model(models.pixels(2, 16)), {"bias"}),
        (models.llama4, generated(3, **padded("left")), set()),  # each chunk is a sequence
        (models.llama4, generated(3, **padded("right", (19, 17))), {"key_ranges", "bias"}),
        (models.gemma3, generated(3, **with_gemma_images("left")), {"key_ranges"}),
        (models.gemma3, lambda model: model(tokens(2, 19)), set()),
    ],
)
@torch.no_grad()
def test_keys_are_not_copied_and_plain_masks_stay_plain(model, run, fields):
    with watched(steps, "run") as given, watched(attnlib.Attention, "run") as kernels:
        run(using("attnlib", model()))
    for layer, kernel in zip(given.call_args_list, kernels.call_args_list, strict=True):
        for before, after in zip(layer.args[1:3], (kernel.kwargs["k"], kernel.kwargs["v"]), strict=True):
            assert before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
    specs = [kernel.args[0].spec for kernel in kernels.call_args_list]
    assert {name for name in ("key_ranges", "bias") for spec in specs if getattr(spec, name)} == fields
