"""A request's constraint as text for llguidance, and the refusal of those that it would follow wrongly in silence."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from attnlib import InvalidInputError
from attnlib.reference_engine import validation
from attnlib.reference_engine.params import StructuredOutputsParams, json_schema

MAX_GRAMMAR_CHARS = 500_000
MAX_PROPERTIES = 5_000  # of one object; compiling takes time in their square
_MESSAGE_CHARS = 400  # llguidance quotes the line at fault, however long it is

# Lark's comments, strings and regexes, which may spell `%json` without meaning it.
_LARK = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\])*+/?|(%json\s*)')
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples", "example", "required"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


class Source(NamedTuple):
    kind: str
    """In a user's words."""
    syntax: str
    text: str

    def invalid(self, cause: object) -> InvalidInputError:
        return InvalidInputError(f"the {self.kind} is invalid: {shorten(cause)}")


class ReplyConstraint(StructuredOutputsParams):
    """A grammar that the server wrote, so that a refusal speaks of what the client sent."""


class Probe(NamedTuple):
    """A question to llguidance about one number, since how it rounds depends on the keyword and on its version."""

    schema: str
    sample: str
    admitted: bool
    fault: str


def source_of(constraint: StructuredOutputsParams) -> Source:
    if constraint.regex is not None:
        kind, syntax, prefix, text = "regex", "regex", "", constraint.regex
    elif constraint.grammar is not None:
        kind = "schema of the tools or of the response" if isinstance(constraint, ReplyConstraint) else "grammar"
        syntax, prefix, text = "lark or gbnf", "", constraint.grammar
    elif constraint.choice is not None:
        # As one terminal, they avoid the limit on a rule's branches.
        kind, syntax, prefix = "list of choices", "lark", "start: CHOICE\nCHOICE: "
        text = json.dumps(constraint.choice, ensure_ascii=False, separators=("|", ":"))[1:-1]
        text = text.replace("\x7f", r"\u007f")  # the one character that Lark needs escaped too
    else:
        kind, syntax, prefix, text = "JSON schema", "lark", "start: %json ", _schema_text(constraint)
    if len(text) > MAX_GRAMMAR_CHARS:
        raise InvalidInputError(f"the {kind} is too large: {len(text)} characters exceed {MAX_GRAMMAR_CHARS}")
    return Source(kind, syntax, prefix + text)


def json_expression(constraint: StructuredOutputsParams) -> str:
    """A JSON constraint as the body of a rule, for use inside a larger grammar."""
    return source_of(constraint).text.removeprefix("start: ")


def check(source: Source) -> list[Probe]:
    """Raise for a fault that shows in the text, and return what only llguidance can tell."""
    try:
        if source.syntax == "regex":
            _check_regex(source.text)
            return []
        return list({probe: None for each in _schemas(source.text) for probe in _check_schema(each)})
    except InvalidInputError as error:
        raise source.invalid(error) from None


def shorten(error: object) -> str:
    message, half = " ".join(str(error).split()), _MESSAGE_CHARS // 2
    return message if len(message) <= _MESSAGE_CHARS else f"{message[:half]} ... {message[-half:]}"


def _schema_text(constraint: StructuredOutputsParams) -> str:
    schema = json_schema("the JSON schema", {"type": "object"} if constraint.json_object else constraint.json)
    # Whitespace is fixed unless asked for, since a small model that may write any often writes nothing else.
    options: dict[str, object] = {"whitespace_flexible": False}
    if constraint.whitespace_pattern is not None:
        options = {"whitespace_pattern": constraint.whitespace_pattern}
    elif not constraint.disable_any_whitespace:
        options |= {"item_separator": ", ", "key_separator": ": "}
    if not isinstance(own := schema.get("x-guidance", {}), dict):
        validation.refuse("x-guidance in the JSON schema", "an object", own)
    schema["x-guidance"] = options | own
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"the JSON schema is invalid: {shorten(error)}") from None


def _schemas(lark: str) -> Iterator[dict[str, Any]]:
    """Each schema in a grammar, and all that may be its subschemas: a `$ref` can point under any keyword."""
    found, at = list[Any](), 0
    last = lark.rfind("%json")
    while at <= last and (token := _LARK.search(lark, at)):
        if not token[1]:
            at = token.end()
            continue
        try:
            schema, at = json.JSONDecoder().raw_decode(lark, token.end())
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"%json needs valid JSON: {error}") from None
        found.append(schema)
    while found:
        if isinstance(each := found.pop(), list):
            found += each
        elif isinstance(each, dict):
            yield each
            for keyword, value in each.items():
                if keyword not in _DATA:
                    found += value.values() if keyword in _NAMED_SCHEMAS and isinstance(value, dict) else [value]


def _check_schema(schema: dict[str, Any]) -> Iterator[Probe]:
    def part(keyword: str, kind: type) -> Any:
        return value if isinstance(value := schema.get(keyword), kind) else kind()

    if (properties := len(part("properties", dict))) > MAX_PROPERTIES:
        raise InvalidInputError(f"an object has {properties} properties, and the limit is {MAX_PROPERTIES}")
    for pattern in (part("pattern", str), *part("patternProperties", dict)):
        _check_regex(pattern)
    free_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if free_keys and (least := part("minProperties", int)) > len(part("required", list)) + 1:
        raise InvalidInputError(
            f"minProperties of {least} cannot be enforced, since keys that are not named may repeat; "
            "name all but one of them in required"
        )
    for number in _long_numbers([schema.get("const"), schema.get("enum")]):
        fault = f"the number {number} would be rounded; write it as a string"
        yield Probe(json.dumps({"const": number}), _digits(number), True, fault)
    for keyword, direction in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and _long_numbers([bound]):
            whole, outside = isinstance(bound, int) or schema.get("type") == "integer", bound
            if whole:
                outside = math.floor(bound) if direction > 0 else math.ceil(bound)
            if outside != bound or not keyword.startswith("exclusive"):
                outside = outside + direction if whole else math.nextafter(bound, direction * math.inf)
            fault = f"the {keyword} {bound} would be rounded; use one of at most 15 digits"
            for kind in ("integer", "number") if schema.get("type") != "integer" else ("integer",):
                yield Probe(json.dumps({"type": kind, keyword: bound}), _digits(outside), False, fault)


def _check_regex(regex: str) -> None:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InvalidInputError(f"{validation.shown(regex)} ends in a backslash that escapes nothing")


def _long_numbers(values: list[Any]) -> list[int | float]:
    """The numbers, at any depth, that might change on their way through llguidance's doubles."""
    numbers = []
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, float) and not math.isfinite(value):
            raise InvalidInputError(f"{value} is no JSON number")
        elif isinstance(value, int | float) and len(_digits(value).lstrip("-")) > 15:
            numbers.append(value)
    return numbers


def _digits(number: float) -> str:
    """As llguidance writes it: with no exponent, and no `.0`."""
    return str(number) if isinstance(number, int) else format(Decimal(repr(number)), "f").removesuffix(".0")
