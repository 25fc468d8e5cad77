"""A step's operations other than attention: a reference in torch, and fused Triton kernels that match it."""

import logging
from functools import cache

import torch

from attnlib.reference_engine.kernels.reference import Activation, Experts, Kernels, Linear, Norm, Routing

__all__ = ["Activation", "Experts", "Kernels", "Linear", "Norm", "Routing", "kernels_for"]


@cache
def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return Kernels()
    try:
        from attnlib.reference_engine.kernels.fused import FusedKernels

        props = torch.cuda.get_device_properties(device)
        major = 0 if torch.version.hip else props.major
        kernels = FusedKernels(use_pdl=major >= 9, hopper_sms=props.multi_processor_count if major == 9 else 0)
        with torch.cuda.device(device):
            kernels.sample(torch.zeros(1, 1, device=device), [0.0], [0], torch.arange(1, device=device))
    except Exception as error:  # Triton may be absent or too old, or find no C compiler
        logging.getLogger("attnlib").warning("Triton cannot run here, so the engine's layers are not fused: %s", error)
        return Kernels()
    return kernels
