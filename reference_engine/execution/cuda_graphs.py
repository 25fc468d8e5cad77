"""CUDA graphs of the forward pass, captured at a few sizes. A step is padded to the next size up."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.execution.attention import Bucket, PagedAttention
from attnlib.reference_engine.execution.step import Kind, StepInput
from attnlib.reference_engine.scheduling import drafts
from attnlib.reference_engine.transfer import staged

_DECODE_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))
_MIXED_SIZES = range(128, 2049, 128)
_DRAFT_SIZES = (16, 32, *range(64, drafts.MAX_TOKENS + 1, 64))
_MAX_PADDING = 128  # tokens; a step that needs more is a long one, and runs eagerly

Replay: TypeAlias = Callable[[], Tensor]


class _Graph(NamedTuple):
    bucket: Bucket
    inputs: Tensor
    replay: Replay


class CudaGraphs:
    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        attention: PagedAttention,
        max_seqs: int,
        max_tokens: int,
        draft_tokens: int = 0,
    ) -> None:
        """`forward` takes `StepInput.inputs` on the device, and gives a row for each token."""
        self._attention, tables, device = attention, len(attention.masks), attention.layers[0].device
        self._decode_sizes = sorted({min(size, max_seqs) for size in _DECODE_SIZES})
        mixed = (*_MIXED_SIZES, max_tokens) if attention.supports_graphs(mixed=True) else ()
        self._mixed_sizes = sorted({min(size, max_tokens) for size in mixed})
        with_drafts = draft_tokens and attention.supports_graphs("drafts", mixed=True)
        self._draft_sizes = sorted({min(n, max_tokens) for n in (draft_tokens + 1, *_DRAFT_SIZES) if with_drafts})
        self._padding = StepInput.dummy(max_tokens, tables).inputs
        self._max_seqs, self._draft_tokens = max_seqs, draft_tokens
        self._graphs: dict[tuple[Kind, Bucket], _Graph] = {}
        keys = {self._key("causal", True, size) for size in self._decode_sizes}
        keys |= {self._key("causal", False, size) for size in self._mixed_sizes}
        keys |= {self._key("drafts", False, size) for size in self._draft_sizes}
        with _capturing(device) as capture:
            for kind, bucket in sorted(keys, key=lambda key: (-key[1][1], key)):  # small ones reuse large ones' memory
                inputs = torch.tensor(self._padding[:, : bucket[1]], device=device)
                attention.plan(StepInput.dummy(1, tables, kind), bucket)
                self._graphs[kind, bucket] = _Graph(bucket, inputs, capture(partial(forward, inputs)))

    def run(self, step: StepInput) -> Tensor | None:
        """A row for each token, valid until the next step; or `None` if no graph fits."""
        count, kind = step.inputs.shape[1], step.kind
        decodes = count == len(step.query_lens)
        sizes = self._draft_sizes if kind == "drafts" else self._decode_sizes if decodes else self._mixed_sizes
        index = bisect_left(sizes, count)
        if kind == "spans" or index == len(sizes) or (size := sizes[index]) - count >= _MAX_PADDING:
            return None
        graph = self._graphs[self._key(kind, decodes, size)]
        self._attention.plan(step, graph.bucket)
        inputs = np.concatenate([step.inputs, self._padding[:, count:size]], axis=1)
        graph.inputs.copy_(staged(inputs, graph.inputs.device), non_blocking=True)
        return graph.replay()[:count]

    def _key(self, kind: Kind, decodes: bool, size: int) -> tuple[Kind, Bucket]:
        if kind == "drafts":  # a sequence may have to run one draft again, and a token, before its next draft
            return kind, (min(size, self._max_seqs, drafts.MAX_BATCH), size, min(size, 2 * self._draft_tokens + 1))
        return kind, (size, size, 1) if decodes else (min(size, self._max_seqs), size, size)


@contextmanager
def _capturing(device: torch.device) -> Iterator[Callable[[Replay], Replay]]:
    """Yields a function that captures a call and returns its replay. All the graphs share one memory pool."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(call: Replay) -> Replay:
        call()  # kernels cannot be compiled during capture
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache each time, which takes longer than the rest.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = call()
        finally:
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield capture
    stream.synchronize()
    torch.cuda.empty_cache()  # blocks that the warm-up cached on that stream cannot be used by other streams
