"""FlashAttention 2: upstream's `flash_attn`, or the fork inside vLLM, which takes smaller pages."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import torch

from attnlib.backends.adapter import HALF, VLLM_FLASH_ATTN, FlashAdapter, LibraryKernel, flash_lse, is_uniform
from attnlib.capabilities import Exclusion, Region
from attnlib.hardware import sm
from attnlib.kernel import Call, GraphSupport, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import Spec

_LARGEST_PAGE = 2**16
_ALL = Region(
    arch=sm(80),
    dtype=HALF,
    head_dim=range(8, 257, 8),
    soft_cap=True,
    sliding_window=True,
    alibi=True,
    sinks=True,
    return_lse=True,
    device_lengths=True,
)


class _FA2Kernel(LibraryKernel):
    def translate(self, plan: Plan) -> None:
        self.calls: dict[bool, Callable[..., Any]] = {}
        """The library's call with all that the plan fixes, by whether the LSE is wanted."""

    def options(self, max_keys: int) -> dict[str, Any]:
        spec, window = self.spec, self.window
        if spec.alibi and spec.causal:
            # Its causal kernel adds `slope * key`, which shifts the LSE and loses digits on long sequences. Its
            # windowed kernel uses the distance, so ask for the widest window that it does not discard.
            window = max_keys - 1 if window[0] < 0 else min(window[0], max_keys - 1), 0
        return {
            "softmax_scale": spec.scale,
            "causal": spec.causal,
            "window_size": window,
            "softcap": spec.soft_cap or 0.0,
        }

    def varlen(self, plan: Plan, with_lse: bool) -> dict[str, Any]:
        # At a longest query of 1 it assumes one row per sequence, and lays the LSE out differently.
        queries = plan.max_query_len if is_uniform(plan) and not with_lse else max(plan.max_query_len, 2)
        # It discards a window as wide as the keys, though surplus queries may lie outside it.
        keys = max(plan.max_kv_len, plan.max_query_len)
        lengths = {"cu_seqlens_q": plan.query_starts, "max_seqlen_q": queries, "max_seqlen_k": keys}
        return {**lengths, "block_table": plan.page_table, **self.options(keys)}


class _UpstreamFA2(_FA2Kernel):
    def translate(self, plan: Plan) -> None:
        """Only the entry point for equal query lengths spreads a long sequence over the card."""
        super().translate(plan)
        self.split_keys, table = None, plan.page_table
        if table is not None and is_uniform(plan) and (plan.graph or plan.max_query_len <= 64):
            self.split_keys = partial(
                import_module("flash_attn").flash_attn_with_kvcache,
                **self.options(table.shape[1] * (self.spec.page_size or 1)),
                cache_seqlens=plan.kv_lens,
                block_table=table,
                return_softmax_lse=True,
            )

    def attend(self, plan: Plan, call: Call) -> Result:
        q, with_lse = call.q, call.return_lse
        if self.split_keys:
            dense = q.unflatten(0, (-1, plan.max_query_len))
            out, lse = self.split_keys(dense, call.k, call.v, alibi_slopes=call.alibi_slopes)
            return out.flatten(0, 1), flash_lse(lse.transpose(0, 1).flatten(1)) if with_lse else None
        if with_lse not in self.calls:
            options = self.varlen(plan, with_lse)
            left, right = options.pop("window_size")
            # The operator itself: the autograd function over it takes a fifth of a small call's time.
            self.calls[with_lse] = partial(
                torch.ops.flash_attn._flash_attn_varlen_forward.default,
                cu_seqlens_k=plan.kv_starts,
                dropout_p=0.0,
                window_size_left=left,
                window_size_right=right,
                **options,
            )
        out, lse, _, _ = self.calls[with_lse](q, call.k, call.v, alibi_slopes=call.alibi_slopes)
        return out, flash_lse(lse) if with_lse else None


class _VllmFA2(_FA2Kernel):
    def attend(self, plan: Plan, call: Call) -> Result:
        if (with_lse := call.return_lse) not in self.calls:
            lengths = {"cu_seqlens_k": plan.kv_starts} if plan.page_table is None else {"seqused_k": plan.kv_lens}
            function, options = (
                import_module(VLLM_FLASH_ATTN.module).flash_attn_varlen_func,
                self.varlen(plan, with_lse),
            )
            self.calls[with_lse] = partial(function, return_softmax_lse=True, fa_version=2, **lengths, **options)
        out, lse = self.calls[with_lse](call.q, call.k, call.v, alibi_slopes=call.alibi_slopes)
        return out, flash_lse(lse) if with_lse else None


class FlashAttention2(FlashAdapter):
    name = "fa2"
    _kernels: ClassVar = {"vllm": _VllmFA2, "upstream": _UpstreamFA2}
    libraries = (
        VLLM_FLASH_ATTN,
        Library(
            module="flash_attn",
            distribution="flash_attn",
            minimum="2.7",
            install="pip install --upgrade --no-build-isolation flash-attn torch=={torch}",
            repair="FLASH_ATTENTION_FORCE_BUILD=TRUE pip install --force-reinstall --no-build-isolation --no-cache-dir "
            "--no-deps flash-attn, which compiles it for torch {torch}, CUDA {cuda} and Python {python}",
        ),
    )
    regions = (
        replace(_ALL, phase=("prefill",)),
        replace(_ALL, phase=("decode",), build="upstream", page_size=range(256, _LARGEST_PAGE + 1, 256)),
        # The fork has only the variable-length entry point, whose paged LSE a bucket's keyless rows would overwrite.
        replace(
            _ALL,
            phase=("decode",),
            build="vllm",
            page_size=range(16, _LARGEST_PAGE + 1, 16),
            return_lse=False,
            sinks=False,
        ),
        Region(arch=("gfx942",), phase=("prefill",), build="upstream", dtype=HALF, head_dim=_ALL.head_dim),
    )
    exclusions = (
        Exclusion(
            {"phase": ("decode",), "device_lengths": (True,)},
            versions=">=0",
            reason="with pages, the LSE of rows that see no key is written in the wrong place, even out of bounds, and "
            "only lengths on the host show which rows to leave out",
            reproducer="reproducers/fa2_paged_lse.py",
        ),
    )

    def load(self, library: Library) -> None:
        super().load(library)
        if library.build == "upstream":
            module = import_module(library.module)
            _ = module.flash_attn_varlen_func, module.flash_attn_with_kvcache  # FA4 installs a bare `flash_attn`

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "uniform"


BACKEND = FlashAttention2()
