"""The memory of a plan, which the next plan of the same shapes uses again."""

from itertools import accumulate
from math import prod
from typing import Any

import torch

# CUDA takes a copy of up to this size from ordinary memory at once, without waiting for the device.
_INLINE_BYTES = 2**16


class Buffers:
    """Int32 arrays on the host and their tensors on a device, each 16-byte aligned. One copy uploads them all."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device) -> None:
        self.shapes, self._cuda = shapes, device.type == "cuda"
        *starts, size = accumulate((-(-prod(shape) // 4) * 4 for shape in shapes.values()), initial=0)
        self._spans = {name: slice(at, at + prod(shapes[name])) for name, at in zip(shapes, starts, strict=True)}
        with torch.inference_mode(False):  # a later plan may run outside inference mode
            self._host = torch.zeros(size, dtype=torch.int32, device="cpu")
            self._device = torch.empty(size, dtype=torch.int32, device=device)
            self._make_views()

    def _make_views(self) -> None:
        self.tensors = {
            name: self._device.as_strided(shape, (*shape[1:], 1), self._spans[name].start)
            for name, shape in self.shapes.items()
        }
        flat = self._host.numpy()
        self.arrays = {name: flat[self._spans[name]].reshape(shape) for name, shape in self.shapes.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy of an array, or a pickled tensor, is no longer a view."""
        self.__dict__.update(state)
        self._make_views()

    def upload(self) -> None:
        """The arrays may be rewritten as soon as this returns."""
        source, cuda = self._host, self._cuda
        if cuda and (source.nbytes > _INLINE_BYTES or torch.cuda.is_current_stream_capturing()):
            source = torch.empty_like(source, pin_memory=True).copy_(source)
        self._device.copy_(source, cuda)  # without blocking
