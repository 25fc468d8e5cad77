"""A backend as its users see it: build an `Attention`, or attend in one call."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor

from attnlib.attention import Attention
from attnlib.base import checks
from attnlib.base.checks import Ints
from attnlib.base.features import INPUTS, OPTIONS, PER_QUERY, TENSORS
from attnlib.batch import Batch, PageTable
from attnlib.cache import KVCache
from attnlib.errors import BackendUnavailableError, InvalidInputError
from attnlib.hardware import hardware_of, require_present
from attnlib.kernel import Limits
from attnlib.runtime import custom_op, kept_plans
from attnlib.runtime.support import Support
from attnlib.spec import Layout, Spec

_KEYWORDS = (*OPTIONS, *INPUTS, "return_lse", "spec", "max_kv_len")


class Backend(Support):
    """An attention implementation. A subclass declares `name` and `regions`, and supplies `kernel`.

    `attnlib.kernel.BackendHooks` lists all that a subclass may override. This class and `Support` add users' calls.
    """

    _handle: int

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Every backend has a number of its own, also a copy, and one whose class has its own `__init__`."""
        backend = super().__new__(cls)
        backend.__dict__["_handle"] = custom_op.register(backend)
        return backend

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
    def prefill(self, q: Tensor, k: Tensor, v: Tensor | None, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor | None, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor | None, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: bool, **options: Any) -> Tensor | tuple[Tensor, Tensor]: ...
    def prefill(self, q: Tensor, k: Tensor, v: Tensor | None, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: bool = False, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over packed keys. Tensors are `[total tokens, heads, head_dim]`. By default, lengths are equal.

        A backend does not remember the spec that selected it, so pass `spec=`, or its fields as options.
        """
        key = None
        if not torch.compiler.is_compiling():
            bias = options.get("bias")  # the plan depends only on whether there is one
            plain = options if bias is None else options | {"bias": True}
            key = kept_plans.key_of(self._handle, q, k, query_lens, kv_lens, plain)
            attention: Attention | None = kept_plans.recall(key)
            if attention:
                try:
                    return attention.run(q, k=k, v=v, bias=bias, return_lse=return_lse)
                except InvalidInputError:
                    pass  # the key leaves out V, which may have another width this time
        return self._once(q, {"k": k, "v": v}, query_lens, kv_lens, None, return_lse, options, key)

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
        keys = {"cache": checks.instance("cache", cache, KVCache)}
        return self._once(q, keys, query_lens, kv_lens, page_table, return_lse, options)
    # fmt: on

    def _once(
        self,
        q: Tensor,
        keys: dict[str, Any],
        query_lens: Any,
        kv_lens: Any,
        page_table: Any,
        return_lse: bool,
        options: dict[str, Any],
        key: Hashable = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        checks.known_keywords(options, _KEYWORDS)
        _, heads, head_dim = checks.tensor("q", q, ("tokens", "heads", "head_dim"), checks.FLOAT_DTYPES).shape
        cache, k = keys.get("cache"), keys.get("k")
        implied: tuple[Any, ...]
        if cache is None:
            k = checks.tensor("k", k, ("keys", "kv_heads", "head_dim"), checks.FLOAT_DTYPES)
            implied = k.shape[1], _width(keys["v"], options), False
        else:
            narrow_view = cache.latent and cache.head_dim_v < cache.head_dim
            implied = cache.num_kv_heads, cache.head_dim_v, narrow_view, cache.dtype, cache.page_size, cache.layout
            if page_table is None or kv_lens is None:
                raise InvalidInputError(f"{'page_table' if page_table is None else 'kv_lens'} must be given, not None")
        if torch.compiler.is_compiling():
            lengths = query_lens, kv_lens, page_table
            return custom_op.trace_single(
                self._handle, q, keys, implied[1], lengths, checks.flag("return_lse", return_lse), options
            )
        per_query = _taken(options, PER_QUERY)
        batch = _batch(query_lens, kv_lens, page_table, options.pop("max_kv_len", None), per_query)
        spec = options.pop("spec", None)
        tensors = _taken(options, TENSORS)
        if spec is None:
            options |= {INPUTS[name]: True for name in (*tensors, *per_query)}
            if "indices" in tensors:
                options["top_k"] = _top_k(tensors["indices"])
            hashable = all(isinstance(value, int | float | None) for value in options.values())
            spec = (_spec if hashable else _spec.__wrapped__)(heads, head_dim, q.dtype, q.device, *implied, **options)
        elif options:
            raise InvalidInputError(f"pass either spec or its fields, not spec and {', '.join(options)}")
        checks.instance("spec", spec, Spec)
        if cache is not None and (spec.page_size is None or spec.layout != cache.layout):  # `run` checks the rest
            spec = _for_cache(spec, spec.page_size or cache.page_size, cache.layout)
        self.require(spec, batch.phase)
        attention: Attention = kept_plans.planned(self._handle, self.build, spec, batch, q, k)
        if key:
            kept_plans.remember(key, attention)
        return attention.run(q, **keys, **tensors, return_lse=return_lse)

    def __repr__(self) -> str:
        return f"<attnlib backend {self.name}>"


def _batch(query_lens: Any, kv_lens: Any, page_table: Any, max_kv_len: int | None, per_query: dict[str, Any]) -> Batch:
    """Without `max_kv_len`, lengths and pages are read back from the device, so that they too are validated."""
    if max_kv_len is None:
        kv_lens, page_table = _on_host(kv_lens), _on_host(page_table)
    if query_lens is None and page_table is not None:
        kv_lens, _, _ = checks.lengths("kv_lens", kv_lens)
        query_lens = [1] * len(kv_lens)
    return Batch(_on_host(query_lens), kv_lens, page_table, max_kv_len=max_kv_len, **per_query)


def _taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove these options, and return those that are not `None`."""
    return {name: x for name in names if (x := options.pop(name, None)) is not None} if options else {}


def _width(v: Any, options: dict[str, Any]) -> int:
    """That of packed values, which latent attention may leave out."""
    if v is None and (spec := options.get("spec")) is not None and checks.instance("spec", spec, Spec).latent:
        return int(spec.head_dim_v)
    if v is None and options.get("latent"):
        if options.get("head_dim_v") is None:
            raise InvalidInputError("latent attention needs head_dim_v, or v as the view k[..., :head_dim_v]")
        return checks.count("head_dim_v", options["head_dim_v"])
    return checks.tensor("v", v, ("keys", "kv_heads", "head_dim_v"), checks.FLOAT_DTYPES).shape[2]


def _top_k(indices: Any) -> int:
    shape = checks.instance("indices", indices, Tensor).shape
    if len(shape) not in (2, 3) or not shape[-1]:
        raise InvalidInputError(
            f"indices must have shape [tokens, top_k] or [tokens, kv_heads, top_k], not {list(shape)}"
        )
    return shape[-1]


def _on_host(values: Any) -> Any:
    return values.cpu() if isinstance(values, Tensor) else values


@lru_cache(maxsize=256, typed=True)
def _spec(heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, *implied: Any, **options: Any) -> Spec:
    """`implied` is what the keys say: their heads, V's width and place, and a cache's dtype, page size and layout."""
    names = "num_kv_heads", "head_dim_v", "latent", "kv_dtype", "page_size", "layout"
    options |= {name: value for name, value in zip(names, implied, strict=False) if options.get(name) is None}
    return Spec(heads, head_dim, dtype=dtype, device=device, **options)


@lru_cache(maxsize=256)
def _for_cache(spec: Spec, page_size: int, layout: Layout) -> Spec:
    return replace(spec, page_size=page_size, layout=layout)
