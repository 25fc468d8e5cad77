"""Checks of single arguments. Each names the field that it refuses."""

from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from contextlib import suppress
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from attnlib.base import memory
from attnlib.errors import InvalidInputError

Ints: TypeAlias = Sequence[int] | Tensor
T = TypeVar("T")

INT32_MAX = 2**31 - 1
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32)
_FLOAT32 = torch.finfo(torch.float32)
_ALIASES = {
    torch.float16: ("fp16", "half"),
    torch.bfloat16: ("bf16",),
    torch.float32: ("fp32", "float"),
    torch.float64: ("fp64",),
    torch.float8_e4m3fn: ("fp8", "fp8_e4m3", "e4m3"),
    torch.float8_e5m2: ("fp8_e5m2", "e5m2"),
}
DTYPE_NAMES: Mapping[str, torch.dtype] = MappingProxyType(
    {name: dtype for dtype, aliases in _ALIASES.items() for name in (str(dtype).removeprefix("torch."), *aliases)}
)
"""Every spelling of a dtype that the commands, the engine and the integrations take."""


def show(value: object) -> str:
    """A value as a user would type it: `bfloat16`, not `torch.bfloat16`."""
    return str(value).removeprefix("torch.")


def dtype_name(name: str, text: str, allowed: Collection[torch.dtype] = FLOAT_DTYPES + FP8_DTYPES) -> str:
    """torch's name for a dtype that was typed on a command line, perhaps in short: `bfloat16` for `BF16`."""
    word = show(text.strip().lower())
    return one_of(name, show(DTYPE_NAMES.get(word, word)), [*map(show, allowed)])


def count(name: str, value: object, least: int = 1) -> int:
    """An integer that kernels can hold."""
    if type(value) is int and least <= value <= INT32_MAX:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= INT32_MAX:
        raise InvalidInputError(f"{name} must be an integer from {least} to {INT32_MAX}, not {value!r}")
    return int(value)


def positive(name: str, value: object) -> float:
    """A number that stays positive and finite in float32."""
    number = 0.0
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
    if not _FLOAT32.tiny <= number <= _FLOAT32.max:
        raise InvalidInputError(f"{name} must be a positive, finite number, not {value!r}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInputError(f"{name} must be True or False, not {value!r}")
    return value


def one_of(name: str, value: T, allowed: Collection[object]) -> T:
    if not isinstance(value, Hashable) or value not in allowed:
        if isinstance(value, str) and (meant := [each for each in allowed if show(each) == value]):
            raise InvalidInputError(f"{name} takes {meant[0]!r}, not the string {value!r}")
        raise InvalidInputError(f"{name} must be one of {', '.join(map(show, allowed))}, not {value!r}")
    return value


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidInputError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def goes_with(name: str, value: object, field: str, declared: bool) -> None:
    """An input that is given exactly if the spec has its feature."""
    if declared != (value is not None):
        raise InvalidInputError(f"{name} is {'missing' if declared else 'given'}, but the spec has {field}={declared}")


def known_keywords(given: Collection[str], allowed: Collection[str]) -> None:
    if unknown := [name for name in given if name not in allowed]:
        raise InvalidInputError(f"unknown option {', '.join(unknown)}; the options are {', '.join(allowed)}")


def ordered(name: str, values: Any, what: str) -> list[Any]:
    """The items of a sequence or array. Sets, dicts and text iterate too, but not over what the caller meant."""
    if not isinstance(values, Set | Mapping | str | bytes):
        with suppress(TypeError):
            return list(values.tolist() if hasattr(values, "tolist") else values)
    raise InvalidInputError(f"{name} must be {what}, not {type(values).__name__}")


def integers(name: str, values: Any, dims: int = 1) -> Tensor:
    """A sequence as a new int64 tensor on the host, or an integer tensor as it is."""
    if isinstance(values, Tensor):
        dtypes = _SIGNED + _UNSIGNED if values.is_cpu else _SIGNED
        if values.dim() != dims or values.dtype not in dtypes:
            raise InvalidInputError(
                f"{name} must be a {dims}-D int32 or int64 tensor, "
                f"not {show(values.dtype)} of shape {list(values.shape)}"
            )
        return torch.from_numpy(values.numpy().astype(np.int64)) if values.is_cpu else values
    items = ordered(name, values, "a list of integers or an integer tensor")
    try:
        packed = memory.host_ints(items)
    except (TypeError, OverflowError) as error:
        raise InvalidInputError(f"{name} must be a list of integers or an integer tensor: {error}") from None
    # A mask passed for lengths would count as ones and zeros. Lists of plain integers skip this slow check.
    if set(map(type, items)) - {int} and any(getattr(n, "dtype", type(n)) in (bool, torch.bool) for n in items):
        raise InvalidInputError(f"{name} must be a list of integers or an integer tensor, but holds a bool")
    return packed


def lengths(name: str, values: Any) -> tuple[list[int] | Tensor, int, int]:
    """Host values as a new list, with the least and the greatest; or a device tensor as it is, with zeros."""
    if not plain_integers(values):
        values = integers(name, values)
        if not values.is_cpu:
            return values, 0, 0
        values = values.tolist()
    ordered = sorted(values) or [0]  # faster than `min` and `max`
    if ordered[0] < 0:
        raise InvalidInputError(f"{name} must not be negative, but holds {ordered[0]}")
    if ordered[-1] > INT32_MAX:
        integers(name, values)  # which refuses what even int64 cannot hold
    return values[:], ordered[0], ordered[-1]


def plain_integers(values: Any) -> bool:
    """Whether it is a list of Python's own integers, which need no closer look."""
    return type(values) is list and set(map(type, values)) <= {int}


def tensor(
    name: str,
    value: object,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> Tensor:
    """A dense tensor. A string in `shape` names a dimension that may have any size."""
    x = instance(name, value, Tensor)
    if x.layout != torch.strided or x.is_nested:
        raise InvalidInputError(f"{name} must be a dense tensor, not a sparse or nested one")
    found = x.shape
    if len(found) != len(shape) or [n for n, m in zip(found, shape, strict=True) if type(m) is not str and n != m]:
        raise InvalidInputError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(x.shape)}")
    if x.dtype not in dtypes:
        raise InvalidInputError(f"{name} must have dtype {' or '.join(map(show, dtypes))}, not {show(x.dtype)}")
    if device is not None:
        on_device(name, x, device)
    if x.requires_grad and torch.is_grad_enabled():
        raise InvalidInputError(f"{name} requires gradients, and attnlib has no backward pass; use torch.no_grad()")
    return x


def on_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise InvalidInputError(f"{name} is on device {x.device}, but must be on {device}")
