"""What a run is asked to do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from attnlib import InvalidInputError
from attnlib.base import checks
from attnlib.base.features import DECLARED
from attnlib.conformance.case import LEVELS
from attnlib.spec import PHASES

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "phase": PHASES,
    "dtype": tuple(map(checks.show, checks.FLOAT_DTYPES)),
    "kv_dtype": (None, *map(checks.show, checks.FP8_DTYPES)),
    "feature": tuple(DECLARED),
}
_SIZES = ("head_dim", "page_size", "group_size")


@dataclass(frozen=True, kw_only=True)
class CheckSettings:
    budget: float | None = None
    """Seconds. With neither this nor `cases`, 10."""
    cases: int | None = None
    seed: int = 0
    device: str | None = None
    only: Mapping[str, Collection[Any]] = field(default_factory=dict)
    shapes: int | None = None
    max_len: int | None = None
    max_score: int = LEVELS[-1]
    max_failures: int | None = None
    far_pages: bool = True

    def __post_init__(self) -> None:
        if self.budget is not None:
            checks.positive("budget", self.budget)
        elif self.cases is None:
            self.__dict__["budget"] = 10.0
        for name in ("cases", "shapes", "max_len", "max_score", "max_failures"):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name))
        if isinstance(self.seed, bool) or not isinstance(self.seed, int):
            raise InvalidInputError(f"seed must be an integer, not {self.seed!r}")
        if not isinstance(self.only, Mapping):
            raise InvalidInputError(f"only must map fields to values, as in {{'head_dim': [64]}}, not {self.only!r}")
        checks.known_keywords(self.only, [*_CHOICES, *_SIZES])
        self.__dict__["only"] = {name: _values(name, values) for name, values in self.only.items()}


def _values(name: str, given: Any) -> list[Any]:
    values = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    if name in _SIZES:
        return [checks.count(name, value) for value in values]
    return [checks.one_of(name, value and checks.show(value), _CHOICES[name]) for value in values]
