"""Telling that a call is like one that has passed `run`'s checks, as every layer's but the first is."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from attnlib.cache import KVCache
from attnlib.kernel import Call

Signature: TypeAlias = tuple[Any, ...]
Adjustment: TypeAlias = tuple[int, Callable[[Tensor], Tensor]]
"""A field of `Call`, and what makes it ready for a kernel."""


class Repeat(NamedTuple):
    signature: Signature
    adjustments: tuple[Adjustment, ...]


def signature_of(call: Call, packed: bool, alignment: int) -> Signature | None:
    """All that the checks look at. `None` if an input is misaligned, or is not even a dense tensor."""
    q, k, v, cache, slopes, sinks, _, return_lse, bias, indices = call
    try:
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % alignment:
            return None
        # One flat tuple, since a loop would take half as long again.
        found: Signature = (
            q.shape, q.stride(), q.dtype, q.device, k.shape, k.stride(), k.dtype, k.device,
            v.shape, v.stride(), v.dtype, v.device, packed, type(cache), type(return_lse), return_lse is True,
            (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled(),
        )  # fmt: skip
        if slopes is sinks is bias is indices is None:
            return found
        return *found, *map(_described, (slopes, sinks, bias, indices))
    except (AttributeError, RuntimeError, TypeError):
        return None


def _described(x: Tensor | None) -> Signature | None:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad and torch.is_grad_enabled())


def as_latent(call: Call, width: int) -> tuple[Call, bool]:
    """The call with any V that it left out, and whether V starts where K does, which a signature does not show."""
    if isinstance(call.cache, KVCache):
        return call, call.cache.latent and call.cache._same_scales
    if not isinstance(call.k, Tensor) or call.k.layout != torch.strided or call.k.is_nested or not call.k.dim():
        return call, False
    if call.v is None:
        return call._replace(v=call.k[..., :width]), True
    return call, isinstance(
        call.v, Tensor
    ) and call.v.layout == torch.strided and call.v.data_ptr() == call.k.data_ptr()


def repeat_of(signature: Signature, given: Call, ready: Call) -> Repeat | None:
    """How a later call becomes ready, as this one did. `None` if that took a copy of Q, K or V."""
    adjustments: list[Adjustment] = []
    for field, (name, before, after) in enumerate(zip(Call._fields, given, ready, strict=True)):
        if before is after:
            continue
        assert isinstance(before, Tensor)
        assert isinstance(after, Tensor)
        if name in _CONVERSIONS:
            adjustments.append((field, _CONVERSIONS[name]))
        elif before.data_ptr() == after.data_ptr():
            adjustments.append((field, methodcaller("as_strided", after.shape, after.stride())))
        else:
            return None
    return Repeat(signature, tuple(adjustments))


def adjusted(call: Call, adjustments: tuple[Adjustment, ...]) -> Call:
    fields: list[Any] = [*call]
    for field, adjust in adjustments:
        fields[field] = adjust(fields[field])
    return Call._make(fields)


def as_float32(x: Tensor) -> Tensor:
    return x.float().contiguous()


def as_int32(x: Tensor) -> Tensor:
    return x.int().contiguous()


_CONVERSIONS = {"alibi_slopes": as_float32, "sinks": as_float32, "indices": as_int32}
