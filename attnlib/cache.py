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
_DERIVED = ("num_pages", "page_size", "num_kv_heads", "head_dim", "dtype", "device", "head_dim_v", "latent")
_UNSET = float("1")
"""A 1.0 that is told from the caller's own by its identity."""


class KVCache:
    """Views of the caller's pages, shaped `[pages, page_size, kv_heads, head_dim]`. Nothing is copied.

    An fp8 cache holds `saturate(value / scale)`. A scale is a float, or a float32 tensor with one value or one per KV
    head. It is read once, here. `v_scale` is 1 by default.

    V may have a width of its own. A latent cache is `KVCache(k, k[..., :head_dim_v])`. It has one scale, so where V is
    narrower than K, `v_scale` follows `k_scale`.
    """

    k: Tensor
    v: Tensor
    num_pages: int
    page_size: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    head_dim_v: int
    latent: bool
    """Whether V is a view of K's first channels."""

    def __init__(
        self, k_pages: Tensor, v_pages: Tensor, k_scale: float | Tensor = 1.0, v_scale: float | Tensor = _UNSET
    ) -> None:
        dims = ("pages", "page_size", "kv_heads", "head_dim")
        checks.tensor("k_pages", k_pages, dims, checks.FLOAT_DTYPES + checks.FP8_DTYPES)
        checks.tensor("v_pages", v_pages, (*k_pages.shape[:3], "head_dim_v"), (k_pages.dtype,), k_pages.device)
        self._view(k_pages, v_pages)
        one_scale = self.latent and self.head_dim_v < self.head_dim
        v_scale = k_scale if one_scale and v_scale is _UNSET else v_scale
        self.k_scale, self.v_scale = self._scale("k_scale", k_scale), self._scale("v_scale", v_scale)
        self._same_scales = k_scale is v_scale or _listed(self.k_scale) == _listed(self.v_scale)
        if one_scale:
            self._check_latent()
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
            if name == "k_scale" and self.latent and self.head_dim_v < self.head_dim:
                given[3] = value
            self.__dict__.update(vars(KVCache(*given)))
            self.__dict__.pop("_overlaps", None)

    def _view(self, k_pages: Tensor, v_pages: Tensor) -> None:
        k, v, width = _pages("k_pages", k_pages), _pages("v_pages", v_pages), v_pages.shape[3]
        # The compiler cannot compare addresses. The custom ops take the pages apart again, and then find out.
        latent = not torch.compiler.is_compiling() and memory.leads(v, k)
        self.__dict__.update(zip(_DERIVED, (*k.shape, k.dtype, k.device, width, latent), strict=True))
        self.__dict__.update(k=k, v=k[..., :width] if latent and v.stride() != k.stride() else v)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`pickle` stores a view apart from its base."""
        self.__dict__.update({"head_dim_v": state["head_dim"], "latent": False, "_same_scales": False} | state)
        if self.latent:
            self.__dict__["v"] = self.k[..., : self.head_dim_v]

    def _check_latent(self) -> None:
        if not self.latent:
            raise InvalidInputError(
                "the cache is not latent, because its V is not a view of K; make it with KVCache.allocate "
                "from a latent spec, or as KVCache(k, k[..., :head_dim_v])"
            )
        if not self._same_scales:
            raise InvalidInputError(
                f"a latent cache has one scale, but k_scale is {self.k_scale} and v_scale is {self.v_scale}"
            )

    def _scales_for_op(self) -> tuple[Tensor | None, list[float]]:
        """`scales`, and the two that all heads share, with 0 for one that differs by head; then 1 if they are equal."""
        shared = [0.0 if isinstance(scale, Tensor) else scale for scale in (self.k_scale, self.v_scale)]
        return self.scales, [*shared, float(self._same_scales)]

    @classmethod
    def _reassemble(cls, k: Tensor, v: Tensor, scales: Tensor | None, shared: list[float]) -> "KVCache":
        """The cache whose parts passed through a custom op, without reading its scales back."""
        cache = cls.__new__(cls)
        cache._view(k, v)
        k_scale, v_scale = (n if n or scales is None else scales[i] for i, n in enumerate(shared[:2]))
        cache.__dict__.update(scales=scales, k_scale=k_scale, v_scale=v_scale, _same_scales=bool(shared[2]))
        return cache

    @classmethod
    def allocate(
        cls, spec: Spec, num_pages: int, k_scale: float | Tensor = 1.0, v_scale: float | Tensor = _UNSET
    ) -> "KVCache":
        """A zero-filled cache in the spec's dtype and layout. A latent one is a single tensor."""
        checks.instance("spec", spec, Spec)
        if spec.page_size is None:
            raise InvalidInputError("spec.page_size is None; set it to backend.page_size(spec) to allocate a cache")
        require_present(spec.device)
        page = (spec.page_size, spec.num_kv_heads)[:: 1 if spec.layout == "NHD" else -1]
        shape = (checks.count("num_pages", num_pages), *page)
        with torch.inference_mode(False):  # so that it can be written to in any mode
            k = torch.zeros(*shape, spec.head_dim, dtype=spec.kv_dtype, device=spec.device)
            v = k[..., : spec.head_dim_v] if spec.latent else k.new_zeros(*shape, spec.head_dim_v)
        if spec.layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        cache = cls(k, v, k_scale, k_scale if spec.latent and v_scale is _UNSET else v_scale)
        if spec.latent:
            cache._check_latent()
        return cache

    @property
    def layout(self) -> Layout:
        """The order within a page in memory. Where the two orders coincide, `"NHD"`."""
        return "HND" if self.k.stride(1) < self.k.stride(2) else "NHD"

    def write(self, k: Tensor, v: Tensor | None, slots: Ints) -> None:
        """Store `k[i]` and `v[i]` at slot `page * page_size + offset`; -1 skips one. A latent cache takes no `v`."""
        self._check_pages()
        dtypes = (self.dtype,) if self.scales is None else checks.FLOAT_DTYPES
        checks.tensor("k", k, ("tokens", self.num_kv_heads, self.head_dim), dtypes, self.device)
        if v is not None:
            checks.tensor("v", v, (*k.shape[:2], self.head_dim_v), (k.dtype,), self.device)
        elif not torch.compiler.is_compiling():
            if not self.latent:
                raise InvalidInputError("v must be a Tensor, not None: only a latent cache has its values in its keys")
            self._check_latent()
        if torch.compiler.is_compiling():
            given = (None, list(slots)) if isinstance(slots, Sequence) else (torch.as_tensor(slots), [])
            # The compiler cannot follow a write to two views of one tensor.
            _write(self.k, None if v is None and self.latent else self.v, *self._scales_for_op(), k, v, *given)
            return
        where = checks.integers("slots", slots)
        if len(where) != len(k):
            raise InvalidInputError(f"slots has {len(where)} entries, but k and v have {len(k)} rows")
        if where.is_cpu:
            self._check_slots(where.tolist())
            where = memory.upload(where, self.device)
        checks.on_device("slots", where, self.device)
        if v is not None and self._overlaps:  # which is fine for reading
            advice = "; to write a latent cache, pass None for v" if self.latent else ""
            raise InvalidInputError(f"k_pages and v_pages overlap in memory, so values would overwrite keys{advice}")
        if len(where):
            # A kernel could overwrite rows that lie in the cache before it has read them.
            own = self.k.untyped_storage().data_ptr(), self.v.untyped_storage().data_ptr()
            k, v = _apart(k, own), None if v is None else _apart(v, own)
            with memory.writing_to(self.k, self.v):
                utilities.kernels(self.device, k.dtype).write(self, k, v, where)

    def _check_pages(self) -> None:
        """The pages are the caller's own tensors, which `resize_` or `transpose_` may have changed."""
        k, v, slots = self.k, self.v, (self.num_pages, self.page_size, self.num_kv_heads)
        same_shapes = k.shape == (*slots, self.head_dim) and v.shape == (*slots, self.head_dim_v)
        if not (same_shapes and k.dtype == v.dtype == self.dtype):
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
        v = f", V {self.head_dim_v} wide" * (self.head_dim_v != self.head_dim) + ", latent" * self.latent
        return f"KVCache({list(self.k.shape)}{v}, {checks.show(self.dtype)}, {self.layout}, {self.device})"


