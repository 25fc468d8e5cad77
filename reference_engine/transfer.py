"""Copies between host and device that do not wait for the work queued before them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INLINE_BYTES = 2**16  # CUDA takes so much from ordinary memory at once, in less time than pinning would


def staged(values: Any, device: torch.device) -> Tensor:
    """Host values, ready to be copied to `device`. Torch keeps a pinned block until its copy is done."""
    x = torch.from_numpy(np.asarray(values))
    return x.pin_memory() if device.type == "cuda" and x.nbytes > _INLINE_BYTES else x


def upload(values: Any, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=device.type == "cuda")


class Download:
    """An asynchronous copy of tensors to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        self._copies = [x.to("cpu", non_blocking=x.is_cuda, copy=True) for x in tensors]
        self._done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self, check: Callable[[], None] | None = None) -> list[list[Any]]:
        """`check` is polled meanwhile, and may raise: if another rank has died, the copy would never finish."""
        if self._done is not None:
            while check and not self._done.query():
                check()
            self._done.synchronize()
        return [x.tolist() for x in self._copies]
