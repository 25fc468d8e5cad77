"""A conversation's messages: their checks, and the shapes in which chat templates expect them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from attnlib import InvalidInputError
from attnlib.reference_engine import validation

Message: TypeAlias = dict[str, Any]

_IMAGE = {"type": "image"}
"""What a template sees of an image. Only `take_images` puts it in a message."""
_IMAGE_PARTS = "image_url", "image_pil"


def has_images(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(_is_image, content))


def take_images(conversation: object) -> tuple[list[Any], list[object]]:
    """The messages with a mark for each image, and those images in order, as URLs or as Pillow's."""
    messages, sources = validation.listed("a conversation", conversation, "messages"), []
    for i, message in enumerate(messages):
        if has_images(message):
            sources += [_source(part) for part in message["content"] if _is_image(part)]
            messages[i] = {**message, "content": [_IMAGE if _is_image(part) else part for part in message["content"]]}
    return messages, sources


def read_messages(conversation: object) -> list[Message]:
    """Checked copies without nulls. Content is text, a list of parts, or absent from a message that has calls."""
    given = validation.listed("a conversation", conversation, "messages")
    if not given:
        raise InvalidInputError("the conversation is empty")
    messages = []
    for i, each in enumerate(given):
        try:
            messages.append(_message(each))
        except InvalidInputError as error:
            raise InvalidInputError(f"messages[{i}]: {error}") from None
    return messages


def shapes(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation in each shape that a template may expect, starting with transformers' own."""
    seen = []
    for arguments in (_as_object, _as_text):
        for content in (dict, _joined, _in_parts):
            shape = [_with_arguments(content(message), arguments) for message in messages]
            if shape not in seen:
                seen.append(shape)
                yield shape


def function_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """The function of a call or a tool. OpenAI nests it, and transformers also takes it bare."""
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def with_function(item: Mapping[str, Any], **changes: object) -> dict[str, Any]:
    function = function_of(item)
    return {**item, **changes} if function is item else {**item, "function": {**function, **changes}}


def _message(given: Any) -> Message:
    if hasattr(given, "model_dump"):  # a reply from OpenAI's client, passed back as it came
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str) or not given["role"]:
        validation.refuse("a message", '{"role": ..., "content": ...}', given)
    message = {name: value for name, value in given.items() if value is not None}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(each) for each in validation.listed("tool_calls", calls, "calls")]
    else:
        message.pop("tool_calls", None)  # Llama 3's template takes the key alone for a call
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    content = message.get("content")
    if isinstance(content, list | tuple):
        message["content"] = [_part(each) for each in content]
        # Without text, nothing could show that it was misprinted.
        if not any(part.get("text", "").strip() for part in message["content"]):
            return _joined(message)
    elif not isinstance(content, str) and not (content is None and (calls or message.get("reasoning_content"))):
        validation.refuse("a message's content", "text", content)
    return message


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def _source(part: Mapping[str, Any]) -> object:
    source = part.get(part["type"])
    if not isinstance(source, Mapping):
        return source
    if source.get("detail") not in (None, "auto", "high"):
        validation.refuse("an image's detail", '"auto" or "high"', source["detail"])
    return source.get("url")


def _part(part: object) -> dict[str, Any]:
    if part is _IMAGE:
        return _IMAGE
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        validation.refuse("a message's content", "text", part)
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        validation.refuse("a message's content", "text", part)
    return {**part, "type": "text"}


def _call(call: object) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function_of(call).get("name"), str):
        validation.refuse("a tool call", '{"function": {"name": ..., "arguments": ...}}', call)
    _as_object(function_of(call).get("arguments"))
    if (function := function_of(call)) is call:
        return dict(call)
    # Mistral's template prints the function whole. OpenAI's client puts its name last, and adds `parsed_arguments`.
    rest = {key: value for key, value in function.items() if key != "parsed_arguments"}
    return {**call, "function": {"name": function["name"], **rest}}


def _as_object(arguments: object) -> dict[str, Any]:
    try:
        value = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"a tool call's arguments are not valid JSON: {error}") from None
    if not isinstance(value, Mapping | None):
        validation.refuse("a tool call's arguments", "a JSON object", arguments)
    return dict(value or {})


def _as_text(arguments: object) -> str:
    if isinstance(arguments, str) and arguments.strip():
        return arguments
    return json.dumps(_as_object(arguments), ensure_ascii=False, default=str)


def _with_arguments(message: Message, convert: Any) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [with_function(c, arguments=convert(function_of(c).get("arguments"))) for c in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _joined(message: Message) -> Message:
    content = message.get("content", "")
    if not isinstance(content, str) and _IMAGE in content:
        return message
    return message | {"content": content if isinstance(content, str) else "\n".join(part["text"] for part in content)}


def _in_parts(message: Message) -> Message:
    content = message.get("content", "")
    return message | {"content": [_part(content)] if isinstance(content, str) else content}
