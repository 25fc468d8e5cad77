"""From what a user passes as a prompt or a conversation to token ids."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from attnlib import InvalidInputError
from attnlib.reference_engine import validation

Encoded: TypeAlias = tuple[str | None, object]
"""The prompt's text, if it has one, and its token ids, which the engine checks."""

_SURELY_SHORT = 100_000  # characters that take no noticeable time to tokenize


def encode_prompt(get_tokenizer: Callable[[], Any], max_model_len: int, prompt: object) -> Encoded:
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    text = fields.pop("prompt", None)
    if fields.keys() == {"prompt_token_ids"} and isinstance(text, str | None):
        return text, fields["prompt_token_ids"]
    if fields or not isinstance(text, str):
        validation.refuse("a prompt", 'text or {"prompt_token_ids": [...]}', prompt)
    return text, _tokenize(get_tokenizer(), max_model_len, text, add_special_tokens=True)


def encode_chat(tokenizer: Any, max_model_len: int, options: dict[str, Any], conversation: object) -> Encoded:
    messages = [_message(each) for each in validation.listed("a conversation", conversation, "messages")]
    if not messages:
        raise InvalidInputError("the conversation is empty")
    if not (options["chat_template"] or tokenizer.chat_template):
        raise InvalidInputError(f"{tokenizer.name_or_path} has no chat template; give it a plain prompt, or a template")
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template may raise any exception
        raise InvalidInputError(f"the chat template refuses the conversation: {error}") from error
    return text, _tokenize(tokenizer, max_model_len, text, add_special_tokens=False)  # the template adds them


def _message(message: object) -> dict[str, Any]:
    """A message whose content is one string: a text template would print a list of parts as Python."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        validation.refuse("a message", '{"role": ..., "content": ...}', message)
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        validation.refuse("a message's content", "text", content)
    return {**message, "content": content}


def _tokenize(tokenizer: Any, max_model_len: int, text: str, add_special_tokens: bool) -> list[int]:
    if not text:  # a tokenizer that adds a start token would hide this
        raise InvalidInputError("the prompt is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"the prompt is not valid Unicode: {error}") from None
    size = _SURELY_SHORT
    while size < len(text) / 2:
        # Refuse huge text early. Later text changes only a prefix's last few tokens, so twice the limit is safe.
        if len(tokenizer.encode(text[:size], verbose=False)) > 2 * max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: {len(text)} characters exceed max_model_len={max_model_len}"
            )
        size *= 2
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
