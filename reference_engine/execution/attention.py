"""The engine's whole use of attnlib: select once, plan once per step, write and run once per layer."""

from collections import Counter
from dataclasses import replace
from math import inf
from typing import TypeAlias

import torch
from torch import Tensor

import attnlib
from attnlib import Backend, Batch, Explanation, InvalidInputError, KVCache, Mask, Spec
from attnlib.reference_engine.execution.step import StepInput
from attnlib.reference_engine.models.base import Attend
from attnlib.reference_engine.models.checkpoint import Scales

Bucket: TypeAlias = tuple[int, int, int]
"""A CUDA graph's limits: sequences, tokens, and the query length of one sequence."""


class PagedAttention:
    """Attention for every layer of a model. Selecting takes no memory; `build` and `allocate` follow."""

    def __init__(self, layers: list[Spec], backend: str | Backend) -> None:
        self._wanted = backend
        # Layers share one pool, so their backends must agree on a page size.
        self.page_size = max(self._select(spec).page_size(spec) for spec in set(layers))
        self.layers = [replace(spec, page_size=self.page_size) for spec in layers]
        self.backends = {spec: self._select(spec) for spec in dict.fromkeys(self.layers)}
        self.masks = _table_masks(self.layers)
        """The mask of each page table."""
        self.page_bytes = 2 * self.page_size * sum(x.num_kv_heads * x.head_dim * x.kv_dtype.itemsize for x in layers)
        """The keys and values of one page's tokens, over all layers."""
        self.attentions: dict[Spec, attnlib.Attention] = {}
        self.caches: list[KVCache] = []

    @property
    def supports_graphs(self) -> bool:
        return all(each.graph_support != "none" and not each.backend.pads_graphs for each in self.attentions.values())

    @property
    def supports_mixed_graphs(self) -> bool:
        return all(each.graph_support == "any" for each in self.attentions.values())

    def explain(self) -> list[Explanation]:
        if isinstance(self._wanted, Backend):
            return []
        return [attnlib.explain(spec, phase="decode", backend=self._wanted) for spec in self.backends]

    def build(self, max_seqs: int, max_tokens: int, max_kv_len: int) -> None:
        self.attentions = {
            spec: backend.build(spec, max_seqs=max_seqs, max_tokens=max_tokens, max_kv_len=max_kv_len)
            for spec, backend in self.backends.items()
        }

    def allocate(self, num_pages: int, scales: Scales) -> None:
        """`num_pages` for every layer. Any table may use any page, so the nth layers of all tables share memory."""
        memory: list[KVCache] = []
        seen: Counter[int] = Counter()
        try:
            for layer, spec in enumerate(self.layers):
                nth = seen[self._table(spec)]
                seen[self._table(spec)] += 1
                if nth == len(memory):
                    memory.append(KVCache.allocate(spec, num_pages * len(self.masks)))
                self.caches.append(KVCache(memory[nth].k, memory[nth].v, **scales.get(layer, {})))
        except RuntimeError as error:
            raise InvalidInputError(
                f"cannot allocate {num_pages * self.page_bytes / 2**30:.1f} GiB for the KV cache; "
                f"lower num_pages or max_model_len: {error}"
            ) from None

    def warm_up(self, tokens: int) -> None:
        """Run a prompt of `tokens` and a decode step. Queries get a fused QKV's strides, so nothing recompiles."""
        for spec, attention in self.attentions.items():
            cache, heads = KVCache.allocate(spec, 1), spec.num_heads + 2 * spec.num_kv_heads
            for count in (tokens, 1):
                attention.plan(Batch([count], [count], [[0] * count]))
                qkv = torch.zeros(count, heads, spec.head_dim, dtype=spec.dtype, device=spec.device)
                attention.run(qkv[:, : spec.num_heads], cache)

    def plan(self, step: StepInput, bucket: Bucket | None = None) -> None:
        for spec, attention in self.attentions.items():
            batch = Batch(step.query_lens, step.kv_lens, torch.from_numpy(step.tables[self._table(spec)]))
            attention.plan(batch, graph=bucket)

    def attend(self, slots: Tensor) -> Attend:
        """The attention of one forward pass, whose new keys go to `slots`, a row for each table."""
        layers, rows = zip(self.layers, self.caches, strict=True), slots.unbind()

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            spec, cache = next(layers)
            cache.write(k, v, rows[self._table(spec)])
            return self.attentions[spec].run(q, cache, sinks=sinks)

        return attend

    def _table(self, spec: Spec) -> int:
        return self.masks.index(spec.mask) if len(self.masks) > 1 else 0

    def _select(self, spec: Spec) -> Backend:
        # "decode" is attention over pages, whatever the query lengths, so it covers prompts too.
        if isinstance(self._wanted, Backend):
            self._wanted.require(spec, "decode")
            return self._wanted
        return attnlib.select(spec, phase="decode", backend=self._wanted)


def _table_masks(layers: list[Spec]) -> list[Mask]:
    """One table per mask, if their pages are equal in bytes and so can share a pool. Else one, for the widest."""
    counts = Counter(spec.mask for spec in layers)
    if len(set(counts.values())) == len({(spec.num_kv_heads, spec.head_dim) for spec in layers}) == 1:
        return list(counts)
    return [max(counts, key=lambda mask: mask.max_keys(1) or inf)]
