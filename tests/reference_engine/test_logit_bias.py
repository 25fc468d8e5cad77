"""`logit_bias`, and numbers too large for a float."""

import math
from dataclasses import fields
from fractions import Fraction

import pytest

from attnlib.reference_engine import SamplingParams
from tests.reference_engine import models
from tests.reference_engine.models import refused, sequence
from tests.reference_engine.test_sampling import PROBABILITIES, assert_follows, frequencies

ROWS = [
    ({"logit_bias": {0: math.log(4), "1": -100}}, [0.4, 0, 0.05, 0.3, 0.15]),
    ({"logit_bias": {}}, PROBABILITIES),
    ({"logit_bias": {2: 100}, "temperature": 0}, [0, 0, 1, 0, 0]),
    ({"logit_bias": {2: math.log(10)}, "top_k": 2}, [0, 4, 5, 0, 0]),
    # The penalty halves the biased logit of the prompt's token, log 4.
    ({"logit_bias": {0: math.log(40)}, "repetition_penalty": 2}, [2, 0.4, 0.05, 0.3, 0.15]),
]


def test_each_row_has_its_own_bias_before_penalties_and_filters():
    for found, (_, weights) in zip(frequencies([sequence([0], **each) for each, _ in ROWS]), ROWS, strict=True):
        assert_follows(found, weights)


def test_the_engine_follows_transformers_and_reports_the_models_own_logprobs(llm, chat_model):
    [prompt], judge = models.prompts(5), models.judge(chat_model)
    [plain] = llm.generate(prompt, models.greedy(logprobs=-1))
    bias = {plain.outputs[0].token_ids[0]: -100.0, 7: 3.0}
    [biased] = llm.generate(prompt, models.greedy(logit_bias=bias, logprobs=-1))
    theirs = [[[token], value] for token, value in bias.items()]
    assert biased.outputs[0].token_ids == models.greedy_tokens(judge, plain.prompt_token_ids, 8, sequence_bias=theirs)
    assert biased.outputs[0].logprobs[0][7].logprob == pytest.approx(plain.outputs[0].logprobs[0][7].logprob, abs=1e-4)


def test_a_bias_overrules_neither_min_tokens_nor_a_grammar(llm):
    options = {"logit_bias": {7: 100}, "stop_token_ids": [7]}
    late, guided = llm.generate(
        ["a", "a"], [models.greedy(min_tokens=3, **options), models.greedy(guided_choice=["yes"], **options)]
    )
    assert late.outputs[0].token_ids.index(7) == 3
    assert guided.outputs[0].text == "yes"


@pytest.mark.parametrize(
    "bias",
    [
        [1],
        {"the": 1},
        {1.5: 1},
        {True: 1},
        {"-1": 1},
        {"9" * 5000: 1},
        {models.VOCAB: 1},
        {1: 101},
        {1: math.nan},
        {1: "2"},
        {1: 1, "01": 2},
    ],
)
def test_a_bad_bias_is_named(llm, bias):
    with refused("logit_bias"):
        llm.generate("a", SamplingParams(logit_bias=bias))


@pytest.mark.parametrize("huge", [10**400, -(10**5000), Fraction(10**400, 3)], ids=["large", "unprintable", "fraction"])
def test_a_huge_number_is_refused_by_name_wherever_it_is_given(huge):
    for name in (each.name for each in fields(SamplingParams)):
        for value in (huge, [huge], {huge: huge}, {1: huge}):
            if not (name == "guided_json" and isinstance(value, dict)):
                with refused(name):
                    SamplingParams(**{name: value})
