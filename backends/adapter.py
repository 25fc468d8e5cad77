"""What the adapters of kernel libraries share: missing kernels, rows that see no key, and sinks."""

import re
import sys
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor

from attnlib.backend import Backend
from attnlib.base import checks, memory
from attnlib.errors import BackendUnavailableError, summarise
from attnlib.kernel import Call, Kernel, Limits, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import Phase, Spec

HALF = (torch.float16, torch.bfloat16)
VLLM_FLASH_ATTN = Library(
    build="vllm",
    module="vllm.vllm_flash_attn",
    distribution="vllm",
    minimum="0.26",
    install="pip install 'vllm>=0.26' torch=={torch}, if a release of vLLM takes this torch",
    repair="pip install --upgrade vllm, which brings the torch that it was built for",
)
"""vLLM's fork holds both FA2 and FA3."""

# How libraries, and CUDA, say that a kernel was compiled out or cannot be compiled.
_NOT_BUILT = re.compile(
    "build does not support|only supports head dimension at most|no kernel image|no kernel found"
    "|JIT cache|nvcc|[Nn]inja"
)


class LibraryKernel(Kernel):
    """A translation into one library's calls. Subclasses never see sinks, or a batch without keys."""

    _seen: Plan
    """The plan as the library sees it."""
    _rows: Tensor | None = None
    """The rows of `q` that `_seen` keeps, where it drops some."""

    @cached_property
    def window(self) -> tuple[int, int]:
        """FlashAttention counts the keys on each side of a query's own, and -1 is no limit."""
        left, right = self.spec.mask.window_left, self.spec.mask.window_right
        return (-1, -1) if left is None or right is None else (min(left, 2**30), min(right, 2**30))

    def translate(self, plan: Plan) -> None:
        """The adapter's part of `prepare`."""

    @abstractmethod
    def attend(self, plan: Plan, call: Call) -> Result:
        """The adapter's part of `run`."""

    def prepare(self, plan: Plan) -> None:
        self._seen, self._rows = _without_empty_rows(plan, self.spec)
        try:
            if self._seen.tokens and self._seen.max_kv_len:
                self.translate(self._seen)
        except (RuntimeError, OSError) as error:
            self._explain(error)
            raise

    def run(self, plan: Plan, call: Call) -> Result:
        sinks = call.sinks
        if sinks is not None:
            call = call._replace(sinks=None, return_lse=True)
        try:
            if self._rows is None and plan.max_kv_len and call.k.numel():
                out, lse = self.attend(plan, call)
            else:
                out, lse = self._attend_in_part(call)
        except (RuntimeError, OSError) as error:
            self._explain(error)
            raise
        if sinks is None or lse is None:
            return out, lse
        # A sink only enlarges the denominator, so any library that gives an LSE can have one, in full precision.
        share = torch.sigmoid(lse - sinks).nan_to_num_()
        return out.mul_(share[..., None]), torch.logaddexp(lse, sinks)

    def _attend_in_part(self, call: Call) -> Result:
        q = call.q
        out = q.new_zeros(*q.shape[:2], self.spec.head_dim_v)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        if self._rows is not None and len(self._rows):
            part, part_lse = self.attend(self._seen, call._replace(q=q[self._rows].contiguous(), out=None))
            out[self._rows] = part
            if part_lse is not None:
                lse[self._rows] = part_lse
        return out, lse

    def _explain(self, error: Exception) -> None:
        if _NOT_BUILT.search(str(error)):
            raise BackendUnavailableError(f"this build has no kernel for {self.spec}: {summarise(error)}") from error


class Adapter(Backend):
    alignment = 16
    sinks_cost_us = 15.0  # the small kernels at the end of `LibraryKernel.run`
    _kernels: ClassVar[dict[str, type[LibraryKernel]]]
    """The translation for each build of the library."""

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        assert self.installed
        return self._kernels[self.installed.library.build](spec, limits, workspace)


class FlashAdapter(Adapter):
    def load(self, library: Library) -> None:
        """vLLM swallows the loader's errors for its FlashAttention binaries, and keeps their text."""
        try:
            super().load(library)
        finally:
            interface = sys.modules.get(f"{library.module}.flash_attn_interface")
            if reason := getattr(interface, f"{self.name.upper()}_UNAVAILABLE_REASON", None):
                raise ImportError(f"vLLM's {self.name.upper()} binary does not load: {reason}")


def _without_empty_rows(plan: Plan, spec: Spec) -> tuple[Plan, Tensor | None]:
    """Libraries refuse or mishandle queries that see no key, so a plain plan leaves those out.

    They are a sequence's first rows, and positions count from its end, so the other rows mean what they did.
    """
    if plan.graph or plan.host_kv_lens is None:
        return plan, None
    right = spec.mask.window_right
    right = checks.INT32_MAX if right is None else right
    lens = [min(q, kv + right) if kv else 0 for q, kv in zip(plan.host_query_lens, plan.host_kv_lens, strict=True)]
    if lens == plan.host_query_lens:
        return plan, None
    ends = accumulate(plan.host_query_lens)
    rows = [row for end, n in zip(ends, lens, strict=True) for row in range(end - n, end)]
    starts = upload_ints(list(accumulate(lens, initial=0)), spec.device)
    seen = replace(plan, tokens=len(rows), max_query_len=max(lens), query_starts=starts, host_query_lens=lens)
    return seen, upload_ints(rows, spec.device).long()


def upload_ints(values: list[int], device: torch.device) -> Tensor:
    return memory.upload(memory.host_ints(values).int(), device)


def is_uniform(plan: Plan) -> bool:
    """Whether every sequence has the same number of queries."""
    return plan.tokens == len(plan.host_query_lens) * plan.max_query_len == sum(plan.host_query_lens)


def locate(starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` packed rows, its sequence and its place in it. Surplus rows join the last sequence."""
    rows = torch.arange(count, dtype=torch.int32, device=starts.device)
    seqs = torch.searchsorted(starts[:-1], rows, right=True) - 1
    return seqs, rows - starts[seqs]


def flash_lse(lse: Tensor) -> Tensor:
    """From FlashAttention's `[heads, tokens]`, where a row that sees nothing may hold `+inf`."""
    return lse.masked_fill(lse == torch.inf, -torch.inf).T.contiguous()


def fp8_queries(plan: Plan, q: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Queries in e4m3, and their scales: FlashAttention takes one per sequence and KV head."""
    seqs, _ = locate(plan.query_starts, len(q))
    grouped = q.float().reshape(len(q), kv_heads, -1)
    valid = torch.arange(len(q), device=q.device)[:, None] < plan.query_starts[-1]
    needed = torch.where(valid, grouped.abs().amax(2) / torch.finfo(torch.float8_e4m3fn).max, 0)
    scales = needed.new_full((len(plan.kv_lens), kv_heads), 2.0**-40)
    scales.scatter_reduce_(0, seqs[:, None].expand_as(needed), needed, "amax")
    return (grouped / scales[seqs, :, None]).to(torch.float8_e4m3fn).reshape(q.shape), scales
