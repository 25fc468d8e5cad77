"""Splitting a model's reply into thinking, content and tool calls, as its text arrives.

The parser is a generator that pauses whenever it needs more text, so where the chunks end cannot change the result. A
call is held back until it is whole, since text that turns out not to be one must come back as content.

transformers' `ResponseParser` does not serve here: it needs a `response_template`, and turns arguments into Python
values, where a client is owed the model's own text.
"""

import json
import re
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar

from attnlib.reference_engine.text.reply_formats import ARGS, CALL_ID, CallFormat, ThinkFormat

T = TypeVar("T")
Paused: TypeAlias = Generator[None, None, T]

MAX_FALSE_STARTS = 32
"""After so many markers that begin no call, the rest is content. Each may cost a pass over the whole reply."""

_SPACE, _SEPARATORS = re.compile(r"\s*"), re.compile(r"[\s;,]*")
_NAME = re.compile(r"[^\s\[{]*")
_IN_STRING, _OUTSIDE_STRING = re.compile(r'[^"\\]*'), re.compile(r'[^"\[\]{}<]*')


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object, as the model wrote it."""


@dataclass
class Reply:
    """A reply, or what one chunk adds to it."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Hidden:
    """Special tokens that were decoded only because a format's markers are among them."""

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._starts = {token[:i] for token in longest_first for i in range(1, len(token))}
        self._longest = len(longest_first[0]) if longest_first else 0

    def remove(self, text: str, last: bool) -> tuple[str, str]:
        """The text without them, and an end that has to wait because one may start there."""
        tail = range(len(text) if last else max(len(text) - self._longest, 0), len(text))
        hold = next((i for i in tail if text[i:] in self._starts), len(text))
        kept, at = [], 0
        for match in self._pattern.finditer(text):
            if match.start() >= hold:
                break
            kept.append(text[at : match.start()])
            at = match.end()
        return "".join(kept) + text[at:hold], text[max(at, hold) :]


@dataclass(frozen=True)
class ReplySyntax:
    """What to look for in the replies to one request."""

    think: ThinkFormat | None = None
    thinking: bool = False
    """Whether the prompt has already opened the thinking."""
    calls: CallFormat | None = None
    tools: Collection[str] = ()
    parallel: bool = True
    hidden: Hidden = field(default_factory=Hidden)


class ReplyParser:
    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax, self._text = syntax, _Cursor()
        self._reasoning, self._content = _Field(syntax.hidden), _Field(syntax.hidden)
        self._reasoning.trim_start = self._reasoning.trim_end = True
        self._calls: list[ToolCall] = []
        self._false_starts = 0
        self.num_calls = 0
        """How many calls `feed` has returned."""
        self._steps = self._reply()

    def feed(self, text: str, last: bool) -> Reply:
        """What this text settles. With `last`, that is all that was held back."""
        self._text.extend(text, last)
        next(self._steps, None)
        calls = self._calls[self.num_calls : None if self._syntax.parallel else 1]
        self.num_calls += len(calls)
        return Reply(self._reasoning.take(last), self._content.take(last), calls)

    def _reply(self) -> Paused[None]:
        text, think, form = self._text, self._syntax.think, self._syntax.calls
        if think:
            yield from text.skip(_SPACE)
            opened = yield from text.accept(think.open)
            if opened or self._syntax.thinking:
                text.take()
                yield from text.copy_until(think.close, self._reasoning)
                yield from text.skip(_SPACE)
                text.take()
            text.rewind()
        if form and form.layout == "bare":
            yield from self._calls_or_content(form)
        while form and self._false_starts < MAX_FALSE_STARTS and (yield from text.copy_until(form.open, self._content)):
            yield from self._calls_or_content(form)
        yield from text.copy_until("", self._content)

    def _calls_or_content(self, form: CallFormat) -> Paused[None]:
        """Read the calls that start here. The opening marker, if any, has been passed but not taken."""
        text, marker = self._text, self._text.at
        try:
            if form.layout == "bare":
                yield from text.skip(_SPACE)
                while True:
                    self._add([self._call((yield from text.json("{")))])
                    marker = 0
                    yield from text.skip(_SEPARATORS)
                    if not (yield from text.peek()):
                        text.take()
            elif form.layout == "tagged":
                yield from text.skip(_SPACE)
                call = self._call((yield from text.json("{")))
                yield from text.skip(_SPACE)
                if not (yield from text.accept(form.close)) and not (yield from text.ends_within(form.close)):
                    _not_a_call()
                self._add([call])
            else:
                yield from self._mistral_calls()
        except (ValueError, RecursionError):
            self._false_starts += 1
            self._content.add(text.take(marker))  # the rest is read again, since a real call may start within it

    def _mistral_calls(self) -> Paused[None]:
        text = self._text
        yield from text.skip(_SPACE)
        if (yield from text.peek()) == "[":
            self._add([self._call(each) for each in _items((yield from text.json("[")))] or _not_a_call())
            return
        name = yield from text.skip(_NAME)
        if (yield from text.accept(CALL_ID)):
            yield from text.skip(_NAME)
        yield from text.accept(ARGS)
        yield from text.skip(_SPACE)
        self._add([self._checked(name, (yield from text.json("{")))])

    def _call(self, source: str) -> ToolCall:
        items = _items(source) if source.startswith("{") else _not_a_call()
        members = dict(zip(map(json.loads, items[::2]), items[1::2], strict=True))
        name = json.loads(members.pop("name", "null"))
        if (arguments := members.get("arguments", members.get("parameters"))) is None:
            arguments = _not_a_call() if members.keys() - {"id", "type"} else "{}"
        return self._checked(name, json.loads(arguments).strip() if arguments.startswith('"') else arguments)

    def _checked(self, name: object, arguments: str) -> ToolCall:
        if not (isinstance(name, str) and name in self._syntax.tools and isinstance(_JSON.decode(arguments), dict)):
            _not_a_call()
        return ToolCall(name, arguments)

    def _add(self, calls: list[ToolCall]) -> None:
        self._text.take()
        self._content.beside_calls()
        self._calls += calls


