"""How a request's tokens are sampled, and when it stops."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine import validation

_LARGE = 1e6  # keeps scaled logits finite in float32
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the output must match, in vLLM's names. Exactly one of the first five fields is set."""

    json: object = None
    """A JSON schema: a mapping, its text, or a pydantic class."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's syntax or in GBNF."""
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    """JSON has a space after each comma and colon, and no other. This drops those too."""
    whitespace_pattern: str | None = None
    """A regex for the whitespace that JSON may have instead."""

    def __post_init__(self) -> None:
        for name, check in _GUIDES.items():
            if (value := getattr(self, name)) is not None:
                check(f"structured_outputs.{name}", value)
        given = [name for name in _GUIDES if getattr(self, name) is not None]
        if self.json_object is not None and validation.flag("structured_outputs.json_object", self.json_object):
            given.append("json_object")
        if len(given) != 1:
            validation.refuse("structured_outputs", f"exactly one of {', '.join(_GUIDES)} and json_object", given)
        validation.flag("structured_outputs.disable_any_whitespace", self.disable_any_whitespace)
        if self.whitespace_pattern is not None:
            _text("structured_outputs.whitespace_pattern", self.whitespace_pattern)
            if self.disable_any_whitespace or given[0] not in ("json", "json_object"):
                raise InvalidInputError("whitespace_pattern needs json or json_object, without disable_any_whitespace")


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
    logit_bias: Mapping[Any, float] | None = None
    """From token ids, or their digits as JSON has them, to what is added to their logits: -100 to 100."""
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
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self.n = validation.integer("n", self.n, most=16384)
        self.temperature = validation.number("temperature", self.temperature, 0, _LARGE)
        self.top_k = validation.integer("top_k", self.top_k, least=-1)
        self.top_p = validation.number("top_p", self.top_p, 0, 1, open_below=True)
        self.min_p = validation.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = validation.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = validation.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = validation.number("repetition_penalty", self.repetition_penalty, 1 / _LARGE, _LARGE)
        self.min_tokens = validation.integer("min_tokens", self.min_tokens, least=0)
        for name, least in (("seed", -(2**63)), ("max_tokens", 1), ("logprobs", -1), ("prompt_logprobs", -1)):
            setattr(self, name, validation.optional_integer(name, getattr(self, name), least))
        for name in ("include_stop_str_in_output", "ignore_eos", "detokenize", "skip_special_tokens"):
            validation.flag(name, getattr(self, name))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidInputError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})")
        self._check_logit_bias()
        self._check_stops()
        self._check_guides()

    def _check_logit_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping):
            validation.refuse("logit_bias", "a mapping from token ids to numbers", self.logit_bias)
        keys = [int(key) if isinstance(key, str) and _TOKEN_ID.fullmatch(key) else key for key in self.logit_bias]
        ids = validation.token_ids("logit_bias", keys)
        biases = [validation.number("each value of logit_bias", x, -100, 100) for x in self.logit_bias.values()]
        if len(set(ids)) < len(ids):
            raise InvalidInputError("logit_bias names a token twice")
        self.logit_bias = dict(zip(ids, biases, strict=True))

    def _check_stops(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = [] if stop is None else validation.listed("stop", stop, "strings")
        if not all(isinstance(each, str) and each for each in self.stop):
            validation.refuse("stop", "one or more non-empty strings", self.stop)
        if self.stop and not self.detokenize:
            raise InvalidInputError("stop strings need detokenize=True")
        ids = self.stop_token_ids
        self.stop_token_ids = [] if ids is None else validation.token_ids("stop_token_ids", ids)

    def _check_guides(self) -> None:
        given = []
        for kind, check in _GUIDES.items():
            if (value := getattr(self, name := f"guided_{kind}")) is not None:
                check(name, value)
                given.append(name)
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                validation.refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
            replace(self.structured_outputs)  # validates it again, since the caller may have changed it
            given.append("structured_outputs")
        if len(given) > 1:
            raise InvalidInputError(f"a request follows one grammar, but it sets {' and '.join(given)}")
        for name in ("min_tokens", "ignore_eos"):
            if given and getattr(self, name):
                raise UnsupportedError(f"{name} cannot be combined with {given[0]}: a grammar ends where it must")

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        """What the output must match, in whichever spelling it was given."""
        given = {kind: value for kind in _GUIDES if (value := getattr(self, f"guided_{kind}")) is not None}
        return StructuredOutputsParams(**given) if given else self.structured_outputs

    @property
    def guided(self) -> bool:
        spellings = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        return self.structured_outputs is not None or spellings != (None, None, None, None)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5


def json_schema(name: str, value: Any) -> dict[str, Any]:
    """A schema as a new dict, from any of its forms."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name} is not valid JSON: {error}") from None
    return dict(schema) if isinstance(schema, Mapping) else validation.refuse(name, "a JSON schema", value)


def _text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        validation.refuse(name, "a non-empty string", value)


def _choices(name: str, value: object) -> None:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(each, str) for each in value):
        validation.refuse(name, "a list of one or more strings", value)


_GUIDES: dict[str, Callable[[str, Any], object]] = {
    "json": json_schema,
    "regex": _text,
    "choice": _choices,
    "grammar": _text,
}
