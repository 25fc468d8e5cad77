"""FlashInfer's batch-prefill wrappers, whose tensor-core kernels serve decode too, and its MLA wrapper."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from attnlib.backends.adapter import HALF, Adapter, LibraryKernel, locate, upload_ints
from attnlib.base import checks, memory
from attnlib.base.per_query import TREE_NODES
from attnlib.capabilities import POWERS_OF_TWO, Region
from attnlib.errors import UnsupportedError
from attnlib.hardware import hardware_of, sm
from attnlib.kernel import Call, GraphSupport, Kernel, Limits, Plan, Result
from attnlib.libraries import Library
from attnlib.spec import Phase, Spec

_LN_2 = 0.6931471805599453
_TILE = 128  # the most (token, query head) rows in one of its blocks
_SMALLEST_KV_TILE = 16
_AMPERE = Region(
    arch=sm(80),
    dtype=HALF,
    kv_dtype=checks.FP8_DTYPES,
    head_dim=(64, 128, 256),
    soft_cap=True,
    sinks=True,
    return_lse=True,
)
_TURING = replace(_AMPERE, arch=("sm75",), dtype=(torch.float16,), head_dim=(64, 128))
_MASKED = replace(
    _AMPERE,
    key_ranges=True,
    tree=True,
    kv_dtype=(),
    by_name_only="its mask has an entry for every query and key, and planning one waits for the device",
)
_WIDE = replace(_AMPERE, head_dim=(512,), kv_dtype=(), soft_cap=False)
# Where a tile of queries ends inside a token's heads, its causal MLA kernel can miss a key, so groups must fit tiles.
_MLA = replace(
    _WIDE,
    phase=("decode",),
    head_dim=(576,),
    head_dim_v=(512,),
    latent=True,
    latent_only=True,
    group_size=POWERS_OF_TWO[:8],
)


class _WrapperKernel(LibraryKernel):
    def __init__(self, spec: Spec, limits: Limits, workspace: Tensor) -> None:
        super().__init__(spec, limits, workspace)
        self.wrappers: dict[str, Any] = {}
        self.hopper_module: Any = None

    def prepare(self, plan: Plan) -> None:
        self.whole = plan  # ranges and parents count the rows that `translate` does not get
        super().prepare(plan)

    def translate(self, plan: Plan) -> None:
        spec, kv_lens, longest = self.spec, plan.host_kv_lens or [], plan.max_query_len
        _check_lengths(plan, spec)
        kernel = "fa3" if self._hopper_kernel_fits(plan) else "fa2"
        if kernel not in self.wrappers:
            self.wrappers[kernel] = self._wrapper(plan, kernel)
        self.wrapper = self.wrappers[kernel]
        heads = spec.num_heads, spec.num_kv_heads, spec.head_dim
        options: dict[str, Any] = {
            "causal": spec.causal and longest > 1,
            "sm_scale": spec.scale,
            "window_left": self.window[0],
            "logits_soft_cap": spec.soft_cap,
            "q_data_type": spec.dtype,
        }
        if spec.key_ranges or spec.tree:
            options["custom_mask"] = _custom_mask(self.whole, spec)
        if plan.graph:
            # A graph always reserves room for split keys, even where its blocks already fill the card.
            blocks = len(kv_lens) * -(-longest * spec.group_size // _TILE) * spec.num_kv_heads
            options |= {"uniform_q_len": longest, "disable_split_kv": blocks > _blocks(spec)}
        if plan.page_table is None:
            self.wrapper.plan(_starts(plan.host_query_lens), _starts(kv_lens), *heads, **options)
        else:
            pages = *_pages(spec, plan.page_table, kv_lens), _on_last_pages(spec, kv_lens)
            self.wrapper.plan(
                _starts(plan.host_query_lens), *pages, *heads, spec.page_size, **options, kv_data_type=spec.kv_dtype
            )

    def _hopper_kernel_fits(self, plan: Plan) -> bool:
        """It is faster only where every sequence is a prefill, and takes minutes to compile, so it must be prebuilt."""
        spec = self.spec
        if plan.graph or spec.fp8_kv or min(plan.host_query_lens) < 64 or hardware_of(spec.device).arch != "sm90":
            return False
        if spec.key_ranges or spec.tree or spec.head_dim > 256:  # it has no custom masks, and no wider heads
            return False
        if self.hopper_module is None:
            types, features = (spec.dtype,) * 3, (spec.sliding_window is not None, spec.soft_cap is not None)
            self.hopper_module = import_module("flashinfer.jit").gen_batch_prefill_module(
                "fa3", *types, torch.int32, spec.head_dim, spec.head_dim, 0, *features, False
            )
        return bool(self.hopper_module.is_aot)

    def _wrapper(self, plan: Plan, kernel: str) -> Any:
        import flashinfer

        seqs, table = len(plan.host_query_lens), plan.page_table
        sizes = {"qo_indptr_buf": seqs + 1}
        if table is None:
            kind, sizes["kv_indptr_buf"] = flashinfer.BatchPrefillWithRaggedKVCacheWrapper, seqs + 1
        else:
            kind, sizes["paged_kv_indptr_buf"] = flashinfer.BatchPrefillWithPagedKVCacheWrapper, seqs + 1
            sizes |= {"paged_kv_indices_buf": table.numel(), "paged_kv_last_page_len_buf": seqs}
        with torch.inference_mode(False):  # a later plan may run outside inference mode
            buffers = {name: plan.kv_lens.new_zeros(size) for name, size in sizes.items() if plan.graph}
            # It follows the cache's strides, so "NHD" names the order of the dimensions in either layout.
            return kind(self.workspace, "NHD", use_cuda_graph=plan.graph, backend=kernel, **buffers)

    def attend(self, plan: Plan, call: Call) -> Result:
        q, k, v, cache = call.q, call.k, call.v, call.cache
        out = (
            call.out
            if call.out is not None and call.out.is_contiguous()
            else torch.empty_like(q, memory_format=torch.contiguous_format)
        )
        if cache is None:
            k, v = (k, v) if k.stride() == v.stride() else (k.contiguous(), v.contiguous())
            result = self.wrapper.run(q, k, v, out=out, return_lse=call.return_lse)
        else:
            # It takes one float for each scale. One per head goes into the queries, or the output, instead.
            k_scale, v_scale = cache.k_scale, cache.v_scale
            if isinstance(k_scale, Tensor):
                q, k_scale = torch.mul(q, self._per_head(k_scale), out=q.new_empty(q.shape)), 1.0
            result = self.wrapper.run(q, (k, v), k_scale=k_scale, out=out, return_lse=call.return_lse)
            if isinstance(v_scale, Tensor) or v_scale != 1:
                out.mul_(self._per_head(v_scale) if isinstance(v_scale, Tensor) else v_scale)
        return out, result[1].mul_(_LN_2) if call.return_lse else None

    def _per_head(self, scales: Tensor) -> Tensor:
        return scales[:, None].expand(-1, self.spec.group_size).reshape(-1, 1)


class _LatentKernel(LibraryKernel):
    """The MLA wrapper knows one KV head, so each is a call of its own."""

    wrapper: Any = None

    def translate(self, plan: Plan) -> None:
        from flashinfer import mla

        spec, kv_lens, table = self.spec, plan.host_kv_lens or [], plan.page_table
        assert table is not None
        _check_lengths(plan, spec)
        if self.wrapper is None:
            seqs, kernel = len(kv_lens), "fa3" if hardware_of(spec.device).arch == "sm90" else "fa2"
            sizes = {"qo_indptr": seqs + 1, "kv_indptr": seqs + 1, "kv_indices": table.numel(), "kv_len_arr": seqs}
            with torch.inference_mode(False):  # a later plan may run outside inference mode
                buffers = {name: plan.kv_lens.new_zeros(size) for name, size in sizes.items() if plan.graph}
            self.wrapper = mla.BatchMLAPagedAttentionWrapper(self.workspace, plan.graph, backend=kernel, **buffers)
        metadata = mla.MLAPlanMetadata.csr(
            _starts(plan.host_query_lens), *_pages(spec, table, kv_lens), checks.integers("kv_lens", kv_lens).int()
        )
        try:
            self.wrapper.plan(
                metadata=metadata,
                num_heads=spec.group_size,
                head_dim_ckv=spec.head_dim_v,
                head_dim_kpe=spec.head_dim - spec.head_dim_v,
                page_size=spec.page_size,
                causal=spec.causal and plan.max_query_len > 1,
                sm_scale=spec.scale,
                q_data_type=spec.dtype,
                kv_data_type=spec.kv_dtype,
                lse_mode="basee",  # a plan must say so, before any `run` has asked for it
            )
        except ValueError as error:  # such as more than its 16,384 tiles
            raise UnsupportedError(f"flashinfer cannot plan this batch: {error}") from error

    def attend(self, plan: Plan, call: Call) -> Result:
        q, group = call.q, self.spec.group_size
        out = q.new_empty(*q.shape[:2], self.spec.head_dim_v) if call.out is None else call.out
        lses = [
            self.wrapper.run(query=heads, kv_cache=k, out=part, return_lse=True, return_lse_base_on_e=True)[1]
            for heads, k, part in zip(q.split(group, 1), call.k.unbind(2), out.split(group, 1), strict=True)
        ]
        return out, torch.cat(lses, 1) if call.return_lse else None


def _check_lengths(plan: Plan, spec: Spec) -> None:
    if plan.graph and spec.causal and any(_SMALLEST_KV_TILE <= n < plan.max_query_len for n in plan.host_kv_lens or ()):
        # Its unsigned arithmetic wraps, and whole tiles go unmasked. Only a plain plan can leave such rows out.
        raise UnsupportedError("flashinfer cannot replay a sequence with fewer keys than queries; plan it eagerly")


def _pages(spec: Spec, table: Tensor, kv_lens: list[int]) -> tuple[Tensor, Tensor]:
    """Its page table: where each sequence's pages begin in one list, and that list."""
    size = spec.page_size or 1
    starts = _starts([-(-n // size) for n in kv_lens])
    return starts, table[locate(upload_ints(starts.tolist(), table.device), int(starts[-1]))]


def _on_last_pages(spec: Spec, kv_lens: list[int]) -> Tensor:
    size = spec.page_size or 1
    return checks.integers("kv_lens", [(n - 1) % size + 1 if n else 0 for n in kv_lens]).int()


def _custom_mask(plan: Plan, spec: Spec) -> Tensor:
    """Each query's row of visible keys, end to end. It stands in for the causal mask too."""
    query_lens, kv_lens = np.array(plan.host_query_lens), np.array(plan.host_kv_lens)
    keys, rows = kv_lens.repeat(query_lens), np.arange(plan.tokens)
    own_key = rows + (kv_lens - query_lens.cumsum()).repeat(query_lens)
    keys *= (own_key >= 0) | (not spec.causal)  # the library is not given a query that comes before every key
    if (size := int(keys.sum())) > checks.INT32_MAX:
        raise UnsupportedError(f"flashinfer's mask holds fewer than 2**31 pairs of a query and a key, not {size}")
    # Runs of visible keys: the row of each, its first key and its end.
    starts, ends = rows * 0, own_key + 1 if spec.causal else keys
    if plan.parents is not None:
        rows, starts, ends = np.array(list(_ancestors(plan, plan.parents.tolist()))).T
    if plan.key_ranges is not None:
        first, last = plan.key_ranges.cpu().numpy()[rows].T
        starts, ends = np.maximum(starts, first), np.minimum(ends, last)
    starts, ends = np.maximum(starts, 0), np.minimum(ends, keys[rows])
    edges = (np.stack([starts, ends]) + (keys.cumsum() - keys)[rows])[:, starts < ends]
    rises, falls = memory.upload(torch.from_numpy(edges), spec.device)
    steps = torch.zeros(size + 1, dtype=torch.int8, device=spec.device)
    steps[rises] += 1
    steps[falls] -= 1
    return steps[:-1].cumsum(0, dtype=torch.int8).bool()


def _ancestors(plan: Plan, parents: list[int]) -> Iterator[tuple[int, int, int]]:
    """The runs that each node sees: one key for each step up its branch, then the chain above it and the prefix."""
    first_row = 0
    for queries, keys in zip(plan.host_query_lens, plan.host_kv_lens or (), strict=True):
        for query in range(queries):
            node = query
            while node >= max(queries - TREE_NODES, 0):
                yield first_row + query, keys - queries + node, keys - queries + node + 1
                node = max(min(parents[first_row + node], node - 1), -1)
            yield first_row + query, 0, keys - queries + node + 1
        first_row += queries


def _starts(lengths: list[int]) -> Tensor:
    """On the host, where its planner reads them."""
    return checks.integers("lengths", list(accumulate(lengths, initial=0))).int()


def _blocks(spec: Spec) -> int:
    """It splits keys until it has this many blocks."""
    return 2 * int(torch.cuda.get_device_properties(spec.device).multi_processor_count)


class FlashInfer(Adapter):
    name = "flashinfer"
    _kernels: ClassVar = {"upstream": _WrapperKernel}
    libraries = (
        Library(
            module="flashinfer",
            distribution="flashinfer-python",
            minimum="0.7.3",  # `plan` in 0.7.2 has no uniform_q_len
            install="pip install --upgrade flashinfer-python torch=={torch} && flashinfer download-kernels",
            repair="pip install --upgrade flashinfer-python torch=={torch} && flashinfer download-kernels, "
            "or install the CUDA {cuda} toolkit so that it can compile its own",
        ),
    )
    # Its window has no right edge. Its ALiBi has slopes of its own, so that is not declared.
    regions = (
        *(_AMPERE, replace(_AMPERE, causal=(True,), sliding_window=True)),
        *(_TURING, replace(_TURING, causal=(True,), sliding_window=True)),
        *(_MASKED, _WIDE, _MLA),
    )

    def kernel(self, spec: Spec, phase: Phase, limits: Limits, workspace: Tensor) -> Kernel:
        return _LatentKernel(spec, limits, workspace) if spec.latent else super().kernel(spec, phase, limits, workspace)

    def load(self, library: Library) -> None:
        _ = import_module(library.module).BatchPrefillWithPagedKVCacheWrapper
        folders = import_module("flashinfer.jit.env").FLASHINFER_AOT_DIRS
        if not self.compiles_on_demand() and not any(any(Path(folder).glob("*prefill*")) for folder in folders):
            raise ImportError("it has no prebuilt attention module, and cannot compile one: no nvcc, or its JIT is off")

    def compiles_on_demand(self) -> bool:
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
        return any(map(shutil.which, places)) and not os.environ.get("FLASHINFER_DISABLE_JIT")

    def workspace_bytes(self, spec: Spec, limits: Limits) -> int:
        """A float32 output and LSE for each row of each block. Rounding to whole tiles at most doubles that."""
        return 2 * (_blocks(spec) + spec.num_heads) * _TILE * (spec.head_dim + 1) * 4

    def graph_support(self, spec: Spec) -> GraphSupport:
        return "none" if spec.key_ranges or spec.tree else "uniform"


BACKEND = FlashInfer()
