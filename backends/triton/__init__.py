"""Our own kernels."""

from dataclasses import replace
from importlib import import_module

import torch
from torch import Tensor

from attnlib.backend import Backend
from attnlib.base.checks import FP8_DTYPES
from attnlib.capabilities import POWERS_OF_TWO, Region
from attnlib.errors import summarise
from attnlib.hardware import Hardware, sm
from attnlib.kernel import GraphSupport, Kernel, Limits, TunedKernels
from attnlib.libraries import Library
from attnlib.runtime.support import builds_of
from attnlib.spec import Phase, Spec

_NARROW = range(8, 257, 8)
_EVERY_WIDTH = (*_NARROW, *range(288, 577, 32))
_GPU = Region(
    arch=(*sm(80), "gfx942"),
    dtype=(torch.float16, torch.bfloat16, torch.float32),
    kv_dtype=FP8_DTYPES,
    head_dim=_NARROW,
    page_size=POWERS_OF_TWO,
    soft_cap=True,
    sliding_window=True,
    alibi=True,
    sinks=True,
    key_ranges=True,
    tree=True,
    bias=True,
    head_dim_v=_NARROW,
    latent=True,
    top_k=True,
    index_block=True,
    return_lse=True,
    batch_invariant=True,
    device_lengths=True,
)
_NO_BFLOAT16 = (torch.float16, torch.float32)
_TRIED = {"num_heads": 8, "num_kv_heads": 2, "dtype": torch.bfloat16, "page_size": 16}


class Triton(Backend):
    name = "triton"
    ignores_unused_nan = True
    third_party = False
    compiled_for = ("sm75", "sm80", "sm89", "sm90", "sm100", "sm120", "gfx942")
    # The Hopper kernel is in Gluon, which is experimental and changes with each release.
    _tuned_kernels = TunedKernels(
        arch="sm90",
        tested=">=3.6,<3.10",
        trials=(
            _TRIED | {"head_dim": 80, "soft_cap": 2.0, "sliding_window": 300, "page_size": 128},
            _TRIED | {"head_dim": 128, "kv_dtype": torch.float8_e4m3fn},
            _TRIED | {"num_heads": 64, "num_kv_heads": 1, "head_dim": 576, "head_dim_v": 512, "latent": True},
        ),
        fix="upgrade attnlib, or pip install 'triton<3.10'; `attnlib doctor` tries them again",
    )
    libraries = (
        Library(
            module="triton",
            distribution="triton",
            minimum="3.6",
            install="pip install --upgrade triton",
            needs_gpu=False,
        ),
    )
    regions = (
        _GPU,
        replace(_GPU, dtype=(torch.float16, torch.bfloat16), head_dim=_EVERY_WIDTH, head_dim_v=_EVERY_WIDTH),
        replace(_GPU, arch=("sm75",), dtype=_NO_BFLOAT16),
        # The interpreter's bfloat16 dot product is wrong.
        replace(
            _GPU,
            device=("cpu",),
            arch=None,
            dtype=_NO_BFLOAT16,
            head_dim=_EVERY_WIDTH,
            head_dim_v=_EVERY_WIDTH,
            by_name_only="on a CPU it runs in Triton's interpreter, which is for tests",
        ),
    )

    def obstacle(self, hardware: Hardware) -> str | None:
        triton = import_module("triton")
        if hardware.device == "cpu":
            return (
                None if triton.knobs.runtime.interpret else "a CPU needs TRITON_INTERPRET=1 before Triton is imported"
            )
        if triton.knobs.runtime.interpret:
            return "TRITON_INTERPRET=1 is set, so its kernels would not run on the GPU"
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            return f"Triton cannot start its driver, which needs a C compiler and Python's headers: {summarise(error)}"
        return None

    def _yields_prefill_to(self, spec: Spec, hardware: Hardware) -> tuple[str, ...]:
        """For sm75, Triton 3.6 to 3.9 turn `tl.dot` into scalar multiply-adds. Its tensor cores take float16 alone."""
        if hardware.arch != "sm75" or spec.dtype != torch.float16:
            return ()
        in_float32 = spec.soft_cap or spec.alibi or spec.sinks or spec.fp8_kv  # as `torch` computes these
        return ("xformers",) if in_float32 else ("xformers", "torch")

    def compiles_on_demand(self) -> bool:
        return True

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        from attnlib.backends.triton.launch import TritonKernel

        return TritonKernel(spec, phase, limits, workspace, builds_of(self).tuned(spec.device))

    def workspace_bytes(self, spec: Spec, limits: Limits) -> int:
        from attnlib.backends.triton.launch import workspace_bytes

        return workspace_bytes(spec)

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "any"


BACKEND = Triton()
