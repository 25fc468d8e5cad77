"""Launching a compiled kernel directly. Triton's own launch spends most of its time finding the build again."""

from collections.abc import Hashable
from contextvars import copy_context
from typing import Any

import torch
import triton

from attnlib.backends.triton import compat

_MOST_BUILDS = 256


class Memo(dict[Hashable, Any]):
    """Holds builds or addresses, so a copy starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Builds(Memo):
    """The builds that one launch has used, by a key of the caller's."""

    def launch(
        self, kernel: Any, key: Hashable, device: torch.device, grid: tuple[int, int], *args: Any, **options: Any
    ) -> Any:
        """Launches with equal keys must need the same build. A key of `None` leaves the choice to Triton.

        Triton has builds for each dtype and constant, for `None`, for pointers that are 16-byte aligned, and for
        integers that are 1, a multiple of 16 or wider than 32 bits. Returns the build, if `call` may be given it.
        """
        if (build := self.get(key)) is not None:
            call(build, device.index, grid, args)
            return build
        build = copy_context().run(_with_scratch, kernel[grid], *args, **options, **compat.OPTIONS)
        if key is None or device.type != "cuda" or not compat.DIRECT_LAUNCH:
            return None
        if len(self) == _MOST_BUILDS:
            self.clear()
        self[key] = build
        return build


def call(build: Any, device_index: int, grid: tuple[int, int], args: tuple[Any, ...]) -> None:
    """An address may stand for a tensor, and is quicker."""
    stream = torch._C._cuda_getCurrentRawStream(device_index)
    args = grid[0], grid[1], 1, stream, build.function, build.packed_metadata, None, None, None, *args
    if getattr(build.metadata, "global_scratch_size", 0):  # AMD's builds lack it
        copy_context().run(_with_scratch, build.run, *args)
    else:
        build.run(*args)


def _with_scratch(launch: Any, *args: Any, **options: Any) -> Any:
    """A kernel with tensor maps needs memory for them. A copied context keeps the user's own allocator intact."""
    triton.set_allocator(_scratch)
    return launch(*args, **options)


def _scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def addresses(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.data_ptr() if isinstance(x, torch.Tensor) else x for x in args)


def kind_of(n: int) -> tuple[bool, bool, bool]:
    """What Triton specialises an integer on."""
    return n == 1, n % 16 == 0, n < 2**31
