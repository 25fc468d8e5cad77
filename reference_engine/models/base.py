"""What the engine and a model need of each other."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from attnlib import KVCache

Write: TypeAlias = Callable[[KVCache, Tensor], None]
"""Stores a step's keys and values in a layer's cache, at the given slots."""


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, write: Write | None = None) -> Tensor:
        """From the next layer's q, k and v, `[tokens, heads, head_dim]`, and its sinks, to its output.

        `write` runs first, in place of `cache.write`, for a model that fuses that with RoPE.
        """


class ImageRows(NamedTuple):
    """The tokens of a step that stand for images."""

    rows: Tensor
    features: Tensor
    """`[levels, rows, hidden]`: their embeddings, and then what is added after each of the first layers."""
    positions: Tensor | None
    """With M-RoPE, `[rows, 3]`: their time, row and column."""

    def to(self, device: torch.device | str) -> "ImageRows":
        positions = None if self.positions is None else self.positions.to(device)
        return ImageRows(self.rows.to(device), self.features.to(device), positions)


class Model(Protocol):
    """A forward pass over packed sequences, in two parts: CUDA graphs and ranks other than 0 run only the first."""

    @property
    def capturable(self) -> bool:
        """Whether `hidden` never waits for the device, so that it can be warmed up and captured without a request."""

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> Tensor:
        """What `logits` takes, for `rows` or else for every token. It calls `attend` once per layer, in order."""

    def logits(self, hidden: Tensor) -> Tensor: ...
