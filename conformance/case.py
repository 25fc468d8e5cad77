"""A test case as plain data. Its `repr` rebuilds it, and its seed rebuilds its tensors."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeAlias

import torch

from attnlib import Spec
from attnlib.base.features import DECLARED, FEATURES, Features, features_on

Lengths: TypeAlias = tuple[tuple[int, int], ...]

VARIANTS = ("head_dim_v", "latent", "top_k", "index_block")
"""The features that depend on each other and on the head dim, and so are drawn together."""
_DRAWN = {name: each for name, each in DECLARED.items() if name not in VARIANTS}
_SWITCHES = [name for name, each in _DRAWN.items() if each.default is False]
SWITCHES = (*_SWITCHES[:2], "return_lse", *_SWITCHES[2:])
"""In the order in which they are drawn, on which a seed's cases depend."""
VALUED = {"scale": 0.1} | {name: each.small for name, each in _DRAWN.items() if name not in _SWITCHES}
"""The options that have a value when they are on, each with one that stands for all."""
STRIDES = ("dense", "fused", "transposed", "odd")
SCORES = ("flat", "normal", "sharp", "graded", "needle", "tail", "low", "high", "huge")
LEVELS = (30, 300, 20_000, 100_000)
KV_SCALES = ("one", "powers", "tensor", "heads", "small")
PAGES = ("ordered", "shuffled", "shared")
RANGES = ("whole", "spans", "chunks", "documents", "prefix", "uneven", "edges", "random")
TREES = ("chain", "star", "binary", "forest", "deep", "random")
BIAS_DTYPES = ("float32", "bool", "bfloat16", "float16", "float64")
BIAS_STRIDES = ("dense", "odd", "expanded", "transposed")
BIAS_VALUES = ("normal", "holes", "mask", "padding", "large")
CHOICES = ("latest", "causal", "any", "edges", "holes", "late")


@dataclass(frozen=True, kw_only=True)
class Case(Features):
    """Every default is the simplest choice, so shrinking moves fields towards their defaults."""

    phase: str
    dtype: str
    head_dim: int
    heads: int = 1
    kv_heads: int = 1
    lengths: Lengths = ((1, 1),)
    """Each sequence's queries and keys."""
    kv_dtype: str | None = None
    page_size: int = 16
    layout: str = "NHD"
    causal: bool = True
    scale: float | None = None
    return_lse: bool = False
    strides: str = "dense"
    scores: str = "flat"
    """One of `SCORES`, or `"mixed"`: a different one for each query and head."""
    level: int = LEVELS[0]
    """How far from zero the `low`, `high` and `huge` scores lie."""
    values: str = "one-hot"
    """Or `"mixed"`, which adds random, constant, very large and very small channels."""
    kv_scales: str = "one"
    pages: str = "ordered"
    unused: str = "zero"
    """What the cache holds in the slots that no query sees: `"zero"`, `"junk"` or `"nan"`."""
    prefixes: tuple[int, ...] = ()
    """Sequences fall into groups that share this many keys, and each group into smaller ones that share the next."""
    ranges: str = "whole"
    """One of `RANGES`, or `"mixed"`: a different one for each sequence. Likewise `trees`."""
    trees: str = "chain"
    masks_on_device: bool = False
    """Whether key ranges and parents are given as device tensors. On a GPU, those and indices may then overshoot."""
    bias_dtype: str = "float32"
    bias_strides: str = "dense"
    bias_dims: str = "shqk"
    """Which of sequences, heads, queries and keys the bias varies along."""
    bias_values: str = "normal"
    choices: str = "latest"
    """How sparse attention's blocks are chosen: one of `CHOICES`, or `"mixed"`."""
    choices_per_head: bool = False
    check: str = "bound"
    seed: int = 0

    def spec(self, device: torch.device) -> Spec:
        return Spec(
            self.heads,
            self.head_dim,
            num_kv_heads=self.kv_heads,
            dtype=getattr(torch, self.dtype),
            kv_dtype=getattr(torch, self.kv_dtype or self.dtype),
            device=device,
            **{name: getattr(self, name) for name in ("page_size", "layout", "causal", "scale", *FEATURES)},
        )

    @property
    def has_spec(self) -> bool:
        """False where its fields contradict each other, as a change to one of them can make them."""
        return not (self.latent and self.v_dim > self.head_dim) and (self.index_block == 1 or self.top_k is not None)

    @property
    def v_dim(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def work(self) -> int:
        """Scores and key elements, to which the time of a case is roughly proportional."""
        return sum(keys * (queries * self.heads + self.kv_heads * self.head_dim) for queries, keys in self.lengths)

    @property
    def bias_shape(self) -> list[int]:
        full = len(self.lengths), self.heads, *map(max, zip(*self.lengths, strict=True))
        return [size if dim in self.bias_dims else 1 for dim, size in zip("shqk", full, strict=True)]

    def coordinates(self) -> dict[str, Any]:
        """Where the case lies, by the field names of a `Region`."""
        point = {name: getattr(self, name) for name in ("phase", "dtype", "head_dim", "causal", *SWITCHES)}
        point |= {name: getattr(self, name) is not None for name in VALUED}
        point |= {
            name: n if FEATURES[name].by_value else True for name, n in features_on(self).items() if name in VARIANTS
        }
        point["group_size"] = self.heads // self.kv_heads
        if self.phase == "decode":
            point |= {"page_size": self.page_size, "layout": self.layout}
        return point | ({"kv_dtype": self.kv_dtype} if self.kv_dtype else {})

    def changes(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        features_last = sorted(fields(self), key=lambda field: field.name in FEATURES)
        values = ((field, getattr(self, field.name)) for field in features_last)
        return {field.name: value for field, value in values if field.default is MISSING or value != field.default}

    def __repr__(self) -> str:
        return f"Case({', '.join(f'{name}={value!r}' for name, value in self.changes().items())})"
