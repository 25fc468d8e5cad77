"""What the engine and a model need of each other."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from torch import Tensor

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From the next layer's q, k and v, `[tokens, heads, head_dim]`, and its sinks, to its output."""


class Model(Protocol):
    """A forward pass over packed sequences, in two parts: CUDA graphs and ranks other than 0 run only the first."""

    @property
    def capturable(self) -> bool:
        """Whether `hidden` never waits for the device, so that it can be warmed up and captured without a request."""

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """What `logits` takes, for `rows` or else for every token. It calls `attend` once per layer, in order."""

    def logits(self, hidden: Tensor) -> Tensor: ...
