"""Which keys a layer's queries see, found by evaluating the mask function that the model builds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnlib import UnsupportedError

OWN_MASK = "it builds an attention mask of its own"


class Rule(NamedTuple):
    """A causal mask, narrowed by a window or by chunks. A span, such as an image, may also see itself whole."""

    window: int | None = None
    chunked: bool = False
    """Whether a query sees only its own chunk of `window` positions."""
    wide_spans: bool = False
    """Whether a span's queries see its start even from beyond the window."""

    def key_ranges(self, positions: NDArray[np.int64], spans: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """`[tokens, 2]`. `spans` has that shape too: the span that each token is in, or else the token alone."""
        starts, ends = np.zeros_like(positions), positions + 1 if spans is None else spans[:, 1]
        if self.window:
            starts = positions - (positions % self.window if self.chunked else np.minimum(positions, self.window - 1))
        if self.wide_spans and spans is not None:
            starts = np.minimum(starts, spans[:, 0])
        return np.stack([starts, ends], axis=1)


@dataclass(frozen=True)
class MaskInfo:
    """Passed to a layer in place of a mask tensor. Some families state their window nowhere else."""

    function: Callable[..., Tensor]
    local_size: int | None
    customised: bool

    def rule(self) -> Rule:
        """The rule of a model that was given plain text."""
        if not self.customised:  # a model's own function could differ anywhere, and only some positions are compared
            for rule in (Rule(self.local_size), Rule(self.local_size, chunked=True)):
                if self.follows(rule):
                    return rule
        raise UnsupportedError(OWN_MASK)

    def follows(self, rule: Rule, with_span: bool = False) -> bool:
        """Compares positions around each edge: of the first two windows or chunks, and of a span that outlasts one."""
        size = rule.window or 4
        span = range(3, size + 6) if with_span else range(0)
        positions = np.unique([max(edge + i, 0) for edge in (0, size, 2 * size) for i in range(-8, 9)])
        spans = np.array([(span.start, span.stop) if each in span else (each, each + 1) for each in positions.tolist()])
        starts, ends = torch.from_numpy(rule.key_ranges(positions, spans)).T[:, :, None]
        keys = torch.from_numpy(positions)
        zero = keys.new_zeros(1, 1)
        try:
            with _StandIns(span):
                seen = self.function(zero, zero, keys[:, None], keys[None])
            return bool((seen == ((starts <= keys) & (keys < ends))).all())
        except RuntimeError:  # it reads values that a model without weights does not have
            return False


class _StandIns(TorchFunctionMode):
    """Gives values to the meta tensors that transformers' mask functions index."""

    def __init__(self, span: range) -> None:
        super().__init__()
        self._span = span

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].is_meta:
            tensor, index = args
            if tensor.shape == (1,):  # each sequence's left padding
                return torch.zeros_like(index)
            if tensor.dim() == 2 and self._span:  # the block that each token is in, or -1
                return ((self._span.start <= index[1]) & (index[1] < self._span.stop)).long() - 1
        return func(*args, **kwargs or {})
