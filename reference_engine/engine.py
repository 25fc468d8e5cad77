"""The loop: admit a request, then schedule, run and sample one step at a time."""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from attnlib import AttnlibError
from attnlib.reference_engine.execution.model_runner import ModelRunner
from attnlib.reference_engine.outputs import FinishReason, Logprobs, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.sampling import sampler
from attnlib.reference_engine.sampling.logprobs import PendingLogprobs
from attnlib.reference_engine.sampling.token_counts import TokenCounts
from attnlib.reference_engine.scheduling.admission import Admission
from attnlib.reference_engine.scheduling.drafts import Drafter
from attnlib.reference_engine.scheduling.scheduler import Chunk, Scheduler
from attnlib.reference_engine.scheduling.sequence import Draft, Sequence
from attnlib.reference_engine.text.guide import collect
from attnlib.reference_engine.transfer import Download, upload

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try bfloat16 or float32"
_IDLE_SECONDS = 0.005  # that a step waits if every sequence is stalled


@dataclass
class _PendingOutput:
    """A step's results, which the host has not read yet."""

    sequences: list[Sequence]
    tokens: Download
    """A row for each of `sequences`, and then for each node of `drafts`."""
    drafts: dict[Sequence, tuple[Draft, int]]
    """Each with its first row."""
    logprobs: list[tuple[list[int], bool, PendingLogprobs]] = field(default_factory=list)
    """Each covers some of those rows, which agree on whether to detokenize."""
    prompt_logprobs: list[tuple[Sequence, PendingLogprobs]] = field(default_factory=list)


