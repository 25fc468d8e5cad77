"""xFormers: its split-K operator for paged decode where that fits, and its CUTLASS operator for everything else."""

import re
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from itertools import groupby
from typing import Any, ClassVar

import torch
from packaging.version import Version
from torch import Tensor

from attnlib.backends.adapter import HALF, Adapter, LibraryKernel, is_uniform, locate
from attnlib.base import memory
from attnlib.capabilities import Region
from attnlib.errors import UnsupportedError
from attnlib.hardware import hardware_of, sm
from attnlib.kernel import Call, GraphSupport, Limits, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import Spec

_AMPERE = Region(arch=sm(80, 90), dtype=(*HALF, torch.float32), head_dim=range(8, 513, 8), sinks=True, return_lse=True)
_OLDER = replace(_AMPERE, arch=sm(70, 75), dtype=(torch.float16, torch.float32))
# Its causal mask with a bias is anchored top-left, and a row that a bias hides whole gets an LSE of 0. With float32
# inputs and a bias, conformance found it outside float32's bound on an H100, with an error of 5.5e-5.
_BIASED = replace(_AMPERE, dtype=HALF, bias=True, causal=(False,), sinks=False, return_lse=False)


def _split_k_fits(spec: Spec) -> bool:
    """It needs pages that hold whole tiles and form one run of tokens, and has no paged window mask or bias."""
    pages = spec.layout == "NHD" and (spec.page_size or 1) % 64 == 0 and spec.sliding_window is None
    kernel = spec.dtype in HALF and spec.head_dim in (16, 32, 64, 128, 256) and not spec.bias
    return pages and kernel and hardware_of(spec.device).arch not in sm(0, 75) and not _split_k_is_broken()


@cache
def _split_k_is_broken() -> bool:
    """It is written with block pointers, which Triton 3.9 removed."""
    triton = next(iter(distributions(name="triton")), None)
    return bool(BACKEND.libraries[0].location() and triton and Version(triton.version).release >= (3, 9))


