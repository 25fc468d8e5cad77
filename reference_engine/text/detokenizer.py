"""From generated tokens to text, one token at a time and in whole characters."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXTS = range(8, 12)  # in tokens; a character has at most four bytes, so one of these starts on its first


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._pending: list[int] = []
        self._stream = self._stream_after(prompt)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises this if a stray byte token changes how earlier bytes decode
            self._stream = self._stream_after(self._pending)
            return self.flush()
        if text is not None:
            self._pending.clear()
        return text or ""

    def flush(self) -> str:
        """The text of the pending tokens, which form no whole character."""
        pending, self._pending = self._pending, []
        return self._decode(pending)

    def _stream_after(self, tokens: list[int]) -> DecodeStream:
        """A stream that starts with the end of `tokens`, which decides whether the next word gets a space.

        DecodeStream would emit again a context that ends inside a character, so then it gets no context.
        """
        contexts = (tokens[-size:] for size in _CONTEXTS)
        whole = (each for each in contexts if not self._decode(each).endswith("\N{REPLACEMENT CHARACTER}"))
        return DecodeStream(next(whole, []), self._skip)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._skip))
