"""`generate_batch` gives each request the tokens that eager attention gives it alone."""

import pytest

import attnlib
from tests.integrations import models
from tests.integrations.models import decoder, generated, using, watched


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral", "gpt_oss", "phimoe"])
def test_generate_batch(family):
    prompts = [models.tokens(4, 23)[i, :n] for i, n in enumerate((23, 2, 11, 7))]
    model = using("eager", decoder(family))
    want = [generated(5, input_ids=each[None])(model)[0][0, len(each) :].tolist() for each in prompts]
    with watched(attnlib.Attention, "plan") as plan:
        assert models.batched(using("attnlib", model), prompts, 5) == want
    assert model.config._attn_implementation == "attnlib"
    steps = [call.args[1].query_lens for call in plan.call_args_list]
    assert any(1 in lens and max(lens) > 1 for lens in steps)  # prompts were cut, and ran beside decodes


def test_other_implementations_are_batched_as_before():
    model, prompts = decoder("llama"), list(models.tokens(2, 5))
    with watched(attnlib.Attention, "run") as run:
        want = models.batched(using("eager", model), prompts, 2)
    assert not run.called
    assert models.batched(using("attnlib", model), prompts, 2) == want
