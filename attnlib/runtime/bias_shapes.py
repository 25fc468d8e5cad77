"""Whether a bias fits a planned batch."""

from collections.abc import Sequence

from attnlib.errors import InvalidInputError
from attnlib.runtime.planning import CheckedBatch
from attnlib.spec import Spec


def check(shape: Sequence[int], spec: Spec, batch: CheckedBatch) -> None:
    """A bucket's bias serves batches of many sizes, so there it may be larger than this one, but in its heads."""
    seqs, queries, keys = batch.extent
    found, needed = [1] * (4 - len(shape)) + list(shape), [seqs, spec.num_heads, queries, keys]
    if found[-1] == batch.given_max_kv_len:
        needed[-1] = max(keys, found[-1])
    may_exceed = [batch.bucket is not None and dim != 1 for dim in range(4)]
    if len(found) > 4 or not all(
        n in (1, m) or (larger and n > m) for n, m, larger in zip(found, needed, may_exceed, strict=True)
    ):
        raise InvalidInputError(
            f"bias has shape {list(shape)}, which does not broadcast to "
            f"[sequences, heads, max_query_len, max_kv_len] = {needed}"
        )
