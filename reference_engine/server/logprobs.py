"""Log-probabilities as OpenAI's JSON, with each token's text, bytes and offset."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeAlias

from attnlib.reference_engine.outputs import CompletionOutput, Logprobs, RequestOutput
from attnlib.reference_engine.server.pacing import pause
from attnlib.reference_engine.text.echo import place_prompt
from attnlib.reference_engine.text.vocabulary import Vocabulary

TokenBytes: TypeAlias = Callable[[int], bytes]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(token_bytes: TokenBytes, tokens: list[int], positions: list[Logprobs], top: int) -> dict[str, object]:
    def entry(token: int, position: Logprobs) -> dict[str, object]:
        data = _generated(token_bytes, position, token)
        return {"token": _name(data), "logprob": _value(position, token), "bytes": list(data)}

    content = [
        entry(token, position) | {"top_logprobs": [entry(each, position) for each in _ranked(position)[:top]]}
        for token, position in zip(tokens, positions, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """For one choice. A token waits until its text is sent, since a stop string may yet move its offset."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes, self._reported, self._echoed = token_bytes, 0, 0
        self._rows: list[tuple[str, int, float | None, dict[str, float] | None]] = []

    def echo(self, request: RequestOutput, tokenizer: Any, vocabulary: Vocabulary) -> None:
        """Add the prompt's tokens."""
        text, tokens = request.prompt or "", request.prompt_token_ids
        places = place_prompt(tokenizer, vocabulary, text, tokens)
        for token, position, (offset, spaces) in zip(tokens, request.prompt_logprobs or [], places, strict=True):
            own = {each: self._token_bytes(each) for each in position or [token]}
            self._add(token, offset, position, {i: x[:spaces].lstrip(b" ") + x[spaces:] for i, x in own.items()})
        self._echoed = len(text)

    def take(self, output: CompletionOutput, tokens: int, characters: int) -> dict[str, object]:
        """What is new, now that the choice has sent so many tokens and characters."""
        new = slice(self._reported, tokens)
        spans = [(0, 0)] * (tokens - self._reported) if output.token_spans is None else output.token_spans[new]
        ready = takewhile(lambda span: span[1] <= characters, spans)
        for (offset, _), token, position in zip(
            ready, output.token_ids[new], (output.logprobs or [])[new], strict=False
        ):
            data = {each: _generated(self._token_bytes, position, each) for each in position}
            self._add(token, self._echoed + offset, position, data)
            self._reported += 1
        rows, self._rows = self._rows, []
        names = "tokens", "text_offset", "token_logprobs", "top_logprobs"
        return {name: [row[i] for row in rows] for i, name in enumerate(names)}

    def _add(self, token: int, offset: int, position: Logprobs | None, data: dict[int, bytes]) -> None:
        top: dict[str, float] = {}
        for each in _ranked(position or {}):  # where two tokens read the same, the likelier one is kept
            top.setdefault(_name(data[each]), _value(position or {}, each))
        self._rows.append((_name(data[token]), offset, _value(position, token) if position else None, top or None))


def _generated(token_bytes: TokenBytes, position: Logprobs, token: int) -> bytes:
    """The engine's text knows whether the token starts the output, but cannot hold part of a character."""
    text = position[token].decoded_token
    return token_bytes(token) if text is None or "\N{REPLACEMENT CHARACTER}" in text else text.encode()


def _ranked(position: Logprobs) -> list[int]:
    pause()  # each position comes through here once
    return sorted(position, key=lambda token: position[token].rank)


def _value(position: Logprobs, token: int) -> float:
    return max(_MIN_LOGPROB, position[token].logprob)


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
