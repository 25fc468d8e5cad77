"""Launching a compiled kernel directly. Triton's own launch spends most of its time finding the build again."""

from collections.abc import Hashable
from typing import Any

import torch

from attnlib.backends.triton import compat

_MOST_BUILDS = 256


class Builds(dict[Hashable, Any]):
    """The builds that one launch has used, by a key of the caller's."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Builds, ()

    def launch(
        self, kernel: Any, key: Hashable, device: torch.device, grid: tuple[int, int], *args: Any, **options: Any
    ) -> None:
        """Launches with equal keys must need the same build. A key of `None` leaves the choice to Triton.

        Triton has builds for each dtype and constant, for `None`, for pointers that are 16-byte aligned, and for
        integers that are 1, a multiple of 16 or wider than 32 bits.
        """
        if (build := self.get(key)) is not None:
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            build.run(*grid, 1, stream, build.function, build.packed_metadata, None, None, None, *args)
            return
        build = kernel[grid](*args, **options, **compat.OPTIONS)
        if key is not None and device.type == "cuda" and compat.DIRECT_LAUNCH:
            if len(self) == _MOST_BUILDS:
                self.clear()
            self[key] = build


def kind_of(n: int) -> tuple[bool, bool, bool]:
    """What Triton specialises an integer on."""
    return n == 1, n % 16 == 0, n < 2**31
