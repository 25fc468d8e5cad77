"""Tensors that every layer of a forward pass is given, read back by the first alone."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

_T = TypeVar("_T")


class _Reading(NamedTuple):
    value: Any
    stamp: Hashable
    layers: set[int]


_readings: Any = WeakIdKeyDictionary()


def once(layer: Module | None, tensor: Tensor, read: Callable[..., _T], *args: Hashable) -> _T:
    """`read(tensor, *args)`, or what that gave another of this model's layers in this pass.

    A tensor may be rewritten between passes with no change of version, as in inference mode. So a layer that asks a
    second time starts a new pass.
    """
    config = getattr(layer, "config", None)
    if config is None:
        return read(tensor, *args)
    stamp = id(config), None if tensor.is_inference() else tensor._version, read, args
    reading = _readings.get(tensor)
    if reading is None or reading.stamp != stamp or id(layer) in reading.layers:
        reading = _readings[tensor] = _Reading(read(tensor, *args), stamp, set())
    reading.layers.add(id(layer))
    value: _T = reading.value
    return value


def starts(cu_seq_lens: Tensor | None, layer: Module | None) -> tuple[int, ...]:
    return () if cu_seq_lens is None else once(layer, cu_seq_lens, _listed)


def _listed(x: Tensor) -> tuple[int, ...]:
    return tuple(x.tolist())
