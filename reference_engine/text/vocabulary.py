"""What each token adds to a text. Decoding a token alone would lose a leading space, or its part of a character."""

import json
import re
from typing import Any, NamedTuple

from tokenizers import Tokenizer

_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(byte for byte in range(256) if byte not in _VISIBLE)
}


class Piece(NamedTuple):
    text: str
    """With U+FFFD for bytes that form no whole character."""
    data: bytes
    fallback: bool = False
    """Whether it is one of SentencePiece's tokens for a single byte, such as `<0x0A>`."""


class Vocabulary:
    """Asks the tokenizer about each token on its first use. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special = frozenset(i for i, added in tokenizer.get_added_tokens_decoder().items() if added.special)
        self._steps = _steps(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else set()
        plain = (i for i in range(tokenizer.get_vocab_size()) if i not in self.special and not self._raw(i))
        self._anchor = next((i for i in plain if self._decode(i).isalnum()), 0)
        self._pieces: dict[int, Piece | None] = {}

    def piece(self, token: int) -> Piece | None:
        """A token in the middle of a text. `None` is an id that the model has and the tokenizer lacks."""
        if token not in self._pieces:
            self._pieces[token] = self._read(token, self._anchor)
        return self._pieces[token]

    def after(self, previous: int | None, token: int) -> Piece | None:
        """A token behind another, or at the start of a text, where SentencePiece drops the space before a word."""
        if previous is None:
            return self._read(token)
        # That decoder marks the ends of words, so the token before decides whether a space comes between.
        return self._read(token, previous) if "BPEDecoder" in self._steps else self.piece(token)

    def last_read(self, tokens: list[int], skip_special_tokens: bool) -> int | None:
        """The last of the tokens that decoding does not pass over."""
        skipped = self.special if skip_special_tokens else ()
        return next((each for each in reversed(tokens) if each not in skipped and self.piece(each)), None)

    def text(self, token: int, *, first: bool = False) -> str:
        piece = self.after(None, token) if first else self.piece(token)
        return piece.text if piece else ""

    def _read(self, token: int, *before: int) -> Piece | None:
        if self._tokenizer.id_to_token(token) is None:
            return None
        text, raw = self._decode(*before, token)[len(self._decode(*before)) :], self._raw(token)
        data = raw if raw and "\N{REPLACEMENT CHARACTER}" in text else text.encode()
        return Piece(text, data, fallback=bool(raw) and "ByteFallback" in self._steps)

    def _raw(self, token: int) -> bytes | None:
        """The bytes that a token spells, if it is of a kind that may hold part of a character."""
        name = self._tokenizer.id_to_token(token) or ""
        if "ByteFallback" in self._steps and (found := _FALLBACK.fullmatch(name)):
            return bytes.fromhex(found[1])
        if "ByteLevel" in self._steps and not name.isascii() and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
        return None

    def _decode(self, *tokens: int) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


def _steps(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_steps, decoder.get("decoders", ())))
