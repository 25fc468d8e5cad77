"""One forward pass over a step's chunks, and the memory that is left for pages."""

from typing import Any

import torch
from torch import Tensor

from attnlib import Batch, InvalidInputError
from attnlib.reference_engine import bridge
from attnlib.reference_engine.attention import PagedAttention
from attnlib.reference_engine.scheduler import MAX_SCORED, Chunk

_CPU_POOL_BYTES = 2**30
_SAMPLER_COPIES = 12  # of a step's logits; a sort alone holds values, int64 indices and scratch for both


class Runner:
    def __init__(self, model: Any, attention: PagedAttention, device: torch.device) -> None:
        self.model, self.attention, self.device = model, attention, device

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Logits for every chunk that samples, in order, and then for every scored position."""
        size = self.attention.page_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        sampled: list[int] = []
        scored: list[int] = []
        for sequence, start, end, wanted, samples in chunks:
            scored += [len(tokens) + position - start for position in wanted]
            tokens += sequence.tokens[start:end]
            positions += range(start, end)
            slots += [sequence.pages[position // size] * size + position % size for position in range(start, end)]
            if samples:
                sampled.append(len(tokens) - 1)
        batch = Batch(
            query_lens=[chunk.end - chunk.start for chunk in chunks],
            kv_lens=[chunk.end for chunk in chunks],
            page_table=[chunk.sequence.pages for chunk in chunks],
        )
        attend = self.attention.plan(batch, self._upload(slots))
        rows = self._upload(sampled + scored)
        return bridge.forward(self.model, self._upload(tokens), self._upload(positions), rows, attend)

    def default_pages(self, max_seqs: int, max_tokens: int, max_model_len: int, utilization: float) -> int:
        """The pool's size where the user names none."""
        page_bytes, longest = self.attention.page_bytes, -(-max_model_len // self.attention.page_size)
        if self.device.type != "cuda":
            return max(_CPU_POOL_BYTES // page_bytes, longest)
        step = self._step_bytes(max_tokens, min(max_seqs + MAX_SCORED, max_tokens))
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        held = self.model.get_memory_footprint() + sum(len(a.workspace) for a in self.attention.attentions.values())
        # The share is of the whole card, but other engines and processes may already hold some of it.
        spare = int(min(utilization * total - held, utilization * free)) - step
        if spare < page_bytes:
            raise InvalidInputError(
                f"gpu_memory_utilization={utilization} leaves no room for a KV cache: the model holds "
                f"{held / 2**30:.1f} GiB, a step needs {step / 2**30:.1f}, and {free / 2**30:.1f} of "
                f"{total / 2**30:.1f} are free; raise it, or lower max_num_batched_tokens or max_num_seqs"
            )
        return min(spare // page_bytes, max_seqs * longest)

    @torch.inference_mode()
    def _step_bytes(self, tokens: int, rows: int) -> int:
        """The GPU memory that the largest step needs, measured on a pass that skips attention."""
        torch.cuda.reset_peak_memory_stats(self.device)
        before, zeros = torch.cuda.memory_allocated(self.device), self._upload([0] * tokens)
        logits = bridge.forward(self.model, zeros, zeros, zeros[:rows], lambda call: call.q.to(call.v.dtype, copy=True))
        return max(torch.cuda.max_memory_allocated(self.device) - before, _SAMPLER_COPIES * logits.nbytes)

    def _upload(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)
