"""From vLLM's description of a step to attnlib's plans, for one group of layers that share a page table.

A step is planned by the first layer that runs it, not when vLLM builds its metadata. So a CUDA graph holds the plan's
kernels too. They read vLLM's own lengths and page table at each replay, and a decode step costs the host nothing.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

import attnlib
from attnlib import Attention, Batch, Spec, UnsupportedError
from attnlib.integrations.vllm.layer import AttnlibImpl
from attnlib.integrations.vllm.releases import VERSIONS, cache_layout, log, naming_versions

PAGE_SIZES = (16, 32, 64, 128, 256)
"""vLLM divides each of its blocks into pages of the largest size that fits."""

_GRAPHS = {
    "none": AttentionCGSupport.NEVER,
    "decode": AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE,
    "uniform": AttentionCGSupport.UNIFORM_BATCH,
    # A captured plan fixes the query lengths, so mixed batches run between vLLM's piecewise graphs.
    "any": AttentionCGSupport.UNIFORM_BATCH,
}


@dataclass
class Step:
    """The metadata that vLLM carries from the builder to the layers."""

    builder: "AttnlibBuilder"
    common: CommonAttentionMetadata
    drafting: bool


class AttnlibBuilder(AttentionMetadataBuilder):
    @naming_versions()
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM's subclasses rewrite a step's lengths on the device, and leave those on the host stale.
        if type(self) is not AttnlibBuilder:
            raise UnsupportedError(f"attnlib's vLLM backend runs plain attention only, not {type(self).__name__}'s")
        if vllm_config.model_config.rswa_window is not None:
            raise UnsupportedError("attnlib cannot express this model's mask, a window that spares the prompt (R-SWA)")
        self._max_kv_len: int = vllm_config.model_config.max_model_len
        specs = _specs(vllm_config, kv_cache_spec.block_size, device)
        built = {spec: self._build(spec) for spec in dict.fromkeys(specs[name] for name in layer_names)}
        self.attentions = {name: built[specs[name]] for name in layer_names}
        self._planned: Step | None = None
        self._served: set[str] = set()

    @classmethod
    @naming_versions()
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """vLLM does not say for which layers it asks, and takes the least of all answers."""
        page_size = max(size for size in PAGE_SIZES if kv_cache_spec.block_size % size == 0)
        specs = set(_specs(vllm_config, page_size, vllm_config.device_config.device).values())
        levels = (_GRAPHS[attnlib.select(spec, phase="decode").graph_support(spec)] for spec in specs)
        return min(levels, key=lambda level: level.value)

    @naming_versions()
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        if common_attn_metadata.causal is not True:
            raise UnsupportedError("attnlib's vLLM backend runs causal attention only")
        return Step(self, common_attn_metadata, drafting=fast_build)

    def attention_for(self, step: Step, layer_name: str) -> Attention:
        """A layer that comes twice with one step is in a new pass: a capture after its warm-up, or the next draft."""
        if step is not self._planned or layer_name in self._served:
            self._plan(step)
        self._served.add(layer_name)
        return self.attentions[layer_name]

    def _plan(self, step: Step) -> None:
        self._planned, common = None, step.common
        query_lens = [stop - start for start, stop in pairwise(common.query_start_loc_cpu.tolist())]
        bucket = None if step.drafting else self._bucket(common, query_lens)
        if bucket is None and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("attnlib's vLLM backend captures decode batches only; use FULL_AND_PIECEWISE graphs")
        batch = self._batch(common, query_lens, bucket is not None)
        for attention in set(self.attentions.values()):
            attention.plan(batch, graph=bucket)
        self._planned, self._served = step, set()

    def _build(self, spec: Spec) -> Attention:
        backend = attnlib.select(spec, phase="decode")
        log.info("%s chose %s for %s", VERSIONS, backend.name, spec)
        limits = self.vllm_config.scheduler_config
        return backend.build(
            spec, max_seqs=limits.max_num_seqs, max_tokens=limits.max_num_batched_tokens, max_kv_len=self._max_kv_len
        )

    def _bucket(self, common: CommonAttentionMetadata, query_lens: list[int]) -> tuple[int, int, int] | None:
        """For a batch that vLLM might capture. Its warm-ups look the same, and so compile the graph's kernels."""
        graphs, each = self.vllm_config.compilation_config, int(common.max_query_len)
        tokens, longest = len(query_lens) * each, 1 + self.vllm_config.num_speculative_tokens
        longest += getattr(self.vllm_config.speculative_config, "max_num_new_slots_for_drafting", 0)
        captured = graphs.cudagraph_mode.has_full_cudagraphs() and tokens <= graphs.max_cudagraph_capture_size
        # vLLM pads with sequences that have no queries and no keys, and leaves them rows at the end.
        uniform = set(query_lens) <= {0, each} and query_lens == sorted(query_lens, reverse=True)
        if captured and uniform and 0 < each <= longest and tokens == common.num_actual_tokens:
            return len(query_lens), tokens, each
        return None

    def _batch(self, common: CommonAttentionMetadata, query_lens: list[int], in_bucket: bool) -> Batch:
        seqs = len(query_lens)
        table, kv_lens = common.block_table_tensor[:seqs], common.seq_lens[:seqs]
        # Real lengths are within this. Those of vLLM's dummy batches, and its bounds on speculation, need not be.
        limit = min(self._max_kv_len, table.shape[1] * self.kv_cache_spec.block_size)
        if in_bucket:
            return Batch([int(common.max_query_len)] * seqs, kv_lens, table, max_kv_len=limit)
        # Lengths on the host let attnlib route and divide the batch. They are exact unless drafts may be rejected.
        if self.vllm_config.speculative_config is None and common.seq_lens_cpu_upper_bound is not None:
            return Batch(query_lens, common.seq_lens_cpu_upper_bound[:seqs].clamp(max=limit), table)
        return Batch(query_lens, kv_lens, table, max_kv_len=min(int(common.max_seq_len), limit))


def _specs(vllm_config: Any, page_size: int, device: torch.device) -> dict[str, Spec]:
    """Of every layer that this plug-in serves."""
    layers, layout = vllm_config.compilation_config.static_forward_context, cache_layout(vllm_config.cache_config)
    return {
        name: layer.impl.spec(layer.dtype, page_size, layout, device)
        for name, layer in layers.items()
        if isinstance(getattr(layer, "impl", None), AttnlibImpl)
    }
