"""Launching a compiled kernel directly. Triton's own launch spends most of its time finding the build again."""

from collections.abc import Hashable
from contextvars import Context, copy_context
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton

from attnlib.backends.triton import compat

_MOST_BUILDS = 256
_SCRATCH_BYTES = 2**17  # four tensor maps of 128 bytes for each multiprocessor, of up to 256


class Memo(dict[Hashable, Any]):
    """Holds builds or addresses, so a copy starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Builds(Memo):
    """The builds that one launch has used, by a key of the caller's."""

    _scratch: torch.Tensor | None = None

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
        context = self._context(device)
        build = context.run(kernel[grid], *args, **options, **compat.OPTIONS)
        if key is None or device.type != "cuda" or not compat.DIRECT_LAUNCH:
            return None
        if len(self) == _MOST_BUILDS:
            self.clear()
        if getattr(build.metadata, "global_scratch_size", 0):  # AMD's builds lack the field
            run = partial(context.run, build.run)
            build = SimpleNamespace(run=run, function=build.function, packed_metadata=build.packed_metadata)
        self[key] = build
        return build

    def _context(self, device: torch.device) -> Context:
        """One in which Triton gets the memory for tensor maps from here. The user's own allocator stays as it is."""

        def allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
            assert size <= _SCRATCH_BYTES
            if self._scratch is None:  # it is never replaced, since a graph may hold its address
                self._scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=device)
            return self._scratch

        (context := copy_context()).run(triton.set_allocator, allocate)
        return context


def call(build: Any, device_index: int, grid: tuple[int, int], args: tuple[Any, ...]) -> None:
    """An address may stand for a tensor, and is quicker."""
    stream = torch._C._cuda_getCurrentRawStream(device_index)
    build.run(grid[0], grid[1], 1, stream, build.function, build.packed_metadata, None, None, None, *args)


def addresses(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.data_ptr() if isinstance(x, torch.Tensor) else x for x in args)


def kind_of(n: int) -> tuple[bool, bool, bool]:
    """What Triton specialises an integer on."""
    return n == 1, n % 16 == 0, n < 2**31
