"""A request's `tools` and `tool_choice`."""

from typing import Any, Literal, NamedTuple

from attnlib import InvalidInputError
from attnlib.reference_engine import validation
from attnlib.reference_engine.params import StructuredOutputsParams
from attnlib.reference_engine.text.constraints import json_expression
from attnlib.reference_engine.text.reply_formats import TOOL_NAME

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    parameters: dict[str, Any]
    strict: bool


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required", "named"]
    tools: dict[str, Tool]
    """Those that the model may call, by name."""

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    @property
    def guided(self) -> bool:
        return self.forced or any(tool.strict for tool in self.tools.values())

    def expression(self, name: str) -> str:
        """A tool's arguments, in Lark."""
        tool = self.tools[name]
        schema = tool.parameters | {"type": "object"} if self.forced or tool.strict else {"type": "object"}
        try:
            return json_expression(StructuredOutputsParams(json=schema))
        except InvalidInputError as error:
            raise InvalidInputError(f"the tool {name!r}: {error}") from None


def read_tools(given: list[Any], choice: Any) -> ToolChoice:
    tools: dict[str, Tool] = {}
    for i, each in enumerate(given):
        name, tool = _tool(f"tools[{i}]", each)
        if tools.setdefault(name, tool) is not tool:
            raise InvalidInputError(f"tools has two functions named {name!r}")
    if choice == "none" or (choice == "auto" and not tools):
        return ToolChoice("none", {})
    if not tools:
        raise InvalidInputError('a tool_choice other than "none" or "auto" needs tools')
    if choice in ("auto", "required"):
        return ToolChoice(choice, tools)
    match choice:
        case {"type": "function", "function": {"name": str(name)}} if name in tools:
            return ToolChoice("named", {name: tools[name]})
        case {"type": "function", "function": {"name": str(name)}}:
            raise InvalidInputError(f"tool_choice names {name!r}, which is not among the tools")
    wanted = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    return validation.refuse("tool_choice", wanted, choice)


def _tool(place: str, given: object) -> tuple[str, Tool]:
    function = given.get("function") if isinstance(given, dict) and given.get("type") in ("function", None) else None
    if not isinstance(function, dict):
        validation.refuse(place, '{"type": "function", "function": {"name": ...}}', given)
    name, parameters, strict = function.get("name"), function.get("parameters"), function.get("strict")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        validation.refuse(f"{place}.function.name", "1 to 128 ASCII letters, digits or _ - . : /", name)
    if not isinstance(function.get("description"), str | None):
        validation.refuse(f"{place}.function.description", "text", function["description"])
    if not isinstance(parameters, dict | None) or (parameters or {}).get("type", "object") != "object":
        validation.refuse(f"{place}.function.parameters", "the JSON schema of an object", parameters)
    strict = strict is not None and validation.flag(f"{place}.function.strict", strict)
    return name, Tool(parameters or _NO_ARGUMENTS, strict)
