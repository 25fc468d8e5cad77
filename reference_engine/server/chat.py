"""What a chat request asks of the model: its prompt, the grammar of its reply, and how to read that reply."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from attnlib import InvalidInputError
from attnlib.reference_engine import validation
from attnlib.reference_engine.params import SamplingParams, StructuredOutputsParams
from attnlib.reference_engine.server.protocol import ApiError, ChatBody, Conversation
from attnlib.reference_engine.server.tools import ToolChoice, read_tools
from attnlib.reference_engine.text import chat_template, reply_formats
from attnlib.reference_engine.text.constraints import ReplyConstraint, json_expression
from attnlib.reference_engine.text.messages import Message, take_images
from attnlib.reference_engine.text.reply_formats import CallFormat, ThinkFormat
from attnlib.reference_engine.text.reply_grammar import ReplyGrammar
from attnlib.reference_engine.text.reply_parser import Hidden, ReplySyntax

_UNKNOWN_FORMAT = (
    "the chat template shows no format of tool calls that the server knows; "
    f"name one with --tool-call-parser ({', '.join(reply_formats.CALL_FORMATS)})"
)


@dataclass
class ChatSettings:
    """The server's flags. They are checked, and the template is read, before the model loads."""

    chat_template: str | None = None
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        self.template = None if self.chat_template is None else chat_template.load_template(self.chat_template)
        self.calls = self.think = None
        if self.tool_call_parser is not None:
            self.calls = validation.choice("--tool-call-parser", self.tool_call_parser, reply_formats.CALL_FORMATS)
        if self.reasoning_parser is not None:
            self.think = validation.choice("--reasoning-parser", self.reasoning_parser, reply_formats.THINK_FORMATS)


class ChatPrompt(NamedTuple):
    text: str
    messages: list[Message]
    options: dict[str, Any]
    """For `apply_chat_template`."""
    choice: ToolChoice
    images: list[object]


class ChatModel:
    """A model's template and formats. Any thread may call it."""

    def __init__(self, tokenizer: Any, settings: ChatSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        if settings.template is not None:  # a name that the tokenizer lacks is an error now, not in each request
            chat_template.template_text(tokenizer, {"chat_template": settings.template})
        self.calls = reply_formats.find_call_format(tokenizer, settings.template, settings.calls)
        if settings.enable_auto_tool_choice and self.calls is None:
            raise InvalidInputError(f"--enable-auto-tool-choice cannot work: {_UNKNOWN_FORMAT}")
        added = tokenizer.added_tokens_decoder
        self._added = {token.content: number for number, token in added.items()}
        self._special = {token.content for token in added.values() if token.special}
        self._hidden = Hidden(self._special)

    def prompt(self, body: Conversation) -> ChatPrompt:
        choice = read_tools(body.tools, body.tool_choice)
        # Refuse transformers' own arguments: one of them is the template, which would let a client run code.
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        if taken := body.chat_template_kwargs.keys() & arguments:
            raise ApiError(400, f"chat_template_kwargs may not set {min(taken)}", param="chat_template_kwargs")
        options = body.chat_template_kwargs | {
            "chat_template": self._settings.template,
            "tools": body.tools or None,
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        for name, value in self._effort(body.reasoning_effort, options).items():
            if options.setdefault(name, value) != value:
                raise ApiError(400, f"reasoning_effort contradicts chat_template_kwargs.{name}")
        given, images = take_images(body.messages)
        # A forced call takes effect through its grammar, even if the template does not show the tools.
        messages = chat_template.fit(self._tokenizer, given, options, show_tools=choice.mode == "auto")
        return ChatPrompt(chat_template.render(self._tokenizer, messages, options), messages, options, choice, images)

    def reply(self, body: ChatBody, prompt: ChatPrompt, params: SamplingParams) -> tuple[SamplingParams, ReplySyntax]:
        """The request's parameters with what its reply needs, and that reply's syntax."""
        choice, constraint = prompt.choice, params.constraint
        is_json = constraint is not None and (constraint.json is not None or bool(constraint.json_object))
        if choice.tools and constraint and not is_json:
            raise ApiError(
                400, 'a regex, choice or grammar cannot be combined with tools, unless tool_choice is "none"'
            )
        if choice.tools and body.continue_final_message and choice.guided:
            raise ApiError(400, "continue_final_message cannot be combined with a forced call or a strict tool")
        if choice.mode == "auto" and self.calls is None:
            raise ApiError(400, f'tool_choice "auto" cannot work: {_UNKNOWN_FORMAT}', param="tool_choice")
        form = (self.calls or reply_formats.PLAIN) if choice.tools else None
        # Without tools or a named parser, the client's constraint binds from the first token.
        may_think = constraint is None or (is_json and bool(choice.tools or self._settings.think))
        think, thinking = self._thinking(body, prompt) if may_think else (None, False)
        parallel = body.parallel_tool_calls and choice.mode != "named"
        syntax = ReplySyntax(think, thinking, form, frozenset(choice.tools), parallel)

        if choice.guided or (constraint and (form or think)):
            for name in ("min_tokens", "ignore_eos"):
                if getattr(params, name):
                    raise ApiError(400, f"{name} cannot be combined with a forced call or a strict tool", param=name)
            grammar = ReplyConstraint(grammar=self._grammar(syntax, choice, constraint))
            params = replace(params, guided_json=None, structured_outputs=grammar)
        if params.skip_special_tokens and self._special & {*(think or ()), *(form.markers if form else ())}:
            return replace(params, skip_special_tokens=False), replace(syntax, hidden=self._hidden)
        return params, syntax

    def _effort(self, effort: str | None, options: dict[str, Any]) -> dict[str, object]:
        """`reasoning_effort`, as the template's own variable."""
        template = chat_template.template_text(self._tokenizer, options)
        if effort is not None and "reasoning_effort" in template:
            return {"reasoning_effort": effort}
        if effort == "none" and "enable_thinking" in template:
            return {"enable_thinking": False}
        if effort is None or (effort == "none" and not self._think_format(options)):
            return {}
        raise ApiError(400, f"the chat template has no place for reasoning_effort={effort!r}", param="reasoning_effort")

    def _think_format(self, options: dict[str, Any]) -> ThinkFormat | None:
        if self._settings.reasoning_parser is not None:
            return self._settings.think
        return reply_formats.find_think_format(chat_template.template_text(self._tokenizer, options))

    def _thinking(self, body: ChatBody, prompt: ChatPrompt) -> tuple[ThinkFormat | None, bool]:
        """The format of the thinking that may come, and whether the prompt has opened it."""
        think = self._think_format(prompt.options)
        if think is None or (text := prompt.text.rstrip()).endswith(think.close):
            return None, False
        if body.continue_final_message:
            own = str(prompt.messages[-1].get("content"))
            return (think, True) if own.rfind(think.open) > own.rfind(think.close) else (None, False)
        return think, text.endswith(think.open)

    def _grammar(self, syntax: ReplySyntax, choice: ToolChoice, content: StructuredOutputsParams | None) -> str:
        grammar, options = ReplyGrammar(self._added), []
        form: CallFormat | None = syntax.calls
        if form:
            arguments = {name: grammar.rule(choice.expression(name)) for name in choice.tools}
            or_text = not choice.forced and content is None
            options.append(grammar.calls(form, arguments, syntax.parallel and form.parallel, or_text))
        if content and not choice.forced:
            options.append(grammar.rule(json_expression(content)))
        thinking = grammar.thinking(syntax.think, syntax.thinking) if syntax.think else ""
        return grammar.lark(f"{thinking} ({' | '.join(options)})")
