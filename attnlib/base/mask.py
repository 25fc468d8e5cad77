"""Which keys a query sees."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from attnlib.base import checks

Positions = TypeVar("Positions", int, Tensor)


@dataclass(frozen=True)
class Mask:
    """The run of keys that each query of a layer sees, as `spec.mask` gives it.

    A query's position is the index of its own key: query `i` of `query_len` is at `i + kv_len - query_len`. It is
    negative where a sequence has more queries than keys.
    """

    causal: bool = True
    sliding_window: int | None = None

    def __post_init__(self) -> None:
        checks.flag("causal", self.causal)
        if self.sliding_window is not None:
            checks.count("sliding_window", self.sliding_window)

    @property
    def window_left(self) -> int | None:
        """How many keys before its own a query sees; `None` for all."""
        return None if self.sliding_window is None else self.sliding_window - 1

    @property
    def window_right(self) -> int | None:
        """How many keys after its own a query sees; `None` for all."""
        return 0 if self.causal else self.window_left

    def first_key(self, position: Positions) -> Positions:
        """No query at this position, or at a later one, sees a key before this one."""
        left = self.window_left
        return position * 0 if left is None else _clamp(position, left) - left

    def max_keys(self, query_len: int) -> int | None:
        """The most keys that the last `query_len` queries of a sequence see between them; `None` for no limit."""
        left = self.window_left
        return None if left is None else left + query_len

    def key_range(self, position: Positions, kv_len: int) -> tuple[Positions, Positions]:
        """The query at `position` sees key `j` if `start <= j < end`. A tensor of positions gives two tensors."""
        reach = None if self.window_right is None else self.window_right + 1
        end = position * 0 + kv_len if reach is None else _clamp(position, -reach, kv_len - reach) + reach
        return _clamp(self.first_key(position), 0, kv_len), end


def _clamp(x: Positions, low: int, high: int = checks.INT32_MAX) -> Positions:
    """Positions are clamped before a window is added or subtracted, which could overflow an int32 tensor."""
    return x.clamp(low, high) if isinstance(x, Tensor) else min(max(x, low), high)
