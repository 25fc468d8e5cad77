"""From a `Batch` to a `Plan`: validation against the limits, padding to a bucket, and the upload."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attnlib.base import checks, memory
from attnlib.batch import Batch
from attnlib.errors import InvalidInputError
from attnlib.kernel import GraphSupport, Limits, Plan
from attnlib.spec import Phase, Spec


class Bucket(NamedTuple):
    seqs: int
    tokens: int
    max_query_len: int


class CheckedBatch(NamedTuple):
    """A batch that has been checked against a spec, and not yet uploaded. It shares no list with the `Batch`."""

    phase: Phase
    kv_lens: list[int] | Tensor
    max_kv_len: int
    bucket: Bucket | None
    query_lens: list[int]
    """Padded to the bucket, as host `kv_lens` are."""
    page_table: Tensor | None
    needed: int | None
    """How many pages, or packed keys, `run` must be given; `None` where only the device knows."""


def check(
    batch: Batch, spec: Spec, limits: Limits, graph: tuple[int, int, int] | None, support: GraphSupport
) -> CheckedBatch:
    for name, values in (("kv_lens", batch.kv_lens), ("page_table", batch.page_table)):
        if isinstance(values, Tensor) and not values.is_cpu:
            checks.on_device(name, values, spec.device)
    _within("the batch", (len(batch), sum(batch.query_lens), batch.max_kv_len), limits)
    bucket = None if graph is None else _bucket(graph, limits)
    query_lens = batch.query_lens[:] if bucket is None else _pad(batch.query_lens, bucket, support)
    kv_lens, table, needed = batch.kv_lens, None, None
    if batch.page_table is not None:
        table, needed = _reachable_pages(batch, batch.page_table, spec)
    elif isinstance(kv_lens, list):
        needed = checks.count("sum(kv_lens)", sum(kv_lens), least=0)
    if isinstance(kv_lens, list):
        kv_lens = kv_lens + [0] * (len(query_lens) - len(kv_lens))
    return CheckedBatch(batch.phase, kv_lens, batch.max_kv_len, bucket, query_lens, table, needed)


def upload(checked: CheckedBatch, spec: Spec, limits: Limits, previous: Plan | None) -> Plan:
    """The batch on the device. The tensors of a bucket's `previous` plan are refilled in place."""
    bucket, seqs = checked.bucket, len(checked.query_lens)
    if bucket and previous and isinstance(checked.kv_lens, Tensor) and previous.host_query_lens == checked.query_lens:
        return _refresh(previous, checked.kv_lens, checked.page_table)
    host_kv_lens = None if isinstance(checked.kv_lens, Tensor) else checked.kv_lens
    kv_lens = host_kv_lens or [0] * seqs
    # One copy carries all three, each padded so that it starts 16-byte aligned.
    gap = [0] * (3 - seqs % 4)
    staged = [0, *accumulate(checked.query_lens), *gap, *kv_lens, 0, *gap, 0, *accumulate(kv_lens)]
    lengths = memory.upload(memory.host_ints(staged).int(), spec.device)
    tensors = list(lengths.split_with_sizes((seqs + 1, len(gap), seqs, len(gap) + 1, seqs + 1))[::2])
    if isinstance(checked.kv_lens, Tensor):
        tensors[1][: len(checked.kv_lens)] = checked.kv_lens
        torch.cumsum(tensors[1], 0, dtype=torch.int32, out=tensors[2][1:])
    table = None if checked.page_table is None else memory.upload(checked.page_table, spec.device)
    if bucket is None:
        sizes = sum(checked.query_lens), max(checked.query_lens, default=0), checked.max_kv_len
    else:
        sizes = bucket.tokens, bucket.max_query_len, limits.max_kv_len
        # FlashAttention discards a window as wide as the table, so the table spans the queries too.
        keys = max(limits.max_kv_len, bucket.max_query_len)
        tensors, table = _refill(tensors, table, previous, -(-keys // (spec.page_size or 1)))
    query_starts, device_kv_lens, kv_starts = tensors
    return Plan(
        bucket is not None, *sizes, query_starts, device_kv_lens, kv_starts, table, checked.query_lens, host_kv_lens
    )


def _refresh(plan: Plan, kv_lens: Tensor, table: Tensor | None) -> Plan:
    """A bucket's next plan, when only device values have changed. Nothing is staged, so a graph can capture this."""
    plan.kv_lens[: len(kv_lens)] = kv_lens
    plan.kv_lens[len(kv_lens) :].zero_()
    torch.cumsum(plan.kv_lens, 0, dtype=torch.int32, out=plan.kv_starts[1:])
    if table is not None and plan.page_table is not None:
        plan.page_table[: table.shape[0], : table.shape[1]] = memory.upload(table, kv_lens.device)
    return replace(plan, host_kv_lens=None)


def _refill(
    lengths: list[Tensor], table: Tensor | None, previous: Plan | None, width: int
) -> tuple[list[Tensor], Tensor | None]:
    if previous is None:
        with torch.inference_mode(False):  # a later plan may run outside inference mode
            kept = [torch.empty_like(x) for x in lengths]
            kept_table = None if table is None else table.new_zeros(len(lengths[1]), width)
    else:
        kept, kept_table = [previous.query_starts, previous.kv_lens, previous.kv_starts], previous.page_table
    torch._foreach_copy_(kept, lengths)
    if table is not None and kept_table is not None:
        kept_table[: table.shape[0], : table.shape[1]] = table
    return kept, kept_table


def _within(subject: str, sizes: tuple[int, ...], limits: Limits) -> None:
    for size, noun, name, limit in zip(sizes, ("sequences", "tokens", "keys"), limits._fields, limits, strict=False):
        if size > limit:
            raise InvalidInputError(f"{subject} has {size} {noun}, but this Attention was built with {name}={limit}")


def _bucket(graph: tuple[int, int, int], limits: Limits) -> Bucket:
    if not isinstance(graph, tuple | list) or len(graph) != 3:
        raise InvalidInputError(f"graph must be (seqs, tokens, max_query_len), not {graph!r}")
    bucket = Bucket(*(checks.count(f"graph's {name}", n) for name, n in zip(Bucket._fields, graph, strict=True)))
    _within("the graph bucket", bucket[:2], limits)
    return bucket


def _pad(query_lens: list[int], bucket: Bucket, support: GraphSupport) -> list[int]:
    sizes = len(query_lens), sum(query_lens), max(query_lens, default=0)
    for name, size, bound in zip(bucket._fields, sizes, bucket, strict=True):
        if size > bound:
            raise InvalidInputError(f"the batch needs {name}={size}, but its graph bucket has {name}={bound}")
    spare, each = bucket.tokens - sum(query_lens), bucket.max_query_len
    # A full batch of short sequences leaves rows over. Kernels write only sequences' rows, so add sequences.
    seqs = bucket.seqs + (-(-bucket.tokens // each) if support == "any" and each > 1 else 0)
    return query_lens + [min(max(spare - i * each, 0), each) for i in range(seqs - len(query_lens))]


def _check_coverage(batch: Batch, table: Tensor, page_size: int) -> None:
    rows = batch.pages_per_row if isinstance(batch.kv_lens, list) else [table.shape[1]] * len(batch)
    if batch.max_kv_len <= min(rows, default=0) * page_size:
        return
    bounds = [batch.max_kv_len] * len(batch) if isinstance(batch.kv_lens, Tensor) else batch.kv_lens
    for i, (length, pages) in enumerate(zip(bounds, rows, strict=True)):
        if length > pages * page_size:
            name = "max_kv_len" if isinstance(batch.kv_lens, Tensor) else f"kv_lens[{i}]"
            raise InvalidInputError(
                f"{name} is {length}, but its row of page_table covers {pages * page_size} ({pages} x {page_size})"
            )


def _without_unreached(batch: Batch, table: Tensor, page_size: int, spec: Spec) -> Tensor:
    kv_lens = batch.kv_lens if isinstance(batch.kv_lens, Tensor) else memory.host_ints(batch.kv_lens)
    device = table.device if kv_lens.is_cpu else kv_lens.device
    kv_lens = memory.upload(kv_lens, device).unsqueeze(1)
    first_keys = torch.arange(0, table.shape[1] * page_size, page_size, device=device)
    reached = first_keys < kv_lens
    if spec.mask.window_left is not None:
        query_lens: Tensor | int = batch.query_lens[0]
        if len(set(batch.query_lens)) > 1:  # a uniform batch stages nothing, so that its plan can be captured
            query_lens = memory.upload(memory.host_ints(batch.query_lens), device).unsqueeze(1)
        reached &= first_keys + page_size > spec.mask.first_key(kv_lens - query_lens)
    return memory.upload(table, device) * reached


def _reachable_pages(batch: Batch, table: Tensor, spec: Spec) -> tuple[Tensor, int | None]:
    """The table with page 0 wherever no query reaches, since libraries read whole tiles, and the pages it needs."""
    page_size = spec.page_size or 1
    _check_coverage(batch, table, page_size)
    if not batch.max_kv_len or not len(batch):
        return torch.zeros(len(batch), 1, dtype=torch.int32, device="cpu"), 0

    width = -(-batch.max_kv_len // page_size)
    table = table if width == table.shape[1] else table[:, :width]
    all_reached = isinstance(batch.kv_lens, list) and min(batch.kv_lens) > (width - 1) * page_size
    if not (all_reached and table.is_cpu and spec.mask.window_left is None):
        table = _without_unreached(batch, table, page_size, spec)
    if not table.is_cpu:
        return table.int().contiguous(), None
    lowest, highest = map(int, table.aminmax())
    if lowest < 0 or highest > checks.INT32_MAX:
        raise InvalidInputError(f"page_table holds page {lowest if lowest < 0 else highest}, which is out of range")
    return table.int().contiguous(), highest + 1
