"""Naming a fault, by finding a slightly different problem to which the wrong result is the right answer."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from attnlib.conformance.checking.compare import Violation, assert_within_bound
from attnlib.conformance.checking.oracle import expect
from attnlib.conformance.generation.values import Problem, SequenceValues
from attnlib.kernel import Result


def diagnose(problem: Problem, result: Result, until: float, among: Collection[str] | None = None) -> list[str]:
    """The known faults that would give this result. It tries those in `among`, until the time `until`."""
    out = result[0]
    # A wrong output is matched without its LSE, which the fault may not have affected.
    shown = result if _fits(problem, (out, None)) else (out, None)
    guesses = [(name, problem, repaired) for name, repaired in _repairs(*shown)]
    guesses += [(name, other, shown) for name, other in _mistakes(problem)]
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
    yield "a dropped last key", with_each(lambda s: replace(s, k=s.k[:-1], v=s.v[:-1], shift=min(len(s.k), 1)))
    yield "a dropped first key", with_each(lambda s: replace(s, k=s.k[1:], v=s.v[1:]))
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
        tiled = with_each(lambda s: replace(s, k=s.k[:, heads], v=s.v[:, heads]))
        tiled = replace(tiled, spec=replace(spec, num_kv_heads=spec.num_heads), scales=scales[:, heads])
        yield "query heads dealt to KV heads in turn, not in blocks", tiled
