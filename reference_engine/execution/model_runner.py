"""The model runner: one forward pass over a step, from its chunks to their logits."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from attnlib.reference_engine.distributed import TPGroup
from attnlib.reference_engine.execution.attention import PagedAttention
from attnlib.reference_engine.execution.cuda_graphs import CudaGraphs
from attnlib.reference_engine.execution.image_rows import ImageEncoder
from attnlib.reference_engine.execution.step import StepInput
from attnlib.reference_engine.kernels import kernels_for
from attnlib.reference_engine.models.base import Model, Write
from attnlib.reference_engine.scheduling.scheduler import Chunk
from attnlib.reference_engine.transfer import upload


class ModelRunner:
    def __init__(
        self, model: Model, attention: PagedAttention, vocab_size: int, max_seqs: int, tp_group: TPGroup | None
    ) -> None:
        self.model, self.attention, self.vocab_size, self.tp_group = model, attention, vocab_size, tp_group
        self.device = attention.layers[0].device
        self.kernels = kernels_for(self.device)
        self._has_spans, self._has_drafts = attention.allows("spans"), attention.allows("drafts")
        self.encoder: ImageEncoder | None = None
        self.graphs: CudaGraphs | None = None
        # Input ids index this: the identity, then the last sampled tokens, which the host may not have read yet.
        self._tokens = torch.arange(vocab_size + max_seqs, device=self.device).clamp_(max=vocab_size - 1)
        self.sampled = self._tokens[vocab_size:]
        """Where the sampler puts its tokens."""

    @torch.inference_mode()
    def warm_up(self, prompt_len: int) -> None:
        """Compile the kernels before the first request: attention's on a second thread, and the model's on this."""
        if self.model.capturable and self.device.type == "cuda":
            with ThreadPoolExecutor(1) as thread:
                attention = thread.submit(self.attention.warm_up, prompt_len)
                for count in (2, 1):
                    logits = self.dummy_run(count, count)
                self.kernels.sample(logits, [0.0], [0], self.sampled[:1])
                attention.result()

    @torch.inference_mode()
    def dummy_run(self, tokens: int, rows: int) -> Tensor:
        """A forward pass that skips attention, and so needs no KV cache."""
        zeros = torch.zeros(tokens, dtype=torch.int64, device=self.device)
        return self.model.logits(self.model.hidden(zeros, zeros, _skip_attention, zeros[:rows]))

    @torch.inference_mode()
    def capture(self, max_tokens: int, draft_tokens: int = 0) -> None:
        """Replay steps from CUDA graphs, where the model and the backends allow."""
        if self.model.capturable and self.attention.supports_graphs() and not self.tp_group:

            def forward(inputs: Tensor) -> Tensor:
                hidden = self.model.hidden(self._tokens[inputs[0]], inputs[1], self.attention.attend(inputs[2:]))
                # Each graph keeps its output, so only the one that most depends on the host goes on to the logits.
                return self.model.logits(hidden) if len(hidden) == 1 else hidden

            self.graphs = CudaGraphs(forward, self.attention, len(self.sampled), max_tokens, draft_tokens)

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Logits for every chunk that samples, in order, and then for every scored position or draft token.

        They are valid until the next step.
        """
        step = StepInput.of(chunks, self.attention.page_size, self.vocab_size)
        if self._has_spans:
            step = step.with_spans(chunks)
        if self.encoder:
            step = self.encoder.add_to(step, chunks)
        if self._has_drafts:
            step = step.with_drafts(chunks)
        if self.tp_group:
            with self.tp_group.uninterrupted():
                self.tp_group.broadcast_object(
                    step._replace(images=step.images and step.images.to("cpu")), bounded=True
                )
                return self.model.logits(self._run_eagerly(step))
        if self.graphs and not step.images and (out := self.graphs.run(step)) is not None:
            every = len(step.rows) == len(out) and step.rows == list(range(len(out)))
            wanted = out if every else out[self._rows(step)]
            return wanted if len(out) == 1 else self.model.logits(wanted)
        return self.model.logits(self._run_eagerly(step))

    @torch.inference_mode()
    def follow(self) -> object:
        """On a rank other than 0: run the steps that rank 0 broadcasts, and return its first other message."""
        assert self.tp_group
        with torch.accelerator.device_index(self.device.index):
            while isinstance(message := self.tp_group.broadcast_object(), StepInput):
                self._run_eagerly(message)
        return message

    def _run_eagerly(self, step: StepInput) -> Tensor:
        self.attention.plan(step)
        inputs = upload(step.inputs, self.device)
        tokens = self._tokens[inputs[0]].clamp_(min=0)  # failed sampling gives -1
        if self.tp_group:
            self.tp_group.broadcast(tokens)
        images = step.images and step.images.to(self.device)
        return self.model.hidden(tokens, inputs[1], self.attention.attend(inputs[2:]), self._rows(step), images)

    def _rows(self, step: StepInput) -> Tensor:
        return upload(step.rows, self.device).long()  # an empty list would be float


def _skip_attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, write: Write | None = None) -> Tensor:
    return q[..., : v.shape[2]].clone()
