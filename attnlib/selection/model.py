"""A model of the work in a batch, and of how much longer one backend takes over it than the fastest.

A batch's time is divided among its launch, its keys, its products and its rows of queries. A backend has a factor on
each share. Those factors, and what is left over, vary smoothly with the layer and the batch: kernel ridge regression
fits them to the logarithms of the backend's slowdowns. `tests/benchmarks/test_recorded.py` judges it on rows left out.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from math import log2
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attnlib.base.checks import INT32_MAX
from attnlib.base.features import FEATURES, features_on
from attnlib.selection.profiles import Timing
from attnlib.spec import Spec

Array: TypeAlias = NDArray[np.float64]

# About an H100's. They only divide a batch's time into shares, so it is their ratios that matter.
_LAUNCH_US, _BYTES_PER_US, _OPERATIONS_PER_US, _MULTIPROCESSORS = 10, 3e6, 6e8, 132
_TILE_ROWS, _NOISE = 128, 0.1
_SWITCHES = tuple(name for name, each in FEATURES.items() if each.changes_result)


class Layer(NamedTuple):
    """What decides the speed of a spec, or of a profile's row, in one phase."""

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int | None
    fp8: bool
    causal: bool
    features: tuple[tuple[str, Any], ...]
    reach: int | None
    """The most keys that a query sees."""

    @staticmethod
    def of(layer: Spec | Timing, paged: bool) -> "Layer":
        on = {name: value for name, value in features_on(layer).items() if name in _SWITCHES}
        on |= {"soft_cap": True} if layer.soft_cap else {}
        reach = layer.top_k * layer.index_block if layer.top_k else layer.sliding_window
        page_size, fp8 = (layer.page_size or 16, layer.kv_dtype != layer.dtype) if paged else (None, False)
        heads = layer.num_heads, layer.num_kv_heads, layer.head_dim
        return Layer(*heads, page_size, fp8, layer.causal, tuple(on.items()), reach)


class Size(NamedTuple):
    """A batch's work, for each head. Keys that no query sees do not count."""

    seqs: int
    tokens: int
    keys: int
    pairs: int
    longest: int
    """The most keys that one query sees."""

    @staticmethod
    def of(layer: Layer, query_lens: Iterable[int], kv_lens: Iterable[int], counts: Iterable[int] = ()) -> "Size":
        """`counts` says how often each sequence occurs, if not once."""
        seqs = tokens = keys = pairs = longest = 0
        reach, causal = layer.reach or INT32_MAX, layer.causal
        for q, n, count in zip(query_lens, kv_lens, counts or repeat(1), strict=False):
            seen = n - (q if q < n else n) // 2 if causal else n  # `min` takes several times as long
            seqs, tokens, longest = seqs + count, tokens + count * q, n if n > longest else longest
            keys += count * (n if n < reach + q else reach + q - 1)
            pairs += count * q * (seen if seen < reach else reach)
        return Size(seqs, tokens, keys, pairs, min(longest, reach))

    def rounded(self) -> "Size":
        """To three significant bits, so that like batches share a prediction."""
        return Size(*(n >> (shift := max(n.bit_length() - 3, 0)) << shift for n in self))


class Points(NamedTuple):
    """Layers with batches, as the model sees them: one row for each."""

    kinds: NDArray[np.str_]
    shares: Array
    idle: Array
    """Near 1 where one tile of queries, with its keys unsplit, would outlast the rest of the batch."""
    layers: Array

    @staticmethod
    def of(cases: Sequence[tuple[Layer, str, Size]]) -> "Points":
        times = np.array([_times(layer, size) for layer, _, size in cases])
        total, serial = times[:, :-1].sum(1, keepdims=True), times[:, -1:]
        layers = np.array([_coordinates(layer) for layer, _, _ in cases])
        return Points(
            np.array([kind for _, kind, _ in cases]), times[:, :-1] / total, serial / (serial + total), layers
        )

    def likeness(self, other: "Points") -> Array:
        layer = np.exp(-_distances(self.layers, other.layers) / 2)
        work = np.exp(-_distances(self.shares, other.shares) - _distances(self.idle, other.idle))
        same_kind = self.kinds[:, None] == other.kinds
        found: Array = (self.shares @ other.shares.T + same_kind) * (1 + layer) + work * (0.5 + layer) / 2
        return found


class Model:
    def __init__(self, points: Points, logs: Array) -> None:
        self.points, self.usual = points, float(np.median(logs))
        self.weights = np.linalg.solve(points.likeness(points) + _NOISE * np.eye(len(logs)), logs - self.usual)

    def predict(self, layer: Layer, kind: str, size: Size) -> tuple[float, int]:
        """The logarithm of the slowdown, and the fitted point that is most like this one."""
        (likeness,) = Points.of([(layer, kind, size)]).likeness(self.points)
        return self.usual + float(likeness @ self.weights), int(likeness.argmax())


def _times(layer: Layer, size: Size) -> tuple[float, ...]:
    """In µs: the launch, reading keys, the products, reading and writing rows, and then the longest tile alone."""
    width = 2 * layer.head_dim
    return (
        _LAUNCH_US,
        size.keys * layer.kv_heads * width * (1 if layer.fp8 else 2) / _BYTES_PER_US,
        size.pairs * layer.heads * width * 2 / _OPERATIONS_PER_US,
        size.tokens * layer.heads * width * 2 / _BYTES_PER_US,
        size.longest * _TILE_ROWS * width * 2 / _OPERATIONS_PER_US * _MULTIPROCESSORS,
    )


def _coordinates(layer: Layer) -> tuple[float, ...]:
    on = dict(layer.features)
    return (
        2 * log2(layer.head_dim),
        log2(layer.heads / layer.kv_heads) / 2,
        layer.head_dim % 64 > 0,
        (layer.page_size or 64) >= 64,
        layer.page_size is None,
        layer.causal,
        *((name in on) / 2 for name in _SWITCHES),
    )


def _distances(a: Array, b: Array) -> Array:
    found: Array = np.abs(a[:, None] - b).sum(2)
    return found
