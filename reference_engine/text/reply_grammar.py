"""The Lark grammar of a reply whose tool calls, or whose content after its thinking, must fit a schema."""

import json
from collections.abc import Mapping

from attnlib.reference_engine.text.reply_formats import ARGS, CallFormat, ThinkFormat

_TERMINALS = r"""
TEXT: /(?s:.+)/
PROSE: /\s*[^\s{](?s:.*)/
GAP: /[ \n]{1,2}/
"""


class ReplyGrammar:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added, self._rules = added_tokens, list[str]()

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules]) + _TERMINALS

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def thinking(self, think: ThinkFormat, opened: bool) -> str:
        rest = f"{self._text_through(think.close)} GAP?"
        return rest if opened else f"({self._marker(think.open)} {rest})?"

    def calls(self, form: CallFormat, arguments: Mapping[str, str], parallel: bool, or_text: bool) -> str:
        """`arguments` has each tool's expression. `or_text` allows text before the calls, or in their place."""
        if form.layout == "named":
            options = [f"{json.dumps(name)} {self._marker(ARGS)} {rule}" for name, rule in arguments.items()]
        else:
            starts = (json.dumps(f'{{"name": "{name}", "{form.arguments_key}": ') for name in arguments)
            options = [f'{start} {rule} "}}"' for start, rule in zip(starts, arguments.values(), strict=True)]
        call, marker = self.rule(" | ".join(options)), self._marker(form.open)
        match form.layout:
            case "tagged":
                first = f'"\\n"? {call} "\\n"? {self._marker(form.close)}'
                further, end = f'"\\n"? {marker} {first}', ""
            case "list":
                first, further, end = f'" "? "[" {call}', f'", " {call}', '"]"'
            case "named":
                first, further, end = call, f"{marker} {call}", ""
            case "bare":
                first, further, end = call, f'"; " {call}', ""
        calls = f"{first} ({further})* {end}" if parallel else f"{first} {end}"
        if or_text and form.layout == "bare":  # here, text that starts with a brace would be taken for a call
            return f"({self._text_through(form.open, 'PROSE')}? {calls} | PROSE)"
        if or_text:
            return f"({self._text_through(form.open)} {calls} | TEXT)"
        if form.layout == "bare":
            return f"({marker}? {calls})" if form.open in self._added else f"({calls})"
        return f"({marker} {calls})"

    def _marker(self, marker: str) -> str:
        """The marker's own token if it has one, since llguidance never matches such a token as text."""
        return f"<[{self._added[marker]}]>" if marker in self._added else json.dumps(marker)

    def _text_through(self, marker: str, text: str = "TEXT") -> str:
        """Any text up to the marker, whether that comes as its token or is spelled out."""
        spelled = self.rule(f"{text}? {json.dumps(marker)}", "[lazy]")
        return f"({spelled} | {text}? {self._marker(marker)})" if marker in self._added else spelled
