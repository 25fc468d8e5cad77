"""The engine's whole use of attnlib: select once, plan once per step, write and run once per layer."""

from collections import Counter
from dataclasses import replace
from math import inf
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

import attnlib
from attnlib import Backend, Batch, Explanation, InvalidInputError, KVCache, Mask, Spec
from attnlib.reference_engine.execution.step import Kind, StepInput
from attnlib.reference_engine.models.base import Attend, Write
from attnlib.reference_engine.models.checkpoint import Scales
from attnlib.reference_engine.models.masks import Rule
from attnlib.reference_engine.models.tower import Prefill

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
        self.page_bytes = self.page_size * sum(
            (1 if x.latent else 2) * x.num_kv_heads * x.head_dim * x.kv_dtype.itemsize for x in layers
        )
        """The keys and values of one page's tokens, over all layers."""
        self.attentions: dict[Spec, attnlib.Attention] = {}
        """What runs each kind of layer, in the step that was planned last."""
        self.caches: list[KVCache] = []
        self._tower: Spec | None = None
        self._specs: dict[Kind, dict[Spec, Spec]] = {"causal": {spec: spec for spec in self.backends}}
        self._built: dict[Kind, dict[Spec, attnlib.Attention]] = {}
        self._rules = {spec: Rule(spec.sliding_window, chunked=spec.key_ranges) for spec in self.backends}

    def allows(self, kind: Kind) -> bool:
        return kind in self._specs

    def allow_spans(self, rules: list[Rule]) -> None:
        """Select for steps in which a span sees itself whole. The ranges then hold each layer's whole mask."""
        self._add("spans", causal=False, sliding_window=None, key_ranges=True)
        self._rules = dict(zip(self.layers, rules, strict=True))

    def allow_images(self, spec: Spec, rules: list[Rule] | None) -> Prefill:
        """Select for a vision tower, whose keys are packed, and for its images' `rules`. A refusal changes nothing."""
        backend = self._select(spec, "prefill")
        if rules:
            self.allow_spans(rules)
        self.backends[spec], self._tower = backend, spec
        return lambda q, k, v, lengths: backend.prefill(q, k, v, lengths, spec=spec)

    def allow_drafts(self) -> None:
        """Select for steps that verify trees of draft tokens."""
        self._add("drafts", tree=True)

    def supports_graphs(self, kind: Kind = "causal", mixed: bool = False) -> bool:
        """In a `mixed` graph, query lengths change from one replay to the next."""
        return all(
            (each.graph_support == "any" if mixed else each.graph_support != "none") and not each.backend.pads_graphs
            for each in self._built[kind].values()
        )

    def explain(self) -> list[Explanation]:
        if isinstance(self._wanted, Backend):
            return []
        return [
            attnlib.explain(spec, phase="prefill" if spec is self._tower else "decode", backend=self._wanted)
            for spec in self.backends
        ]

    def build(self, max_seqs: int, max_tokens: int, max_kv_len: int) -> None:
        limits: dict[str, Any] = {"max_seqs": max_seqs, "max_tokens": max_tokens, "max_kv_len": max_kv_len}
        for kind, specs in self._specs.items():
            self._built[kind] = {layer: self.backends[spec].build(spec, **limits) for layer, spec in specs.items()}
        self.attentions = self._built["causal"]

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
                own = {name: x for name, x in scales.get(layer, {}).items() if name == "k_scale" or not spec.latent}
                self.caches.append(KVCache(memory[nth].k, memory[nth].v, **own))
        except RuntimeError as error:
            raise InvalidInputError(
                f"cannot allocate {num_pages * self.page_bytes / 2**30:.1f} GiB for the KV cache; "
                f"lower num_pages or max_model_len: {error}"
            ) from None

    def warm_up(self, tokens: int) -> None:
        """Run a prompt of `tokens`, one of 32 rows, and a decode step, each of which may have its own kernel.

        Queries get a fused QKV's strides, so nothing recompiles.
        """
        for spec, attention in self._built["causal"].items():
            cache, heads = KVCache.allocate(spec, 1), spec.num_heads + (1 if spec.latent else 2) * spec.num_kv_heads
            for count in (tokens, min(max(32 // spec.group_size, 1), tokens), 1):
                ranges = [(0, count)] * count if spec.key_ranges else None
                attention.plan(Batch([count], [count], [[0] * count], key_ranges=ranges))
                qkv = torch.zeros(count, heads, spec.head_dim, dtype=spec.dtype, device=spec.device)
                attention.run(qkv[:, : spec.num_heads], cache)

    def plan(self, step: StepInput, bucket: Bucket | None = None) -> None:
        self.attentions = self._built[step.kind]
        parents = None if step.parents is None else torch.from_numpy(step.parents)
        for spec, attention in self.attentions.items():
            table, ranges = step.tables[self._table(spec)], None
            if attention.spec.key_ranges:
                ranges = torch.from_numpy(self._rules[spec].key_ranges(step.inputs[1], step.spans))
                table = table.clip(min=0)  # pages that only the ranges hide must be real, and some have been freed
            batch = Batch(step.query_lens, step.kv_lens, torch.from_numpy(table), key_ranges=ranges, parents=parents)
            attention.plan(batch, graph=bucket)

    def attend(self, slots: Tensor) -> Attend:
        """The attention of one forward pass, whose new keys go to `slots`, a row for each table."""
        layers, rows = zip(self.layers, self.caches, strict=True), slots.unbind()

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, write: Write | None = None) -> Tensor:
            spec, cache = next(layers)
            if write:
                write(cache, rows[self._table(spec)])
            else:
                cache.write(k, None if spec.latent else v, rows[self._table(spec)])
            return self.attentions[spec].run(q, cache, sinks=sinks)

        return attend

    def _add(self, kind: Kind, **changes: Any) -> None:
        specs = {layer: replace(layer, **changes) for layer in self.layers}
        self.backends |= {spec: self._select(spec) for spec in specs.values()}
        self._specs[kind] = specs

    def _table(self, spec: Spec) -> int:
        return self.masks.index(spec.mask) if len(self.masks) > 1 else 0

    def _select(self, spec: Spec, phase: Literal["prefill", "decode"] = "decode") -> Backend:
        # "decode" is attention over pages, whatever the query lengths, so it covers prompts too.
        if isinstance(self._wanted, Backend):
            self._wanted.require(spec, phase)
            return self._wanted
        return attnlib.select(spec, phase=phase, backend=self._wanted)


def _table_masks(layers: list[Spec]) -> list[Mask]:
    """One table per mask, if their pages are equal in bytes and so can share a pool. Else one, for the widest."""
    counts = Counter(spec.mask for spec in layers)
    if len(set(counts.values())) == len({(spec.num_kv_heads, spec.head_dim) for spec in layers}) == 1:
        return list(counts)
    return [max(counts, key=lambda mask: mask.max_keys(1) or inf)]
