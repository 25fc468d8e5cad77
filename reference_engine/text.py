"""From generated tokens to text, one token at a time and in whole characters."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT = 8


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._held: list[int] = []
        # The prompt's end decides whether the first word gets a space. DecodeStream would repeat a context that
        # stops inside a character, so such a prompt gives none.
        context = prompt[-_CONTEXT:]
        if self._decode(context).endswith("\N{REPLACEMENT CHARACTER}"):
            context = []
        self._stream = DecodeStream(context, skip_special_tokens)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers' only type; a stray byte token has changed how earlier bytes decode
            self._stream = DecodeStream([], self._skip)
            return self.flush()
        if text is not None:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        """The tokens that never made a whole character."""
        held, self._held = self._held, []
        return self._decode(held)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._skip))
