"""Which backend's kernels serve `KVCache.write` and `merge`."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from attnlib.base import discovery
from attnlib.errors import BackendUnavailableError
from attnlib.hardware import hardware_of


def kernels(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """A module with `write` and `merge`: our Triton kernels where they run, and torch's operators elsewhere."""
    return _kernels(device, dtype, os.environ.get(discovery.FORCE))


@cache
def _kernels(device: torch.device, dtype: torch.dtype, force: str | None) -> ModuleType:
    portable = set(discovery.forced(force)) & set(discovery.PORTABLE)
    name = "triton" if not portable and _triton_runs(device, dtype) else "torch"
    return import_module(f"attnlib.backends.{name}.utilities")


def _triton_runs(device: torch.device, dtype: torch.dtype) -> bool:
    hardware, backend = hardware_of(device), discovery.load("triton")
    here = {"device": hardware.device, "arch": hardware.arch, "dtype": dtype}
    if all(region.by_name_only or region.misses(here) for region in backend.regions):
        return False
    try:
        backend._builds.activate()  # as `get_backend` does, which lies in a layer above
        return backend.obstacle(hardware) is None
    except BackendUnavailableError:
        return False
