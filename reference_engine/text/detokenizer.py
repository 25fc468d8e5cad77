"""From generated tokens to text, one token at a time and in whole characters."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXTS = range(8, 12)  # in tokens; a character has at most four bytes, so one of these starts on its first


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._held: list[int] = []
        self._stream = self._stream_after(prompt)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers' only type; a stray byte token has changed how earlier bytes decode
            self._stream = self._stream_after(self._held)
            return self.flush()
        if text is not None:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        """The tokens that never made a whole character."""
        held, self._held = self._held, []
        return self._decode(held)

    def _stream_after(self, tokens: list[int]) -> DecodeStream:
        """What came before decides whether the next word gets a space.

        DecodeStream would repeat a context that stops inside a character, so such tokens give none.
        """
        contexts = (tokens[-size:] for size in _CONTEXTS)
        whole = (each for each in contexts if not self._decode(each).endswith("\N{REPLACEMENT CHARACTER}"))
        return DecodeStream(next(whole, []), self._skip)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._skip))
