"""Validating a batch's page table, and clearing the entries that no query reaches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnlib.base import checks, memory
from attnlib.batch import Batch, Table
from attnlib.errors import InvalidInputError
from attnlib.spec import Spec

_UNSIGNED = {4: np.uint32, 8: np.uint64}


def reachable_pages(batch: Batch, table: Table, spec: Spec) -> tuple[Table, int | None]:
    """The table with page 0 wherever no query reaches, since libraries read whole tiles, and the pages it needs."""
    page_size, kv_lens = spec.page_size or 1, batch.kv_lens
    _check_coverage(batch, table, page_size)
    if not batch.max_kv_len or not batch.query_lens:
        return np.zeros((len(batch), 1), np.int32), 0
    width = -(-batch.max_kv_len // page_size)
    if not (isinstance(kv_lens, list) and isinstance(table, np.ndarray)):
        given = table if isinstance(table, Tensor) else torch.from_numpy(table)
        return _cleared_on_device(batch, given[:, :width], page_size, spec), None
    pages: Any = table if table.shape[1] == width else table[:, :width]
    windowed = spec.sliding_window is not None
    if windowed or batch._min_kv_len <= (width - 1) * page_size:
        first_keys, keys = np.arange(0, width * page_size, page_size), np.array(kv_lens)[:, None]
        pages = pages * (first_keys < keys)
        if windowed:
            positions = torch.from_numpy(keys - np.array(batch.query_lens)[:, None])
            pages *= first_keys + page_size > spec.mask.first_key(positions).numpy()
    highest = pages.item(pages.view(_UNSIGNED[pages.itemsize]).argmax())  # read so, a negative page is the highest
    if not 0 <= highest <= checks.INT32_MAX:
        raise InvalidInputError(f"page_table holds page {highest}, which is out of range")
    return pages, highest + 1


def _check_coverage(batch: Batch, table: Table, page_size: int) -> None:
    rows = batch.pages_per_row if isinstance(batch.kv_lens, list) else [table.shape[1]] * len(batch)
    if not rows or batch.max_kv_len <= sorted(rows)[0] * page_size:  # faster than `min`
        return
    bounds = [batch.max_kv_len] * len(batch) if isinstance(batch.kv_lens, Tensor) else batch.kv_lens
    for i, (length, pages) in enumerate(zip(bounds, rows, strict=True)):
        if length > pages * page_size:
            name = "max_kv_len" if isinstance(batch.kv_lens, Tensor) else f"kv_lens[{i}]"
            raise InvalidInputError(
                f"{name} is {length}, but its row of page_table covers {pages * page_size} ({pages} x {page_size})"
            )


def _cleared_on_device(batch: Batch, table: Tensor, page_size: int, spec: Spec) -> Tensor:
    kv_lens, device = (
        batch.kv_lens if isinstance(batch.kv_lens, Tensor) else memory.host_ints(batch.kv_lens),
        spec.device,
    )
    kv_lens = memory.upload(kv_lens, device).unsqueeze(1)
    first_keys = torch.arange(0, table.shape[1] * page_size, page_size, device=device)
    reached = first_keys < kv_lens
    if spec.mask.window_left is not None:
        query_lens: Tensor | int = batch.query_lens[0]
        if len(set(batch.query_lens)) > 1:  # a uniform batch stages nothing, so that its plan can be captured
            query_lens = memory.upload(memory.host_ints(batch.query_lens), device).unsqueeze(1)
        reached &= first_keys + page_size > spec.mask.first_key(kv_lens - query_lens)
    return (memory.upload(table, device) * reached).int().contiguous()
