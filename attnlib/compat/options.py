"""The options of one call, and how a call that carries them passes through `torch.compile`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Prefill(NamedTuple):
    """One call to a backend."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    bias: Tensor | None
    gaps: bool
    query_lens: list[int]
    kv_lens: list[int]
    options: dict[str, Any]


class Options(NamedTuple):
    """In FlashAttention's terms, which hold SDPA's."""

    scale: float
    """Of either sign, or 0."""
    left: int = -1
    """How many keys before its own a query sees; -1 for all."""
    right: int = -1
    """Likewise after its own. 0 is causal."""
    soft_cap: float = 0.0
    slopes: Tensor | None = None
    """`[heads]`, or `[sequences, heads]`."""
    bias: Tensor | None = None
    """It broadcasts to `[sequences, heads, queries, keys]`, where two dimensions may count the sequences."""
    return_lse: bool = False
    calls: list[Prefill] | None = None
    """If given, each `prefill` is noted here. It stays outside a custom op."""


Results = list[Tensor]
"""The output, shaped as the queries are but as wide as V; then, if it was asked for, the LSE, without that width."""

_SCHEMA = "float scale, SymInt left, SymInt right, float soft_cap, Tensor? slopes, Tensor? bias, bool return_lse"


def custom_op(name: str, arguments: str) -> Callable[[Callable[..., Results]], Callable[..., Results]]:
    """Hides `function(q, ..., options)` from the compiler, which cannot trace selection. Eager calls skip the op."""

    def decorate(function: Callable[..., Results]) -> Callable[..., Results]:
        count = len(Options._fields) - 1

        def run(*flat: Any) -> Results:
            return [x.contiguous() for x in function(*flat[:-count], Options(*flat[-count:]))]

        schema, tags = f"({arguments}, {_SCHEMA}) -> Tensor[]", (torch.Tag.cudagraph_unsafe,)
        op = torch.library.custom_op(f"attnlib::compat_{name}", run, mutates_args=(), schema=schema, tags=tags)
        op.register_fake(lambda q, k, v, *rest: unseen(q.new_empty(*q.shape[:-1], v.shape[-1]), rest[-1]))

        def call(*given: Any) -> Results:
            results: Results = (
                op(*given[:-1], *given[-1][:count]) if torch.compiler.is_compiling() else function(*given)
            )
            return results

        return call

    return decorate


def unseen(q: Tensor, return_lse: bool) -> Results:
    """The results of queries that see no key."""
    out = q.new_zeros(q.shape)
    return [out, q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)] if return_lse else [out]
