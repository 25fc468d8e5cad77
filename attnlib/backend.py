"""A backend as its users see it: build an `Attention`, or attend in one call."""

from dataclasses import replace
from typing import Any, Literal, overload

from torch import Tensor

from attnlib.attention import Attention
from attnlib.base import checks
from attnlib.base.checks import Ints
from attnlib.base.features import OPTIONS, TENSORS
from attnlib.batch import Batch, PageTable
from attnlib.cache import KVCache
from attnlib.errors import BackendUnavailableError, InvalidInputError
from attnlib.hardware import hardware_of, require_present
from attnlib.kernel import Limits
from attnlib.runtime.support import Support
from attnlib.spec import Spec


class Backend(Support):
    """An attention implementation. A subclass declares `name` and `regions`, and supplies `kernel`.

    `attnlib.kernel.BackendHooks` lists all that a subclass may override. This class and `Support` add users' calls.
    """

    def build(
        self,
        spec: Spec,
        *,
        max_seqs: int = 256,
        max_tokens: int = 8192,
        max_kv_len: int = 32768,
        workspace: Tensor | None = None,
    ) -> Attention:
        """An `Attention` for batches up to these sizes. Pass another's `workspace` to share its scratch memory."""
        hardware = hardware_of(checks.instance("spec", spec, Spec).device)
        sizes = zip(Limits._fields, (max_seqs, max_tokens, max_kv_len), strict=True)
        limits = Limits(*(checks.count(name, size) for name, size in sizes))
        require_present(spec.device)
        if self.supports(spec, "decode"):
            spec = spec if spec.page_size else replace(spec, page_size=self.page_size(spec))
        elif not self.supports(spec, "prefill"):
            self.require(spec, "decode" if any("decode" in region.phase for region in self.regions) else "prefill")
        if obstacle := self.obstacle(hardware):
            raise BackendUnavailableError(f"{self.name} cannot run on {hardware}: {obstacle}")
        return Attention(self, spec, limits, workspace)

    # fmt: off
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: bool, **options: Any) -> Tensor | tuple[Tensor, Tensor]: ...
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: bool = False, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over packed keys. Tensors are `[total tokens, heads, head_dim]`. By default, lengths are equal.

        A backend does not remember the spec that selected it, so pass `spec=`, or its fields as options.
        """
        kv_heads = checks.tensor("k", k, ("keys", "kv_heads", "head_dim"), checks.FLOAT_DTYPES).shape[1]
        batch = Batch(_on_host(query_lens), _on_host(kv_lens))
        return self._once(q, batch, {"num_kv_heads": kv_heads}, {"k": k, "v": v}, return_lse, **options)

    @overload
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
    @overload
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
    @overload
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: bool, **options: Any) -> Tensor | tuple[Tensor, Tensor]: ...
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: bool = False, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over a paged cache that already holds the new keys. Each sequence has one query by default."""
        checks.instance("cache", cache, KVCache)
        kv_lens = checks.integers("kv_lens", _on_host(kv_lens))
        batch = Batch([1] * len(kv_lens) if query_lens is None else _on_host(query_lens), kv_lens, _on_host(page_table))
        fields = {"num_kv_heads": cache.num_kv_heads, "kv_dtype": cache.dtype, "page_size": cache.page_size}
        return self._once(q, batch, fields | {"layout": cache.layout}, {"cache": cache}, return_lse, **options)
    # fmt: on

    def _once(
        self, q: Tensor, batch: Batch, fields: dict[str, Any], keys: dict[str, Any], return_lse: bool, /, **options: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`fields` are those of a spec that the keys imply."""
        checks.known_keywords(options, [*OPTIONS, *TENSORS, "return_lse", "spec"])
        _, heads, head_dim = checks.tensor("q", q, ("tokens", "heads", "head_dim"), checks.FLOAT_DTYPES).shape
        spec = options.pop("spec", None)
        tensors = {name: x for name in TENSORS if (x := options.pop(name, None)) is not None}
        if spec is None:
            options |= {TENSORS[name]: True for name in tensors}
            spec = Spec(heads, head_dim, dtype=q.dtype, device=q.device, **fields, **options)
        elif options:
            raise InvalidInputError(f"pass either spec or its fields, not spec and {', '.join(options)}")
        checks.instance("spec", spec, Spec)
        if "cache" in keys and (spec.page_size is None or spec.layout != fields["layout"]):  # `run` checks the rest
            spec = replace(spec, page_size=spec.page_size or fields["page_size"], layout=fields["layout"])
        self.require(spec, batch.phase)
        sizes = len(batch), sum(batch.query_lens), batch.max_kv_len
        # `run` checks these too, but only after `plan` has done work in proportion to the lengths.
        if sizes[1] > len(q):
            raise InvalidInputError(f"q has {len(q)} rows, but query_lens add up to {sizes[1]}")
        if "k" in keys and sum(batch.kv_lens) > len(keys["k"]):
            raise InvalidInputError(f"k has {len(keys['k'])} rows, but kv_lens add up to {sum(batch.kv_lens)}")
        limits: dict[str, Any] = {name: max(size, 1) for name, size in zip(Limits._fields, sizes, strict=True)}
        attention = self.build(spec, **limits)
        attention.plan(batch)
        return attention.run(q, **keys, **tensors, return_lse=return_lse)

    def __repr__(self) -> str:
        return f"<attnlib backend {self.name}>"


def _on_host(values: Any) -> Any:
    """Single calls read lengths and pages back, so that they too are validated."""
    return values.cpu() if isinstance(values, Tensor) else values
