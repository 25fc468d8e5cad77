"""Applying a chat template, so that the whole conversation reaches the prompt or the request is refused.

A template passes over a role or a shape that it does not know, without an error. So each conversation is first rendered
with a numbered mark in place of every text, call and tool, and a mark that is missing shows what would be lost.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from attnlib import InvalidInputError
from attnlib.reference_engine import validation
from attnlib.reference_engine.text.messages import Message, function_of, read_messages, shapes, with_function

_MARK = "zq{}qz"
_MARKS = re.compile(r"zq(\d+)qz", re.IGNORECASE)
_DUMPED_PARTS = re.compile(r"""['"]text['"]:\s*['"]zq(\d+)qz""")
_DUMPED_ARGUMENTS = re.compile(r"\{'zq(\d+)qz'")
_MEANINGFUL = ("audio", "function_call", "images", "partial", "prefix", "refusal")
"""A message's other fields that say something to the model. The rest, such as `name`, are labels."""


def fit(tokenizer: Any, conversation: object, options: dict[str, Any], show_tools: bool = True) -> list[Message]:
    """The messages, in the first shape that the template renders whole. `show_tools` asks that of the tools too."""
    messages, template = read_messages(conversation), template_text(tokenizer, options)
    for i, message in enumerate(messages):
        for name in _MEANINGFUL:
            if message.get(name) and not re.search(rf"""['".]{name}\b""", template):
                raise InvalidInputError(f"the chat template has no place for messages[{i}].{name}")
        if message["role"] == "developer" and not re.search("""['"]developer['"]""", template):
            message["role"] = "system"

    losses, errors = list[list[str]](), list[InvalidInputError]()
    for shape in shapes(messages):
        marks = _Marks(messages)
        marked = [marks.message(i, message) for i, message in enumerate(shape)]
        tools = marks.tools(options["tools"]) if show_tools and options.get("tools") else options.get("tools")
        try:
            lost = marks.lost(render(tokenizer, marked, options | {"tools": tools}))
        except InvalidInputError as error:
            errors.append(error)
            continue
        if not lost:
            return shape
        losses.append(lost)
    if not losses:  # the template's own words, from `raise_exception`, say more than a fault in one shape
        raise next((error for error in errors if type(error.__cause__) is TemplateError), errors[0])
    raise InvalidInputError(f"the chat template leaves out {min(losses, key=len)[0]}")


def render(tokenizer: Any, messages: list[Message], options: dict[str, Any]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception as error:  # a template may raise any exception
        raise InvalidInputError(f"the chat template refuses the conversation: {error}") from error


def template_text(tokenizer: Any, options: dict[str, Any]) -> str:
    """The template that transformers would choose, since a tokenizer may have several under names."""
    given = options.get("chat_template")
    if not (given or tokenizer.chat_template):
        raise InvalidInputError(f"{tokenizer.name_or_path} has no chat template; give it a plain prompt, or a template")
    if not isinstance(given, str | None):
        validation.refuse("chat_template", "a template's text or name", given)
    try:
        text = str(tokenizer.get_chat_template(given, options.get("tools")))
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
    if not _is_jinja(text):
        names = ", ".join(tokenizer.chat_template) if isinstance(tokenizer.chat_template, dict) else "none"
        raise InvalidInputError(f"the chat template {text!r} is not Jinja, nor among the tokenizer's names ({names})")
    return text


def load_template(given: str) -> str:
    """A template from a file or from its own text. A bare word is left to be one of the tokenizer's names."""
    if os.path.exists(path := os.path.expanduser(given)):
        text = _read(Path(path))
    elif re.fullmatch(r"\w+", given):
        return given
    elif _is_jinja(given):
        text = given
    else:
        raise InvalidInputError(f"the chat template {given!r} is neither a file nor Jinja")
    try:
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise InvalidInputError(f"the chat template is invalid at line {error.lineno}: {error.message}") from None
    return text


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read the chat template {path} as UTF-8: {error}") from None
    try:
        stored = json.loads(text)  # chat_template.json, tokenizer_config.json, or the string copied out of one
    except ValueError as error:
        if path.suffix == ".json":
            raise InvalidInputError(f"{path} is not valid JSON: {error}") from None
        stored = text
    template = stored.get("chat_template") if isinstance(stored, dict) else stored
    if not isinstance(template, str) or not _is_jinja(template):
        raise InvalidInputError(f"{path} must hold one chat template, in Jinja")
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class _Marks:
    """The marks in one shape of a conversation, and what each stands for."""

    def __init__(self, given: list[Message]) -> None:
        self._given = given
        self._places: list[str] = []
        self._parts, self._arguments = set[int](), set[int]()

    def message(self, i: int, message: Message) -> Message:
        marked, content = dict(message), message.get("content")
        place = f"the content of messages[{i}], whose role is {message['role']!r}"
        if isinstance(content, list):
            marked["content"] = [
                part | {"text": self._text(part["text"], place, self._parts)} if "text" in part else part
                for part in content
            ]
        elif content:
            marked["content"] = self._text(content, place)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(i, nth, call) for nth, call in enumerate(calls)]
        return marked

    def tools(self, tools: object) -> list[object]:
        """A Python function is left for transformers to describe, and a tool of ours stands in for it."""
        stand_in = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        marked: list[object] = []
        for tool in validation.listed("tools", tools, "tools"):
            if callable(tool):
                tool = {"type": "function", "function": stand_in}
            if not isinstance(tool, Mapping):
                validation.refuse("a tool", "a JSON schema or a function", tool)
            marked.append(with_function(tool, name=self._new("tools, so the model would not know of them")))
        return marked

    def lost(self, prompt: str) -> list[str]:
        """What is missing, or was printed as a data structure because the template expects text there."""
        whole = _numbers(_MARKS, prompt)
        whole -= _numbers(_DUMPED_PARTS, prompt) & self._parts
        whole -= _numbers(_DUMPED_ARGUMENTS, prompt) & self._arguments
        return [place for number, place in enumerate(self._places) if number not in whole]

    def _call(self, i: int, nth: int, call: Message) -> Message:
        place, arguments = f"messages[{i}].tool_calls[{nth}]", function_of(call)["arguments"]
        name = self._new(place)
        if arguments and not isinstance(arguments, str):
            was_text = isinstance(function_of(self._given[i]["tool_calls"][nth])["arguments"], str)
            arguments = {self._new(f"the arguments of {place}", self._arguments if was_text else None): "a"}
        elif arguments:
            arguments = json.dumps({self._new(f"the arguments of {place}"): "a"})
        return with_function(call, name=name, arguments=arguments)

    def _text(self, text: str, place: str, kind: set[int] | None = None) -> str:
        return self._new(place, kind) if text.strip() else text

    def _new(self, place: str, kind: set[int] | None = None) -> str:
        if kind is not None:
            kind.add(len(self._places))
        self._places.append(place)
        return _MARK.format(len(self._places) - 1)


def _numbers(pattern: re.Pattern[str], prompt: str) -> set[int]:
    return {int(digits) for digits in pattern.findall(prompt) if len(digits) < 10}
