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

    def first_key(self, position: int) -> int:
        """No query at this position, or at a later one, sees a key before this one."""
        left = self.window_left
        return 0 if left is None else max(position - left, 0)

    def max_keys(self, query_len: int) -> int | None:
        """The most keys that the last `query_len` queries of a sequence see between them; `None` for no limit."""
        left = self.window_left
        return None if left is None else left + query_len

    def key_range(self, position: Positions, kv_len: int) -> tuple[Positions, Positions]:
        """The query at `position` sees key `j` if `start <= j < end`. A tensor of positions gives two tensors."""
        left, right = self.window_left, self.window_right
        start = position * 0 if left is None else position - left
        end = position * 0 + kv_len if right is None else position + right + 1
        return _clamp(start, kv_len), _clamp(end, kv_len)


def _clamp(key: Positions, kv_len: int) -> Positions:
    return key.clamp(0, kv_len) if isinstance(key, Tensor) else min(max(key, 0), kv_len)
