"""One forward pass over a step, from its tokens to the logits that it wants."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from attnlib.reference_engine.distributed import Ranks
from attnlib.reference_engine.execution.attention import PagedAttention
from attnlib.reference_engine.execution.cuda_graphs import Graphs
from attnlib.reference_engine.execution.step import Step
from attnlib.reference_engine.kernels import kernels_for
from attnlib.reference_engine.models.base import Model
from attnlib.reference_engine.scheduling.scheduler import Chunk
from attnlib.reference_engine.transfer import upload


class Runner:
    def __init__(
        self, model: Model, attention: PagedAttention, vocab_size: int, max_seqs: int, ranks: Ranks | None
    ) -> None:
        self.model, self.attention, self.vocab_size, self.ranks = model, attention, vocab_size, ranks
        self.device = attention.layers[0].device
        self.kernels = kernels_for(self.device)
        self.graphs: Graphs | None = None
        # A step's ids index this, so that it can name a token that only the device knows yet.
        self._tokens = torch.arange(vocab_size + max_seqs, device=self.device).clamp_(max=vocab_size - 1)
        self.drawn = self._tokens[vocab_size:]
        """Where the sampler puts its tokens."""

    @torch.inference_mode()
    def warm_up(self, prompt_len: int) -> None:
        """Compile the kernels before the first request: attention's on a second thread, beside the decoder's own."""
        if self.model.capturable and self.device.type == "cuda":
            with ThreadPoolExecutor(1) as thread:
                attention = thread.submit(self.attention.warm_up, prompt_len)
                for count in (2, 1):
                    zeros = torch.zeros(count, dtype=torch.int64, device=self.device)
                    logits = self.model.logits(self.model.hidden(zeros, zeros, lambda q, k, v, sinks: q, zeros))
                self.kernels.sample(logits, [0.0], [0], self.drawn[:1])
                attention.result()

    @torch.inference_mode()
    def capture(self, max_tokens: int) -> None:
        """Replay steps from CUDA graphs, where the model and the backends allow."""
        if self.model.capturable and self.attention.suits_graphs and not self.ranks:

            def forward(inputs: Tensor) -> Tensor:
                return self.model.hidden(self._tokens[inputs[0]], inputs[1], self.attention.attend(inputs[2:]))

            self.graphs = Graphs(forward, self.attention, len(self.drawn), max_tokens)

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Logits for every chunk that samples, in order, and then for every scored position."""
        step = Step.of(chunks, self.attention.page_size, self.vocab_size)
        if self.ranks:
            with self.ranks.together():
                self.ranks.share(step, awaited=True)
                return self.model.logits(self._run_eagerly(step))
        if self.graphs and (hidden := self.graphs.run(step)) is not None:
            every = len(step.rows) == len(hidden) and step.rows == list(range(len(hidden)))
            return self.model.logits(hidden if every else hidden[self._rows(step)])
        return self.model.logits(self._run_eagerly(step))

    @torch.inference_mode()
    def follow(self) -> object:
        """On a rank other than 0: run the steps that rank 0 shares, and return the first thing that is not one."""
        assert self.ranks
        with torch.accelerator.device_index(self.device.index):
            while isinstance(message := self.ranks.share(), Step):
                self._run_eagerly(message)
        return message

    def _run_eagerly(self, step: Step) -> Tensor:
        self.attention.plan(step)
        inputs = upload(step.inputs, self.device)
        tokens = self._tokens[inputs[0]].clamp_(min=0)  # a failed draw is -1
        if self.ranks:
            self.ranks.copy(tokens)
        return self.model.hidden(tokens, inputs[1], self.attention.attend(inputs[2:]), self._rows(step))

    def _rows(self, step: Step) -> Tensor:
        return upload(step.rows, self.device).long()  # an empty list has no type
