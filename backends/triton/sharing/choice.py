"""Which groups are worth reading once, and in how many parts. Times are an H100's, in nanoseconds."""

from collections.abc import Iterable
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnlib.backends.triton.sharing.groups import Group
from attnlib.backends.triton.work import num_sms
from attnlib.spec import Spec

_BYTES_PER_NS, _OPERATIONS_PER_NS = 3000, 600_000
_FROM_L2 = 0.47  # the time to read a key again, over the first time
_LAUNCHES_NS, _ITEM_NS = 10_000, 40
_FEWEST_KEYS, _MOST_SPLITS = 128, 16
_SMS_FOR_MEMORY = 0.7  # the part of the card that can fill the memory's bandwidth


class Span(NamedTuple):
    """Pages that the same sequences share, from `first_page` up to `end_page`."""

    members: NDArray[np.intp]
    tokens: int
    tiles: int
    first_page: int
    end_page: int


class Chooser:
    def __init__(self, spec: Spec, block_m: int, most_tokens: int, most_items: int) -> None:
        self.spec, self.block_m, self.most_tokens, self.most_items = spec, block_m, most_tokens, most_items
        self.page_size = spec.page_size or 1
        elements = 2 * spec.num_kv_heads * spec.head_dim
        self.read_ns = elements * spec.kv_dtype.itemsize / _BYTES_PER_NS
        """For one key, as is `tile_ns`."""
        self.tile_ns = 2 * elements * block_m / _OPERATIONS_PER_NS
        on_gpu = spec.device.type == "cuda"  # the interpreter shares whatever it can, so that tests reach this code
        self.launches_ns, self.item_ns = _LAUNCHES_NS * on_gpu, _ITEM_NS * spec.num_kv_heads * on_gpu
        self.fewest_pages = ceil(_FEWEST_KEYS / self.page_size)

    def spans(self, groups: Iterable[Group], query_lens: NDArray[np.int64]) -> list[Span]:
        """Each comes after the one that it continues. A group that is passed over leaves its pages to its subgroups."""
        chosen, tokens_left, items_left, total_gain = [], self.most_tokens, self.most_items, 0.0
        pending = [(group, 0) for group in sorted(groups, key=lambda group: len(group.members) * group.pages)]
        while pending:
            (members, pages, subgroups), first_page = pending.pop()
            if pages - first_page >= self.fewest_pages:
                tokens = int(query_lens[members].sum())
                span = Span(members, tokens, ceil(tokens * self.spec.group_size / self.block_m), first_page, pages)
                apart = self._keys(span) * self.read_ns * (1 + _FROM_L2 * (len(members) - 1))
                gain = apart - self._time(span) - span.tiles * self.item_ns
                if gain > 0 and tokens <= tokens_left and span.tiles <= items_left:
                    chosen.append(span)
                    tokens_left, items_left, total_gain = (
                        tokens_left - tokens,
                        items_left - span.tiles,
                        total_gain + gain,
                    )
                    first_page = pages
            pending += [(group, first_page) for group in subgroups]
        return chosen if total_gain > self.launches_ns else []

    def split(self, spans: list[Span], keys_beside: int) -> list[Span]:
        """Parts short enough for the pass to end with the `keys_beside` it, and leave those the rest of the card."""
        own_ns, beside_ns = sum(map(self._time, spans)), keys_beside * self.read_ns
        share = own_ns / max(beside_ns, own_ns + _SMS_FOR_MEMORY * beside_ns)
        programs = min(num_sms(self.spec.device) * share / self.spec.num_kv_heads, self.most_items)
        each = max(sum(span.tiles * self._keys(span) for span in spans) / programs, 2 * _FEWEST_KEYS)
        tokens_left = self.most_tokens - sum(span.tokens for span in spans)
        items_left, parts = self.most_items - sum(span.tiles for span in spans), []
        for span in spans:
            pages = span.end_page - span.first_page
            room = 1 + min(tokens_left // span.tokens, items_left // span.tiles)
            step = max(ceil(each / self.page_size), ceil(pages / min(room, _MOST_SPLITS)))
            cuts = [*range(span.first_page, span.end_page - self.fewest_pages + 1, step), span.end_page]
            splits = len(cuts) - 1
            tokens_left, items_left = tokens_left - (splits - 1) * span.tokens, items_left - (splits - 1) * span.tiles
            parts += [span._replace(first_page=a, end_page=b) for a, b in pairwise(cuts)]
        return sorted(parts, key=self._keys, reverse=True)

    def _keys(self, span: Span) -> int:
        return (span.end_page - span.first_page) * self.page_size

    def _time(self, span: Span) -> float:
        return self._keys(span) * max(self.read_ns, span.tiles * self.tile_ns)
