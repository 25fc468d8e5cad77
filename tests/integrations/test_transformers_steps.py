"""What is done once for a step or for a model, and what is kept between them without going stale."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import attnlib
from attnlib.integrations.transformers import masks, plans, readings, steps
from attnlib.integrations.transformers.attention import attend
from tests.integrations import models
from tests.integrations.models import assert_like_eager, decoder, generated, padded, tokens, using, watched
from tests.reference_engine.models import config


@pytest.fixture(autouse=True)
def _nothing_kept():
    steps._calls.cache_clear()
    plans._plans.cache_clear()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(19,), (19, 19), (19, 4, 11)])
def test_keys_are_read_where_the_cache_has_them(cache, lengths):
    """With one token stride, too: Triton would compile a kernel for each."""
    model = using("attnlib", decoder("gemma2"))
    with watched(steps, "run") as given, watched(attnlib.Attention, "run") as run:
        generated(4, **padded("left", lengths), cache_implementation=cache)(model)
    assert run.call_count == given.call_count == 4 * 2
    for layer, kernel in zip(given.call_args_list[2:], run.call_args_list[2:], strict=True):
        for before, after in zip(layer.args[:3], (kernel.args[1], kernel.kwargs["k"], kernel.kwargs["v"]), strict=True):
            assert before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
        assert kernel.kwargs["k"].stride(0) == kernel.kwargs["v"].stride(0) == model.config.head_dim


def test_a_step_plans_once_and_later_steps_build_nothing():
    model = using("attnlib", models.seeded(AutoModelForCausalLM, config("llama", num_hidden_layers=5)))
    with watched(attnlib.Backend, "build") as build, watched(attnlib.Attention, "plan") as plan:
        generated(12, **padded("left"))(model)
    assert (plan.call_count, build.call_count) == (12, plans._MOST_PLANS)


def test_a_repeated_image_is_not_planned_again():
    model = using("attnlib", models.seeded(AutoModel, config("vit", image_size=8, patch_size=2)))
    with watched(attnlib.Attention, "plan") as plan, watched(attnlib, "select") as select:
        for _ in range(3):
            model(torch.zeros(2, 3, 8, 8))
    assert plan.call_count == select.call_count == 1


def test_more_masks_than_plans_may_take_turns():
    x = torch.randn(1, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    for n in [*range(2, 4 + plans._MOST_PLANS)] * 2:
        want = torch.nn.functional.scaled_dot_product_attention(x, x[:, :, :n], x[:, :, :n]).transpose(1, 2)
        torch.testing.assert_close(attend(torch.nn.Module(), x, x[:, :, :n], x[:, :, :n], None)[0], want)


def test_limits_grow_with_the_batch():
    q, v = torch.zeros(300, 1, 1, 8), torch.arange(300.0).view(300, 1, 1, 1).expand(-1, -1, 2, 8)
    for batch in (2, 300):
        assert attend(torch.nn.Module(), q[:batch], v[:batch], v[:batch], None)[0].equal(v[:batch, :, :1])


def test_threads_share_no_attention():
    model, together = using("attnlib", decoder("llama")), Barrier(2)

    @torch.no_grad()
    def forward(_):
        together.wait()
        model(tokens(1, 6))

    with watched(attnlib.Attention, "run") as run, ThreadPoolExecutor(2) as pool:
        list(pool.map(forward, range(2)))
    assert len({call.args[0] for call in run.call_args_list}) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_are_read_once_in_a_pass_and_again_in_the_next(mode):
    model, ids = decoder("llama"), tokens(1, 8)
    with mode():
        mask, starts = torch.full((1, 1, 8, 8), -torch.inf).triu(1), torch.tensor([0, 3, 8])
        for cut in (3, 5):
            mask.numpy()[..., cut:, :cut], starts.numpy()[1] = -torch.inf, cut  # which changes no version
            with watched(masks, "from_tensor") as read_mask:
                assert_like_eager(model, lambda model: model(ids, attention_mask=mask).logits)
            with watched(readings, "_listed") as read_starts:
                got = model(ids, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits[:, cut:]
            torch.testing.assert_close(got, model(ids[:, cut:]).logits, **models.TOLERANCE)
            assert read_mask.call_count == read_starts.call_count == 1


def test_a_plan_made_in_inference_mode_serves_outside_it():
    model, inputs = using("attnlib", decoder("llama")), padded("right")
    with torch.inference_mode():
        want = model(**inputs).logits
    assert model(**inputs).logits.equal(want)
