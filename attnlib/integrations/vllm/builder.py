"""From vLLM's description of a step to attnlib's plans, for one group of layers that share a page table.

A step is planned by the first layer that runs it, not when vLLM builds its metadata. So a CUDA graph holds the plan's
kernels too. They read vLLM's own lengths and page table at each replay, and a decode step costs the host nothing.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

import attnlib
from attnlib import Attention, Batch, Spec, UnsupportedError
from attnlib.integrations.vllm.images import Images, Spans, image_spec
from attnlib.integrations.vllm.layer import AttnlibImpl
from attnlib.integrations.vllm.releases import VERSIONS, log, naming_versions

PAGE_SIZES = (16, 32, 64, 128, 256)
"""vLLM divides each of its blocks into pages of the largest size that fits."""

_GRAPHS = {
    "none": AttentionCGSupport.NEVER,
    "decode": AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE,
    "uniform": AttentionCGSupport.UNIFORM_BATCH,
    # A captured plan fixes the query lengths, so mixed batches run between vLLM's piecewise graphs.
    "any": AttentionCGSupport.UNIFORM_BATCH,
}
# vLLM's subclasses of a builder, which rewrite each step. It makes them inside functions, so they go by their names.
_NOT_CAUSAL, _CROSS, _CHUNKED = "EncoderOnlyAttentionBuilder", "CrossAttentionBuilder", "ChunkedLocalAttentionBuilder"


@dataclass
class Step:
    """The metadata that vLLM carries from the builder to the layers."""

    builder: "AttnlibBuilder"
    common: CommonAttentionMetadata
    drafting: bool
    mm_prefix_range: Spans | None
    """Gemma-4 clears this by its name, for the layers in which images stay causal."""


class _Layer(NamedTuple):
    """Layers that agree on these share their plans."""

    spec: Spec
    clamped: bool
    """Whether its window also bounds how far back an image sees itself."""


class AttnlibBuilder(AttentionMetadataBuilder):
    @naming_versions()
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        wrappers = {each.__name__ for each in takewhile(lambda each: each is not AttnlibBuilder, type(self).__mro__)}
        if unknown := sorted(wrappers - {_NOT_CAUSAL, _CROSS, _CHUNKED}):
            raise UnsupportedError(f"attnlib's vLLM backend cannot run the steps that {unknown[0]} rewrites")
        if vllm_config.model_config.rswa_window is not None:
            raise UnsupportedError("attnlib cannot express this model's mask, a window that spares the prompt (R-SWA)")
        modules = {name: vllm_config.compilation_config.static_forward_context[name] for name in layer_names}
        self._paged: bool = modules[layer_names[0]].impl.paged
        self._capturable = self._paged and _CHUNKED not in wrappers
        self._host_lens = not wrappers & {_CROSS, _CHUNKED}  # some releases rewrite only the lengths on the device
        self._limits = _limits(vllm_config, wrappers, kv_cache_spec.block_size, self._paged)
        self._layers: dict[str, _Layer] = {}
        for name, module in modules.items():
            spec = module.impl.spec(module.dtype, kv_cache_spec.block_size, vllm_config.cache_config, device)
            spec = replace(spec, causal=False) if _NOT_CAUSAL in wrappers else spec
            self._layers[name] = _Layer(spec, getattr(module, "mm_prefix_clamp_sliding_window", False))
        self._built: dict[tuple[_Layer, Spec], Attention] = {}
        self.attentions = {name: self._attention(layer, layer.spec) for name, layer in self._layers.items()}
        """For the layers' usual mask."""
        self._causal, self._in_use = self._layers[layer_names[0]].spec.causal, self.attentions
        if vllm_config.model_config.is_mm_prefix_lm and self._causal:  # so that a refusal comes before any request
            for layer in self._layers.values():
                self._attention(layer, image_spec(layer.spec))
        self._planned: Step | None = None
        self._served: set[str] = set()

    @classmethod
    @naming_versions()
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """vLLM does not say for which layers it asks, and takes the least of all answers."""
        modules = vllm_config.compilation_config.static_forward_context.values()
        ours = [each for each in modules if isinstance(getattr(each, "impl", None), AttnlibImpl)]
        if not all(each.impl.paged for each in ours):  # an encoder has no decode steps
            return AttentionCGSupport.NEVER
        page_size = max(size for size in PAGE_SIZES if kv_cache_spec.block_size % size == 0)
        device = vllm_config.device_config.device
        specs = {each.impl.spec(each.dtype, page_size, vllm_config.cache_config, device) for each in ours}
        levels = [_GRAPHS[attnlib.select(spec, phase="decode").graph_support(spec)] for spec in specs]
        # A graph is causal, and vLLM would replay it for the end of an image that is as long as a verification.
        levels += [_GRAPHS["decode"]] if vllm_config.model_config.is_mm_prefix_lm else []
        return min(levels, key=lambda level: level.value)

    @naming_versions()
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        if not isinstance(common_attn_metadata.causal, bool):
            raise UnsupportedError("attnlib's vLLM backend cannot mix causal and other requests in one step")
        return Step(self, common_attn_metadata, fast_build, common_attn_metadata.mm_req_doc_ranges)

    def attention_for(self, step: Step, layer_name: str) -> Attention:
        """A layer that comes twice with one step is in a new pass: a capture after its warm-up, or the next draft."""
        if step is not self._planned or layer_name in self._served:
            self._plan(step)
        self._served.add(layer_name)
        return self._in_use[layer_name]

    def _plan(self, step: Step) -> None:
        self._planned, common = None, step.common
        query_lens = [stop - start for start, stop in pairwise(common.query_start_loc_cpu.tolist())]
        spans = step.mm_prefix_range if self._causal and common.causal else None
        images = Images(spans, query_lens, common) if spans and any(spans.values()) else None
        bucket = self._bucket(common, query_lens) if self._capturable and not (step.drafting or images) else None
        if bucket is None and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("attnlib's vLLM backend captures decode batches only; use FULL_AND_PIECEWISE graphs")
        if images or (self._causal and not common.causal):
            self._in_use = self._plan_another_mask(common, query_lens, bucket, images)
        else:
            self._in_use, batch = self.attentions, self._batch(common, query_lens, bucket is not None)
            for attention in set(self.attentions.values()):
                attention.plan(batch, graph=bucket)
        self._planned, self._served = step, set()

    def _plan_another_mask(
        self,
        common: CommonAttentionMetadata,
        query_lens: list[int],
        bucket: tuple[int, int, int] | None,
        images: Images | None,
    ) -> dict[str, Attention]:
        """For a step with images, or one that is not causal in layers that usually are, such as a block of drafts."""
        planned = {}
        for layer in set(self._layers.values()):
            spec = image_spec(layer.spec, images.longest) if images else replace(layer.spec, causal=False)
            ranges = images.key_ranges(*layer) if images else None
            planned[layer] = self._attention(layer, spec)
            planned[layer].plan(self._batch(common, query_lens, bucket is not None, ranges), graph=bucket)
        return {name: planned[layer] for name, layer in self._layers.items()}

    def _attention(self, layer: _Layer, spec: Spec) -> Attention:
        if (layer, spec) not in self._built:
            backend = attnlib.select(spec, phase="decode" if self._paged else "prefill")
            log.info("%s chose %s for %s", VERSIONS, backend.name, spec)
            self._built[layer, spec] = backend.build(spec, **self._limits)
        return self._built[layer, spec]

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

    def _batch(
        self, common: CommonAttentionMetadata, query_lens: list[int], in_bucket: bool, ranges: Tensor | None = None
    ) -> Batch:
        if not self._paged:
            return Batch(query_lens)
        seqs, host_lens = len(query_lens), common.seq_lens_cpu_upper_bound
        table, kv_lens = common.block_table_tensor[:seqs], common.seq_lens[:seqs]
        # Real lengths are within this. Those of vLLM's dummy batches, and its bounds on speculation, need not be.
        limit = min(self._limits["max_kv_len"], table.shape[1] * self.kv_cache_spec.block_size)
        if in_bucket:
            return Batch([int(common.max_query_len)] * seqs, kv_lens, table, max_kv_len=limit)
        # Lengths on the host let attnlib route and divide the batch. They are exact unless drafts may be rejected.
        if self._host_lens and self.vllm_config.speculative_config is None and host_lens is not None:
            return Batch(query_lens, host_lens[:seqs].clamp(max=limit), table, key_ranges=ranges)
        return Batch(query_lens, kv_lens, table, max_kv_len=min(int(common.max_seq_len), limit), key_ranges=ranges)


def _limits(vllm_config: Any, wrappers: set[str], page_size: int, paged: bool) -> dict[str, Any]:
    model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
    seqs, tokens, keys = scheduler.max_num_seqs, scheduler.max_num_batched_tokens, model.max_model_len
    if _CHUNKED in wrappers:  # each chunk that a sequence touches becomes a sequence, and a chunk is whole pages
        seqs = 2 * seqs + tokens // page_size
    if _CROSS in wrappers:  # the keys are the encoder's
        keys = max(keys, scheduler.max_num_encoder_input_tokens, getattr(model.hf_config, "max_source_positions", 0))
    return {"max_seqs": seqs, "max_tokens": tokens, "max_kv_len": keys if paged else max(keys, tokens)}
