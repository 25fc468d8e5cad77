"""Shared prefixes, read once.

The queries of short sequences that begin with the same pages are gathered into long ones, which attend to those pages
on the kernel for long sequences. The short launch skips the pages, and a last kernel merges the two.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray
from torch import Tensor

from attnlib.backends.triton.arguments import Args, Strides
from attnlib.backends.triton.direct import Builds
from attnlib.backends.triton.schedule import ITEM_SIZE
from attnlib.backends.triton.sharing import groups
from attnlib.backends.triton.sharing.choice import Chooser, Span
from attnlib.backends.triton.sharing.merge import merge_parts
from attnlib.backends.triton.tiles import Tile, is_wide
from attnlib.backends.triton.work import UNBOUNDED, config_for, num_sms, window
from attnlib.kernel import Plan
from attnlib.runtime.buffers import Buffers
from attnlib.spec import Spec

# A graph holds the two launches even where nothing is shared, which a small bucket would feel.
_FEWEST_IN_A_BUCKET = 16
_PROGRAMS_PER_SM = 8
_MERGED_AT_ONCE = 1024  # elements, by one program


def can_share(spec: Spec) -> bool:
    """The pass over shared pages knows nothing of a query but its values."""
    plain_heads = spec.head_dim_v == spec.head_dim and not is_wide(spec)
    return plain_heads and not (spec.alibi or spec.key_ranges or spec.bias or spec.top_k or spec.batch_invariant)


def workspace_floats(spec: Spec) -> int:
    """An output and an LSE for about 256 rows on each multiprocessor."""
    tokens = 4 * max(64 * num_sms(spec.device) // spec.num_heads, 1)
    return tokens * spec.num_heads * (spec.head_dim + 1)


class SharedPass:
    def __init__(self, spec: Spec, tile: Tile, on_hopper: bool, most_queries: int, workspace: Tensor) -> None:
        self.spec, self.on_hopper, self.most_queries = spec, on_hopper, most_queries
        self.config = config_for(spec, tile, True, on_hopper, on_hopper)._replace(windowed=False, tree=False)
        self._pdl: dict[str, Any] = {"launch_pdl": True} if on_hopper else {}
        self.options = tile.options | self._pdl
        tokens = len(workspace) // (spec.num_heads * (spec.head_dim + 1))
        self.lses, self.outs = workspace.tensor_split([tokens * spec.num_heads])
        self.most_programs = _PROGRAMS_PER_SM * num_sms(spec.device)
        self.chooser = Chooser(spec, tile.block_m, tokens, max(self.most_programs // spec.num_kv_heads, 16))
        self.builds, self._merges = Builds(), Builds()
        self.active = False
        """Whether `run` must launch it. A bucket's first plan decides that for good."""
        self.programs = self._merged_tokens = 0
        self._decided = self._loaded = False
        self._seqs = 0
        self._distinct = b""
        """The last first pages that all differed. From one step to the next they seldom change."""

    def _reserve(self, seqs: int) -> None:
        if seqs <= self._seqs:
            return
        self._seqs, tokens, items = max(seqs, 2 * self._seqs), self.chooser.most_tokens, self.chooser.most_items
        shapes = {"queue": (2,), "merges": (1,), "skipped": (self._seqs,), "items": (items, ITEM_SIZE.value)}
        shapes |= {"query_rows": (tokens,), "tokens": (tokens,), "starts": (tokens + 1,), "parts": (tokens,)}
        self._buffers = Buffers(shapes, self.spec.device)
        self._buffers.upload()

    def prepare(self, plan: Plan, beside_short: bool) -> Tensor | None:
        """Returns how many of each sequence's keys it takes over. `beside_short`: nothing is launched between them."""
        seqs = len(plan.host_query_lens)
        if plan.graph and not self._decided:
            large = min(seqs, plan.tokens) >= _FEWEST_IN_A_BUCKET or self.spec.device.type != "cuda"
            self.active, self._decided = large and plan.host_page_table is not None, True
        spans = self._find(plan) if self.active or not plan.graph else []
        if not plan.graph:
            self.active = bool(spans)
        if not self.active:
            return None
        self._reserve(seqs)
        if spans:
            self._load(plan, spans, beside_short and self.on_hopper)
        elif self._loaded or plan.host_page_table is None:  # a graph may capture this plan, and replay it after others
            for name in ("queue", "merges", "skipped"):
                self._buffers.tensors[name].zero_()
        self._loaded = bool(spans)
        if plan.graph:
            self._set_sizes(self.chooser.most_items, min(plan.tokens, self.chooser.most_tokens))
        return self._buffers.tensors["skipped"]

    def _find(self, plan: Plan) -> list[Span]:
        table, page_size = plan.host_page_table, self.chooser.page_size
        if table is None or plan.host_kv_lens is None or table.shape[1] < self.chooser.fewest_pages:
            return []
        first_pages = table[:, 0]
        if (known := first_pages.tobytes()) == self._distinct or len(set(first_pages.tolist())) == len(table):
            self._distinct = known
            return []
        query_lens, kv_lens = (np.array(each[: len(table)]) for each in (plan.host_query_lens, plan.host_kv_lens))
        # Every query must see all of a shared page.
        fits = (query_lens > 0) & (query_lens <= self.most_queries) & (kv_lens <= window(self.spec)[0] + 1)
        pages = (kv_lens - query_lens) // page_size * fits
        return self.chooser.spans(groups.find(table, pages * (pages >= self.chooser.fewest_pages)), query_lens)

    def _load(self, plan: Plan, spans: list[Span], overlapped: bool) -> None:
        assert plan.page_table is not None
        arrays, page_size, query_lens = self._buffers.arrays, self.chooser.page_size, np.array(plan.host_query_lens)
        skipped, first_tokens = arrays["skipped"], query_lens.cumsum() - query_lens
        skipped[:] = 0
        for span in spans:
            skipped[span.members] = span.end_page * page_size
        beside = sum(plan.host_kv_lens or ()) - int(skipped.sum()) if overlapped else 0
        items, used = [], 0
        for members, tokens, tiles, first_page, end_page in self.chooser.split(spans, beside):
            arrays["query_rows"][used : used + tokens] = _ranges(first_tokens[members], query_lens[members])
            keys = (end_page - first_page) * page_size, members[0] * plan.page_table.shape[1] + first_page
            items += [(used, tokens, *keys, tile * self.config.block_m, 0, 1) for tile in range(tiles)]
            used += tokens
        arrays["items"][: len(items), : len(items[0])] = items  # as `schedule` writes them, with no splits
        counts = np.bincount(arrays["query_rows"][:used])
        merged = np.flatnonzero(counts)
        arrays["tokens"][: len(merged)], arrays["starts"][1 : len(merged) + 1] = merged, counts[merged].cumsum()
        arrays["parts"][:used] = np.argsort(arrays["query_rows"][:used], kind="stable")
        arrays["queue"][0], arrays["merges"][0] = len(items), len(merged)
        self._buffers.upload()
        self._set_sizes(len(items), len(merged))

    def _set_sizes(self, items: int, merged_tokens: int) -> None:
        self.programs, self._merged_tokens = items * self.spec.num_kv_heads, merged_tokens
        if self.on_hopper:
            self.programs = min(self.programs, num_sms(self.spec.device))

    def arguments(self, args: Args, strides: Strides) -> tuple[Args, Strides]:
        """The short launch's, changed for this pass. It writes float32 parts, and leaves the sinks to that launch."""
        spec, tensors = self.spec, self._buffers.tensors
        outputs = {"out": self.outs, "lse": self.lses, "out_head_stride": spec.head_dim // strides.head_step}
        work = {name: tensors[name] for name in ("query_rows", "items", "queue")}
        unmasked = {"query_masks": None, "window_left": UNBOUNDED, "window_right": UNBOUNDED}
        args = args._replace(sinks=None, **unmasked, **outputs, **work)  # type: ignore[arg-type]
        return args, strides._replace(out_token=spec.num_heads * spec.head_dim)

    def merge(self, out: Tensor, lse: Tensor, build: Hashable) -> None:
        spec, tensors, width = self.spec, self._buffers.tensors, self.config.padded_v_dim
        step = max(min(_MERGED_AT_ONCE // width, triton.next_power_of_2(spec.num_heads)), 1)
        programs, (token_stride, head_stride, _) = self._merged_tokens * -(-spec.num_heads // step), out.stride()
        unit = 1 if (token_stride | head_stride) % 8 else 8
        self._merges.launch(
            *(merge_parts, build, spec.device, (min(programs, self.most_programs), 1), out, lse, self.outs, self.lses),
            *(tensors[name] for name in ("merges", "tokens", "starts", "parts")),
            *(
                token_stride // unit,
                head_stride // unit,
                unit,
                spec.num_heads,
                spec.head_dim,
                width,
                step,
                self.on_hopper,
            ),
            **self._pdl,
        )


def _ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Any:
    """`range(start, start + length)` for each, end to end."""
    ends = lengths.cumsum()
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1])
