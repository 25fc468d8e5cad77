"""From a request to its sequences, or to the reason why it cannot run."""

import itertools
import secrets
from array import array
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from importlib.util import find_spec
from random import Random
from typing import Any, NamedTuple

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine import validation
from attnlib.reference_engine.outputs import CompletionOutput, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.scheduling.scheduler import MAX_SCORED
from attnlib.reference_engine.scheduling.sequence import Sequence, Span
from attnlib.reference_engine.text.constraints import source_of
from attnlib.reference_engine.text.grammar import GrammarCompiler
from attnlib.reference_engine.text.guide import Matcher
from attnlib.reference_engine.text.images import Image
from attnlib.reference_engine.text.vocabulary import Vocabulary


class Checked(NamedTuple):
    """A request's parameters, which several prompts may share."""

    params: SamplingParams
    end_tokens: frozenset[int]
    matcher: Matcher | None
    """Its grammar is not compiled yet."""


class Admission:
    def __init__(
        self,
        tokenizer: Any,
        *,
        vocab_size: int,
        max_model_len: int,
        capacity: int,
        end_tokens: frozenset[int],
        seed: int | None,
        max_span: int = 0,
        prefix_lm: bool = False,
        whole_images: bool = False,
    ) -> None:
        """`tokenizer` is transformers', or `None`. The pool holds `capacity` tokens of one sequence.

        A step holds `max_span` tokens. With `prefix_lm`, each prompt is a span that sees itself whole, and with
        `whole_images` each image is.
        """
        self._max_span, self._prefix_lm, self._whole_images = max_span, prefix_lm, whole_images
        self.hf_tokenizer, self.tokenizer = tokenizer, None if tokenizer is None else tokenizer.backend_tokenizer
        self.vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer)
        self.vocab_size, self.max_model_len, self.end_tokens = vocab_size, max_model_len, end_tokens
        self._capacity, self._ids = capacity, itertools.count()
        self._random = _seeded(secrets.randbits(63) if seed is None else seed)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        if find_spec("llguidance") is None:
            raise UnsupportedError("guided decoding needs llguidance: pip install 'attnlib[engine]'")
        return GrammarCompiler(self.tokenizer, self.vocab_size)

    def close(self) -> None:
        if "grammars" in vars(self):
            self.grammars.close()

    def sequences(
        self,
        prompt_token_ids: object,
        params: SamplingParams,
        prompt: str | None,
        reply: bool = False,
        matchers: dict[object, Matcher] | None = None,
        images: tuple[Image, ...] = (),
    ) -> list[Sequence]:
        """Prompts that are given the same `matchers`, and have the same grammar, share a process and its tables."""
        checked = self.check(params)
        if matchers is not None and (own := checked.matcher):
            checked = checked._replace(matcher=matchers.setdefault((own.source, own.end_tokens), own))
        sequences = self.sequences_of(checked, prompt_token_ids, prompt, reply, images)
        if checked.matcher:  # to refuse it now. It is not held, since each of thousands of prompts may have its own.
            self.grammars.compile(checked.matcher.source)
            checked.matcher.check_ends()
        return sequences

    def check(self, params: SamplingParams) -> Checked:
        """Any thread may call this and `sequences_of`."""
        params = replace(params)  # validates it again, since the caller may have changed it
        end_tokens = self._end_tokens(params)
        validation.token_ids("logit_bias", list(params.logit_bias or ()), self.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            validation.integer(name, getattr(params, name) or 0, least=-1, most=self.vocab_size)
        if params.stop and self.tokenizer is None:
            raise InvalidInputError("stop strings need a tokenizer, and skip_tokenizer_init is set; use stop_token_ids")
        if (constraint := params.constraint) is None:
            return Checked(params, end_tokens, None)
        if self.tokenizer is None:
            raise InvalidInputError("guided decoding needs a tokenizer, and skip_tokenizer_init is set")
        return Checked(params, end_tokens, Matcher(self.grammars, source_of(constraint), end_tokens))

    def sequences_of(
        self,
        checked: Checked,
        prompt_token_ids: object,
        prompt: str | None,
        reply: bool,
        images: tuple[Image, ...] = (),
    ) -> list[Sequence]:
        params, end_tokens, matcher = checked
        tokens = validation.listed("prompt_token_ids", prompt_token_ids, "token ids")
        max_len = self._max_len(len(tokens), params)
        tokens = validation.token_ids("the prompt", tokens, self.vocab_size)
        spans = tuple(Span(image.start, image.end, image.digest, self._whole_images, image) for image in images)
        if self._prefix_lm:
            spans = (Span(0, len(tokens), sha256(array("q", tokens)).digest(), True),)
        for span in spans:
            self._check_span(span, params)

        outputs = [CompletionOutput(i, logprobs=None if params.logprobs is None else []) for i in range(params.n)]
        request = RequestOutput(str(next(self._ids)), prompt, tokens, outputs)
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]
        sequences = []
        for output in outputs:
            random = self._random if params.seed is None else _seeded(params.seed + output.index)
            guide = matcher.guide() if matcher else None
            sequence = Sequence(request, output, params, max_len, random, end_tokens, guide=guide, spans=spans)
            if self.vocabulary and params.detokenize:
                sequence.decode_with(self.vocabulary, reply)
            sequences.append(sequence)
        return sequences

    def _max_len(self, prompt_len: int, params: SamplingParams) -> int:
        """The length at which the request stops. Raises if it does not fit."""
        if not prompt_len:
            raise InvalidInputError("the prompt is empty")
        if prompt_len + max(params.min_tokens, 1) > self.max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: its {prompt_len} tokens and at least {max(params.min_tokens, 1)} of output "
                f"exceed max_model_len={self.max_model_len}"
            )
        room = self._capacity + 1  # the last token's keys are never stored
        wanted = params.max_tokens or max(room - prompt_len, params.min_tokens, 1)
        max_len = min(prompt_len + wanted, self.max_model_len)
        if max_len > room:
            raise InvalidInputError(
                f"the request is too large for the pool: {prompt_len} prompt and {max_len - prompt_len} output tokens, "
                f"but its pages hold {self._capacity}; raise num_pages or lower max_tokens"
            )
        return max_len

    def _check_span(self, span: Span, params: SamplingParams) -> None:
        size = span.whole * (span.end - span.start)
        cause = f"{size} tokens of the prompt see one another, and so must run in one step"
        if size > self._max_span:
            raise InvalidInputError(f"{cause}; raise max_num_batched_tokens, which is {self._max_span}")
        if size > MAX_SCORED and params.prompt_logprobs is not None:
            raise InvalidInputError(f"{cause}, which has prompt_logprobs for no more than {MAX_SCORED}")

    def _end_tokens(self, params: SamplingParams) -> frozenset[int]:
        tokens = frozenset(validation.token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size))
        tokens |= frozenset() if params.ignore_eos else self.end_tokens
        if params.min_tokens and len(tokens) == self.vocab_size:
            raise InvalidInputError("min_tokens cannot be met, since every token of the vocabulary is a stop token")
        return tokens


def _seeded(seed: int) -> Random:
    return Random(seed % 2**64)  # Random would give -n the same stream as n
