"""Naming a fault, by finding a slightly different problem to which the wrong result is the right answer."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from operator import itemgetter
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from attnlib.conformance.checking.compare import Violation, assert_within_bound
from attnlib.conformance.checking.oracle import expect
from attnlib.conformance.generation.layout import page_table, place
from attnlib.conformance.generation.values import Problem, SequenceValues
from attnlib.kernel import Result


def diagnose(problem: Problem, result: Result, until: float, among: Collection[str] | None = None) -> list[str]:
    """The known faults that would give this result. It tries those in `among`, until the time `until`."""
    out = result[0]
    # A wrong output is matched without its LSE, which the fault may not have affected.
    shown = result if _fits(problem, (out, None)) else (out, None)
    guesses = [(name, problem, repaired) for name, repaired in _repairs(*shown)]
    mistakes = *_variant_mistakes(problem), *_mask_mistakes(problem), *_mistakes(problem)
    guesses += [(name, other, shown) for name, other in mistakes]
    wanted = [guess for guess in guesses if among is None or guess[0] in among]
    return [name for name, other, seen in wanted if monotonic() < until and _fits(other, seen)]


def _repairs(out: Tensor, lse: Tensor | None) -> Iterator[tuple[str, Result]]:
    if lse is None:
        yield "NaN where there is nothing to see", (out.masked_fill(out.isnan(), 0), None)
        return
    yield "an LSE in base 2", (out, lse * math.log(2))
    empty = (out == 0).all(-1)
    yield "an LSE other than -inf where there is nothing to see", (out, lse.masked_fill(empty, -math.inf))


def _fits(problem: Problem, result: Result) -> bool:
    try:
        assert_within_bound(replace(problem, case=replace(problem.case, return_lse=False)), expect(problem), result)
    except Violation:
        return False
    return True


def _variant_mistakes(problem: Problem) -> Iterator[tuple[str, Problem]]:
    spec, width = problem.spec, problem.spec.head_dim_v

    def with_each(change: Callable[[Any], dict[str, Any]]) -> Problem:
        return replace(problem, sequences=[replace(each, **change(each)) for each in problem.sequences])

    if width < spec.head_dim:
        rotary = torch.arange(spec.head_dim) >= width
        part = "the rotary part" if spec.latent else "the channels past V's width"
        yield f"scores that leave out {part}", with_each(lambda s: {"q": s.q.masked_fill(rotary, 0)})
        if spec.latent:
            yield "V taken from the last channels of K", with_each(lambda s: {"v": s.k[..., -width:]})
    if spec.top_k:
        yield "indices that are ignored", with_each(lambda _: {"indices": None})
        yield "-1 read as the first key", with_each(lambda s: {"indices": s.indices.clamp(min=0)})
        last = with_each(lambda s: {"indices": s.indices.where(s.indices >= 0, (len(s.k) - 1) // s.index_block)})
        yield "-1 read as the last key", last
        yield "the first KV head's indices on every head", with_each(lambda s: {"indices": s.indices[:, :1]})
        stored = place(replace(problem, spec=replace(spec, device=torch.device("cpu"))), 1)
        k, v = stored.k.flatten(0, -3), stored.v.flatten(0, -3)
        yield "indices taken for slots", with_each(lambda s: {"k": k[: len(s.k)], "v": v[: len(s.k)]})


def _mask_mistakes(problem: Problem) -> Iterator[tuple[str, Problem]]:
    spec = problem.spec

    def changed(name: str, change: Callable[[Any], Any]) -> Problem:
        sequences = [replace(each, **{name: change(getattr(each, name))}) for each in problem.sequences]
        return replace(problem, sequences=sequences)

    if spec.key_ranges:
        for end, verb in enumerate(("starts", "ends")):
            for step, when in ((-1, "early"), (1, "late")):
                moved = torch.tensor([(1 - end) * step, end * step])
                yield f"a key range that {verb} one key too {when}", changed("ranges", moved.add)
        yield "key ranges that are ignored", changed("ranges", lambda _: None)
    if spec.tree:
        yield "a node that sees its siblings", changed("sees_siblings", lambda _: True)
        yield "a node placed by its index, not its depth", changed("depth_is_index", lambda _: True)
        yield "a tree read as a chain", changed("parents", lambda parents: list(range(-1, len(parents) - 1)))
    if spec.bias:
        heads = torch.arange(spec.num_heads)
        for order in (heads * 0, heads // spec.group_size, heads % spec.group_size, heads.roll(1), heads.roll(-1)):
            yield "a bias on the wrong head", changed("bias", itemgetter(order))
        yield "a bias that is ignored", changed("bias", lambda _: None)
        if problem.case.bias_dtype != "bool":
            yield "a bias multiplied by the scale", changed("bias", lambda bias: bias.double() * spec.scale)
    if problem.case.phase == "decode" and any(each.shared for each in problem.sequences):
        for fewest_keys in (0, 128):  # kernels may leave short sequences out of their groups
            yield "a prefix shared one page too far", _shared_too_far(problem, fewest_keys)


def _shared_too_far(problem: Problem, fewest_keys: int) -> Problem:
    """Sequences that begin alike take the first page on which any differ from the first of them, if it is full."""
    size, sequences = problem.case.page_size, list(problem.sequences)
    rows = [row[: len(each.k) // size] for row, each in zip(page_table(problem)[0], sequences, strict=True)]
    rows = [row if len(row) * size >= fewest_keys else [] for row in rows]
    for page in {row[0] for row in rows if row}:
        first, *others = group = [seq for seq, row in enumerate(rows) if row[:1] == [page]]
        columns = enumerate(zip(*(rows[seq] for seq in group), strict=False))
        start = next((index * size for index, pages in columns if len(set(pages)) > 1), None)
        for seq in others if start is not None else ():
            k, v, keys = sequences[seq].k.clone(), sequences[seq].v.clone(), slice(start, (start or 0) + size)
            k[keys], v[keys] = sequences[first].k[keys], sequences[first].v[keys]
            sequences[seq] = replace(sequences[seq], k=k, v=v)
    return replace(problem, sequences=sequences)


def _mistakes(problem: Problem) -> Iterator[tuple[str, Problem]]:
    spec, scales = problem.spec, problem.scales

    def with_spec(**changes: Any) -> Problem:
        return replace(problem, spec=replace(spec, **changes))

    def with_each(change: Callable[[SequenceValues], SequenceValues]) -> Problem:
        return replace(problem, sequences=[change(each) for each in problem.sequences])

    if window := spec.sliding_window:
        yield "a window one key too wide", with_spec(sliding_window=window + 1)
        if window > 1:
            yield "a window one key too narrow", with_spec(sliding_window=window - 1)
        yield "a window that is ignored", with_spec(sliding_window=None)
    yield f"a causal mask that is {'ignored' if spec.causal else 'always applied'}", with_spec(causal=not spec.causal)
    yield "a mask anchored top-left", with_each(lambda s: replace(s, shift=len(s.q) - len(s.k)))
    yield "a dropped last key", with_each(lambda s: replace(s.part(keys=slice(-1)), shift=min(len(s.k), 1)))
    yield "a dropped first key", with_each(lambda s: s.part(keys=slice(1, None)))
    yield "queries placed one key too late", with_each(lambda s: replace(s, shift=1))
    yield "queries placed one key too early", with_each(lambda s: replace(s, shift=-1))
    if spec.soft_cap:
        yield "a soft-cap that is ignored", with_spec(soft_cap=None)
        yield "a soft-cap applied before the scale", with_spec(soft_cap=spec.soft_cap * spec.scale)
    if problem.case.scale:
        yield "a scale that is ignored", with_spec(scale=None)
    yield "scores that are not scaled", with_spec(scale=1.0)
    yield "scores in the wrong base", with_spec(scale=spec.scale * math.log(2))
    if problem.slopes is not None:
        yield "ALiBi that is ignored", replace(problem, slopes=None)
        yield "ALiBi with the wrong sign", replace(problem, slopes=-problem.slopes)
        yield "ALiBi slopes multiplied by the scale", replace(problem, slopes=problem.slopes * spec.scale)
    if problem.sinks is not None:
        yield "sinks that are ignored", replace(problem, sinks=None)
        yield "sinks multiplied by the scale", replace(problem, sinks=problem.sinks * spec.scale)
        yield "sinks counted twice", replace(problem, sinks=problem.sinks + math.log(2))
    if spec.fp8_kv:
        ones = torch.ones_like(scales[0])
        yield "fp8 scales that are swapped", replace(problem, scales=scales.flip(0))
        yield "a K scale that is ignored", replace(problem, scales=torch.stack([ones, scales[1]]))
        yield "a V scale that is ignored", replace(problem, scales=torch.stack([scales[0], ones]))
        yield "fp8 scales that are ignored", replace(problem, scales=torch.stack([ones, ones]))
        yield "the first head's fp8 scales on every head", replace(problem, scales=scales[:, :1] * ones)
    if 1 < spec.num_kv_heads < spec.num_heads:
        heads = torch.arange(spec.num_heads) % spec.num_kv_heads

        def dealt(s: SequenceValues) -> SequenceValues:
            indices = None if s.indices is None else s.indices[:, heads % s.indices.shape[1]]
            return replace(s, k=s.k[:, heads], v=s.v[:, heads], indices=indices)

        tiled = with_each(dealt)
        tiled = replace(tiled, spec=replace(spec, num_kv_heads=spec.num_heads), scales=scales[:, heads])
        yield "query heads dealt to KV heads in turn, not in blocks", tiled
