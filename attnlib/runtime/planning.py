"""From a `Batch` to a `Plan`: validation against the limits, padding to a bucket, and the upload."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnlib.base import checks, memory
from attnlib.base.features import PER_QUERY
from attnlib.batch import Batch
from attnlib.errors import InvalidInputError
from attnlib.kernel import GraphSupport, Limits, Plan
from attnlib.runtime import page_tables
from attnlib.runtime.page_tables import Table
from attnlib.spec import Phase, Spec

_SPARE = {"key_ranges": 0, "parents": -1}
"""What the spare rows of a bucket hold."""


class Bucket(NamedTuple):
    seqs: int
    tokens: int
    max_query_len: int


class CheckedBatch(NamedTuple):
    """A batch that has been checked against a spec, and not yet uploaded. It shares no list with the `Batch`."""

    phase: Phase
    kv_lens: list[int] | Tensor
    bucket: Bucket | None
    query_lens: list[int]
    """Padded to the bucket, as host `kv_lens` are."""
    page_table: Table | None
    needed: int | None
    """How many pages, or packed keys, `run` must be given; `None` where only the device knows."""
    per_query: dict[str, Tensor]
    """`key_ranges` and `parents`, where the spec has them."""
    extent: tuple[int, int, int]
    """The batch's own sequences, its most queries and its most keys, before any padding."""
    given_max_kv_len: int | None


def check(
    batch: Batch, spec: Spec, limits: Limits, graph: tuple[int, int, int] | None, support: GraphSupport
) -> CheckedBatch:
    per_query = {}
    for name, field in PER_QUERY.items():
        checks.goes_with(name, values := getattr(batch, name), field, getattr(spec, field))
        if values is not None:
            per_query[name] = values
    for name, values in (("kv_lens", batch.kv_lens), ("page_table", batch.page_table), *per_query.items()):
        if isinstance(values, Tensor) and not values.is_cpu:
            checks.on_device(name, values, spec.device)
    _within("the batch", (len(batch), sum(batch.query_lens), batch.max_kv_len), limits)
    bucket = None if graph is None else _bucket(graph, limits)
    query_lens = batch.query_lens[:] if bucket is None else _pad(batch.query_lens, bucket, support)
    kv_lens, table, needed = batch.kv_lens, None, None
    if batch.page_table is not None:
        table, needed = page_tables.reachable_pages(batch, batch.page_table, spec)
    elif isinstance(kv_lens, list):
        needed = checks.count("sum(kv_lens)", sum(kv_lens), least=0)
    if isinstance(kv_lens, list):
        kv_lens = kv_lens + [0] * (len(query_lens) - len(kv_lens))
    extent = len(batch), max(batch.query_lens, default=0), batch.max_kv_len
    return CheckedBatch(
        batch.phase, kv_lens, bucket, query_lens, table, needed, per_query, extent, batch._given_max_kv_len
    )


def upload(checked: CheckedBatch, spec: Spec, limits: Limits, previous: Plan | None) -> Plan:
    """The batch on the device. The tensors of a bucket's `previous` plan are refilled in place."""
    bucket, kv_lens, table = checked.bucket, checked.kv_lens, checked.page_table
    host_kv_lens = kv_lens if isinstance(kv_lens, list) else None
    if bucket and previous and host_kv_lens is None and previous.host_query_lens == checked.query_lens:
        return _refresh(previous, checked)
    lengths = np.zeros((2, len(checked.query_lens) + 1), np.int64)
    lengths[0, 1:], lengths[1, 1:] = checked.query_lens, host_kv_lens or 0
    starts, host_table = lengths.cumsum(1), None if isinstance(table, Tensor) else table
    tokens = int(starts[0, -1])
    host = {"query_starts": starts[0], "kv_lens": lengths[1, 1:], "kv_starts": starts[1]}
    for name, values in checked.per_query.items():
        host[name] = np.full((tokens, *values.shape[1:]), _SPARE[name])
        if values.is_cpu:
            host[name][: len(values)] = values.numpy()
    if host_table is not None:
        host["page_table"] = host_table
    tensors: dict[str, Any] = {"page_table": table}
    tensors.update(zip(host, memory.upload_ints([*host.values()], spec.device), strict=True))
    if bucket is None:
        sizes = tokens, *checked.extent[1:]
    else:
        sizes = bucket.tokens, bucket.max_query_len, limits.max_kv_len
        # FlashAttention discards a window as wide as the table, so the table spans the queries too.
        keys = max(limits.max_kv_len, bucket.max_query_len)
        tensors = _refill(tensors, previous, -(-keys // (spec.page_size or 1)))
    lists = {"host_query_lens": checked.query_lens, "host_kv_lens": host_kv_lens, "host_page_table": host_table}
    plan = Plan(bucket is not None, *sizes, **tensors, **lists)  # type: ignore[arg-type]
    if isinstance(kv_lens, Tensor):
        _set_lengths(plan, kv_lens)
    for name, values in checked.per_query.items():
        if not values.is_cpu:
            getattr(plan, name)[: len(values)] = values
    return plan


def _set_lengths(plan: Plan, kv_lens: Tensor) -> None:
    plan.kv_lens[: len(kv_lens)] = kv_lens
    torch.cumsum(plan.kv_lens, 0, dtype=torch.int32, out=plan.kv_starts[1:])


def _refresh(plan: Plan, checked: CheckedBatch) -> Plan:
    """A bucket's next plan, for the same queries. Device values are not staged, so a graph can capture this."""
    kv_lens, table = checked.kv_lens, checked.page_table
    assert isinstance(kv_lens, Tensor)
    plan.kv_lens[len(kv_lens) :].zero_()
    _set_lengths(plan, kv_lens)
    if table is not None and plan.page_table is not None:
        plan.page_table[: table.shape[0], : table.shape[1]] = memory.upload(torch.as_tensor(table), kv_lens.device)
    for name, values in checked.per_query.items():
        getattr(plan, name)[: len(values)] = memory.upload(values, kv_lens.device)
        getattr(plan, name)[len(values) :].fill_(_SPARE[name])
    return replace(plan, host_kv_lens=None, host_page_table=None)


def _refill(tensors: dict[str, Any], previous: Plan | None, width: int) -> dict[str, Any]:
    table = tensors.pop("page_table")
    if previous is None:
        with torch.inference_mode(False):  # a later plan may run outside inference mode
            kept = {name: torch.empty_like(x) for name, x in tensors.items()}
            kept_table = None if table is None else table.new_zeros(len(tensors["kv_lens"]), width)
    else:
        kept, kept_table = {name: getattr(previous, name) for name in tensors}, previous.page_table
    torch._foreach_copy_([*kept.values()], [*tensors.values()])
    if table is not None and kept_table is not None:
        kept_table[: table.shape[0], : table.shape[1]] = table
    return kept | {"page_table": kept_table}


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
