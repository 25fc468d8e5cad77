"""Checks of what a user passes to the engine. Each names the argument that it refuses."""

import math
import os
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from attnlib import InvalidInputError

T = TypeVar("T")


class _Repr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print an integer of thousands of digits."""
        return super().repr_int(x, level) if x.bit_length() < 1000 else f"an integer of {x.bit_length()} bits"


shown = _Repr().repr
"""A user's value, short enough for a message."""


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InvalidInputError(f"{name} must be {wanted}, not {shown(value)}")


def integer(name: str, value: object, least: int = 1, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        refuse(name, "an integer", value)
    if not least <= int(value) <= most:
        refuse(name, f"at least {least}" if int(value) < least else f"at most {most}", value)
    return int(value)


def optional_integer(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else integer(name, value, least)


def number(name: str, value: object, least: float, most: float, *, open_below: bool = False) -> float:
    # It is compared before it is converted, since an integer may be too large for a float.
    given: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not least <= given <= most or (open_below and float(given) == least):
        refuse(name, f"a number in {'(' if open_below else '['}{least:g}, {most:g}]", value)
    return float(given)


def flag(name: str, value: object) -> bool:
    return value if isinstance(value, bool) else refuse(name, "True or False", value)


def optional_text(name: str, value: object) -> str | None:
    """A name or a path."""
    if value is None:
        return None
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return text if isinstance(text, str) and text.strip() else refuse(name, "a non-empty string", value)


def choice(name: str, value: object, options: Mapping[str, T]) -> T:
    """The meaning of a named option. A torch dtype stands for its name."""
    key = str(value).removeprefix("torch.").lower()
    return options[key] if key in options else refuse(name, f"one of {', '.join(options)}", value)


def listed(name: str, values: object, of: str) -> list[Any]:
    if isinstance(values, Tensor):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        refuse(name, f"a list of {of}", values)
    return list(values)


def token_ids(name: str, values: object, vocab_size: int = 2**31) -> list[int]:
    ids = listed(name, values, "token ids")
    if set(map(type, ids)) - {int}:  # plain integers, the usual case, skip the slow check of each
        ids = [integer(f"each id in {name}", each, least=-(2**63)) for each in ids]
    for each in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= each < vocab_size:
            raise InvalidInputError(
                f"token id {shown(each)} in {name} is out of the vocabulary's range, 0 to {vocab_size - 1}"
            )
    return ids
