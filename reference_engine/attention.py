"""The engine's whole use of attnlib: select once, plan once per step, write and run once per layer."""

from dataclasses import replace

from torch import Tensor

import attnlib
from attnlib import Backend, Batch, Explanation, InvalidInputError, KVCache, Spec
from attnlib.reference_engine.bridge import Attend, LayerCall


class PagedAttention:
    """Attention for every layer of a model. Selecting takes no memory; `build` and `allocate` follow."""

    def __init__(self, layers: list[Spec], backend: str | Backend) -> None:
        self._wanted = backend
        # One page table serves all layers, so their backends must agree on a page size.
        self.page_size = max(self._select(spec).page_size(spec) for spec in set(layers))
        self.layers = [replace(spec, page_size=self.page_size) for spec in layers]
        self.backends = {spec: self._select(spec) for spec in dict.fromkeys(self.layers)}
        self.attentions: dict[Spec, attnlib.Attention] = {}
        self.caches: list[KVCache] = []

    @property
    def page_bytes(self) -> int:
        """The keys and values of one page, over all layers."""
        return (
            2 * self.page_size * sum(spec.num_kv_heads * spec.head_dim * spec.kv_dtype.itemsize for spec in self.layers)
        )

    def explain(self) -> list[Explanation]:
        if isinstance(self._wanted, Backend):
            return []
        return [attnlib.explain(spec, phase="decode", backend=self._wanted) for spec in self.backends]

    def build(self, max_seqs: int, max_tokens: int, max_kv_len: int) -> None:
        self.attentions = {
            spec: backend.build(spec, max_seqs=max_seqs, max_tokens=max_tokens, max_kv_len=max_kv_len)
            for spec, backend in self.backends.items()
        }

    def allocate(self, num_pages: int) -> None:
        try:
            self.caches = [KVCache.allocate(spec, num_pages) for spec in self.layers]
        except RuntimeError as error:
            raise InvalidInputError(
                f"cannot allocate {num_pages * self.page_bytes / 2**30:.1f} GiB for the KV cache; "
                f"lower num_pages or max_model_len: {error}"
            ) from None

    def plan(self, batch: Batch, slots: Tensor) -> Attend:
        """The attention of one forward pass, whose new keys go to `slots`. The layers call it in order."""
        for attention in self.attentions.values():
            attention.plan(batch)
        layers = zip(self.layers, self.caches, strict=True)

        def attend(call: LayerCall) -> Tensor:
            spec, cache = next(layers)
            q, k, v = (x.to(spec.dtype) for x in (call.q, call.k, call.v))  # some families apply RoPE in float32
            cache.write(k, v, slots)
            return self.attentions[spec].run(q, cache, sinks=call.sinks).to(call.v.dtype)

        return attend

    def _select(self, spec: Spec) -> Backend:
        # "decode" is attention over pages, whatever the query lengths, so it covers prompts too.
        if isinstance(self._wanted, Backend):
            self._wanted.require(spec, "decode")
            return self._wanted
        return attnlib.select(spec, phase="decode", backend=self._wanted)
