"""How a request's tokens are drawn, and when it stops."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine import arguments

_LARGE = 1e6  # keeps scaled logits finite in float32


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's sampling parameters, with its names and defaults."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    """0 and -1 keep every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    """`None` runs until the context is full."""
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each chosen one; -1 is all."""
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    guided_regex: str | None = None
    guided_json: object = None
    guided_choice: Sequence[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: object = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name.startswith(("guided_", "structured_")) and getattr(self, field.name) is not None:
                raise UnsupportedError(f"{field.name} is not supported: the engine has no guided decoding")
        self.n = arguments.integer("n", self.n, most=16384)
        self.temperature = arguments.number("temperature", self.temperature, 0, _LARGE)
        self.top_k = arguments.integer("top_k", self.top_k, least=-1)
        self.top_p = arguments.number("top_p", self.top_p, 0, 1, open_below=True)
        self.min_p = arguments.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = arguments.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = arguments.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = arguments.number("repetition_penalty", self.repetition_penalty, 1 / _LARGE, _LARGE)
        self.min_tokens = arguments.integer("min_tokens", self.min_tokens, least=0)
        for name, least in (("seed", -(2**63)), ("max_tokens", 1), ("logprobs", -1), ("prompt_logprobs", -1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, arguments.integer(name, value, least))
        for name in ("include_stop_str_in_output", "ignore_eos", "detokenize", "skip_special_tokens"):
            arguments.flag(name, getattr(self, name))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidInputError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})")
        self._check_stops()

    def _check_stops(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = [] if stop is None else arguments.listed("stop", stop, "strings")
        if not all(isinstance(each, str) and each for each in self.stop):
            arguments.refuse("stop", "one or more non-empty strings", self.stop)
        if self.stop and not self.detokenize:
            raise InvalidInputError("stop strings need detokenize=True")
        ids = self.stop_token_ids
        self.stop_token_ids = [] if ids is None else arguments.token_ids("stop_token_ids", ids)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5
