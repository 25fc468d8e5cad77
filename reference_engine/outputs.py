"""What `LLM.generate` returns, in vLLM's shapes."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model, before any penalty, temperature or filter."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None = None
    """As it reads at this place in the text, with U+FFFD for part of a character."""


Span: TypeAlias = tuple[int, int]
FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]
Logprobs: TypeAlias = dict[int, Logprob]
"""For one position: its actual token, then the likeliest ones."""


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token that ended it, or an error's cause; `None` for the model's own end token."""
    token_spans: list[Span] | None = field(default=None, compare=False)
    """With `logprobs`: each token's start and end in `text`. A token gets them once that text has come."""


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    """One entry per prompt token. The first is `None`, since nothing predicts it."""
    num_cached_tokens: int | None = field(default=None, compare=False)
    """How much of the prompt came from the prefix cache."""

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)
