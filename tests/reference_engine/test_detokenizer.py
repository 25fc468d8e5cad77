"""Turning known tokens into text."""

import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from attnlib.reference_engine.text.vocabulary import Vocabulary
from tests.reference_engine.models import sequence

WORDS = ["▁the", "▁cat", "▁sat", ".", "<0xC3>", "<0xA9>", "<0xFF>", "<0xE2>", "<0x82>", "<0xAC>"]


def written(prompt, words, upto=None, **options):
    """The output of a sequence that is fed these words, by a tokenizer that decodes as Llama 2's does."""
    tokenizer = Tokenizer(BPE({word: i for i, word in enumerate(WORDS)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    writer = sequence([WORDS.index(word) for word in prompt.split()], max_tokens=len(words.split()), **options)
    writer.decode_with(Vocabulary(tokenizer), reply=False)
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
        ("▁the", "<0xC3> <0xA9> <0xFF> ▁sat ▁the", "��� sat the"),  # as the tokenizer decodes such a run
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
