"""From what a user passes as a prompt or a conversation to token ids."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine import validation
from attnlib.reference_engine.text import chat_template
from attnlib.reference_engine.text.images import Image, ImageReader, listed_images
from attnlib.reference_engine.text.messages import Message, take_images

Encoded: TypeAlias = tuple[str | None, object]
"""The prompt's text, if it has one, and its token ids, which the engine checks."""

_SURELY_SHORT = 100_000  # characters that take no noticeable time to tokenize


class Encoder:
    """Encodes prompts that may have images. In place of a reader, `images` may be why the engine takes none."""

    def __init__(self, get_tokenizer: Callable[[], Any], max_model_len: int, images: ImageReader | str) -> None:
        self._get_tokenizer, self._max_model_len, self._images = get_tokenizer, max_model_len, images

    def prompt(self, prompt: object) -> tuple[Encoded, tuple[Image, ...]]:
        if not isinstance(prompt, Mapping):
            return encode_prompt(self._get_tokenizer, self._max_model_len, prompt), ()
        fields = dict(prompt)
        if not (sources := listed_images(fields.pop("multi_modal_data", None))):
            return encode_prompt(self._get_tokenizer, self._max_model_len, fields), ()
        reader, text = self.reader(), fields.get("prompt")
        if isinstance(text, str) and "prompt_token_ids" not in fields:
            fields["prompt"] = reader.marked(text, self._get_tokenizer())
        tokens, images = reader.place(encode_prompt(self._get_tokenizer, self._max_model_len, fields)[1], sources)
        return (text, tokens), images

    def chat(self, options: dict[str, Any], conversation: object) -> tuple[Encoded, tuple[Image, ...]]:
        tokenizer, (messages, sources) = self._get_tokenizer(), take_images(conversation)
        if not sources:
            return encode_chat(tokenizer, self._max_model_len, options, messages), ()
        self.reader()  # a template may have no place for images, which would hide the cause
        text = chat_template.render(tokenizer, chat_template.fit(tokenizer, messages, options), options)
        tokens, images = self.with_images(text, sources)
        return (text, tokens), images

    def with_images(self, text: str, sources: list[object]) -> tuple[list[int], tuple[Image, ...]]:
        """`text` is from a chat template."""
        reader, tokenizer = self.reader(), self._get_tokenizer()
        if getattr(tokenizer, "sanitize_control_tokens", False):
            raise UnsupportedError("images cannot be combined with a tokenizer that sets sanitize_control_tokens")
        return reader.place(_tokenize(tokenizer, self._max_model_len, reader.marked(text, tokenizer), False), sources)

    def reader(self) -> ImageReader:
        if isinstance(self._images, str):
            raise InvalidInputError(f"this engine takes no images: {self._images}")
        return self._images


def encode_prompt(
    get_tokenizer: Callable[[], Any], max_model_len: int, prompt: object, add_special_tokens: bool = True
) -> Encoded:
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    text = fields.pop("prompt", None)
    if fields.keys() == {"prompt_token_ids"} and isinstance(text, str | None):
        return text, fields["prompt_token_ids"]
    if fields or not isinstance(text, str):
        validation.refuse("a prompt", 'text or {"prompt_token_ids": [...]}', prompt)
    return text, _tokenize(get_tokenizer(), max_model_len, text, add_special_tokens)


def encode_chat(tokenizer: Any, max_model_len: int, options: dict[str, Any], conversation: object) -> Encoded:
    """`options` are those of transformers' `apply_chat_template`."""
    messages = chat_template.fit(tokenizer, conversation, options)
    text = chat_template.render(tokenizer, messages, options)
    return text, chat_tokens(tokenizer, max_model_len, options, messages, text)


def chat_tokens(
    tokenizer: Any, max_model_len: int, options: dict[str, Any], messages: list[Message], text: str
) -> list[int]:
    """The tokens of `text`, which is what the template made of `messages`."""
    tokens = _tokenize(tokenizer, max_model_len, text, add_special_tokens=False)  # the template adds them
    if getattr(tokenizer, "sanitize_control_tokens", False):  # control tokens in the messages are to stay text
        return list(tokenizer.apply_chat_template(messages, return_dict=False, **options))
    return tokens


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
