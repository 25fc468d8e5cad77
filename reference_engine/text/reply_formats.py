"""How models write their tool calls and their thinking, and which way a chat template shows."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from attnlib import InvalidInputError
from attnlib.reference_engine.text import chat_template


@dataclass(frozen=True)
class CallFormat:
    layout: Literal["tagged", "bare", "list", "named"]
    """`<open>{call}<close>`, `{call}` as the whole reply, `<open>[{call}, ...]` or `<open>name[ARGS]{arguments}`."""
    open: str = ""
    close: str = ""
    arguments_key: str = "arguments"
    parallel: bool = True
    """Whether the template takes back a turn of several calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        own = (ARGS, CALL_ID) if self.mistral else (self.close,)
        return tuple(marker for marker in (self.open, *own) if marker)

    @property
    def mistral(self) -> bool:
        return self.layout in ("list", "named")


class ThinkFormat(NamedTuple):
    open: str
    close: str


ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")

HERMES = CallFormat("tagged", "<tool_call>", "</tool_call>")
LLAMA = CallFormat("bare", "<|python_tag|>", arguments_key="parameters")
MISTRAL = CallFormat("list", "[TOOL_CALLS]")
PLAIN = CallFormat("bare")
"""For a call that is forced on a model whose own format is unknown."""
THINK, MISTRAL_THINK = ThinkFormat("<think>", "</think>"), ThinkFormat("[THINK]", "[/THINK]")

# Under the names of vLLM's parsers.
CALL_FORMATS = {"hermes": HERMES, "granite4": HERMES, "llama3_json": LLAMA, "mistral": MISTRAL}
THINK_FORMATS = {"deepseek_r1": THINK, "qwen3": THINK, "mistral": MISTRAL_THINK, "none": None}

_SIGNS = {
    HERMES: re.compile(r"""<tool_call>\s*\{\s*["']"""),  # GLM's has `<tool_call>{function-name}`
    MISTRAL: re.compile(r"\[TOOL_CALLS\]"),
    LLAMA: re.compile(r'"name":\s*"probe",\s*"parameters":\s*\{\s*"city"'),
}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _CITY}}]


def find_call_format(tokenizer: Any, template: str | None, named: CallFormat | None) -> CallFormat | None:
    """The format in which the template writes a call, or `named` with the details that the template shows."""
    one_call = _sample(tokenizer, template, calls=1)
    shown = one_call or _sample(tokenizer, template, calls=0)  # some only describe the format, beside the tools
    found = named or next((each for each, sign in _SIGNS.items() if sign.search(shown)), None)
    if found is None:
        return None
    if found is MISTRAL and ARGS in shown:
        found = replace(found, layout="named")
    return replace(found, parallel=not one_call or bool(_sample(tokenizer, template, calls=2)))


def find_think_format(template_text: str) -> ThinkFormat | None:
    return next((each for each in (THINK, MISTRAL_THINK) if any(mark in template_text for mark in each)), None)


def _sample(tokenizer: Any, template: str | None, calls: int) -> str:
    """The prompt for a question and so many calls, or nothing if the template does not take them."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Where?"}]
    if calls:
        call = {"type": "function", "function": {"name": "probe", "arguments": {"city": "Oslo"}}}
        messages.append({"role": "assistant", "tool_calls": [{"id": f"{i:09}"} | call for i in range(calls)]})
    options = {"chat_template": template, "tools": _TOOLS}
    try:
        return chat_template.render(tokenizer, chat_template.fit(tokenizer, messages, options, False), options)
    except InvalidInputError:
        return ""
