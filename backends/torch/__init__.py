"""Every feature on any device, from torch's own operators."""

from dataclasses import replace

from torch import Tensor

from attnlib.backend import Backend
from attnlib.backends.torch.attention import TorchKernel
from attnlib.base.checks import FLOAT_DTYPES, FP8_DTYPES
from attnlib.capabilities import Region
from attnlib.kernel import GraphSupport, Kernel, Limits
from attnlib.spec import Phase, Spec

_EVERYTHING = Region(
    device=None,
    dtype=FLOAT_DTYPES,
    kv_dtype=FP8_DTYPES,
    head_dim=None,
    soft_cap=True,
    sliding_window=True,
    alibi=True,
    sinks=True,
    key_ranges=True,
    tree=True,
    bias=True,
    head_dim_v=True,
    latent=True,
    top_k=True,
    index_block=True,
    return_lse=True,
)


class Torch(Backend):
    name = "torch"
    ignores_unused_nan = True
    pads_graphs = True
    _compiles_dense_shapes = True  # cuDNN's
    # Without exact lengths a sequence is padded to its batch's bound, which changes the order of its sums.
    regions = (replace(_EVERYTHING, device_lengths=True), replace(_EVERYTHING, batch_invariant=True))

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        return TorchKernel(spec, limits, workspace)

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "none" if spec.batch_invariant else "uniform"


BACKEND = Torch()
