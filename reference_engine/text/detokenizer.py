"""From tokens to text, one token at a time. The result is what the tokenizer decodes from them all."""

import codecs

from attnlib.reference_engine.outputs import Span
from attnlib.reference_engine.text.vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, previous: int | None, skip_special_tokens: bool) -> None:
        """The text continues from the token `previous`. Without one, its first word may lose the space before it."""
        self.vocabulary, self._skip = vocabulary, skip_special_tokens
        self.text = ""
        self.spans: list[Span] = []
        """For each token, the characters that it has a part in."""
        self.skipped: list[tuple[int, str]] = []
        """Each special token that `text` leaves out, and where."""
        self.previous = previous
        self._partial = b""  # the start of a character
        # The tokenizer decodes a run of fallback bytes as one. If any is out of place, each of them becomes U+FFFD.
        self._run: list[bool] = []  # for each token since a run began, whether it is a byte, or else skipped
        self._broken = False

    @property
    def settled(self) -> tuple[int, int]:
        """How many characters, and how many spans, no later token can change."""
        tokens = len(self.spans) - len(self._run)
        return self.spans[tokens][0] if self._run else len(self.text), tokens

    def add(self, token: int) -> int:
        """Returns the first position at which `text` has changed."""
        piece, changed = self.vocabulary.after(self.previous, token), len(self.text)
        if piece is None or (self._skip and token in self.vocabulary.special):
            if piece:
                self.skipped.append((changed, self.vocabulary.text(token, first=True)))
            self.leave_out()
            return changed
        self.previous = token
        if piece.fallback:
            return self._add_fallback(piece.data)
        if self._run or (self._partial and piece.data and not 0x80 <= piece.data[0] < 0xC0):
            changed = self.flush()
        self._broken = False
        self._append(piece.data, "replace")
        return changed

    def leave_out(self) -> None:
        """Count a token that adds no text."""
        self.spans.append((len(self.text), len(self.text)))
        if self._run:
            self._run.append(False)

    def flush(self) -> int:
        """End a character that is incomplete. Returns the first position at which `text` has changed."""
        changed = len(self.text)
        if self._run and self._partial:
            return self._break_run()
        self.text += self._partial.decode(errors="replace")
        self._partial = b""
        self._run.clear()
        return changed

    def _append(self, data: bytes, errors: str) -> None:
        start, data = len(self.text), self._partial + data
        text, used = codecs.utf_8_decode(data, errors, False)
        self.text += text
        self._partial = data[used:]
        self.spans.append((start, len(self.text) + len(self._partial.decode(errors="replace"))))

    def _add_fallback(self, data: bytes) -> int:
        changed = len(self.text)
        self._run.append(True)
        if not self._broken:
            try:
                self._append(data, "strict")
                return changed
            except UnicodeDecodeError:
                self._broken = True
        self.spans.append((changed, changed))
        return self._break_run()

    def _break_run(self) -> int:
        start, tokens = self.settled
        del self.spans[tokens:]
        end = start
        for is_byte in self._run:
            self.spans.append((end, end + is_byte))
            end += is_byte
        self.text = self.text[:start] + "\N{REPLACEMENT CHARACTER}" * (end - start)
        self._partial = b""
        self._run.clear()
        return start
