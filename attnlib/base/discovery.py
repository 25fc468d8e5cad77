"""Which backends exist, by name. Nothing is imported until it is asked for."""

import os
from functools import cache
from importlib import import_module, metadata
from typing import Any

from attnlib.errors import BackendUnavailableError, UnknownBackendError, summarise

FORCE = "ATTNLIB_BACKEND"

# The default order: tuned kernels, then plug-ins, then the portable backends.
_TUNED = ("fa3", "flashinfer", "fa2", "triton", "fa4", "xformers")
PORTABLE = ("torch", "reference")
_VLLM_NAMES = {"flash_attn": ("fa3", "fa2"), "triton_attn": ("triton",), "torch_sdpa": ("torch",)}


def backend_names() -> list[str]:
    """Every registered backend, usable here or not, in the default order of preference."""
    return [*_TUNED, *plugins(), *PORTABLE]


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
def load(name: str) -> Any:
    """The object that is published under a name. `registry.declared` checks that it is a `Backend`."""
    if name not in plugins():
        return import_module(f"attnlib.backends.{name}").BACKEND
    entry = plugins()[name]
    try:
        backend = entry.load()
        return backend() if isinstance(backend, type) else backend
    except (Exception, SystemExit) as error:
        raise BackendUnavailableError(f"the plug-in {entry.value} is broken: {summarise(error)}") from error


@cache
def plugins() -> dict[str, metadata.EntryPoint]:
    entries = {entry.name.lower(): entry for entry in metadata.entry_points(group="attnlib.backends")}
    return {name: entries[name] for name in sorted(entries) if name not in _TUNED + PORTABLE}