class _OperatorKernel(LibraryKernel):
    def __init__(self, spec: Spec, limits: Limits, workspace: Tensor) -> None:
        super().__init__(spec, limits, workspace)
        self.fmha = import_module("xformers.ops.fmha")
        self.masks, self.cutlass, self.split_k = (
            import_module(f"xformers.ops.fmha.{name}") for name in ("attn_bias", "cutlass", "triton_splitk")
        )
        self.paged_mask: Any = None
        self.packed_mask: Any = None

    def translate(self, plan: Plan) -> None:
        if self.spec.bias:
            return
        if plan.graph and (self.paged_mask or self.packed_mask):
            return  # a mask reads its lengths from the bucket's own tensors
        spec, query_lens, kv_lens = self.spec, plan.host_query_lens, plan.host_kv_lens or []
        self.paged_mask = self.packed_mask = None
        few = plan.max_query_len <= (16 if spec.causal else 1) and is_uniform(plan)
        if plan.page_table is not None and few and _split_k_fits(spec):
            self.paged_mask = self.masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
                query_lens, kv_lens, plan.page_table, spec.page_size, device=spec.device
            )
            self.paged_mask.k_seqinfo.seqlen = plan.kv_lens
            if plan.graph:
                return
        mask = self.masks.BlockDiagonalMask.from_seqlens(query_lens, kv_lens, device=spec.device)
        mask.k_seqinfo = replace(mask.k_seqinfo, seqstart=plan.kv_starts, max_seqlen=plan.max_kv_len)
        if spec.sliding_window:
            mask = mask.make_local_attention_from_bottomright(min(spec.sliding_window, 2**30))
        elif spec.causal and plan.max_query_len > 1:
            mask = mask.make_causal_from_bottomright()
        self.packed_mask = mask

    def attend(self, plan: Plan, call: Call) -> Result:
        k, v = call.k, call.v
        if plan.page_table is None:
            return self._cutlass(plan, call, k, v)
        if self.paged_mask is not None and all(x.stride(0) == x.shape[1] * x.stride(1) for x in (k, v)):
            return self._split_k(call)
        if plan.graph:
            raise UnsupportedError("xformers can replay only over an NHD cache whose pages follow one another")
        seqs, positions = locate(plan.kv_starts, sum(plan.host_kv_lens or ()))
        slots = plan.page_table[seqs, positions // k.shape[1]], positions % k.shape[1]
        return self._cutlass(plan, call, k[slots].contiguous(), v[slots].contiguous())

    def _split_k(self, call: Call) -> Result:
        """Tensors are `[1, tokens, kv_heads, group_size, head_dim]`, with keys repeated by a stride of 0."""
        q = call.q.unflatten(1, (self.spec.num_kv_heads, -1))[None]
        k, v = (x.flatten(0, 1)[None, :, :, None].expand(-1, -1, -1, q.shape[3], -1) for x in (call.k, call.v))
        out, lse = self._forward(self.split_k.FwOp, q, k, v, self.paged_mask, call.return_lse)
        return out.reshape(call.q.shape), None if lse is None else lse.reshape(-1, len(call.q)).T.float().contiguous()

    def _cutlass(self, plan: Plan, call: Call, k: Tensor, v: Tensor) -> Result:
        """It has no grouped heads, so each call takes one query head of every group."""
        if call.bias is not None:
            return self._biased(plan, call.q, k, v, call.bias), None
        q, operator = call.q.unflatten(1, (self.spec.num_kv_heads, -1)), self.cutlass.FwOp
        parts = [
            self._forward(operator, head[None], k[None], v[None], self.packed_mask, call.return_lse)
            for head in q.unbind(2)
        ]
        out, lse = torch.stack([part[0] for part, _ in parts], 2).flatten(1, 2), None
        if call.return_lse:
            seqs, rows = locate(plan.query_starts, len(q))
            padded = torch.stack([part for _, part in parts if part is not None], 2)  # [seqs, kv_heads, group, rows]
            lse = padded.flatten(1, 2)[seqs, :, rows]
        if plan.graph:  # it leaves the rows of keyless sequences unwritten
            keyless = (plan.kv_lens == 0)[:, None]
            out.masked_fill_(keyless[..., None], 0)
            if lse is not None:
                lse.masked_fill_(keyless, -torch.inf)
        return out, lse

    def _biased(self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        """A tensor bias needs a dense batch, so each run of like sequences has calls of its own."""
        spec, out, seq, row, key = self.spec, q.new_empty(q.shape), 0, 0, 0
        if bias.dtype not in (torch.bool, q.dtype):  # it takes a bias in the queries' dtype alone
            q, k, v = q.float(), k.float(), v.float()
        bias = memory.additive(bias[..., : plan.max_kv_len], q.dtype, plan.max_kv_len)
        bias = bias.expand(len(plan.host_query_lens), spec.num_heads, max(bias.shape[2], plan.max_query_len), -1)
        for (queries, keys), run in groupby(zip(plan.host_query_lens, plan.host_kv_lens or (), strict=True)):
            count = len(list(run))
            own_q, own_out = (x[row : row + count * queries].unflatten(0, (count, queries)) for x in (q, out))
            own_k, own_v = (x[key : key + count * keys].unflatten(0, (count, keys)) for x in (k, v))
            for member in range(spec.group_size if queries else 0):
                heads = slice(member, None, spec.group_size)
                inputs = own_q[:, :, heads], own_k, own_v, bias[seq : seq + count, heads, :queries, :keys]
                own_out[:, :, heads], _ = self._forward(self.cutlass.FwOp, *inputs, False)
            seq, row, key = seq + count, row + count * queries, key + count * keys
        return out

    def _forward(self, operator: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, with_lse: bool) -> Result:
        options = {"scale": self.spec.scale, "op": operator}
        if not with_lse:
            return self.fmha.memory_efficient_attention_forward(q, k, v, mask, **options), None
        out, lse = self.fmha.memory_efficient_attention_forward_requires_grad(q, k, v, mask, **options)
        return out, lse


class XFormers(Adapter):
    name = "xformers"
    _kernels: ClassVar = {"upstream": _OperatorKernel}
    libraries = (
        Library(
            module="xformers",
            distribution="xformers",
            minimum="0.0.35",
            install="pip install xformers==0.0.35 torch=={torch}",
            repair="pip install --force-reinstall --no-deps xformers==0.0.35, the last release that holds its own "
            "attention operators; later ones need a real mslk built for torch {torch} and CUDA {cuda}",
        ),
    )
    regions = (
        *(_AMPERE, replace(_AMPERE, causal=(True,), sliding_window=True)),
        *(_OLDER, replace(_OLDER, causal=(True,), sliding_window=True)),
        _BIASED,
    )

    def load(self, library: Library) -> None:
        try:
            fmha = import_module("xformers.ops.fmha")
        except ImportError as error:
            if not re.search("flash.?att", str(error), re.IGNORECASE):
                raise
            raise ImportError(
                "it imports FlashAttention where that is installed, so mend or remove that first"
            ) from error
        if not hasattr(fmha, "memory_efficient_attention_forward"):
            raise ImportError("it has no attention operators: they moved to mslk, which is absent or a placeholder")

    def graph_support(self, spec: Spec) -> GraphSupport:
        """Gathered pages have no fixed size, so buckets need the split-K operator."""
        return "decode" if _split_k_fits(spec) else "none"


BACKEND = XFormers()
