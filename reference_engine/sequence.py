"""One completion in progress: its tokens, its pages, and the rules that end it."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from attnlib.reference_engine.outputs import CompletionOutput, Logprobs, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.text import Detokenizer


@dataclass(eq=False)
class Sequence:
    request: RequestOutput
    output: CompletionOutput
    params: SamplingParams
    max_len: int
    """Prompt and output together."""
    end_tokens: frozenset[int] = frozenset()
    detokenizer: Detokenizer | None = None
    generator: torch.Generator | None = None
    tokens: list[int] = field(init=False)
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    """How many tokens have their keys in the cache."""

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt_token_ids)

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still wanted. A request's first completion scores the prompt."""
        scored = self.request.prompt_logprobs
        if scored is None or self.output.index:
            return range(0)
        return range(len(scored) - 1, len(self.request.prompt_token_ids) - 1)

    @property
    def banned(self) -> frozenset[int]:
        """The tokens that may not come next."""
        return self.end_tokens if len(self.output.token_ids) < self.params.min_tokens else frozenset()

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Take the next token, and finish if a rule says so."""
        output = self.output
        self.tokens.append(token)
        output.token_ids.append(token)
        if logprobs is not None and output.logprobs is not None:
            output.logprobs.append(logprobs)
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprobs[token].logprob
        ends, searched = token in self.end_tokens, len(output.text)
        if self.detokenizer and (not ends or self.params.include_stop_str_in_output):
            output.text += self.detokenizer.add(token)
        if ends:
            self._finish("stop", token if token in (self.params.stop_token_ids or ()) else None)
        elif stop := self._cut_at_stop_string(searched):
            output.finish_reason, output.stop_reason = "stop", stop
        elif len(self.tokens) >= self.max_len:
            self._finish("length", None)

    def _finish(self, reason: Literal["stop", "length"], token: int | None) -> None:
        self.output.finish_reason, self.output.stop_reason = reason, token
        if self.detokenizer:
            self.output.text += self.detokenizer.flush()

    def _cut_at_stop_string(self, searched: int) -> str | None:
        """Cut the text at the stop string that it completes first after `searched` characters, and return that."""
        output = self.output
        if len(output.token_ids) <= self.params.min_tokens:
            return None
        starts = {stop: output.text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self.params.stop or ()}
        found = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)
        output.text = output.text[: end if self.params.include_stop_str_in_output else start]
        return stop
