"""The properties that serving engines rely on: CUDA graph replay, and very large caches."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from attnlib import Batch, KVCache, UnsupportedError
from attnlib.conformance.checking.case_run import CaseRun, Inapplicable, require
from attnlib.conformance.checking.compare import Violation
from attnlib.conformance.generation.layout import bits, strided
from attnlib.kernel import Result


class ReplayDeclined(Exception):
    """A clean refusal of a graph bucket. Regions do not describe buckets, so it is not a failure."""


@contextmanager
def _may_decline() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise ReplayDeclined(str(error)) from None


def graph(run: CaseRun) -> None:
    """A graph captured on a short batch replays a new plan as the eager run does. Without CUDA, both run eagerly."""
    case, inputs = run.case, run.place(run.problem)
    query_lens, rows = [queries for queries, _ in case.lengths], len(inputs.q)
    longest = max(query_lens)
    spare = int(run.tested.admits(replace(case, lengths=(*case.lengths, (longest, 0)))))
    attention = inputs.build(run.backend, spare, spare * longest)
    uniform = min(query_lens) == longest
    fits = {"none": False, "decode": uniform and longest == 1, "uniform": uniform, "any": True}
    require(longest > 0 and fits[attention.graph_support])
    bucket = len(query_lens) + spare, rows + spare * longest, longest

    # The captured batch differs in its order, lengths and pages, so a graph that baked any of them in fails.
    short = tuple((queries, min(keys, max(queries, 16))) for queries, keys in case.lengths[::-1])
    require(run.tested.admits(replace(case, lengths=short)))
    table = None if inputs.table is None else [[0] * len(row) for row in inputs.table]
    per_query: dict[str, Any] = {"key_ranges": [(0, keys // 2) for queries, keys in short for _ in range(queries)]}
    per_query["parents"] = [node - 1 for queries, _ in short for node in range(queries)]
    per_query = {name: per_query[name] for name in inputs.per_query}
    early = Batch([queries for queries, _ in short], [keys for _, keys in short], table, **per_query)
    q = strided(torch.cat([inputs.q, inputs.q.new_ones(spare * longest, *inputs.q.shape[1:])]), case.strides)
    target, padded = q.new_empty(*q.shape[:2], case.v_dim), inputs.with_spare_rows(spare * longest)
    if case.top_k:
        padded.per_layer["indices"][:rows] = -1
    with _may_decline():
        attention.plan(early, graph=bucket)
        replay = _capture(lambda: padded.run(attention, q, target), q.device)
    if case.top_k:
        padded.per_layer["indices"][:rows] = inputs.per_layer["indices"]

    attention.plan(inputs.batch())
    run.verify(inputs.run(attention), " of a plain plan after a capture")
    with _may_decline():
        attention.plan(inputs.batch(), graph=bucket)
    target.fill_(torch.nan)
    out, lse = replay()
    run.verify((out[:rows], None if lse is None else lse[:rows]), " of a replay after a new plan")
    if (out[rows:] != 0).any():
        raise Violation("padding not zero", f"the padding rows of graph bucket {bucket} are not zero")
    run.assert_identical((out, lse), padded.run(attention, q), "replay differs", "between a replay and the eager run")


def _capture(step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    step()  # compiles, which is not allowed during a capture
    if device.type != "cuda":
        return step
    captured, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # freeing an earlier case's graph would invalidate this capture
    try:
        # A failed capture leaves its own stream current, so the outer block restores the original.
        with torch.cuda.stream(torch.cuda.current_stream(device)), torch.cuda.graph(captured):
            result = step()
    finally:
        if collecting:
            gc.enable()

    def replay() -> Result:
        captured.replay()
        return result

    return replay


def far_pages(run: CaseRun) -> None:
    """Pages that lie more than 2**31 elements into the cache give the same result as low ones."""
    device = run.tested.device
    require(run.case.phase == "decode" and device.type == "cuda")
    inputs = run.place(run.problem)
    near, table = inputs.cache, inputs.table
    assert near is not None
    assert table is not None
    count, stride = near.num_pages, max(near.k.stride(0), near.v.stride(0))
    skipped = 2**31 // stride + 1
    require(torch.cuda.mem_get_info(device)[0] > 2 * (skipped + 2 * count) * stride * near.k.element_size())
    try:
        cache = moved_up(near, skipped)
    except torch.OutOfMemoryError:
        raise Inapplicable from None
    table = [[page + skipped if 0 <= page < count else page for page in row] for row in table]
    result = replace(inputs, k=cache.k, v=cache.v, cache=cache, table=table).call(run.backend)
    del cache
    torch.cuda.empty_cache()
    run.verify(result, f" on pages from {skipped} up")


def moved_up(near: KVCache, skipped: int) -> KVCache:
    """The same pages behind `skipped` others. K and V overlap where neither is used, which halves the memory."""
    count, stride = near.num_pages, max(near.k.stride(0), near.v.stride(0))
    memory = torch.zeros((skipped + 2 * count) * stride, dtype=bits(near.k).dtype, device=near.device)
    pools = []
    for pages, offset in ((near.k, 0), (near.v, 0 if near.latent else count * stride)):
        pool = memory.as_strided((skipped + count, *pages.shape[1:]), (stride, *pages.stride()[1:]), offset)
        pool[skipped:] = bits(pages)
        pools.append(pool.view(near.dtype))
    return KVCache(pools[0], pools[1], near.k_scale, near.v_scale)
