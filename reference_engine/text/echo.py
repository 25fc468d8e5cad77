"""Where a prompt's tokens lie in its text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from attnlib.reference_engine.text.detokenizer import Detokenizer
from attnlib.reference_engine.text.vocabulary import Vocabulary


class Place(NamedTuple):
    offset: int
    spaces: int = 0
    """How many of the token's leading spaces the text lacks, such as the one that SentencePiece puts before it."""


def place_prompt(tokenizer: Any, vocabulary: Vocabulary, text: str, tokens: list[int]) -> list[Place]:
    """`text` was either encoded to `tokens` by transformers' `tokenizer`, or decoded from them."""
    decoded = Detokenizer(vocabulary, None, skip_special_tokens=False)
    for token in tokens:
        decoded.add(token)
    decoded.flush()
    if decoded.text != text:
        return list(_encoded_places(tokenizer, vocabulary, text))
    places = [Place(start) for start, _ in decoded.spans]
    first = next((i for i, token in enumerate(tokens) if vocabulary.piece(token)), 0)
    spaces = len(vocabulary.text(tokens[first])) - len(vocabulary.text(tokens[first], first=True))
    places[first] = Place(0, spaces)
    return places


def _encoded_places(tokenizer: Any, vocabulary: Vocabulary, text: str) -> Iterator[Place]:
    """Follow the tokens through the text, and take the tokenizer's own offsets where it has normalised something.

    Those alone would not do: some tokenizers trim the spaces from them.
    """
    encoded = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False)
    offset = cursor = 0
    for token, (start, end), added in zip(
        encoded["input_ids"], encoded["offset_mapping"], encoded["special_tokens_mask"], strict=True
    ):
        own = vocabulary.text(token)
        if added and start == end:  # such as the start token
            yield Place(offset := cursor)
            continue
        whole = "\N{REPLACEMENT CHARACTER}" not in own
        lead = int(own.startswith(" "))
        candidates = [(cursor, 0), (cursor, lead), *((max(at, cursor), 0) for at in (start, start - lead))]
        found = next(((at, spaces) for at, spaces in candidates if whole and text.startswith(own[spaces:], at)), None)
        if found:
            offset, spaces = found
            cursor = offset + len(own) - spaces
            yield Place(offset, spaces)
        else:
            offset, cursor = max(offset, min(start, cursor)), max(end, cursor)
            yield Place(offset, 0 if text[offset : offset + 1].isspace() else lead)
