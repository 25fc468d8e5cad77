"""Images that see themselves whole, which vLLM calls `mm_prefix`, as a range of keys for each query."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from attnlib import Spec, UnsupportedError

Spans = dict[int, list[tuple[int, int]]]
"""For each of a step's sequences, the first and last position of each image."""


def image_spec(spec: Spec, longest: int = 0) -> Spec:
    """A layer's spec for a step with images. Its window, now on both sides, stays unless it would cut the `longest`."""
    if spec.alibi or spec.batch_invariant:
        feature = "ALiBi" if spec.alibi else "VLLM_BATCH_INVARIANT"
        raise UnsupportedError(f"attnlib's vLLM backend cannot combine {feature} with images that see themselves whole")
    window = spec.sliding_window if longest <= (spec.sliding_window or 0) else None
    return replace(spec, causal=False, key_ranges=True, sliding_window=window)


class Images:
    """The images that a step's queries lie in. It is false if there are none."""

    def __init__(self, spans: Spans, query_lens: list[int], common: CommonAttentionMetadata) -> None:
        self._query_lens, self._kv_lens = query_lens, common.seq_lens
        self._rows: list[tuple[slice, int, int]] = []
        self.longest = 0
        # The host's lengths are exact for prompts. A draft's may be too large, and lie past its images either way.
        host_lens = common.seq_lens_cpu_upper_bound
        kv_lens = (common.seq_lens if host_lens is None else host_lens).tolist()
        row = 0
        for seq, (queries, keys) in enumerate(zip(query_lens, kv_lens, strict=False)):
            past = keys - queries
            for start, last in spans.get(seq) or ():
                first, end = max(start, past), min(last + 1, keys)
                if first < end and start < last:
                    self._rows.append((slice(row + first - past, row + end - past), start, end))
                    self.longest = max(self.longest, end - start)
            row += queries

    def __bool__(self) -> bool:
        return bool(self._rows)

    def key_ranges(self, spec: Spec, clamped: bool) -> Tensor:
        """What `spec`'s causal mask shows, and the query's own image. `clamped` keeps that within the window behind."""
        owners = np.arange(len(self._query_lens)).repeat(self._query_lens)
        from_end = np.arange(len(owners)) - np.cumsum(self._query_lens)[owners]
        staged = np.stack([owners, from_end, np.full_like(owners, 2**31 - 1), np.zeros_like(owners)])
        for rows, start, end in self._rows:
            staged[2:, rows] = [[start], [end]]
        host = torch.from_numpy(staged)
        host = host.pin_memory() if self._kv_lens.is_cuda else host
        seqs, offsets, starts, ends = host.to(self._kv_lens.device, non_blocking=True)
        positions = self._kv_lens[seqs] + offsets
        first = spec.mask.first_key(positions)
        return torch.stack([first if clamped else first.minimum(starts), ends.maximum(positions + 1)], 1).int()
