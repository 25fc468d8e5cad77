"""What a backend implements, and what the core hands it. Everything here has been validated."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from attnlib.cache import KVCache
from attnlib.spec import Spec

GraphSupport: TypeAlias = Literal["none", "decode", "uniform", "any"]
Result: TypeAlias = tuple[Tensor, Tensor | None]


class Limits(NamedTuple):
    """The largest batch that an `Attention` was built for."""

    max_seqs: int
    max_tokens: int
    max_kv_len: int


@dataclass(frozen=True)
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


class Call(NamedTuple):
    """One layer's tensors. Each has a last stride of 1, and `q`, `k`, `v` and `out` have the backend's alignment."""

    q: Tensor
    """`[plan.tokens, heads, head_dim]`, never empty."""
    k: Tensor
    """Packed keys `[keys, kv_heads, head_dim]`, or `cache.k`."""
    v: Tensor
    cache: KVCache | None
    alibi_slopes: Tensor | None
    """Float32 `[heads]`, as is `sinks`."""
    sinks: Tensor | None
    out: Tensor | None
    """Where the output is wanted. A kernel may return another tensor instead, and the core copies it."""
    return_lse: bool


class Kernel(ABC):
    """A backend's state for one phase of one `Attention`: either one graph bucket, or all of its plain plans."""

    def __init__(self, spec: Spec, limits: Limits, workspace: Tensor) -> None:
        self.spec, self.limits, self.workspace = spec, limits, workspace

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Do the work that all layers share. The workspace is not kept until `run`; other kernels use it too."""

    @abstractmethod
    def run(self, plan: Plan, call: Call) -> Result:
        """The output and, if asked for, the LSE. Must not wait for the device."""
