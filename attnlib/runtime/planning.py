"""From a `Batch` to a `Plan`: validation against the limits, padding to a bucket, and the upload."""

from itertools import accumulate
from struct import pack_into
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnlib.base import checks, memory
from attnlib.base.features import PER_QUERY
from attnlib.batch import Batch, Table
from attnlib.errors import InvalidInputError
from attnlib.kernel import GraphSupport, Limits, Plan
from attnlib.runtime import page_tables
from attnlib.runtime.buffers import Buffers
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
    per_query, kv_lens, given_table = _per_query(batch, spec), batch.kv_lens, batch._table
    if not isinstance(kv_lens, list):
        checks.on_device("kv_lens", kv_lens, spec.device)
    if not (given_table is None or isinstance(given_table, np.ndarray)):
        checks.on_device("page_table", given_table, spec.device)
    seqs, _, most_keys = extent = len(batch.query_lens), batch._max_query_len, batch.max_kv_len
    tokens = sum(batch.query_lens)
    if seqs > limits.max_seqs or tokens > limits.max_tokens or most_keys > limits.max_kv_len:
        _within("the batch", (seqs, tokens, most_keys), limits)
    bucket = None if graph is None else _bucket(graph, limits)
    query_lens = batch.query_lens[:] if bucket is None else _pad(batch.query_lens, bucket, support)
    table, needed = None, None
    if given_table is not None:
        table, needed = page_tables.reachable_pages(batch, given_table, spec)
    elif isinstance(kv_lens, list):
        needed = checks.count("sum(kv_lens)", sum(kv_lens), least=0)
    if isinstance(kv_lens, list):
        kv_lens = kv_lens + [0] * (len(query_lens) - len(kv_lens))
    return CheckedBatch(
        batch.phase, kv_lens, bucket, query_lens, table, needed, per_query, extent, batch._given_max_kv_len
    )


def _per_query(batch: Batch, spec: Spec) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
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
        self._buffers = Buffers({}, spec.device)
        self._tokens = 0
        self._query_lens: list[int] | None = None
        self._table_shape: tuple[int, ...] | None = None
        self._bucket_table: Tensor | None = None
        self._held: tuple[tuple[int, ...], bytes] | None = None
        """The host's table that was copied there last. Most decode steps add no page."""
        self._replayed = False
        """Whether a graph has captured such a copy, and so may overwrite the table at any time."""

    def upload(self, checked: CheckedBatch) -> Plan:
        _, kv_lens, bucket, query_lens, table, _, per_query, (_, most_queries, most_keys), _ = checked
        host_table: Any = table if isinstance(table, np.ndarray) else None
        table_shape = None if host_table is None or bucket else host_table.shape
        changed = query_lens != self._query_lens or table_shape != self._table_shape
        if changed:
            self._lay_out(query_lens, table_shape, per_query)
        arrays, tensors = self._buffers.arrays, self._buffers.tensors
        if table_shape:
            arrays["page_table"][:] = host_table
            host_table, table = arrays["page_table"], tensors["page_table"]
        elif host_table is not None:
            table = host_table = host_table.astype(np.int32)
        host_kv_lens = kv_lens if isinstance(kv_lens, list) else None
        if host_kv_lens is not None:
            pack_into(f"{len(host_kv_lens)}i", arrays["kv_lens"].data, 0, *host_kv_lens)  # quicker than NumPy
            np.add.accumulate(arrays["kv_lens"], 0, np.int32, arrays["kv_starts"][1:])
        # Where only device values have changed, nothing is staged, so that a graph can capture the plan.
        if changed or host_kv_lens is not None:
            self._buffers.upload()
            self._query_lens = query_lens
        if isinstance(kv_lens, Tensor):
            self._put(tensors["kv_lens"], kv_lens, 0)
            torch.cumsum(tensors["kv_lens"], 0, dtype=torch.int32, out=tensors["kv_starts"][1:])
        for name, values in per_query.items():
            self._put(tensors[name], values, _SPARE[name])
        if bucket is not None:
            most_queries, most_keys = bucket.max_query_len, self._limits.max_kv_len
            table = None if table is None else self._widened(table, len(query_lens), max(most_queries, most_keys))
        assert not isinstance(table, np.ndarray)
        return Plan(
            bucket is not None,
            self._tokens,
            most_queries,
            most_keys,
            tensors["query_starts"],
            tensors["kv_lens"],
            tensors["kv_starts"],
            table,
            query_lens,
            host_kv_lens,
            host_table,
            tensors.get("key_ranges"),
            tensors.get("parents"),
        )

    def _lay_out(
        self, query_lens: list[int], table_shape: tuple[int, ...] | None, per_query: dict[str, Tensor]
    ) -> None:
        seqs, self._tokens, self._table_shape, self._query_lens = len(query_lens), sum(query_lens), table_shape, None
        shapes: dict[str, tuple[int, ...]] = {"query_starts": (seqs + 1,), "kv_lens": (seqs,), "kv_starts": (seqs + 1,)}
        for name, values in per_query.items():
            shapes[name] = self._tokens, *values.shape[1:]
        if table_shape:
            shapes["page_table"] = table_shape
        if self._buffers.shapes != shapes:
            self._buffers = Buffers(shapes, self._spec.device)
        self._buffers.arrays["query_starts"][1:] = [*accumulate(query_lens)]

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
        self._replayed |= device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        held = None if self._replayed or isinstance(table, Tensor) else (table.shape, table.tobytes())
        if held is None or held != self._held:
            given = table if isinstance(table, Tensor) else memory.upload(torch.from_numpy(table), device)
            self._bucket_table[: table.shape[0], : table.shape[1]] = given
            self._held = held
        return self._bucket_table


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
