"""Checks that name the original's arguments. They read no tensor's values, so `torch.compile` traces them."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from attnlib import InvalidInputError, UnsupportedError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)
_LARGEST = torch.finfo(torch.float32).max

Shape = tuple[int | str, ...]
"""A string names a dimension that may have any size."""


def floats(name: str, x: Any, shape: Shape | None = None, like: Tensor | None = None) -> Tensor:
    """A floating-point tensor that needs no gradient, with the dtype and device of `like`."""
    tensor = _tensor(name, x, shape, _FLOATS if like is None else (like.dtype,), like)
    no_gradient(name, tensor)
    return tensor


def indices(name: str, x: Any, shape: Shape, like: Tensor | None = None) -> Tensor:
    """An integer tensor on the device of `like`."""
    return _tensor(name, x, shape, _INDICES, like)


def mask(name: str, x: Any, like: Tensor) -> Tensor:
    """A tensor of bools, or of floats that need no gradient, on the device of `like`."""
    tensor = _tensor(name, x, None, (torch.bool, *_FLOATS), like)
    no_gradient(name, tensor)
    return tensor


def no_gradient(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise InvalidInputError(f"{name} requires gradients, and attnlib has no backward pass; use torch.no_grad()")


def no_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise UnsupportedError(f"dropout_p is {dropout_p}, and attnlib has no dropout; pass 0, or call model.eval()")


def number(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, Real, Tensor)) or not -_LARGEST <= float(value) <= _LARGEST:
        raise InvalidInputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _tensor(name: str, x: Any, shape: Shape | None, dtypes: tuple[torch.dtype, ...], like: Tensor | None) -> Tensor:
    if not isinstance(x, Tensor):
        raise InvalidInputError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise UnsupportedError(f"{name} must be a dense tensor, not a sparse or nested one")
    if shape is not None and not _fits(x.shape, shape):
        raise InvalidInputError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(x.shape)}")
    if x.dtype not in dtypes:
        raise InvalidInputError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if like is not None and x.device != like.device:
        raise InvalidInputError(f"{name} is on device {x.device}, but must be on {like.device}")
    return x


def _fits(sizes: torch.Size, shape: Shape) -> bool:
    if len(sizes) != len(shape):
        return False
    for i, wanted in enumerate(shape):  # noqa: SIM110  (a generator would take twice as long)
        if not isinstance(wanted, str) and sizes[i] != wanted:
            return False
    return True