def _not_a_call(*_: object) -> NoReturn:
    raise ValueError("not a tool call")


_JSON = json.JSONDecoder(parse_constant=_not_a_call, parse_int=float)  # only to check; `int` limits its digits
_PUNCTUATION = re.compile(r"[\s,:]*")


def _items(source: str) -> list[str]:
    """The text of an array's items, or of an object's keys and values. Parsing and dumping would round numbers."""
    _JSON.decode(source)
    items, at = [], 1
    while (start := _end(_PUNCTUATION, source, at)) < len(source) - 1:
        at = _JSON.raw_decode(source, start)[1]
        items.append(source[start:at])
    return items


def _end(run: re.Pattern[str], text: str, at: int) -> int:
    match = run.match(text, at)
    return match.end() if match else at


class _Field:
    """Text on its way to the client. Whitespace waits for what follows it, when it may have to be trimmed."""

    def __init__(self, hidden: Hidden) -> None:
        self.trim_start = self.trim_end = False
        self._hidden, self._unchecked, self._ready, self._space, self._started = hidden, "", "", "", False

    def add(self, text: str, last: bool = False) -> None:
        text, self._unchecked = self._hidden.remove(self._unchecked + text, last)
        if not (body := text.rstrip()):
            self._space += text
            return
        whole = self._space + body
        self._ready += whole.lstrip() if self.trim_start and not self._started else whole
        self._space, self._started = text[len(body) :], True

    def beside_calls(self) -> None:
        self.add("", last=True)
        self.trim_start = self.trim_end = True

    def take(self, last: bool) -> str:
        if last:
            self.add("", last)
        ready, self._ready = self._ready, ""
        return ready + self._space if last and not self.trim_end else ready


class _Cursor:
    """The text that is not settled yet, and a position in it. Each generator pauses until it can answer."""

    def __init__(self) -> None:
        self.at, self._text, self._ended = 0, "", False

    def extend(self, text: str, last: bool) -> None:
        self._text, self._ended = self._text + text, last

    def take(self, size: int | None = None) -> str:
        """Remove the text that has been passed, or only its start, and go back to the start of what is left."""
        size = self.at if size is None else size
        taken, self._text, self.at = self._text[:size], self._text[size:], 0
        return taken

    def rewind(self) -> None:
        self.at = 0

    def peek(self) -> Paused[str]:
        """The next character, or nothing at the end."""
        while self.at >= len(self._text) and not self._ended:
            yield
        return self._text[self.at : self.at + 1]

    def skip(self, run: re.Pattern[str]) -> Paused[str]:
        """Pass a run of characters, and return it."""
        start = self.at
        while True:
            self.at = _end(run, self._text, self.at)
            if self.at < len(self._text) or self._ended:
                return self._text[start : self.at]
            yield

    def accept(self, literal: str) -> Paused[bool]:
        while not self._ended and self._is_start_of(literal):
            yield
        if found := self._text.startswith(literal, self.at):
            self.at += len(literal)
        return found

    def ends_within(self, literal: str) -> Paused[bool]:
        """Pass the rest of the text, if it ends before `literal` is complete."""
        while not self._ended and self._is_start_of(literal):
            yield
        if found := self._is_start_of(literal):
            self.at = len(self._text)
        return found

    def copy_until(self, marker: str, into: _Field) -> Paused[bool]:
        """Move text into a field, and stop past the marker. Without one, all of it goes there."""
        while (found := self._text.find(marker) if marker else -1) < 0:
            sizes = () if self._ended else range(len(marker) - 1, 0, -1)
            held = next((size for size in sizes if self._text.endswith(marker[:size])), 0)
            into.add(self.take(len(self._text) - held))
            if self._ended:
                return False
            yield
        into.add(self.take(found))
        self.at = len(marker)
        return True

    def json(self, bracket: str) -> Paused[str]:
        """Pass an object or array up to its closing bracket. What lies between is yet to be checked."""
        start, depth = self.at, 0
        if (yield from self.peek()) != bracket:
            _not_a_call()
        while True:
            yield from self.skip(_OUTSIDE_STRING)
            if (character := (yield from self.peek())) in ("", "<"):  # a closing tag has come too early
                _not_a_call()
            self.at += 1
            if character == '"':
                yield from self._string()
            elif not (depth := depth + (1 if character in "[{" else -1)):
                return self._text[start : self.at]

    def _string(self) -> Paused[None]:
        while True:
            yield from self.skip(_IN_STRING)
            character = (yield from self.peek()) or _not_a_call()
            self.at += 1
            if character == '"':
                return
            self.at += len((yield from self.peek()))  # the character that a backslash escapes

    def _is_start_of(self, literal: str) -> bool:
        return len(self._text) - self.at < len(literal) and literal.startswith(self._text[self.at :])
