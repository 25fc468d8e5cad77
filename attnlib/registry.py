"""Backends by name. Nothing is imported until it is asked for."""

import os
from functools import cache
from importlib import import_module, metadata
from typing import Protocol, cast

import torch
from torch import Tensor

from attnlib import loading
from attnlib.backend import Backend
from attnlib.cache import KVCache
from attnlib.errors import BackendUnavailableError, UnknownBackendError, summarise
from attnlib.hardware import hardware_of, resolve_device

FORCE = "ATTNLIB_BACKEND"

# The default order: tuned kernels, then plug-ins, then the portable backends.
_TUNED = ("fa3", "flashinfer", "fa2", "triton", "xformers")
_PORTABLE = ("torch", "reference")
_VLLM_NAMES = {"flash_attn": ("fa3", "fa2"), "triton_attn": ("triton",), "torch_sdpa": ("torch",)}


class Utilities(Protocol):
    """The kernels behind `KVCache.write` and `merge`."""

    def write(self, cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None: ...
    def merge(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]: ...


def backend_names() -> list[str]:
    """Every registered backend, usable here or not, in the default order of preference."""
    return [*_TUNED, *_plugins(), *_PORTABLE]


def resolve(name: str) -> tuple[str, ...]:
    """The backends that a name stands for. vLLM's `FLASH_ATTN` stands for two."""
    key = str(name).strip().lower()
    if key in backend_names():
        return (key,)
    key = key.replace("-", "_").removesuffix("_vllm_v1")
    if key in _TUNED:
        return (key,)
    if key not in _VLLM_NAMES:
        raise UnknownBackendError(f"unknown backend {name!r}; the backends are {', '.join(backend_names())}")
    return _VLLM_NAMES[key]


def forced(name: str | None = None) -> tuple[str, ...]:
    """The backends that an argument, or else the environment, narrows the choice to; empty if neither does."""
    for source, value in (("", name), (f"{FORCE}: ", os.environ.get(FORCE))):
        if value is not None and str(value).strip().lower() not in ("", "auto"):
            try:
                return resolve(value)
            except UnknownBackendError as error:
                raise UnknownBackendError(f"{source}{error}") from None
    return ()


@cache
def declared(name: str) -> Backend:
    """A backend for its declarations, whether or not its library works."""
    if name not in _plugins():
        return cast(Backend, import_module(f"attnlib.backends.{name}").BACKEND)
    entry = _plugins()[name]
    try:
        backend = entry.load()
        backend = backend() if isinstance(backend, type) else backend
    except (Exception, SystemExit) as error:
        raise BackendUnavailableError(f"the plug-in {entry.value} is broken: {summarise(error)}") from error
    if not isinstance(backend, Backend):
        raise BackendUnavailableError(f"the plug-in {entry.value} is a {type(backend).__name__}, not a Backend")
    return backend


def get_backend(name: str) -> Backend:
    """A backend by name, or `BackendUnavailableError` with the real cause."""
    names, problems = resolve(name), []
    if len(names) > 1:
        arch = {"arch": hardware_of(resolve_device(None)).arch}
        names = tuple(sorted(names, key=lambda each: all(region.misses(arch) for region in declared(each).regions)))
    for each in names:
        try:
            backend = declared(each)
            loading.activate(backend)
        except BackendUnavailableError as error:
            problems.append(f"{each} is unavailable: {error}")
        else:
            return backend
    raise BackendUnavailableError("\n".join(problems))


def utilities(device: torch.device, dtype: torch.dtype) -> Utilities:
    """Our Triton kernels on a GPU that runs them, and torch's operators elsewhere."""
    return _utilities(device, dtype, os.environ.get(FORCE))


@cache
def _utilities(device: torch.device, dtype: torch.dtype, force: str | None) -> Utilities:
    name = "triton" if not set(forced(force)) & set(_PORTABLE) and _triton_runs(device, dtype) else "torch"
    return cast(Utilities, import_module(f"attnlib.backends.{name}.utilities"))


def _triton_runs(device: torch.device, dtype: torch.dtype) -> bool:
    hardware, backend = hardware_of(device), declared("triton")
    here = {"device": hardware.device, "arch": hardware.arch, "dtype": dtype}
    if all(region.by_name_only or region.misses(here) for region in backend.regions):
        return False
    try:
        return get_backend("triton").obstacle(hardware) is None
    except BackendUnavailableError:
        return False


@cache
def _plugins() -> dict[str, metadata.EntryPoint]:
    entries = {entry.name.lower(): entry for entry in metadata.entry_points(group="attnlib.backends")}
    return {name: entries[name] for name in sorted(entries) if name not in _TUNED + _PORTABLE}
