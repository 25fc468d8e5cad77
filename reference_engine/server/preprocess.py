"""The slow work before a request reaches the engine: templates and tokenizing. Any thread may do it."""

import threading
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakSet

from attnlib import InvalidInputError
from attnlib.reference_engine import validation
from attnlib.reference_engine.llm import LLM
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.server.chat import ChatModel, ChatPrompt, ChatSettings
from attnlib.reference_engine.server.pacing import pause, within
from attnlib.reference_engine.server.protocol import (
    MAX_TOKENIZED,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    TokenizeBody,
)
from attnlib.reference_engine.text.images import Image
from attnlib.reference_engine.text.prompts import Encoded, chat_tokens, encode_prompt
from attnlib.reference_engine.text.reply_parser import ReplySyntax

TEMPLATE_SECONDS = 30
"""Of processor time, for a large conversation. Gemma 4's template takes time in the square of its length."""
MAX_IMAGE_MEMORY = 2**32
"""Bytes of processed images, over all open requests. A small file can hold a large image."""


class EngineInput(NamedTuple):
    prompts: list[tuple[str | None, list[int]]]
    """Each one's text, if it came as text, and its token ids."""
    params: SamplingParams
    reply: bool = False
    """Whether the output is a message of its own, and does not continue the prompt's text."""
    images: tuple[Image, ...] = ()
    """Those of a chat, which has one prompt."""


class Preprocessor:
    def __init__(self, llm: LLM, settings: ChatSettings | None = None) -> None:
        settings = settings or ChatSettings()
        self._llm, self._encoder = llm, llm._encoder()
        self._images, self._images_lock = WeakSet[Image](), threading.Lock()
        self._defaults, self._max_tokens = llm.sampling_defaults
        self.tokenizer = llm.engine.admission.hf_tokenizer
        self.vocabulary = llm.engine.admission.vocabulary
        if self.tokenizer is not None:
            self.tokenizer.encode("")  # the first call may change its settings, which fails while another thread reads
            self._chat = ChatModel(self.tokenizer, settings)
        elif settings != ChatSettings():
            raise InvalidInputError("the flags for chat need a tokenizer, and --skip-tokenizer-init is set")

    def completion(self, body: CompletionBody) -> EngineInput:
        params = body.params(
            self._defaults,
            prompt_logprobs=body.logprobs if body.echo else None,
            **({"max_tokens": 1} if body.echo_only else {}),
        )
        if body.echo:
            self._needs_tokenizer("echo")
        inputs = self._input(body, params, [self._encode(prompt, body.add_special_tokens) for prompt in body.prompt])
        for i, (text, tokens) in enumerate(inputs.prompts):
            if body.echo and text is None:
                pause()
                ids = validation.token_ids("the prompt", tokens, self._llm.engine.vocab_size)
                inputs.prompts[i] = self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False), tokens
        return inputs

    def chat(self, body: ChatBody) -> tuple[EngineInput, ReplySyntax]:
        length = self._defaults.get("max_tokens") if body.max_tokens is None else body.max_tokens
        params = body.params(self._defaults, max_tokens=length, logprobs=body.top_logprobs if body.logprobs else None)
        self._needs_tokenizer("chat")
        prompt = self._chat_prompt(body)
        tokens, images = self._chat_tokens(prompt, self._llm.max_model_len)
        params, syntax = self._chat.reply(body, prompt, params)
        return self._input(body, params, [(prompt.text, tokens)])._replace(images=images), syntax

    def tokenize(self, body: TokenizeBody) -> dict[str, object]:
        """It takes text that is longer than the context, since clients count tokens to learn what to cut."""
        self._needs_tokenizer("/tokenize")
        chat = self._chat_prompt(body) if body.prompt is None else None
        text, limit = chat.text if chat else body.prompt or "", max(MAX_TOKENIZED, 8 * self._llm.max_model_len)
        if len(text) > limit:
            raise ApiError(400, f"the text has {len(text)} characters, and the limit is {limit}")
        if chat:
            tokens, _ = self._chat_tokens(chat, 4 * limit)
        else:
            tokens = self.tokenizer.encode(text, add_special_tokens=body.add_special_tokens, verbose=False)
        names = self.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._llm.max_model_len, "tokens": tokens, "token_strs": names}

    def detokenize(self, body: DetokenizeBody) -> dict[str, object]:
        self._needs_tokenizer("/detokenize")
        if len(body.tokens) > (limit := max(MAX_TOKENIZED, self._llm.max_model_len)):
            raise ApiError(400, f"there are {len(body.tokens)} tokens, and the limit is {limit}", param="tokens")
        ids = validation.token_ids("tokens", body.tokens, max(self._llm.engine.vocab_size, len(self.tokenizer)))
        return {"prompt": self.tokenizer.decode(ids)}

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes. Decoding it alone would lose a leading space, or its part of a character."""
        if self.vocabulary is None:
            return b"token_id:%d" % token
        return piece.data if (piece := self.vocabulary.piece(token)) else b""

    def _chat_prompt(self, body: Conversation) -> ChatPrompt:
        if body.has_images:
            self._encoder.reader()  # a template may have no place for images, which would hide the cause
        try:
            return within(TEMPLATE_SECONDS, lambda: self._chat.prompt(body))
        except TimeoutError:
            message = f"the chat template needs more than {TEMPLATE_SECONDS} s for these {len(body.messages)} messages"
            raise ApiError(400, message, param="messages") from None

    def _chat_tokens(self, prompt: ChatPrompt, limit: int) -> tuple[list[int], tuple[Image, ...]]:
        if not prompt.images:
            return chat_tokens(self.tokenizer, limit, prompt.options, prompt.messages, prompt.text), ()
        with self._images_lock:
            if sum(image.pixels.nbytes for image in self._images) > MAX_IMAGE_MEMORY:
                message = f"the images of open requests fill the limit of {MAX_IMAGE_MEMORY} bytes"
                raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
            tokens, images = self._encoder.with_images(prompt.text, prompt.images)
            self._images.update(images)
        return tokens, images

    def _encode(self, prompt: object, add_special_tokens: bool) -> Encoded:
        pause()
        if isinstance(prompt, list):
            return None, prompt
        if not isinstance(prompt, str):
            validation.refuse("prompt", "text, a list of token ids, or a list of either", prompt)
        self._needs_tokenizer("a text prompt")
        return encode_prompt(self._llm.get_tokenizer, self._llm.max_model_len, prompt, add_special_tokens)

    def _input(self, body: Body, params: SamplingParams, encoded: list[Encoded]) -> EngineInput:
        prompts = [(text, validation.listed("prompt", tokens, "token ids")) for text, tokens in encoded]
        if self._max_tokens and (params.max_tokens or 0) > self._max_tokens:
            params = replace(params, max_tokens=self._max_tokens)
        # The engine would cut the output short, but OpenAI's clients expect a refusal.
        longest, wanted = max(len(tokens) for _, tokens in prompts), body.max_tokens or 1
        if longest + wanted > self._llm.max_model_len:
            raise ApiError(
                400,
                f"the request is too long: {longest} tokens of prompt and {wanted} of output exceed "
                f"max_model_len={self._llm.max_model_len}",
                code="context_length_exceeded",
            )
        return EngineInput(prompts, params, reply=isinstance(body, ChatBody) and not body.continue_final_message)

    def _needs_tokenizer(self, what: str) -> None:
        if self.tokenizer is None:
            raise ApiError(400, f"{what} needs a tokenizer, and the server runs with --skip-tokenizer-init")
