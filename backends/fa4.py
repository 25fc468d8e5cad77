"""FlashAttention 4, `flash_attn.cute`, for Hopper and Blackwell. It compiles each kernel on first use."""

import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnlib.backends.adapter import HALF, Adapter, LibraryKernel, flash_lse, fp8_queries, is_uniform
from attnlib.capabilities import POWERS_OF_TWO, Region
from attnlib.errors import summarise
from attnlib.hardware import sm
from attnlib.kernel import Call, GraphSupport, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import PHASES, Spec

_MODULE = "flash_attn.cute"
_LATENT = 512
"""Its latent kernels take a V of this width, and 64 channels of K after it."""

_DATA_CENTRE = sm(100, 119)
_PACKED = Region(
    arch=("sm90", *sm(120, 129)),
    phase=("prefill",),
    dtype=HALF,
    head_dim=range(8, 257, 8),
    soft_cap=True,
    sliding_window=True,
    sinks=True,
    return_lse=True,
    device_lengths=True,
)
# A page that is not exactly one tile is copied 16 channels at a time. For sm120, the paged kernel does not compile
# with CUTLASS DSL 4.7.1.
_PAGED = replace(_PACKED, arch=("sm90",), phase=("decode",), head_dim=range(16, 257, 16))
_BLACKWELL = replace(_PAGED, arch=_DATA_CENTRE, phase=PHASES, head_dim=(*range(16, 129, 16), 256))
_FP8 = replace(_BLACKWELL, arch=sm(100, 109), head_dim=(64, 128), soft_cap=False)
_ABSORBED = replace(_BLACKWELL, head_dim=(_LATENT + 64,), head_dim_v=(_LATENT,), soft_cap=False, sliding_window=False)


class _FA4Kernel(LibraryKernel):
    def translate(self, plan: Plan) -> None:
        spec, kv_lens = self.spec, plan.host_kv_lens
        self.library = import_module(_MODULE)
        options: dict[str, Any] = {
            "softmax_scale": spec.scale,
            "causal": spec.causal,
            "window_size": self.window,
            "softcap": spec.soft_cap or 0.0,
            "num_splits": 0,  # as many as fill the card, where it can split keys
        }
        self.dense = plan.page_table is None and not plan.graph and is_uniform(plan) and len(set(kv_lens or ())) == 1
        """Sequences of equal lengths, for which it has quicker schedules."""
        if not self.dense:
            options |= {"cu_seqlens_q": plan.query_starts, "page_table": plan.page_table}
            options |= {"max_seqlen_q": plan.max_query_len, "max_seqlen_k": plan.max_kv_len}
            options |= {"cu_seqlens_k": plan.kv_starts} if plan.page_table is None else {"seqused_k": plan.kv_lens}
        self.forward = partial(self.library.flash_attn_varlen_func, **options)

    def attend(self, plan: Plan, call: Call) -> Result:
        q, k, v, cache, options = call.q, call.k, call.v, call.cache, dict[str, Any]()
        if self.dense:
            seqs, keys = len(plan.host_query_lens), (plan.host_kv_lens or [0])[0]
            q, k, v = (x.unflatten(0, (seqs, -1)) for x in (q, k[: seqs * keys], v[: seqs * keys]))
        if absorbed := self.spec.head_dim > _LATENT:
            # It calls only the rotary part `q` and `k`, and adds the product of `qv` and `v` to the scores.
            options["qv"], q, k = q[..., :_LATENT], q[..., _LATENT:], k[..., _LATENT:]
        elif cache is not None and cache.scales is not None:
            q, scales = fp8_queries(plan, q, self.spec.num_kv_heads)
            options["scales"] = self.library.TensorwiseScales(scales, *(x.expand_as(scales) for x in cache.scales))
        out, lse = self.forward(q, k, v, return_lse=call.return_lse, **options)
        out = (out.flatten(0, 1) if self.dense else out).to(self.spec.dtype)  # fp8 gives bfloat16
        return out, self._lse(lse, absorbed) if call.return_lse else None

    def _lse(self, lse: Tensor, absorbed: bool) -> Tensor:
        """The latent kernels put the heads last, and the others put the tokens last."""
        lse = lse if absorbed else lse.mT
        return flash_lse(lse.reshape(-1, self.spec.num_heads).T)


class _Distribution(Library):
    def location(self) -> Path | None:
        """Some releases of FA2 hold an early `flash_attn.cute`, so only the metadata shows that this one is there."""
        return super().location() if self.version() else None


def _import_under(stand_in: ModuleType) -> None:
    """Its files reach one another through the package's attribute `cute`, which Python sets only after the import.

    Until then Python looks under the package's own name, and attnlib's stand-in for FA2 has another.
    """
    spec = find_spec(_MODULE)
    if spec and spec.loader:
        sys.modules[_MODULE] = vars(stand_in)["cute"] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[_MODULE], vars(stand_in)["cute"]
            raise


class FlashAttention4(Adapter):
    name = "fa4"
    _kernels: ClassVar = {"upstream": _FA4Kernel}
    _first_on = _DATA_CENTRE  # elsewhere it cannot split keys, so one long sequence leaves most of the card idle
    libraries = (
        _Distribution(
            module=_MODULE,
            distribution="flash-attn-4",
            minimum="4.0.0b43",
            install="pip install --upgrade 'flash-attn-4>=4.0.0b43' torch=={torch}, with its extra cu13 on CUDA 13",
            repair="pip install --force-reinstall flash-attn-4 torch=={torch}, with its extra cu13 on CUDA 13",
        ),
    )
    regions = (
        _PACKED,
        _PAGED,
        _BLACKWELL,
        replace(_BLACKWELL, phase=("prefill",), head_dim=range(8, 129, 8)),
        replace(_BLACKWELL, arch=("sm90", *_DATA_CENTRE), head_dim=(192,), head_dim_v=(128,), own_v_only=True),
        replace(_FP8, phase=("decode",), kv_dtype=(torch.float8_e4m3fn,), exact_queries=False),
        replace(_ABSORBED, latent=True, latent_only=True, group_size=POWERS_OF_TWO[:8]),
    )

    def load(self, library: Library) -> None:
        try:
            package = import_module("flash_attn")
        except Exception as error:
            cause = f"FA2 shares its package and does not load, so mend or remove that first: {summarise(error)}"
            raise ImportError(cause) from error
        if _MODULE not in sys.modules and package.__name__ != "flash_attn":
            _import_under(package)
        if not hasattr(import_module(_MODULE), "TensorwiseScales"):
            raise ImportError("its files are of another release: installing FA2 after it overwrites them")

    def compiles_on_demand(self) -> bool:
        return True

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "any"


BACKEND = FlashAttention4()
