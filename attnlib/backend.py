"""A backend: what it declares, the hooks that it fills, and the calls that users make."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from itertools import islice
from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from attnlib import checks
from attnlib.attention import Attention
from attnlib.batch import Batch, PageTable
from attnlib.cache import KVCache
from attnlib.capabilities import Demand, Exclusion, Region, demand_of, objections
from attnlib.checks import Ints
from attnlib.errors import BackendUnavailableError, InvalidInputError, UnsupportedError
from attnlib.hardware import Hardware, hardware_of, require_present
from attnlib.kernel import GraphSupport, Kernel, Limits
from attnlib.libraries import Installed, Library
from attnlib.spec import PHASES, Phase, Spec


class Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    soft_cap: float | None
    sliding_window: int | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    batch_invariant: bool
    allow_fp8_query: bool


class Backend(ABC):
    """An attention implementation. A subclass declares `name` and `regions`, and supplies `kernel`.

    Its module must import without its library: declarations are read on machines that cannot run it.
    """

    name: str
    regions: Sequence[Region]
    exclusions: Sequence[Exclusion] = ()
    libraries: Sequence[Library] = ()
    """The builds that it can use, the preferred one first."""
    alignment = 1
    """In bytes. The core copies inputs that lack it, and refuses such a cache."""
    ignores_unused_nan = False
    """Whether even NaN in cache slots that no query sees has no effect."""
    pads_graphs = False
    """Whether a graph bucket always takes as long as its longest possible batch, so that plain plans are faster."""
    third_party = True
    """Whether its library is imported and tried in a child process first, where a crash does no harm."""
    sinks_cost_us = 0.0
    """What sinks add to each call. Profiles are measured without them."""
    compiled_for: Sequence[str] = ()
    """The architectures that its kernels are known to compile for, without having been run there."""

    @abstractmethod
    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel: ...

    def workspace_bytes(self, spec: Spec, limits: Limits) -> int:
        """Scratch memory that is enough for every batch within the limits."""
        return 0

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "none"

    def load(self, library: Library) -> None:
        """Import a build, and raise if it cannot serve."""
        import_module(library.module)

    def compiles_on_demand(self) -> bool:
        """Whether it builds kernels as they are needed, so that none can have been left out."""
        return False

    def obstacle(self, hardware: Hardware) -> str | None:
        """What, if anything, keeps an importable library from running on this machine's device."""
        return None

    @cached_property
    def installed(self) -> Installed | None:
        """The build in use, known to import; `None` if it needs no library. Raises `BackendUnavailableError`."""
        from attnlib import loading  # it probes backends, so it sits above them

        return loading.confirm(self)

    def refusals(self, demand: Demand, installed: Installed | None) -> list[str]:
        """Every declared reason against a demand, for one build or, with `None`, for whichever build suits it."""
        build, version = (installed.library.build, installed.version) if installed else (None, None)
        regions = [region for region in self.regions if build is None or region.build in (None, build)]
        faults = [str(fault) for fault in self.exclusions if fault.applies(demand, build, version)]
        return objections(regions, demand) + faults

    def supports(self, spec: Spec, phase: Phase | None = None) -> bool:
        """Whether the installed build declares the spec on its device, in one phase or in both."""
        return not any(self._refusals(spec, each) for each in ((phase,) if phase else PHASES))

    def require(self, spec: Spec, phase: Phase, **extra: Any) -> None:
        """Raise `UnsupportedError` unless a region holds the spec, and the `extra` fields of a demand."""
        if reasons := self._refusals(spec, phase, **extra):
            raise UnsupportedError(f"{self.name} cannot run {phase} for {spec}: {'; '.join(reasons)}")

    def require_lengths(self, spec: Spec, batch: Batch) -> None:
        if isinstance(batch.kv_lens, Tensor):
            self.require(spec, batch.phase, device_lengths=True, any_lengths=True)
        elif self._refusals(spec, batch.phase, any_lengths=True):
            self.require(spec, batch.phase)
            for queries, keys in set(zip(batch.query_lens, batch.kv_lens, strict=True)):
                demand = demand_of(spec, batch.phase, hardware_of(spec.device))
                demand |= {"query_len": queries, "kv_len": keys, "excess_queries": queries > keys}
                if reasons := self.refusals(demand, self.installed):
                    raise UnsupportedError(f"{self.name} cannot run this batch: {'; '.join(reasons)}")

    def page_size(self, spec: Spec) -> int:
        """The spec's page size or, where that is `None`, the supported one nearest to 16."""
        if spec.page_size is not None:
            return spec.page_size
        self.require(spec, "decode")
        return self.nearest_page_size(spec, self.installed)

    def nearest_page_size(self, spec: Spec, installed: Installed | None, hardware: Hardware | None = None) -> int:
        """Of the page sizes that one build declares for the spec, the nearest to 16, larger ones first."""
        demand = demand_of(spec, "decode", hardware or hardware_of(spec.device))
        declared = {size for region in self.regions for size in islice(region.page_size or (16,), 64)}
        sizes = sorted(declared, key=lambda size: (size < 16, abs(size - 16)))
        return next(size for size in sizes if not self.refusals(demand | {"page_size": size}, installed))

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
                *, return_lse: Literal[False] = False, **options: Unpack[Options]) -> Tensor: ...
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: Literal[True], **options: Unpack[Options]) -> tuple[Tensor, Tensor]: ...
    @overload
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: bool, **options: Unpack[Options]) -> Tensor | tuple[Tensor, Tensor]: ...
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_lens: Ints, kv_lens: Ints | None = None,
                *, return_lse: bool = False, **options: Unpack[Options]) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over packed keys. Tensors are `[total tokens, heads, head_dim]`. By default, lengths are equal."""
        kv_heads = checks.tensor("k", k, ("keys", "kv_heads", "head_dim"), checks.FLOAT_DTYPES).shape[1]
        batch = Batch(_on_host(query_lens), _on_host(kv_lens))
        return self._once(q, batch, {"num_kv_heads": kv_heads}, {"k": k, "v": v}, return_lse, options)

    @overload
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: Literal[False] = False, **options: Unpack[Options]) -> Tensor: ...
    @overload
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: Literal[True], **options: Unpack[Options]) -> tuple[Tensor, Tensor]: ...
    @overload
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: bool, **options: Unpack[Options]) -> Tensor | tuple[Tensor, Tensor]: ...
    def decode(self, q: Tensor, cache: KVCache, page_table: PageTable, kv_lens: Ints, query_lens: Ints | None = None,
               *, return_lse: bool = False, **options: Unpack[Options]) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over a paged cache that already holds the new keys. Each sequence has one query by default."""
        checks.instance("cache", cache, KVCache)
        kv_lens = checks.integers("kv_lens", _on_host(kv_lens))
        batch = Batch([1] * len(kv_lens) if query_lens is None else _on_host(query_lens), kv_lens, _on_host(page_table))
        fields = {"num_kv_heads": cache.num_kv_heads, "kv_dtype": cache.dtype, "page_size": cache.page_size}
        return self._once(q, batch, fields | {"layout": cache.layout}, {"cache": cache}, return_lse, options)
    # fmt: on

    def _once(
        self, q: Tensor, batch: Batch, fields: dict[str, Any], keys: dict[str, Any], return_lse: bool, options: Options
    ) -> Tensor | tuple[Tensor, Tensor]:
        checks.known_keywords(options, [*Options.__annotations__, "return_lse"])
        _, heads, head_dim = checks.tensor("q", q, ("tokens", "heads", "head_dim"), checks.FLOAT_DTYPES).shape
        fields = {**fields, **options}
        slopes, sinks = fields.pop("alibi_slopes", None), fields.pop("sinks", None)
        fields |= {"alibi": slopes is not None, "sinks": sinks is not None}
        spec = Spec(heads, head_dim, dtype=q.dtype, device=q.device, **fields)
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
        return attention.run(q, **keys, alibi_slopes=slopes, sinks=sinks, return_lse=return_lse)

    @cached_property
    def _verdicts(self) -> dict[tuple[Any, ...], list[str]]:
        return {}

    def _refusals(self, spec: Spec, phase: Phase, **extra: Any) -> list[str]:
        """`refusals` for the installed build, remembered because `plan` and `run` ask on every call."""
        key = spec, phase, *extra.items()
        if key not in self._verdicts:
            demand = demand_of(spec, phase, hardware_of(spec.device)) | extra
            self._verdicts[key] = self.refusals(demand, self.installed)
        return self._verdicts[key]

    def _forget_build(self) -> None:
        """Choose the build afresh, because the one in use has turned out to be broken."""
        for name in ("installed", "_verdicts"):
            self.__dict__.pop(name, None)

    def __repr__(self) -> str:
        return f"<attnlib backend {self.name}>"


def _on_host(values: Any) -> Any:
    """Single calls read lengths and pages back, so that they too are validated."""
    return values.cpu() if isinstance(values, Tensor) else values
