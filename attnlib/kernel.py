"""What a backend implements, and what the core hands it. Everything here has been validated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion
from torch import Tensor

from attnlib.cache import KVCache
from attnlib.capabilities import Demand, Exclusion, Region, demand_of, objections
from attnlib.hardware import Hardware, hardware_of
from attnlib.libraries import Installed, Library
from attnlib.spec import Phase, Spec

GraphSupport: TypeAlias = Literal["none", "decode", "uniform", "any"]
Result: TypeAlias = tuple[Tensor, Tensor | None]
Launcher: TypeAlias = Callable[[int, int, int, int], None]
"""Takes the addresses of Q, K, V and a contiguous output, each a multiple of 16."""


class Limits(NamedTuple):
    """The largest batch that an `Attention` was built for."""

    max_seqs: int
    max_tokens: int
    max_kv_len: int


@dataclass  # a frozen one takes five times as long to make
class Plan:
    """One step's lengths and pages. Tensors are int32, and on the spec's device unless named `host_`.

    In a graph bucket, the tensors keep their addresses and shapes from plan to plan, and the three sizes are the
    bucket's bounds. Spare sequences have no keys, and share out the spare rows: a uniform bucket stays uniform.
    Where `graph_support` is `"any"`, they may take the count of sequences past `Limits.max_seqs`.
    """

    graph: bool
    tokens: int
    max_query_len: int
    max_kv_len: int
    query_starts: Tensor
    """`[seqs + 1]`: where each sequence's queries begin."""
    kv_lens: Tensor
    """`[seqs]`."""
    kv_starts: Tensor
    """`[seqs + 1]`: the running sum of `kv_lens`, which is where packed keys begin."""
    page_table: Tensor | None
    """`[seqs, pages]`, wide enough for `max_kv_len`. Even entries that no query reaches name a real page."""
    host_query_lens: list[int]
    host_kv_lens: list[int] | None
    """`None` only for regions that declare `device_lengths`."""
    host_page_table: NDArray[np.int32] | None = None
    """The rows of the batch's own sequences, where the table and the lengths were both given on the host."""
    key_ranges: Tensor | None = None
    """`[tokens, 2]`. Ranges that were given on the device may reach outside their sequence."""
    parents: Tensor | None = None
    """`[tokens]`. Spare rows have -1."""


class Call(NamedTuple):
    """One layer's tensors. `q`, `k`, `v` and `out` have a last stride of 1, and the backend's alignment."""

    q: Tensor
    """`[plan.tokens, heads, head_dim]`, never empty."""
    k: Tensor
    """Packed keys `[keys, kv_heads, head_dim]`, or `cache.k`."""
    v: Tensor
    """Like `k`, but `head_dim_v` wide, as `out` and the result are. For a latent spec, `k[..., :head_dim_v]`."""
    cache: KVCache | None
    alibi_slopes: Tensor | None
    """Float32 `[heads]`, as is `sinks`."""
    sinks: Tensor | None
    out: Tensor | None
    """Where the output is wanted. A kernel may return another tensor instead, and the core copies it."""
    return_lse: bool
    bias: Tensor | None = None
    """4-D, with any strides and any bool or float dtype. In a bucket it may be larger than the batch, and yet not
    cover the spare sequences."""
    indices: Tensor | None = None
    """Contiguous int32 `[plan.tokens, top_k]` or `[plan.tokens, kv_heads, top_k]`. A negative one means none. On a GPU,
    and in a bucket's spare rows, a block may lie past the end of its sequence, and is then not seen."""


class Kernel(ABC):
    """A backend's state for one phase of one `Attention`: either one graph bucket, or all of its plain plans."""

    def __init__(self, spec: Spec, limits: Limits, workspace: Tensor) -> None:
        self.spec, self.limits, self.workspace = spec, limits, workspace

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Do the work that all layers share. The workspace is not kept until `run`; other kernels use it too."""

    @abstractmethod
    def run(self, plan: Plan, call: Call) -> Result:
        """The output and, if asked for, the LSE. Must not wait for the device."""

    def _launcher(self, plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> Launcher | None:
        """Where a run of these packed tensors alone has just been launched, a way to repeat it at other addresses."""
        return None


@dataclass(frozen=True, kw_only=True)
class TunedKernels:
    """Kernels for one architecture that a library's next release may break, and that portable ones can stand in for."""

    arch: str
    tested: str
    """A version specifier. With any other release, they serve only after a trial in a child process."""
    trials: Sequence[Mapping[str, Any]]
    """The fields of each `Spec` that is tried, over paged keys."""
    fix: str
    """What to do if the trial fails."""

    def tested_on(self, version: str | None) -> bool:
        """A build from source, such as `3.9.0+git1a2b3c`, may be far ahead of the release that it is named for."""
        with suppress(InvalidVersion):
            return version is not None and "+" not in version and version in SpecifierSet(self.tested)
        return False


class BackendHooks(ABC):
    """The part of `attnlib.Backend` that its author declares or overrides. Subclass `Backend`, not this.

    A backend's module must import without its library: declarations are read on machines that cannot run it.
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
    """What sinks add to each call. Ranking adds it to the times that were measured without them."""
    compiled_for: Sequence[str] = ()
    """The architectures that its kernels are known to compile for, without having been run there."""
    _first_on: Sequence[str] = ()
    """The architectures on which it leads the default order."""
    _compiles_dense_shapes = False
    """Whether, on a GPU, it has a quicker kernel for a few dense shapes and no LSE, so that those times stand alone."""
    _tuned_kernels: TunedKernels | None = None
    """Where there are any, `kernel` asks `builds_of(self).tuned(spec.device)` whether to use them."""

    @abstractmethod
    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel: ...

    def workspace_bytes(self, spec: Spec, limits: Limits) -> int:
        """Scratch memory that is enough for every batch within the limits."""
        return 0

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "none"

    def _cache_alignment(self, spec: Spec) -> int:
        return self.alignment

    def _yields_prefill_to(self, spec: Spec, hardware: Hardware) -> Sequence[str]:
        """Where its kernels cannot use the card's tensor cores, the backends after it in the default order that can."""
        return ()

    def load(self, library: Library) -> None:
        """Import a build, and raise if it cannot serve."""
        if library.has_stand_in():
            raise ImportError("attnlib's stand-in took its place, which happens only when it does not load")
        import_module(library.module)

    def compiles_on_demand(self) -> bool:
        """Whether it builds kernels as they are needed, so that none can have been left out."""
        return False

    def obstacle(self, hardware: Hardware) -> str | None:
        """What, if anything, keeps an importable library from running on this machine's device."""
        return None

    def refusals(self, demand: Demand, installed: Installed | None) -> list[str]:
        """Every declared reason against a demand, for one build or, with `None`, for whichever build suits it."""
        build, version = (installed.library.build, installed.version) if installed else (None, None)
        regions = [region for region in self.regions if build is None or region.build in (None, build)]
        faults = [str(fault) for fault in self.exclusions if fault.applies(demand, build, version)]
        return objections(regions, demand) + faults

    def nearest_page_size(self, spec: Spec, installed: Installed | None, hardware: Hardware | None = None) -> int:
        """Of the page sizes that one build declares for the spec, the nearest to 16, larger ones first."""
        demand = demand_of(spec, "decode", hardware or hardware_of(spec.device))
        declared = {size for region in self.regions for size in islice(region.page_size or (16,), 64)}
        sizes = sorted(declared, key=lambda size: (size < 16, abs(size - 16)))
        return next(size for size in sizes if not self.refusals(demand | {"page_size": size}, installed))
