"""What the engine and a model need of each other."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From the next layer's q, k and v, `[tokens, heads, head_dim]`, and its sinks, to its output."""
Scales: TypeAlias = dict[int, dict[str, Tensor]]
"""For each layer that has them, the `k_scale` and `v_scale` of its fp8 cache."""