@torch.library.custom_op("attnlib::write", mutates_args=("k_pages", "v_pages"), tags=(torch.Tag.cudagraph_unsafe,))
def _write(
    k_pages: Tensor,
    v_pages: Tensor | None,
    scales: Tensor | None,
    shared_scales: list[float],
    k: Tensor,
    v: Tensor | None,
    slots: Tensor | None,
    listed_slots: list[int],
) -> None:
    """What `torch.compile` sees of `KVCache.write`."""
    cache = KVCache._reassemble(k_pages, k_pages if v_pages is None else v_pages, scales, shared_scales)
    cache.write(k, v, listed_slots if slots is None else slots)


def _apart(rows: Tensor, storages: tuple[int, int]) -> Tensor:
    return memory.aligned(rows.clone() if rows.untyped_storage().data_ptr() in storages else rows, 1)


def _listed(scale: float | Tensor) -> float | list[float]:
    return scale.tolist() if isinstance(scale, Tensor) else scale


def _pages(name: str, pages: Tensor) -> Tensor:
    if not pages.numel():
        raise InvalidInputError(f"{name} must not be empty, but has shape {list(pages.shape)}")
    pages = memory.plain_strides(pages)
    if pages.stride(3) != 1 or memory.overlaps_itself(pages):
        raise InvalidInputError(f"{name} must have a last stride of 1 and no overlap, but has strides {pages.stride()}")
    return pages
