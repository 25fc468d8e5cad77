"""Everything that a step computes but attention: in plain torch, and as fused Triton kernels with the same meaning."""

import logging
from functools import cache

import torch

from attnlib.reference_engine.kernels.reference import Activation, Kernels, Linear, Norm

__all__ = ["Activation", "Kernels", "Linear", "Norm", "kernels_for"]


@cache
def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return Kernels()
    try:
        from attnlib.reference_engine.kernels.fused import FusedKernels

        card = torch.cuda.get_device_properties(device)
        generation = 0 if torch.version.hip else card.major
        kernels = FusedKernels(generation >= 9, card.multi_processor_count if generation == 9 else 0)
        with torch.cuda.device(device):
            kernels.draw(torch.zeros(1, 1, device=device), [0.0], [0], torch.zeros(1, dtype=torch.int64, device=device))
    except Exception as error:  # it may be absent, too old, or without a C compiler
        logging.getLogger("attnlib").warning("Triton cannot run here, so the engine's layers are not fused: %s", error)
        return Kernels()
    return kernels
