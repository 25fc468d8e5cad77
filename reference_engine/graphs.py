"""Decode steps as CUDA graphs, one for each of a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.attention import PagedAttention
from attnlib.reference_engine.step import Step
from attnlib.reference_engine.transfer import staged

_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))


class DecodeGraphs:
    def __init__(
        self, forward: Callable[[Tensor], Tensor], attention: PagedAttention, max_seqs: int, device: torch.device
    ) -> None:
        """`forward` takes `Step.inputs` on the device, and gives a row for each token."""
        self._attention = attention
        self.sizes = sorted({min(size, max_seqs) for size in _SIZES})
        self._padding = Step.idle(self.sizes[-1], len(attention.windows)).inputs
        self._inputs = torch.from_numpy(self._padding).to(device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for size in reversed(self.sizes):  # smaller graphs then fit in the memory of larger ones
                attention.plan(Step.idle(1, len(attention.windows)), size)
                forward(self._inputs[:, :size])  # compiles, which a capture cannot
                graph = torch.cuda.CUDAGraph()
                # `torch.cuda.graph` would also empty the allocator's cache each time, which takes longer than the rest.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._graphs[size] = graph, forward(self._inputs[:, :size])
                finally:
                    graph.capture_end()
        stream.synchronize()

    def takes(self, step: Step) -> bool:
        return step.inputs.shape[1] == len(step.query_lens) <= self.sizes[-1]

    def run(self, step: Step) -> Tensor:
        """The rows of a step that it takes, valid until the next."""
        count = len(step.query_lens)
        size = self.sizes[bisect_left(self.sizes, count)]
        self._attention.plan(step, size)
        inputs = np.concatenate([step.inputs, self._padding[:, count:]], axis=1)
        self._inputs.copy_(staged(inputs, self._inputs.device), non_blocking=True)
        graph, rows = self._graphs[size]
        graph.replay()
        return rows[:count]
