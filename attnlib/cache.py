"""The paged key-value cache."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attnlib.base import checks, memory, utilities
from attnlib.base.checks import Ints
from attnlib.errors import InvalidInputError
from attnlib.hardware import require_present
from attnlib.spec import Layout, Spec

_GIVEN = ("k", "v", "k_scale", "v_scale")
_DERIVED = ("num_pages", "page_size", "num_kv_heads", "head_dim", "dtype", "device")


class KVCache:
    """Views of the caller's pages, shaped `[pages, page_size, kv_heads, head_dim]`. Nothing is copied.

    An fp8 cache holds `saturate(value / scale)`. A scale is a float, or a float32 tensor with one value or one per KV
    head. It is read once, here.
    """

    k: Tensor
    v: Tensor
    num_pages: int
    page_size: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    def __init__(
        self, k_pages: Tensor, v_pages: Tensor, k_scale: float | Tensor = 1.0, v_scale: float | Tensor = 1.0
    ) -> None:
        dims = ("pages", "page_size", "kv_heads", "head_dim")
        checks.tensor("k_pages", k_pages, dims, checks.FLOAT_DTYPES + checks.FP8_DTYPES)
        checks.tensor("v_pages", v_pages, tuple(k_pages.shape), (k_pages.dtype,), k_pages.device)
        self._view(k_pages, v_pages)
        self.k_scale, self.v_scale = self._scale("k_scale", k_scale), self._scale("v_scale", v_scale)
        self.scales: Tensor | None = None
        """For an fp8 cache, the K and V scales as float32 `[2, kv_heads]`."""
        if self.dtype in checks.FP8_DTYPES:
            self.scales = torch.empty(2, self.num_kv_heads, dtype=torch.float32, device=self.device)
            self.scales[0], self.scales[1] = self.k_scale, self.v_scale
            for name, row in zip(("k_scale", "v_scale"), self.scales, strict=True):
                if isinstance(getattr(self, name), Tensor):
                    self.__dict__[name] = row  # one copy, so that a change in place reaches every backend

    def __setattr__(self, name: str, value: object) -> None:
        """New pages or a new scale are validated, and the rest follows from them."""
        if name not in self.__dict__ or name not in (*_GIVEN, *_DERIVED):
            super().__setattr__(name, value)
        elif name in _DERIVED:
            raise InvalidInputError(f"a cache's {name} follows from its pages; make a new KVCache instead")
        elif value is not self.__dict__[name]:
            given: list[Any] = [value if each == name else getattr(self, each) for each in _GIVEN]
            self.__dict__.update(vars(KVCache(*given)))
            self.__dict__.pop("_overlaps", None)

    def _view(self, k_pages: Tensor, v_pages: Tensor) -> None:
        self.__dict__.update(zip(_DERIVED, (*k_pages.shape, k_pages.dtype, k_pages.device), strict=True))
        self.__dict__.update(k=_pages("k_pages", k_pages), v=_pages("v_pages", v_pages))

    def _scales_for_op(self) -> tuple[Tensor | None, list[float]]:
        """`scales`, and the two that all heads share, with 0 for one that differs by head."""
        return self.scales, [0.0 if isinstance(scale, Tensor) else scale for scale in (self.k_scale, self.v_scale)]

    @classmethod
    def _reassemble(cls, k: Tensor, v: Tensor, scales: Tensor | None, shared: list[float]) -> "KVCache":
        """The cache whose parts passed through a custom op, without reading its scales back."""
        cache = cls.__new__(cls)
        cache._view(k, v)
        k_scale, v_scale = (n if n or scales is None else scales[i] for i, n in enumerate(shared))
        cache.__dict__.update(scales=scales, k_scale=k_scale, v_scale=v_scale)
        return cache

    @classmethod
    def allocate(
        cls, spec: Spec, num_pages: int, k_scale: float | Tensor = 1.0, v_scale: float | Tensor = 1.0
    ) -> "KVCache":
        """A zero-filled cache in the spec's dtype and layout."""
        checks.instance("spec", spec, Spec)
        if spec.page_size is None:
            raise InvalidInputError("spec.page_size is None; set it to backend.page_size(spec) to allocate a cache")
        require_present(spec.device)
        page = (spec.page_size, spec.num_kv_heads)[:: 1 if spec.layout == "NHD" else -1]
        shape = (checks.count("num_pages", num_pages), *page, spec.head_dim)
        with torch.inference_mode(False):  # so that it can be written to in any mode
            k, v = (torch.zeros(shape, dtype=spec.kv_dtype, device=spec.device) for _ in "kv")
        if spec.layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        return cls(k, v, k_scale, v_scale)

    @property
    def layout(self) -> Layout:
        """The order within a page in memory. Where the two orders coincide, `"NHD"`."""
        return "HND" if self.k.stride(1) < self.k.stride(2) else "NHD"

    def write(self, k: Tensor, v: Tensor, slots: Ints) -> None:
        """Store `k[i]` and `v[i]`, each `[kv_heads, head_dim]`, at slot `page * page_size + offset`; -1 skips one."""
        self._check_pages()
        dtypes = (self.dtype,) if self.scales is None else checks.FLOAT_DTYPES
        checks.tensor("k", k, ("tokens", self.num_kv_heads, self.head_dim), dtypes, self.device)
        checks.tensor("v", v, tuple(k.shape), (k.dtype,), self.device)
        if torch.compiler.is_compiling():
            given = (None, list(slots)) if isinstance(slots, Sequence) else (torch.as_tensor(slots), [])
            _write(self.k, self.v, *self._scales_for_op(), k, v, *given)
            return
        where = checks.integers("slots", slots)
        if len(where) != len(k):
            raise InvalidInputError(f"slots has {len(where)} entries, but k and v have {len(k)} rows")
        if where.is_cpu:
            self._check_slots(where.tolist())
            where = memory.upload(where, self.device)
        checks.on_device("slots", where, self.device)
        if self._overlaps:  # which is fine for reading
            raise InvalidInputError("k_pages and v_pages overlap in memory, so values would overwrite keys")
        if len(where):
            # A kernel could overwrite rows that lie in the cache before it has read them.
            own = self.k.untyped_storage().data_ptr(), self.v.untyped_storage().data_ptr()
            k, v = (memory.aligned(x.clone() if x.untyped_storage().data_ptr() in own else x, 1) for x in (k, v))
            with memory.writing_to(self.k, self.v):
                utilities.kernels(self.device, k.dtype).write(self, k, v, where)

    def _check_pages(self) -> None:
        """The pages are the caller's own tensors, which `resize_` or `transpose_` may have changed."""
        k, v, shape = self.k, self.v, (self.num_pages, self.page_size, self.num_kv_heads, self.head_dim)
        if not (k.shape == v.shape == shape and k.dtype == v.dtype == self.dtype):
            raise InvalidInputError("the cache's pages have changed their shape or dtype; make a new KVCache")

    @cached_property
    def _overlaps(self) -> bool:
        return memory.overlap(self.k, self.v)

    def _check_slots(self, slots: list[int]) -> None:
        capacity, written = self.num_pages * self.page_size, set()
        for slot in slots:
            if not -1 <= slot < capacity:
                raise InvalidInputError(f"slots holds {slot}, but the cache has slots 0 to {capacity - 1} (-1 skips)")
            if slot in written and slot != -1:
                raise InvalidInputError(f"slots holds {slot} twice; use -1 for rows that should not be written")
            written.add(slot)

    def _scale(self, name: str, scale: float | Tensor) -> float | Tensor:
        """A float where all heads share the scale, or else a `[kv_heads]` tensor on the cache's device."""
        if type(scale) is float and scale == 1:
            return scale
        if isinstance(scale, Tensor) and (scale.dtype != torch.float32 or scale.numel() not in (1, self.num_kv_heads)):
            raise InvalidInputError(
                f"{name} must be a float, or a float32 tensor with 1 or {self.num_kv_heads} values (one per KV head), "
                f"not {checks.show(scale.dtype)} of shape {list(scale.shape)}"
            )
        given = scale.flatten().tolist() if isinstance(scale, Tensor) else [scale]
        values = [checks.positive(name, value) for value in given]
        if self.dtype not in checks.FP8_DTYPES and set(values) != {1.0}:
            raise InvalidInputError(f"{name} applies only to an fp8 cache, and this one is {checks.show(self.dtype)}")
        return values[0] if len(set(values)) == 1 else torch.tensor(values, dtype=torch.float32, device=self.device)

    def __repr__(self) -> str:
        return f"KVCache({list(self.k.shape)}, {checks.show(self.dtype)}, {self.layout}, {self.device})"


@torch.library.custom_op("attnlib::write", mutates_args=("k_pages", "v_pages"), tags=(torch.Tag.cudagraph_unsafe,))
def _write(
    k_pages: Tensor,
    v_pages: Tensor,
    scales: Tensor | None,
    shared_scales: list[float],
    k: Tensor,
    v: Tensor,
    slots: Tensor | None,
    listed_slots: list[int],
) -> None:
    """What `torch.compile` sees of `KVCache.write`."""
    KVCache._reassemble(k_pages, v_pages, scales, shared_scales).write(k, v, listed_slots if slots is None else slots)


def _pages(name: str, pages: Tensor) -> Tensor:
    if not pages.numel():
        raise InvalidInputError(f"{name} must not be empty, but has shape {list(pages.shape)}")
    pages = memory.plain_strides(pages)
    if pages.stride(3) != 1 or memory.overlaps_itself(pages):
        raise InvalidInputError(f"{name} must have a last stride of 1 and no overlap, but has strides {pages.stride()}")
    return pages
