"""Repeating a dense call without checking and translating it again.

Most calls come down to one `prefill` on views of the caller's tensors, and a view of its output. Which views depends
only on shapes, strides and options, so those of the first such call are kept. No tensor's values are.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from attnlib import NoBackendError
from attnlib.compat.attend import select
from attnlib.compat.options import Prefill

_View: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""
_PLAIN = frozenset({str, bool, int, float, type(None)})
_MOST = 256


class _Shortcut(NamedTuple):
    views: tuple[_View, ...]
    """Of Q, K, V, the output and, if there is one, the bias."""
    gaps: bool
    query_lens: list[int]
    kv_lens: list[int]
    options: dict[str, Any]


_known: dict[Hashable, _Shortcut] = {}


def key_of(q: Any, k: Any, v: Any, mask: Any, *options: object) -> Hashable:
    """All that the checks and the translation look at; `None` unless the arguments are of the plainest kind."""
    if torch.compiler.is_compiling() or not type(q) is type(k) is type(v) is Tensor:
        return None
    kinds = (*map(type, options),)
    if not _PLAIN.issuperset(kinds) or not (mask is None or type(mask) is Tensor):
        return None
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    try:
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.layout, x.requires_grad) for x in tensors]
    except RuntimeError:  # a nested or sparse tensor, which the checks will name
        return None
    return *layouts, torch.is_grad_enabled(), options, kinds


def take(key: Hashable, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor | None:
    if key is None or (known := _known.get(key)) is None:
        return None
    views, gaps, query_lens, kv_lens, options = known
    q, k, v = q.as_strided(*views[0]), k.as_strided(*views[1]), v.as_strided(*views[2])
    if mask is not None:
        options = options | {"bias": mask.as_strided(*views[4]).flatten(0, -4)}
    try:
        backend = select(options["spec"], "prefill", gaps, False)
    except NoBackendError:
        if v.shape[-1] == k.shape[-1]:
            raise
        return None  # a backend that was forced since may still run the call, with zeros as padding
    out: Tensor = backend.prefill(q, k, v, query_lens, kv_lens, **options)
    return out.contiguous().as_strided(*views[3])


def keep(
    key: Hashable, calls: list[Prefill], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor
) -> None:
    """`calls` are what the drop-in asked of a backend to give `out`."""
    if len(calls) != 1:
        return
    (call,) = calls
    pairs = [(call.q, q), (call.k, k), (call.v, v), (out, call.out)]
    if call.bias is not None and mask is not None:
        pairs.append((call.bias, mask))
    if call.out.is_contiguous() and all(view.data_ptr() == base.data_ptr() for view, base in pairs):
        if len(_known) >= _MOST:
            _known.clear()
        views = tuple((tuple(view.shape), view.stride()) for view, _ in pairs)
        _known[key] = _Shortcut(views, call.gaps, call.query_lens, call.kv_lens, call.options)
