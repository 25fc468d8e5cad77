"""From a `Batch` to a `Plan`: validation against the limits, padding to a bucket, and the upload."""

from itertools import accumulate
from operator import le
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
from attnlib.runtime.buffers import Buffers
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
    per_query = _per_query(batch, spec)
    for name, values in (("kv_lens", batch.kv_lens), ("page_table", batch.page_table)):
        if not (values is None or isinstance(values, list) or values.is_cpu):
            checks.on_device(name, values, spec.device)
    extent = len(batch.query_lens), batch._max_query_len, batch.max_kv_len
    _within("the batch", (extent[0], sum(batch.query_lens), extent[2]), limits)
    bucket = None if graph is None else _bucket(graph, limits)
    query_lens = batch.query_lens[:] if bucket is None else _pad(batch.query_lens, bucket, support)
    kv_lens, table, needed = batch.kv_lens, None, None
    if batch.page_table is not None:
        table, needed = page_tables.reachable_pages(batch, batch.page_table, spec)
    elif isinstance(kv_lens, list):
        needed = checks.count("sum(kv_lens)", sum(kv_lens), least=0)
    if isinstance(kv_lens, list):
        kv_lens = kv_lens + [0] * (len(query_lens) - len(kv_lens))
    return CheckedBatch(
        batch.phase, kv_lens, bucket, query_lens, table, needed, per_query, extent, batch._given_max_kv_len
    )


def _per_query(batch: Batch, spec: Spec) -> dict[str, Tensor]:
    found = {}
    for name, field in PER_QUERY.items():
        values, declared = getattr(batch, name), getattr(spec, field)
        if declared or values is not None:
            checks.goes_with(name, values, field, declared)
            if not values.is_cpu:
                checks.on_device(name, values, spec.device)
            found[name] = values
    return found


class Uploader:
    """Puts one kernel's batches on the device. A bucket's shapes never change, so its tensors keep their addresses."""

    def __init__(self, spec: Spec, limits: Limits) -> None:
        self._spec, self._limits = spec, limits
        self._buffers: Buffers | None = None
        self._query_lens: list[int] | None = None
        self._bucket_table: Tensor | None = None

    def upload(self, checked: CheckedBatch) -> Plan:
        _, kv_lens, bucket, query_lens, table, _, per_query, (_, *longest), _ = checked
        seqs, tokens, host_kv_lens = len(query_lens), sum(query_lens), kv_lens if isinstance(kv_lens, list) else None
        host_table = table if isinstance(table, np.ndarray) else None
        shapes: dict[str, tuple[int, ...]] = {"query_starts": (seqs + 1,), "kv_lens": (seqs,), "kv_starts": (seqs + 1,)}
        for name, values in per_query.items():
            shapes[name] = tokens, *values.shape[1:]
        if host_table is not None and bucket is None:
            shapes["page_table"] = host_table.shape
        if self._buffers is None or self._buffers.shapes != shapes:
            self._buffers, self._query_lens = Buffers(shapes, self._spec.device), None
        self._fill(self._buffers, checked)
        tensors = self._buffers.tensors
        if bucket is not None:
            longest = [bucket.max_query_len, self._limits.max_kv_len]
            table = None if table is None else self._widened(table, seqs, max(longest))
        sizes: Any = bucket is not None, tokens, *longest
        pages = tensors.get("page_table", table)
        lengths: Any = tensors["query_starts"], tensors["kv_lens"], tensors["kv_starts"], pages
        rest: Any = query_lens, host_kv_lens, host_table, tensors.get("key_ranges"), tensors.get("parents")
        return Plan(*sizes, *lengths, *rest)

    def _fill(self, buffers: Buffers, checked: CheckedBatch) -> None:
        """Where only device values have changed, nothing is staged, so that a graph can capture the plan."""
        arrays, tensors, kv_lens = buffers.arrays, buffers.tensors, checked.kv_lens
        new_queries = checked.query_lens != self._query_lens
        if new_queries:
            arrays["query_starts"][1:] = [*accumulate(checked.query_lens)]
        if isinstance(kv_lens, list):
            arrays["kv_lens"][:] = kv_lens
            np.add.accumulate(arrays["kv_lens"], dtype=np.int32, out=arrays["kv_starts"][1:])
        if "page_table" in arrays:
            arrays["page_table"][:] = checked.page_table
        if new_queries or isinstance(kv_lens, list):
            buffers.upload()
            self._query_lens = checked.query_lens
        if not isinstance(kv_lens, list):
            self._put(tensors["kv_lens"], kv_lens, 0)
            torch.cumsum(tensors["kv_lens"], 0, dtype=torch.int32, out=tensors["kv_starts"][1:])
        for name, values in checked.per_query.items():
            self._put(tensors[name], values, _SPARE[name])

    def _put(self, target: Tensor, values: Tensor, spare: int) -> None:
        target[: len(values)] = memory.upload(values, target.device)
        if len(values) < len(target):
            target[len(values) :].fill_(spare)

    def _widened(self, table: Table, seqs: int, keys: int) -> Tensor:
        """FlashAttention discards a window as wide as the table, so a bucket's spans its queries too."""
        device = self._spec.device
        if self._bucket_table is None:
            with torch.inference_mode(False):
                width = -(-keys // (self._spec.page_size or 1))
                self._bucket_table = torch.zeros(seqs, width, dtype=torch.int32, device=device)
        given = table if isinstance(table, Tensor) else memory.upload(torch.from_numpy(table), device)
        self._bucket_table[: table.shape[0], : table.shape[1]] = given
        return self._bucket_table


def _within(subject: str, sizes: tuple[int, ...], limits: Limits) -> None:
    if all(map(le, sizes, limits)):
        return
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
