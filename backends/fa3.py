"""FlashAttention 3, for Hopper: vLLM's build, or upstream's `flash_attn_interface`."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from attnlib.backends.adapter import HALF, VLLM_FLASH_ATTN, FlashAdapter, LibraryKernel, flash_lse, fp8_queries
from attnlib.capabilities import Demand, Exclusion, Region
from attnlib.kernel import Call, GraphSupport, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import Spec

Forward: TypeAlias = Callable[..., Any]
"""Takes `q`, `k`, `v` and keywords. Its first two results are the output and the LSE."""

_FP8 = torch.float8_e4m3fn
_HALF = Region(
    arch=("sm90",),
    dtype=HALF,
    head_dim=range(8, 257, 8),
    soft_cap=True,
    sliding_window=True,
    sinks=True,
    return_lse=True,
    device_lengths=True,
)
_WIDE_V = replace(_HALF, soft_cap=False, sliding_window=False)
_ROTARY = 64
"""Its latent kernels take this many channels of K after V's."""

# The rows and keys of a tile under a window, by the largest head dim, in the binaries of vLLM 0.26 and 0.35.
_WINDOW_TILES = {64: (192, 160), 96: (192, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}
_FP8_WINDOW_TILES = {64: (192, 128), 96: (128, 128), 128: (128, 192), 192: (128, 96), 256: (128, 64)}


class _UnmaskedDiagonal(Exclusion):
    """vLLM's fork lays its tiles of keys out from the window's left edge, but decides which to mask from key 0.

    Its last tile is always masked. So the fault needs several queries, whose diagonal reaches into the tile before.
    """

    def applies(self, demand: Demand, build: str | None, version: str | None) -> bool:
        several = demand.get("any_lengths") or demand.get("query_len", 0) > 1
        if not (several and super().applies(demand, build, version)):
            return False
        tiles = _FP8_WINDOW_TILES if "kv_dtype" in demand else _WINDOW_TILES
        rows, keys = next((tile for most, tile in tiles.items() if demand["head_dim"] <= most), tiles[256])
        window: int = demand["_window"]
        if not demand["causal"]:
            return 2 * window > keys
        return window > keys and (window % keys > 0 or rows > keys * demand["group_size"])


class _FA3Kernel(LibraryKernel):
    module: str
    schedule: Tensor | None = None
    """FA3's division of a paged batch. Made in `plan`, it saves each layer a launch."""

    @abstractmethod
    def bind(self, plan: Plan, **options: Any) -> Forward:
        """The library's call, with all that a plan fixes. `options` are the keywords that both builds spell alike."""

    def max_keys(self, plan: Plan) -> int:
        """Some builds take this from the page table's width, and the schedule must have used the same."""
        return plan.max_kv_len if plan.page_table is None else plan.page_table.shape[1] * (self.spec.page_size or 1)

    def translate(self, plan: Plan) -> None:
        options: dict[str, Any] = {"softmax_scale": self.spec.scale, "softcap": self.spec.soft_cap or 0.0}
        if plan.page_table is None:
            self.forward = self.bind(plan, cu_seqlens_k=plan.kv_starts, **options)
        else:
            self._divide(plan)
            self.forward = self.bind(plan, seqused_k=plan.kv_lens, scheduler_metadata=self.schedule, **options)
        if _is_absorbed(self.spec):
            self.forward = partial(_absorbed, self.forward)

    def _divide(self, plan: Plan) -> None:
        spec = self.spec
        schedule = import_module(self.module).get_scheduler_metadata(
            *(len(plan.host_query_lens), plan.max_query_len, self.max_keys(plan)),
            *(spec.num_heads, spec.num_kv_heads, _ROTARY if _is_absorbed(spec) else spec.head_dim, plan.kv_lens),
            headdim_v=spec.head_dim_v,
            qkv_dtype=spec.kv_dtype,
            cu_seqlens_q=plan.query_starts,
            page_size=spec.page_size,
            causal=spec.causal,
            window_size=self.window,
            has_softcap=spec.soft_cap is not None,
        )
        if plan.graph and self.schedule is not None:
            self.schedule.copy_(schedule)
        elif plan.graph:
            with torch.inference_mode(False):  # a later plan may run outside inference mode
                self.schedule = schedule.clone()
        else:
            self.schedule = schedule

    def attend(self, plan: Plan, call: Call) -> Result:
        q, cache = call.q, call.cache
        if cache is None or cache.scales is None:
            out, lse, *_ = self.forward(q, call.k, call.v, out=call.out)
        else:
            q, q_scales = fp8_queries(plan, q, self.spec.num_kv_heads)
            k_scales, v_scales = (x.expand_as(q_scales) for x in cache.scales)
            out, lse, *_ = self.forward(q, call.k, call.v, q_descale=q_scales, k_descale=k_scales, v_descale=v_scales)
            out = out.to(self.spec.dtype)  # from bfloat16
        return out, flash_lse(lse) if call.return_lse else None


def _is_absorbed(spec: Spec) -> bool:
    """Narrower latent heads fit the ordinary kernels, which read V through its own view."""
    return spec.head_dim > 256


def _absorbed(forward: Forward, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Any:
    """FA3 calls only the rotary part `q` and `k`, and adds the product of `q_v` and `v` to the scores."""
    return forward(q[..., -_ROTARY:], k[..., -_ROTARY:], v, q_v=q[..., :-_ROTARY], out=out)


class _VllmFA3(_FA3Kernel):
    module = VLLM_FLASH_ATTN.module

    def bind(self, plan: Plan, **options: Any) -> Forward:
        return partial(
            import_module(self.module).flash_attn_varlen_func,
            max_seqlen_q=plan.max_query_len,
            cu_seqlens_q=plan.query_starts,
            max_seqlen_k=self.max_keys(plan),
            block_table=plan.page_table,
            causal=self.spec.causal,
            window_size=self.window,
            return_softmax_lse=True,
            fa_version=3,
            **options,
        )


class _UpstreamFA3(_FA3Kernel):
    module = "flash_attn_interface"

    def bind(self, plan: Plan, **options: Any) -> Forward:
        """The operator itself: the Python functions over it have no `out`, and their signatures change by release."""
        return partial(
            torch.ops.flash_attn_3.fwd.default,
            cu_seqlens_q=plan.query_starts,
            max_seqlen_q=plan.max_query_len,
            max_seqlen_k=self.max_keys(plan),
            page_table=plan.page_table,
            is_causal=self.spec.causal,
            window_size_left=self.window[0],
            window_size_right=self.window[1],
            num_splits=0,
            **options,
        )


class FlashAttention3(FlashAdapter):
    name = "fa3"
    _kernels: ClassVar = {"vllm": _VllmFA3, "upstream": _UpstreamFA3}
    libraries = (
        VLLM_FLASH_ATTN,
        Library(
            module="flash_attn_interface",
            distribution="flash_attn_3",
            minimum="3.0",
            install="pip install --force-reinstall --no-build-isolation --no-deps ./hopper in a checkout of "
            "flash-attention, which compiles it for torch {torch} and CUDA {cuda}",
        ),
    )
    regions = (
        _HALF,
        replace(_HALF, phase=("decode",), kv_dtype=(_FP8,), head_dim=range(16, 257, 16), exact_queries=False),
        replace(_HALF, head_dim=range(136, 193, 8), head_dim_v=range(104, 129, 8), latent=True),
        replace(_WIDE_V, head_dim=(64,), head_dim_v=(256, 512)),
        *(
            replace(_WIDE_V, head_dim=(v + _ROTARY,), head_dim_v=(v,), latent=True, latent_only=True)
            for v in (256, 512)
        ),
    )
    exclusions = (
        _UnmaskedDiagonal(
            {"sliding_window": (True,)},
            versions=">=0",
            build="vllm",
            reason="in vLLM's build, with this window and these heads, a prompt's queries may see later keys",
            reproducer="reproducers/fa3_window_sees_later_keys.py",
        ),
    )

    def load(self, library: Library) -> None:
        super().load(library)
        if library.build == "upstream":
            _ = torch.ops.flash_attn_3.fwd  # early builds have the same version number, and no operator

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "any"


BACKEND = FlashAttention3()
