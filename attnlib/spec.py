"""What stays fixed across the calls of one attention layer."""

from dataclasses import dataclass, field, fields
from functools import lru_cache
from inspect import Signature, signature
from typing import Any, Literal, TypeAlias

import torch

from attnlib.base import checks
from attnlib.base.features import FEATURES, Features, features_on
from attnlib.base.mask import Mask
from attnlib.errors import InvalidInputError
from attnlib.hardware import hardware_of, resolve_device

Layout: TypeAlias = Literal["NHD", "HND"]
Phase: TypeAlias = Literal["prefill", "decode"]

LAYOUTS: tuple[Layout, ...] = ("NHD", "HND")
PHASES: tuple[Phase, ...] = ("prefill", "decode")
_mask = lru_cache(maxsize=256)(Mask)  # `plan` asks on every call


@dataclass(frozen=True, init=False)
class _Layer:
    """The fields that have no "off". `demand_of` must ask about each; the rest are in `Features`."""

    num_heads: int
    head_dim: int
    num_kv_heads: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    device: torch.device
    page_size: int | None
    layout: Layout
    causal: bool
    scale: float


@dataclass(frozen=True, init=False)
class Spec(Features, _Layer):
    """The shape, types and features of an attention layer.

    Defaults are resolved on construction, so specs that mean the same are equal. When you change `head_dim` or `dtype`
    with `dataclasses.replace`, pass `scale=None` or `kv_dtype=None` too if they should follow. A `head_dim_v` that
    was not given follows by itself.
    """

    __slots__ = ("_hash",)
    _head_dim_v: int | None = field(default=None, repr=False, compare=False)
    """`head_dim_v` as it was given."""

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        *,
        num_kv_heads: int | None = None,
        dtype: torch.dtype | None = None,
        kv_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        page_size: int | None = 16,
        layout: Layout = "NHD",
        causal: bool = True,
        scale: float | None = None,
        **features: Any,
    ) -> None:
        num_heads, head_dim = checks.count("num_heads", num_heads), checks.count("head_dim", head_dim)
        num_kv_heads = num_heads if num_kv_heads is None else checks.count("num_kv_heads", num_kv_heads)
        if num_heads % num_kv_heads:
            raise InvalidInputError(f"num_heads ({num_heads}) must be a multiple of num_kv_heads ({num_kv_heads})")
        device = resolve_device(device)
        dtype = hardware_of(device).usual_dtype if dtype is None else checks.one_of("dtype", dtype, checks.FLOAT_DTYPES)
        values: dict[str, Any] = {
            "num_heads": num_heads,
            "head_dim": head_dim,
            "num_kv_heads": num_kv_heads,
            "dtype": dtype,
            "kv_dtype": dtype if kv_dtype is None else checks.one_of("kv_dtype", kv_dtype, (dtype, *checks.FP8_DTYPES)),
            "device": device,
            "page_size": None if page_size is None else checks.count("page_size", page_size),
            "layout": checks.one_of("layout", layout, LAYOUTS),
            "causal": checks.flag("causal", causal),
            "scale": head_dim**-0.5 if scale is None else checks.positive("scale", scale),
        }
        features.setdefault("head_dim_v", features.pop("_head_dim_v", None))
        for name, feature in FEATURES.items():
            values[name] = feature.checked(name, features.pop(name)) if name in features else feature.default
        values["_head_dim_v"] = values.pop("head_dim_v")
        if features:
            raise TypeError(f"Spec() got an unexpected keyword argument {next(iter(features))!r}")
        self.__dict__.update(values)
        if self.latent and self.head_dim_v > head_dim:
            raise InvalidInputError(
                f"a latent V is part of K, so head_dim_v ({self.head_dim_v}) must not exceed head_dim ({head_dim})"
            )
        if self.index_block != 1 and self.top_k is None:
            raise InvalidInputError(f"index_block={self.index_block} needs top_k, or indices in a single call")

    def __hash__(self) -> int:
        """Kept, because a repeated call looks its spec up several times."""
        try:
            return self._hash  # type: ignore[attr-defined, no-any-return]
        except AttributeError:
            object.__setattr__(self, "_hash", hash(tuple(getattr(self, name) for name in FIELDS)))
            return hash(self)

    def __getstate__(self) -> dict[str, Any]:
        """Without the hash, which differs from process to process."""
        return self.__dict__

    @property  # type: ignore[misc]
    def head_dim_v(self) -> int:
        """The width of V and of the output."""
        return self._head_dim_v or self.head_dim

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def fp8_kv(self) -> bool:
        return self.kv_dtype != self.dtype

    @property
    def mask(self) -> Mask:
        """Which keys each query sees."""
        return _mask(self.causal, self.sliding_window)

    def __str__(self) -> str:
        parts = [f"heads {self.num_heads}/{self.num_kv_heads}", f"head_dim {self.head_dim}", checks.show(self.dtype)]
        if self.fp8_kv:
            parts.append(f"{checks.show(self.kv_dtype)} cache")
        parts.append(f"page_size {self.page_size or 'any'}")
        if self.layout != "NHD":
            parts.append(self.layout)
        if not self.causal:
            parts.append("not causal")
        if self.scale != self.head_dim**-0.5:
            parts.append(f"scale {self.scale:g}")
        parts += [name if value is True else f"{name} {value:g}" for name, value in features_on(self).items()]
        return ", ".join(parts)


FIELDS = tuple(each.name for each in fields(Spec) if each.compare)
"""The keywords of a `Spec`, which are also its attributes."""
# `dataclasses.replace` passes on each field that it finds here. It must pass the width as given, not as resolved.
del Spec.__dataclass_fields__["head_dim_v"]
# `help` and `inspect` show each feature as the keyword that it is.
*_own, _ = signature(Spec.__init__).parameters.values()
Spec.__init__.__signature__ = Signature([*_own, *signature(Features).parameters.values()])  # type: ignore[attr-defined]
