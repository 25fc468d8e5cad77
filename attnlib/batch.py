"""What changes from one step to the next."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnlib.base import checks, per_query
from attnlib.base.checks import Ints
from attnlib.errors import InvalidInputError
from attnlib.spec import Phase

PageTable: TypeAlias = Sequence[Sequence[int]] | Tensor
Table: TypeAlias = NDArray[np.int32] | NDArray[np.int64] | Tensor
"""An array on the host, which is never written to, or a tensor on the device."""


class Batch:
    """The lengths of a step's sequences and, when their keys are in a cache, their pages.

    Host values are validated and copied. `kv_lens` and `page_table` may be device tensors, which are trusted and never
    read back; device `kv_lens` need `max_kv_len`, an upper bound. Rows of a listed page table may differ in length.

    `key_ranges`, `[tokens, 2]`, and `parents`, `[tokens]`, are for specs with `key_ranges` and `tree`. Both count
    within the query's own sequence, and may be device tensors too.
    """

    def __init__(
        self,
        query_lens: Ints,
        kv_lens: Ints | None = None,
        page_table: PageTable | None = None,
        *,
        max_kv_len: int | None = None,
        key_ranges: Sequence[Sequence[int]] | Tensor | None = None,
        parents: Ints | None = None,
    ) -> None:
        queries, fewest_keys, most_keys = checks.lengths("query_lens", query_lens)
        if not isinstance(queries, list):
            raise InvalidInputError(f"query_lens must live on the host, not on device {queries.device}")
        self.query_lens, self._max_query_len = queries, most_keys
        self.kv_lens: list[int] | Tensor = queries
        if kv_lens is not None:
            self.kv_lens, fewest_keys, most_keys = checks.lengths("kv_lens", kv_lens)
        self._min_kv_len, self.max_kv_len = fewest_keys, _longest(self.kv_lens, most_keys, max_kv_len)
        self._table: Table | None
        self.pages_per_row: list[int]
        self._table, self.pages_per_row = (None, []) if page_table is None else _table(page_table)
        seqs = len(queries)
        if len(self.kv_lens) != seqs:
            raise InvalidInputError(f"kv_lens has {len(self.kv_lens)} sequences, but query_lens has {seqs}")
        if page_table is not None and len(self.pages_per_row) != seqs:
            raise InvalidInputError(f"page_table has {len(self.pages_per_row)} sequences, but query_lens has {seqs}")
        self.key_ranges: Tensor | None = None
        if key_ranges is not None:
            bounds = [self.max_kv_len] * len(queries) if isinstance(self.kv_lens, Tensor) else self.kv_lens
            self.key_ranges = per_query.key_ranges(key_ranges, queries, bounds)
        self.parents = None if parents is None else per_query.parents(parents, queries)
        self._given_max_kv_len = max_kv_len
        kv_lens = self.kv_lens[:] if isinstance(self.kv_lens, list) else self.kv_lens
        self._validated = queries[:], kv_lens, self._table, self._extent(self._table), self.max_kv_len

    @cached_property
    def page_table(self) -> Tensor | None:
        """One 2-D tensor. On the host it is a copy, made when first read, so that until then no edit need be sought."""
        table = self._table
        self._shown = torch.from_numpy(table.astype(np.int64)) if isinstance(table, np.ndarray) else table
        return self._shown

    def _extent(self, table: object) -> tuple[object, ...]:
        return getattr(table, "shape", None), self.pages_per_row[:]

    def _current(self) -> "Batch":
        """This batch or, if it may have been changed after it was validated, a new one of its present values."""
        query_lens, kv_lens, table, extent, longest = self._validated
        now = self.__dict__.get("page_table", table)
        same_rows = (now is table or now is self.__dict__.get("_shown", table)) and self._extent(now) == extent
        same_lengths = _same(self.query_lens, query_lens) and _same(self.kv_lens, kv_lens)
        ranges, parents = self.key_ranges, self.parents  # an edit in place would not show
        if now is table and same_rows and same_lengths and self.max_kv_len == longest and ranges is parents is None:
            return self
        bound = self.max_kv_len if isinstance(self.kv_lens, Tensor) and not self.kv_lens.is_cpu else None
        batch = Batch(
            self.query_lens, self.kv_lens, self.page_table, max_kv_len=bound, key_ranges=ranges, parents=parents
        )
        batch._given_max_kv_len = self._given_max_kv_len
        if same_rows:
            batch.pages_per_row = self.pages_per_row
        return batch

    @property
    def phase(self) -> Phase:
        """`"decode"` when keys are paged, whatever the query lengths; `"prefill"` when they are packed."""
        return "prefill" if self.__dict__.get("page_table", self._table) is None else "decode"

    def __len__(self) -> int:
        return len(self.query_lens)

    def __repr__(self) -> str:
        return f"Batch(query_lens={self.query_lens}, kv_lens={self.kv_lens}, paged={self.phase == 'decode'})"


def _same(now: object, before: list[int] | Tensor) -> bool:
    return now is before or (type(now) is type(before) is list and now == before)


def _longest(kv_lens: list[int] | Tensor, longest: int, bound: int | None) -> int:
    if bound is not None:
        bound = checks.count("max_kv_len", bound, least=0)
    if not isinstance(kv_lens, list):
        if bound is None:
            raise InvalidInputError("max_kv_len is required when kv_lens is a device tensor, which is never read back")
        return bound
    if bound is not None and longest > bound:
        raise InvalidInputError(f"kv_lens holds {longest}, above max_kv_len={bound}")
    return longest


def _table(page_table: PageTable) -> tuple[Table, list[int]]:
    """The table in two dimensions, and how many entries each row was given."""
    if isinstance(page_table, Tensor):
        table: Table
        if page_table.is_cpu and page_table.dtype in (torch.int32, torch.int64) and page_table.dim() == 2:
            table = page_table.numpy().copy()
        else:
            table = _kept(checks.integers("page_table", page_table, dims=2))
        count, width = table.shape
        return table, [width] * count
    listed = checks.ordered("page_table", page_table, "a list of rows or a 2-D tensor")
    if listed and all(map(checks.plain_integers, listed)):
        counts = list(map(len, listed))
        width, flat = max(counts), []
        for row in listed:
            flat += row + [0] * (width - len(row))
        with suppress(OverflowError):  # reported below
            return np.frombuffer(array("q", flat), np.int64).reshape(len(listed), width), counts
    rows = [checks.integers("each row of page_table", row) for row in listed]
    if any(row.device != rows[0].device for row in rows):
        raise InvalidInputError("the rows of page_table must all be on one device")
    if not rows:
        return np.empty((0, 0), np.int64), []
    return _kept(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)), [row.shape[0] for row in rows]


def _kept(table: Tensor) -> Table:
    return table.numpy() if table.is_cpu else table
