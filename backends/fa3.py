"""FlashAttention 3, for Hopper: vLLM's build, or upstream's `flash_attn_interface`."""

from abc import abstractmethod
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnlib.backends.adapter import HALF, VLLM_FLASH_ATTN, FlashAdapter, LibraryKernel, flash_lse, locate
from attnlib.capabilities import Region
from attnlib.kernel import Call, GraphSupport, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import Spec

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


class _FA3Kernel(LibraryKernel):
    module: str
    schedule: Tensor | None = None
    """FA3's division of a paged batch. Made in `plan`, it saves each layer a launch."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, **options: Any) -> tuple[Tensor, Tensor]:
        """`options` are the keywords that both builds spell alike."""

    def max_keys(self, plan: Plan) -> int:
        """Some builds take this from the page table's width, and the schedule must have used the same."""
        return plan.max_kv_len if plan.page_table is None else plan.page_table.shape[1] * (self.spec.page_size or 1)

    def translate(self, plan: Plan) -> None:
        if plan.page_table is None:
            return
        spec = self.spec
        schedule = import_module(self.module).get_scheduler_metadata(
            *(len(plan.host_query_lens), plan.max_query_len, self.max_keys(plan)),
            *(spec.num_heads, spec.num_kv_heads, spec.head_dim, plan.kv_lens),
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
        spec, q = self.spec, call.q
        options: dict[str, Any] = {"softmax_scale": spec.scale, "softcap": spec.soft_cap or 0.0}
        options |= {"cu_seqlens_k": plan.kv_starts} if plan.page_table is None else {"seqused_k": plan.kv_lens}
        if call.cache is None or call.cache.scales is None:
            options["out"] = call.out
        else:
            q, options["q_descale"] = self._quantise(plan, q)
            options["k_descale"], options["v_descale"] = (x.expand_as(options["q_descale"]) for x in call.cache.scales)
        out, lse = self.forward(q, call.k, call.v, plan, scheduler_metadata=self.schedule, **options)
        return out.to(spec.dtype), flash_lse(lse) if call.return_lse else None  # the fp8 path gives bfloat16

    def _quantise(self, plan: Plan, q: Tensor) -> tuple[Tensor, Tensor]:
        """Queries in fp8, and their scales: FA3 takes one per sequence and KV head."""
        seqs, _ = locate(plan.query_starts, len(q))
        grouped = q.float().reshape(len(q), self.spec.num_kv_heads, -1)
        valid = torch.arange(len(q), device=q.device)[:, None] < plan.query_starts[-1]
        needed = torch.where(valid, grouped.abs().amax(2) / torch.finfo(_FP8).max, 0)
        scales = needed.new_full((len(plan.kv_lens), needed.shape[1]), 2.0**-40)
        scales.scatter_reduce_(0, seqs[:, None].expand_as(needed), needed, "amax")
        return (grouped / scales[seqs, :, None]).to(_FP8).reshape(q.shape), scales


class _VllmFA3(_FA3Kernel):
    module = VLLM_FLASH_ATTN.module

    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, **options: Any) -> tuple[Tensor, Tensor]:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        out, lse = flash_attn_varlen_func(
            *(q, k, v, plan.max_query_len, plan.query_starts, self.max_keys(plan)),
            block_table=plan.page_table,
            causal=self.spec.causal,
            window_size=self.window,
            return_softmax_lse=True,
            fa_version=3,
            **options,
        )
        return out, lse


class _UpstreamFA3(_FA3Kernel):
    module = "flash_attn_interface"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, **options: Any) -> tuple[Tensor, Tensor]:
        """The operator itself: the Python functions over it have no `out`, and their signatures change by release."""
        out, lse, *_ = torch.ops.flash_attn_3.fwd.default(
            *(q, k, v),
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
        return out, lse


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
    )

    def load(self, library: Library) -> None:
        super().load(library)
        if library.build == "upstream":
            _ = torch.ops.flash_attn_3.fwd  # early builds have the same version number, and no operator

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "any"


BACKEND = FlashAttention3()
