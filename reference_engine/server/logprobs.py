"""Log-probabilities as OpenAI's JSON, with each token's text, bytes and offset."""

import codecs
from collections.abc import Callable, Sequence
from typing import TypeAlias

from attnlib.reference_engine.outputs import Logprobs

TokenBytes: TypeAlias = Callable[[int], bytes]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(token_bytes: TokenBytes, tokens: list[int], positions: list[Logprobs], top: int) -> dict[str, object]:
    def entry(token: int, position: Logprobs) -> dict[str, object]:
        data = token_bytes(token)
        return {"token": _name(data), "logprob": _value(position, token), "bytes": list(data)}

    content = [
        entry(token, position) | {"top_logprobs": [entry(each, position) for each in _ranked(position)[:top]]}
        for token, position in zip(tokens, positions, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """For one choice, whose offsets carry on from chunk to chunk."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes, self._offset = token_bytes, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, tokens: list[int], positions: Sequence[Logprobs | None]) -> dict[str, object]:
        pieces, offsets = [self._token_bytes(token) for token in tokens], []
        for data in pieces:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(data))
        return {
            "tokens": [_name(data) for data in pieces],
            "text_offset": offsets,
            "token_logprobs": [at and _value(at, token) for token, at in zip(tokens, positions, strict=True)],
            "top_logprobs": [self._top(at) if at else None for at in positions],
        }

    def _top(self, position: Logprobs) -> dict[str, float]:
        return {_name(self._token_bytes(token)): _value(position, token) for token in _ranked(position)}


def _ranked(position: Logprobs) -> list[int]:
    return sorted(position, key=lambda token: position[token].rank)


def _value(position: Logprobs, token: int) -> float:
    return max(_MIN_LOGPROB, position[token].logprob)


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
