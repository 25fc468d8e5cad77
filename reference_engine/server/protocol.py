"""OpenAI's requests and errors: the fields and their limits. `SamplingParams` checks the ranges of its own."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from attnlib.reference_engine.params import SamplingParams, StructuredOutputsParams
from attnlib.reference_engine.text.messages import function_of, has_images

MAX_BODY_BYTES = 16 * 2**20
MAX_N = 128
MAX_PROMPTS = 2048
MAX_MESSAGES = 16384
MAX_PARTS = 2**15
MAX_ARGUMENT_VALUES = 2**18
MAX_TOOLS = 512
MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_TOKENIZED = 2**20
"""Characters for /tokenize and tokens for /detokenize, unless the model's context may hold more."""
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MESSAGE_CHARS = 1000  # an error's message may quote the request

# Options that the server lacks, each with the values that ask for nothing. Clients send these by default.
_NEUTRAL: dict[str, list[object]] = {
    "add_special_tokens": [False],
    "bad_words": [[]],
    "best_of": [1],
    "documents": [[]],
    "early_stopping": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "include_reasoning": [True],
    "length_penalty": [1],
    "media_io_kwargs": [{}],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "priority": [0],
    "return_prompt_text": [False],
    "return_token_offsets": [False],
    "return_tokens_as_token_ids": [False],
    "service_tier": ["auto", "default"],
    "spaces_between_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "vllm_xargs": [{}],
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status, self.param, self.code, self.headers = status, param and param[:_MESSAGE_CHARS], code, headers

    def body(self) -> dict[str, object]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: object) -> object:
        """Refuse unknown fields, and drop nulls so that they take the default."""
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if value is not None and name not in known and value not in _NEUTRAL.get(name, ()):
                raise ApiError(400, f"the field {name!r} is not supported", param=name, code="unsupported_parameter")
        return {name: given[name] for name in known if given.get(name) is not None}


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(_Object):
    json_: Any = Field(None, alias="json")
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


class JsonSchema(_Object):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema need each other')
        return self


class JsonBody(_Object):
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {cause}", param=param or None) from None


class Body(JsonBody):
    """What both routes take. A sampling field that is left out has the server's default."""

    # Labels and hints about speed, which do not change an answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    prediction: dict[str, Any] | None = None
    request_id: str | None = None
    session_id: str | None = None
    safety_identifier: str | None = None

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS, fail_fast=True)
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    guided_regex: Any = None
    guided_json: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _options_need_a_stream(self) -> Self:
        if not self.stream and (self.stream_options.include_usage or self.stream_options.continuous_usage_stats):
            raise ApiError(400, "stream_options needs stream=true", param="stream_options")
        return self

    @property
    def completions(self) -> int:
        return self.n

    def params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        """`defaults` fills what the request leaves out. `overrides` has the fields that differ between the routes."""
        given = {
            field.name: getattr(self, field.name)
            for field in fields(SamplingParams)
            if field.name in self.model_fields_set
        }
        given["structured_outputs"] = self._constraint()
        return SamplingParams(**{**defaults, **given, **overrides})

    def _constraint(self) -> StructuredOutputsParams | None:
        wanted = self.response_format
        if self.structured_outputs is not None:
            if wanted.type != "text":
                raise ApiError(400, "a request follows one grammar, but it sets response_format and structured_outputs")
            return StructuredOutputsParams(**self.structured_outputs.model_dump(by_alias=True))
        if wanted.json_schema is not None:
            return StructuredOutputsParams(json=wanted.json_schema.schema_)
        return StructuredOutputsParams(json_object=True) if wanted.type == "json_object" else None


class CompletionBody(Body):
    prompt: list[Any] = Field(max_length=MAX_PROMPTS)
    """Each is text or a list of token ids, which the engine checks."""
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]

    @property
    def completions(self) -> int:
        return self.n * len(self.prompt)

    @property
    def echo_only(self) -> bool:
        """How evaluation harnesses score a text."""
        return self.echo and self.max_tokens == 0


class Conversation(_Object):
    """The fields that make a chat's prompt."""

    messages: list[Any] = Field(max_length=MAX_MESSAGES)
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    """Kept as they came, since a template prints their keys in order."""
    tool_choice: Any = "auto"
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def has_images(self) -> bool:
        return any(map(has_images, self.messages))

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        """A template walks each part, call and value in Python, several times."""
        given = (m.get(name) for m in self.messages if isinstance(m, dict) for name in ("content", "tool_calls"))
        lists = [each for each in given if isinstance(each, list)]
        if (parts := sum(map(len, lists))) > MAX_PARTS:
            raise ApiError(400, f"the messages have {parts} parts and calls, and the limit is {MAX_PARTS}")
        arguments = (function_of(each).get("arguments") for items in lists for each in items if isinstance(each, dict))
        values = sum(text.count(",") + text.count("[") + text.count("{") for text in arguments if isinstance(text, str))
        if values > MAX_ARGUMENT_VALUES:
            raise ApiError(400, f"the calls' arguments exceed the limit of {MAX_ARGUMENT_VALUES} commas and brackets")
        return self


class ChatBody(Body, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ApiError(400, "max_tokens and max_completion_tokens differ", param="max_tokens")
            self.max_tokens = self.max_completion_tokens
        return self


class TokenizeBody(JsonBody, Conversation):
    prompt: str | None = None
    messages: list[Any] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _prompt_or_messages(self) -> Self:
        given = self.model_fields_set
        if ("prompt" in given) == ("messages" in given):
            raise ApiError(400, "give either prompt or messages")
        if "prompt" in given and (others := given & Conversation.model_fields.keys()):
            raise ApiError(400, f"{min(others)} goes with messages, not with prompt", param=min(others))
        if {"messages", "add_special_tokens"} <= given and self.add_special_tokens:
            raise ApiError(400, "add_special_tokens goes with prompt: a chat template adds its own")
        return self


class DetokenizeBody(JsonBody):
    tokens: list[int] = Field(fail_fast=True)