class Engine:
    """One thread at a time may call `add`, `step` and `abort`."""

    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, admission: Admission, drafter: Drafter | None = None
    ) -> None:
        self.runner, self.scheduler, self.admission, self.drafter = runner, scheduler, admission, drafter
        self.tokenizer, self.vocab_size = admission.tokenizer, admission.vocab_size
        self.overlap = runner.device.type == "cuda"
        """Whether a step is launched before the previous step's tokens are read, so that the device never idles."""
        self.mask_seconds: float | None = None
        """How long a step waits for grammars, before it goes on without the late ones. `None` keeps runs repeatable."""
        self._pending: _PendingOutput | None = None
        self._counts = TokenCounts()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._pending)

    def add(
        self, prompt_token_ids: object, params: SamplingParams, prompt: str | None = None, *, reply: bool = False
    ) -> RequestOutput:
        """Queue a request, and return the output that `step` fills. A refused request changes nothing.

        The text of a `reply` is decoded alone, as a chat's is. Any other continues the prompt.
        """
        sequences = self.admission.sequences(prompt_token_ids, params, prompt, reply)
        self.scheduler.waiting += sequences
        return sequences[0].request

    def abort(self, *requests: RequestOutput) -> None:
        """End the requests' unfinished completions, and free their pages."""
        sampled, ended = self._pending.sequences if self._pending else [], set(map(id, requests))
        for sequence in (*sampled, *self.scheduler.running, *self.scheduler.waiting):
            if id(sequence.request) in ended and not sequence.output.finish_reason:
                self._end_early(sequence, "abort")

    def check(self) -> None:
        """Raise if a worker has ended. `step` does this too, so call it only while the engine is idle."""
        if self.runner.tp_group:
            self.runner.tp_group.check()

    def clear(self) -> None:
        """Drop every request and the prefix cache. After an exception in `step`, this makes the engine usable again."""
        for sequence in (*self.scheduler.running, *(self._pending.sequences if self._pending else ())):
            if sequence.guide:
                sequence.guide.close()
        self._pending = None
        self.scheduler.clear()

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Run one batch, and return the sequences whose output has changed. With `overlap`, those lag by a step."""
        with torch.accelerator.device_index(self.runner.device.index):
            stalled = [sequence.guide for sequence in self.scheduler.running if sequence.stalled and sequence.guide]
            if stalled:
                collect(stalled, 0)
                for sequence in self.scheduler.running:
                    sequence.stalled &= not (sequence.guide and sequence.guide.ready)
            changed, chunks = self._schedule_drafts(self.drafter) if self.drafter else ([], self.scheduler.schedule())
            chunks.sort(key=attrgetter("end"), reverse=True)  # so that attention's last programs are short ones
            logits = self.runner.run(chunks) if chunks else None
            changed += self._read_pending()  # penalties and grammars need the previous tokens on the host
            if logits is not None:
                changed += [failed for failed in self._sample(chunks, logits) if failed not in changed]
            elif not changed:
                collect(stalled, _IDLE_SECONDS, any_one=True)
            return changed if self.overlap else changed + self._read_pending()

    def _schedule_drafts(self, drafter: Drafter) -> tuple[list[Sequence], list[Chunk]]:
        """A step with drafts needs the tokens before it, and so does the step after it. Others still overlap."""
        changed = self._read_pending() if self._pending and self._pending.drafts else []
        if not (chosen := drafter.choose(self.scheduler.running)):
            return changed, self.scheduler.schedule()
        return changed + self._read_pending(), drafter.extend(self.scheduler.schedule(), chosen)

    def _sample(self, chunks: list[Chunk], logits: Tensor) -> list[Sequence]:
        """Launch sampling and log-probabilities. Returns the sequences whose grammar failed."""
        chunks, logits = self._without_late_masks(chunks, logits)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        masks, failed = {}, []
        for row, sequence in enumerate(sequences):
            if sequence.guide and not sequence.output.finish_reason:
                try:
                    masks[row] = sequence.guide.mask()
                except AttnlibError as error:
                    self._end_early(sequence, "error", str(error))
                    failed.append(sequence)
        owners, depths, drafts = sequences[:], [0] * len(sequences), {}
        for chunk in chunks if self.drafter else ():
            if chunk.draft:
                drafts[chunk.sequence] = chunk.draft, len(owners)
                owners += [chunk.sequence] * len(chunk.draft.tokens)
                depths += chunk.draft.depths
        first = len(owners)
        tokens = self.runner.sampled.new_empty(first) if drafts else self.runner.sampled[:first]
        if owners:
            sampler.sample(self.runner.kernels, logits[:first], owners, masks, tokens, self._counts, depths)
        self._pending = pending = _PendingOutput(sequences, Download(tokens), drafts)

        groups = defaultdict(list)
        for row, sequence in enumerate(owners):
            if sequence.params.logprobs is not None:
                groups[sequence.params.logprobs, sequence.params.detokenize].append(row)
        for (num_top, detokenize), rows in groups.items():
            where = upload(rows, logits.device)
            pending.logprobs.append((rows, detokenize, PendingLogprobs(logits[where], tokens[where], num_top)))
        for chunk in chunks:
            sequence, scored = chunk.sequence, chunk.scored
            if scored:
                next_tokens = upload(sequence.tokens[scored.start + 1 : scored.stop + 1], logits.device)
                own, num_top = logits[first : first + len(scored)], sequence.params.prompt_logprobs or 0
                pending.prompt_logprobs.append((sequence, PendingLogprobs(own, next_tokens, num_top)))
                first += len(scored)
            if sequence.tables:  # it may have ended since it was scheduled, on the token that was just read
                self.scheduler.advance(chunk)
        for row, sequence in enumerate(sequences):
            if sequence.tables and sequence.next_is_last:
                self.scheduler.remove(sequence)  # it needs no further step, whichever token it sampled
            sequence.pending_row = row
        return failed

    def _without_late_masks(self, chunks: list[Chunk], logits: Tensor) -> tuple[list[Chunk], Tensor]:
        """Stall each sequence whose mask is late. Its last token runs again once the mask has come."""
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        guides = {row: s.guide for row, s in enumerate(sampling) if s.guide and not s.output.finish_reason}
        collect(guides.values(), self.mask_seconds)
        if not (late := {row for row, guide in guides.items() if not guide.ready}):
            return chunks, logits
        for row in late:
            sampling[row].stalled = True
        chunks = [c._replace(end=c.end - 1, samples=False) if c.sequence.stalled else c for c in chunks]
        return chunks, logits[upload([row for row in range(len(logits)) if row not in late], logits.device).long()]

    def _read_pending(self) -> list[Sequence]:
        """Wait for the tokens that were sampled last, and append them to their sequences."""
        pending, self._pending = self._pending, None
        if pending is None:
            return []
        [tokens] = pending.tokens.wait(self.check if self.runner.tp_group else None)
        logprobs, changed, vocabulary = dict[int, Logprobs](), [], self.admission.vocabulary
        for rows, detokenize, queued in pending.logprobs:
            logprobs.update(zip(rows, queued.wait(vocabulary if detokenize else None), strict=True))
        for sequence, queued in pending.prompt_logprobs:
            sequence.score(queued.wait(vocabulary if sequence.params.detokenize else None))
        for row, sequence in enumerate(pending.sequences):
            if not sequence.output.finish_reason:
                scheduled = not sequence.next_is_last
                _append(sequence, tokens[row], logprobs.get(row))
                if self.drafter and sequence in pending.drafts:
                    (draft, first), taken = pending.drafts[sequence], []
                    for node in draft.accepted(tokens[row], tokens[first:]):
                        if not sequence.output.finish_reason:
                            _append(sequence, tokens[first + node], logprobs.get(first + node))
                            taken.append(node)
                    self.drafter.settle(sequence, draft, taken)
                if scheduled and sequence.output.finish_reason:
                    self.scheduler.remove(sequence)
                if sequence.guide and sequence.output.finish_reason:
                    sequence.guide.close()
                changed.append(sequence)
            sequence.pending_row = None
        collect((s.guide for s in changed if s.guide and not s.output.finish_reason), 0)  # to start on the next masks
        return changed

    def _end_early(self, sequence: Sequence, reason: FinishReason, cause: str | None = None) -> None:
        """End an unfinished sequence. One whose last token is pending has left the scheduler already."""
        if sequence.pending_row is None or not sequence.next_is_last:
            self.scheduler.remove(sequence)
        if sequence.guide:
            sequence.guide.close()
        sequence.finish(reason, cause)


def _append(sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
    try:
        if token < 0:
            raise AttnlibError(NOT_FINITE)
        if sequence.guide:
            sequence.guide.accept(token)
        sequence.append(token, logprobs)
    except AttnlibError as error:
        sequence.finish("error", str(error))
