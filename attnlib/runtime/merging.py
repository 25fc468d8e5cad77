"""Combining attention over disjoint sets of keys."""

import torch
from torch import Tensor

from attnlib.base import checks, memory, utilities


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The output and LSE over the keys of both parts. A part with an LSE of `-inf` changes nothing."""
    checks.tensor("out_a", out_a, ("tokens", "heads", "head_dim"), checks.FLOAT_DTYPES)
    checks.tensor("out_b", out_b, tuple(out_a.shape), (out_a.dtype,), out_a.device)
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        checks.tensor(name, lse, tuple(out_a.shape[:2]), (torch.float32,), out_a.device)
    if not out_a.numel():
        return torch.empty_like(out_a), torch.logaddexp(lse_a, lse_b)
    kernels = utilities.kernels(out_a.device, out_a.dtype)
    out, lse = kernels.merge(memory.aligned(out_a, 1), lse_a, memory.aligned(out_b, 1), lse_b)
    return out, lse
