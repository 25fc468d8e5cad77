"""The loop: admit a request, then schedule, run and sample one step at a time."""

import itertools
import secrets
from dataclasses import replace

import torch
from tokenizers import Tokenizer
from torch import Tensor

from attnlib import AttnlibError, InvalidInputError
from attnlib.reference_engine import arguments, sampler
from attnlib.reference_engine.outputs import CompletionOutput, Logprobs, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.runner import Runner
from attnlib.reference_engine.scheduler import Scheduler
from attnlib.reference_engine.sequence import Sequence
from attnlib.reference_engine.text import Detokenizer


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        max_model_len: int,
        end_tokens: frozenset[int],
        seed: int | None,
    ) -> None:
        self.runner, self.scheduler, self.tokenizer = runner, scheduler, tokenizer
        self.vocab_size, self.max_model_len, self.end_tokens = vocab_size, max_model_len, end_tokens
        self._generator = self._seeded(secrets.randbits(63) if seed is None else seed)
        self._ids = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def add(self, prompt_token_ids: object, params: SamplingParams, prompt: str | None = None) -> RequestOutput:
        """Queue a request, and return the output that `step` fills. A refused request changes nothing."""
        params = replace(params)  # checks it again, since its owner may have changed it
        tokens = arguments.listed("prompt_token_ids", prompt_token_ids, "token ids")
        max_len = self._max_len(len(tokens), params)
        tokens = arguments.token_ids("the prompt", tokens, self.vocab_size)
        end_tokens = self._end_tokens(params)
        for name in ("logprobs", "prompt_logprobs"):
            arguments.integer(name, getattr(params, name) or 0, least=-1, most=self.vocab_size)
        if params.stop and self.tokenizer is None:
            raise InvalidInputError("stop strings need a tokenizer, and skip_tokenizer_init is set; use stop_token_ids")

        outputs = [CompletionOutput(i, logprobs=None if params.logprobs is None else []) for i in range(params.n)]
        request = RequestOutput(str(next(self._ids)), prompt, tokens, outputs)
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]
        for output in outputs:
            sequence = Sequence(request, output, params, max_len, end_tokens)
            if self.tokenizer is not None and params.detokenize:
                sequence.detokenizer = Detokenizer(self.tokenizer, tokens, params.skip_special_tokens)
            if params.seed is not None:
                sequence.generator = self._seeded(params.seed + output.index)
            self.scheduler.waiting.append(sequence)
        return request

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Run one batch, and return the sequences that gained a token."""
        chunks = self.scheduler.schedule()
        logits = self.runner.run(chunks)
        if not logits.amax(dim=1).isfinite().all():
            raise AttnlibError("the model's logits are not finite; if it runs in float16, try bfloat16 or float32")
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        last, *scored = logits.split([len(sequences), *(len(chunk.scored) for chunk in chunks)])
        for (sequence, _, end, positions, _), rows in zip(chunks, scored, strict=True):
            sequence.computed = end
            if positions and sequence.request.prompt_logprobs is not None:
                following = sequence.tokens[positions.start + 1 : positions.stop + 1]
                sequence.request.prompt_logprobs += self._score(
                    sequence, rows, following, sequence.params.prompt_logprobs
                )
        for row, token in enumerate(sampler.sample(last, sequences, self._generator)):
            sequence, wanted = sequences[row], sequences[row].params.logprobs
            sequence.append(
                token, None if wanted is None else self._score(sequence, last[row, None], [token], wanted)[0]
            )
            if sequence.output.finish_reason:
                self.scheduler.finish(sequence)
        return sequences

    def _max_len(self, prompt_len: int, params: SamplingParams) -> int:
        """The length at which the request stops, once it is known to fit."""
        if not prompt_len:
            raise InvalidInputError("the prompt is empty")
        if prompt_len + max(params.min_tokens, 1) > self.max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: its {prompt_len} tokens and at least {max(params.min_tokens, 1)} of output "
                f"exceed max_model_len={self.max_model_len}"
            )
        pool = self.scheduler.pool
        room = pool.capacity + 1  # the last token's keys are never stored
        wanted = params.max_tokens or max(room - prompt_len, params.min_tokens, 1)
        max_len = min(prompt_len + wanted, self.max_model_len)
        if max_len > room:
            raise InvalidInputError(
                f"the request is too large for the pool: {prompt_len} prompt and {max_len - prompt_len} output tokens, "
                f"but {pool.num_pages} pages hold {pool.capacity}; raise num_pages or lower max_tokens"
            )
        return max_len

    def _end_tokens(self, params: SamplingParams) -> frozenset[int]:
        tokens = frozenset(arguments.token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size))
        tokens |= frozenset() if params.ignore_eos else self.end_tokens
        if params.min_tokens and len(tokens) == self.vocab_size:
            raise InvalidInputError("min_tokens cannot be met, since every token of the vocabulary is a stop token")
        return tokens

    def _score(self, sequence: Sequence, logits: Tensor, tokens: list[int], alternatives: int | None) -> list[Logprobs]:
        positions = sampler.score(logits, tokens, alternatives or 0)
        if self.tokenizer is not None and sequence.params.detokenize:
            for position in positions:
                for token, entry in position.items():
                    entry.decoded_token = self.tokenizer.decode([token], skip_special_tokens=False)
        return positions

    def _seeded(self, seed: int) -> torch.Generator:
        return torch.Generator(self.runner.device).manual_seed(seed)
