"""The slow work before a request reaches the engine: templates, tokenizing and grammars. Any thread may do it."""

import inspect
from typing import NamedTuple

from attnlib.reference_engine import validation
from attnlib.reference_engine.llm import LLM
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.server.protocol import ApiError, Body, ChatBody, CompletionBody
from attnlib.reference_engine.text.prompts import Encoded, encode_chat, encode_prompt


class EngineInput(NamedTuple):
    prompts: list[tuple[str | None, list[int]]]
    """Each one's text, if it came as text, and its token ids."""
    params: SamplingParams
    reply: bool = False
    """Whether the output is a message of its own, and does not continue the prompt's text."""


class Preprocessor:
    def __init__(self, llm: LLM) -> None:
        self._llm, self._grammars = llm, llm.engine.admission.grammars
        self.tokenizer = llm.engine.admission.hf_tokenizer
        self.vocabulary = llm.engine.admission.vocabulary
        if self.tokenizer is not None:
            self.tokenizer.encode("")  # the first call may change its settings, which fails while another thread reads

    def completion(self, body: CompletionBody) -> EngineInput:
        params = body.params(
            prompt_logprobs=body.logprobs if body.echo else None, **({"max_tokens": 1} if body.echo_only else {})
        )
        if body.echo:
            self._needs_tokenizer("echo")
        inputs = self._input(body, params, [self._encode(prompt) for prompt in body.prompt])
        for i, (text, tokens) in enumerate(inputs.prompts):
            if body.echo and text is None:
                ids = validation.token_ids("the prompt", tokens, self._llm.engine.vocab_size)
                inputs.prompts[i] = self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False), tokens
        return inputs

    def chat(self, body: ChatBody) -> EngineInput:
        params = body.params(max_tokens=body.max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
        self._needs_tokenizer("chat")
        # Refuse transformers' own arguments: one of them is the template, which would let a client run code.
        if taken := body.chat_template_kwargs.keys() & inspect.signature(self.tokenizer.apply_chat_template).parameters:
            raise ApiError(400, f"chat_template_kwargs may not set {min(taken)}", param="chat_template_kwargs")
        options = body.chat_template_kwargs | {
            "chat_template": None,
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        prompt = encode_chat(self.tokenizer, self._llm.max_model_len, options, body.messages)
        return self._input(body, params, [prompt])

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes. Decoding it alone would lose a leading space, or its part of a character."""
        if self.vocabulary is None:
            return b"token_id:%d" % token
        return piece.data if (piece := self.vocabulary.piece(token)) else b""

    def _encode(self, prompt: object) -> Encoded:
        if isinstance(prompt, list):
            return None, prompt
        if not isinstance(prompt, str):
            validation.refuse("prompt", "text, a list of token ids, or a list of either", prompt)
        self._needs_tokenizer("a text prompt")
        return encode_prompt(self._llm.get_tokenizer, self._llm.max_model_len, prompt)

    def _input(self, body: Body, params: SamplingParams, encoded: list[Encoded]) -> EngineInput:
        prompts = [(text, validation.listed("prompt", tokens, "token ids")) for text, tokens in encoded]
        # The engine would cut the output short, but OpenAI's clients expect a refusal.
        longest, wanted = max(len(tokens) for _, tokens in prompts), body.max_tokens or 1
        if longest + wanted > self._llm.max_model_len:
            raise ApiError(
                400,
                f"the request is too long: {longest} tokens of prompt and {wanted} of output exceed "
                f"max_model_len={self._llm.max_model_len}",
                code="context_length_exceeded",
            )
        # Fill the grammar and vocabulary caches here, so that neither the engine's thread nor the event loop waits.
        if params.guided:
            self._grammars.guide(params)
        return EngineInput(prompts, params, reply=isinstance(body, ChatBody) and not body.continue_final_message)

    def _needs_tokenizer(self, what: str) -> None:
        if self.tokenizer is None:
            raise ApiError(400, f"{what} needs a tokenizer, and the server runs with --skip-tokenizer-init")
