"""The loop: admit a request, then schedule, run and sample one step at a time."""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnlib import AttnlibError
from attnlib.reference_engine.execution.model_runner import Runner
from attnlib.reference_engine.outputs import FinishReason, Logprobs, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.sampling import sampler
from attnlib.reference_engine.sampling.logprobs import Scores
from attnlib.reference_engine.scheduling.admission import Admission
from attnlib.reference_engine.scheduling.scheduler import Chunk, Scheduler
from attnlib.reference_engine.scheduling.sequence import Sequence
from attnlib.reference_engine.transfer import Download, upload

if TYPE_CHECKING:
    from attnlib.reference_engine.text.grammar import Grammars

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try bfloat16 or float32"


@dataclass
class _Draw:
    """A step's results, which the host has not read yet."""

    sequences: list[Sequence]
    tokens: Download
    scores: list[tuple[list[int], bool, Scores]] = field(default_factory=list)
    """Each covers some rows of `sequences`, which agree on whether to decode tokens."""
    prompt_scores: list[tuple[Sequence, Scores]] = field(default_factory=list)


class Engine:
    """One thread at a time may call `add`, `step` and `abort`."""

    def __init__(self, runner: Runner, scheduler: Scheduler, admission: Admission) -> None:
        self.runner, self.scheduler, self.admission = runner, scheduler, admission
        self.tokenizer, self.vocab_size = admission.tokenizer, admission.vocab_size
        self.max_model_len, self.end_tokens = admission.max_model_len, admission.end_tokens
        self.overlap = runner.device.type == "cuda"
        """Whether a step is queued before the tokens of the one before are read, so that the device never idles."""
        self._draw: _Draw | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._draw)

    @property
    def grammars(self) -> "Grammars":
        return self.admission.grammars

    def add(self, prompt_token_ids: object, params: SamplingParams, prompt: str | None = None) -> RequestOutput:
        """Queue a request, and return the output that `step` fills. A refused request changes nothing."""
        sequences = self.admission.sequences(prompt_token_ids, params, prompt)
        self.scheduler.waiting += sequences
        return sequences[0].request

    def abort(self, request: RequestOutput) -> None:
        """End a request's unfinished completions, and free their pages."""
        drawn = self._draw.sequences if self._draw else []
        for sequence in (*drawn, *self.scheduler.running, *self.scheduler.waiting):
            if sequence.request is request and not sequence.output.finish_reason:
                self._cut_short(sequence, "abort")

    def check(self) -> None:
        """Raise if a worker has ended. `step` does this too, so it is for an engine that is idle."""
        if self.runner.ranks:
            self.runner.ranks.check()

    def clear(self) -> None:
        """Drop every request and the prefix cache. After an exception in `step`, this makes the engine usable again."""
        self._draw = None
        self.scheduler.clear()

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Run one batch, and return the sequences whose output has changed. With `overlap`, those lag by a step."""
        with torch.accelerator.device_index(self.runner.device.index):
            # Longest first, so that attention's last programs are short ones.
            chunks = sorted(self.scheduler.schedule(), key=attrgetter("end"), reverse=True)
            logits = self.runner.run(chunks) if chunks else None
            changed = self._read()  # penalties and grammars need these tokens, and the forward pass did not
            if logits is not None:
                changed += [failed for failed in self._sample(chunks, logits) if failed not in changed]
            return changed if self.overlap else changed + self._read()

    def _sample(self, chunks: list[Chunk], logits: Tensor) -> list[Sequence]:
        """Queue the draw and the scores. Returns the sequences that their grammar failed."""
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        masks, failed = {}, []
        for row, sequence in enumerate(sequences):
            if sequence.guide and not sequence.output.finish_reason:
                try:
                    masks[row] = sequence.guide.mask()
                except AttnlibError as error:
                    self._cut_short(sequence, "error", str(error))
                    failed.append(sequence)
        first, tokens = len(sequences), self.runner.drawn[: len(sequences)]
        if sequences:
            sampler.sample(self.runner.kernels, logits[:first], sequences, masks, tokens)
        self._draw = draw = _Draw(sequences, Download(tokens))

        alike = defaultdict(list)
        for row, sequence in enumerate(sequences):
            if sequence.params.logprobs is not None:
                alike[sequence.params.logprobs, sequence.params.detokenize].append(row)
        for (alternatives, decoded), rows in alike.items():
            where = upload(rows, logits.device)
            draw.scores.append((rows, decoded, Scores(logits[where], tokens[where], alternatives)))
        for chunk in chunks:
            sequence, scored = chunk.sequence, chunk.scored
            if scored:
                following = upload(sequence.tokens[scored.start + 1 : scored.stop + 1], logits.device)
                scores = Scores(logits[first : first + len(scored)], following, sequence.params.prompt_logprobs or 0)
                draw.prompt_scores.append((sequence, scores))
                first += len(scored)
            if sequence.tables:  # it may have ended since it was scheduled, on the token that was just read
                self.scheduler.advance(chunk)
        for row, sequence in enumerate(sequences):
            if sequence.tables and sequence.needs_one_more:
                self.scheduler.remove(sequence)  # whatever it drew is its last token
            sequence.draw = row
        return failed

    def _read(self) -> list[Sequence]:
        """Wait for the latest draw, and give its tokens to their sequences."""
        draw, self._draw = self._draw, None
        if draw is None:
            return []
        [tokens] = draw.tokens.wait(self.check if self.runner.ranks else None)
        logprobs, changed = dict[int, Logprobs](), []
        for rows, decoded, scores in draw.scores:
            logprobs.update(zip(rows, scores.wait(self.tokenizer if decoded else None), strict=True))
        for sequence, scores in draw.prompt_scores:
            assert sequence.request.prompt_logprobs is not None
            sequence.request.prompt_logprobs += scores.wait(self.tokenizer if sequence.params.detokenize else None)
        for row, (sequence, token) in enumerate(zip(draw.sequences, tokens, strict=True)):
            if not sequence.output.finish_reason:
                scheduled = not sequence.needs_one_more
                try:
                    if token < 0:
                        raise AttnlibError(NOT_FINITE)
                    if sequence.guide:
                        sequence.guide.accept(token)
                    sequence.append(token, logprobs.get(row))
                except AttnlibError as error:
                    sequence.finish("error", str(error))
                if scheduled and sequence.output.finish_reason:
                    self.scheduler.remove(sequence)
                changed.append(sequence)
            sequence.draw = None
        return changed

    def _cut_short(self, sequence: Sequence, reason: FinishReason, cause: str | None = None) -> None:
        """End an unfinished sequence. One that has drawn its last token has left the scheduler already."""
        if sequence.draw is None or not sequence.needs_one_more:
            self.scheduler.remove(sequence)
        sequence.finish(reason, cause)
