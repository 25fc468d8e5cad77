"""Drawing tokens from known logits, and turning known tokens into text."""

import math

import pytest
import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from attnlib.reference_engine import SamplingParams, sampler
from attnlib.reference_engine.kernels import Kernels
from attnlib.reference_engine.text import Detokenizer
from tests.reference_engine.models import refused, sequence

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]
FILTERS = [
    ({}, PROBABILITIES),
    ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
    ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
    ({"top_k": 2}, [0, 4, 0, 3, 0]),
    ({"top_k": 99}, PROBABILITIES),
    ({"top_p": 0.8}, [0, 4, 0, 3, 1.5]),
    ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
    ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),  # top-p is of what top-k leaves
    ({"min_p": 0.2}, [1, 4, 0, 3, 1.5]),
    ({"min_p": 1}, [0, 1, 0, 0, 0]),
]


def frequencies(sequences, draws=3000):
    for i, each in enumerate(sequences):
        each.random.seed(i)
    logits = torch.tensor(PROBABILITIES).log().expand(draws * len(sequences), -1)
    sampler.sample(Kernels(), logits, sequences * draws, {}, tokens := torch.empty(len(logits), dtype=torch.int64))
    return [(column.bincount(minlength=5) / draws).tolist() for column in tokens.view(draws, -1).T]


def assert_follows(found, weights):
    assert found == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
    assert [share == 0 for share in found] == [weight == 0 for weight in weights]


def test_each_row_of_a_batch_follows_its_own_filters():
    for found, (_, weights) in zip(frequencies([sequence([0], **each) for each, _ in FILTERS]), FILTERS, strict=True):
        assert_follows(found, weights)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"presence_penalty": math.log(2)}, [0.1, 0.2, 0.05, 0.15, 0.15]),
        ({"frequency_penalty": math.log(2)}, [0.1, 0.1, 0.05, 0.15, 0.15]),
        ({"repetition_penalty": 2}, [0.01, 0.16, 0.05, 0.09, 0.15]),  # the only one that counts the prompt
    ],
)
def test_penalties(options, weights):
    written = sequence([0], **options)
    for token in (1, 3, 1):
        written.append(token)
    assert_follows(frequencies([written])[0], weights)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_k", 0.5),
        ("top_p", 0),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("seed", 2**70),
        ("stop", ""),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("logprobs", True),
        ("ignore_eos", "yes"),
        ("guided_regex", 3),
        ("guided_json", "{"),
        ("structured_outputs", object()),
    ],
)
def test_a_bad_or_unsupported_parameter_is_named(name, value):
    with refused(name):
        SamplingParams(**{name: value})


WORDS = ["▁the", "▁cat", "▁sat", ".", "<0xC3>", "<0xA9>", "<0xFF>", "<0xE2>", "<0x82>", "<0xAC>"]


def written(prompt, words, upto=None, **options):
    """The output of a sequence that is fed these words, by a tokenizer that decodes as Llama 2's does."""
    tokenizer = Tokenizer(BPE({word: i for i, word in enumerate(WORDS)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    writer = sequence([WORDS.index(word) for word in prompt.split()], max_tokens=len(words.split()), **options)
    writer.detokenizer = Detokenizer(tokenizer, writer.request.prompt_token_ids, True)
    for word in words.split()[:upto]:
        if not writer.output.finish_reason:
            writer.append(WORDS.index(word))
    return writer.output


@pytest.mark.parametrize(
    ("prompt", "words", "text"),
    [
        ("▁the", "▁cat ▁sat", " cat sat"),
        ("▁the", "▁cat <0xC3> <0xA9> .", " caté."),
        ("▁the", "▁cat <0xC3>", " cat�"),
        ("▁the ▁cat <0xC3>", "<0xA9> ▁sat", "� sat"),
        ("▁the", "<0xC3> <0xA9> <0xFF> ▁sat ▁the", "é� sat the"),
        ("▁the <0xC3> <0xA9> <0xC3> <0xA9> <0xC3> <0xA9> <0xC3> <0xA9> .", "▁cat", " cat"),
        ("<0xE2> <0x82> <0xAC> " * 3, "▁cat", " cat"),
    ],
)
def test_text_has_whole_characters_and_none_of_the_prompt(prompt, words, text):
    assert written(prompt, words).text == text


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "t s"}, " ca", "t s"),
        ({"stop": "t s", "include_stop_str_in_output": True}, " cat s", "t s"),
        ({"stop": ["at", "c"]}, " ", "c"),
        ({"stop": "the c"}, " cat sat. ", "the c"),  # not where it straddles the prompt
        ({"stop": "cat", "min_tokens": 1}, " cat sat. the ", "cat"),
        ({"stop": "dog"}, " cat sat. the cat", None),
    ],
)
def test_stop_strings(options, text, reason):
    output = written("▁the", "▁cat ▁sat . ▁the ▁cat", **options)
    assert (output.text, output.stop_reason, output.finish_reason) == (text, reason, "stop" if reason else "length")


def test_text_that_may_begin_a_stop_string_is_held_back():
    texts = [written("▁the", "▁cat ▁sat . ▁the", stop="sat.", upto=n).text for n in (1, 2, 3)]
    assert texts == [" ", " cat ", " cat "]
