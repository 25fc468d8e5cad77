"""Comparing a result with the expected one, and describing the difference."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attnlib.conformance.checking.oracle import Expected
from attnlib.conformance.generation.values import Problem
from attnlib.kernel import Result


class Violation(AssertionError):
    """A failed check. `symptom` is a short name for its kind, and `evidence` is plain data."""

    def __init__(self, symptom: str, message: str, **evidence: Any) -> None:
        super().__init__(message)
        self.symptom, self.evidence = symptom, evidence
        self.wrong: tuple[Problem, Result] | None = None
        """The wrong result, for a diagnosis."""


def assert_within_bound(problem: Problem, expected: Expected, result: Result, label: str = "") -> tuple[float, float]:
    """The largest error over its bound, for the output and for the LSE. Raises a `Violation` above 1."""
    out, lse = (None if x is None else x.cpu() for x in result)
    assert out is not None
    shape = sum(queries for queries, _ in problem.lengths), problem.spec.num_heads, problem.spec.head_dim_v
    _check_form("output", out, shape, problem.spec.dtype)
    if problem.case.return_lse:
        _check_form("LSE", lse, shape[:2], torch.float32)
    try:
        used = _compare("output", problem, expected.rows, out, expected.out, expected.out_bound, label)
        if len(expected.rows) < len(out) and not out.isfinite().all():
            bad = (~out.isfinite()).flatten(1).any(1).nonzero()[:, 0].tolist()
            raise Violation("output not finite", f"{len(bad)} rows of the output{label} are not finite", rows=bad[:32])
        if lse is None:
            return used, 0.0
        wanted = expected.lse[..., None], expected.lse_bound[..., None]
        return used, _compare("LSE", problem, expected.rows, lse[..., None], *wanted, label)
    except Violation as violation:
        violation.wrong = problem, (out, lse)
        raise


def _check_form(name: str, x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if x is None or x.shape != shape or x.dtype != dtype:
        found = "missing" if x is None else f"{x.dtype} {list(x.shape)}"
        raise Violation(f"{name} malformed", f"the {name} is {found}, and should be {dtype} {list(shape)}")


def _compare(name: str, problem: Problem, rows: Tensor, got: Tensor, want: Tensor, bound: Tensor, label: str) -> float:
    got = got[rows].double()
    share = ((got - want).abs_() / bound).nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(got == want, 0)
    used = float(share.max()) if share.numel() else 0.0
    if used <= 1:
        return used
    index, head, channel = at = tuple(map(int, torch.unravel_index(share.argmax(), share.shape)))
    wrong, starts = share > 1, list(accumulate((queries for queries, _ in problem.lengths), initial=0))

    def locate(row: int) -> tuple[int, int]:
        sequence = bisect_right(starts, row) - 1
        return sequence, row - starts[sequence]

    sequence, query = locate(int(rows[index]))
    wrong_rows, near = rows[wrong.flatten(1).any(1)].tolist(), slice(max(channel - 3, 0), channel + 5)
    symptom = "not finite" if not math.isfinite(got[at]) else "outside the bound" if bound[at] else "not exact"
    queries, keys = problem.lengths[sequence]
    place = f"sequence {sequence} ({queries} queries, {keys} keys), query {query}, head {head}"
    limit = "exactly" if bound[at] == 0 else f"within {bound[at]:.3g}"
    raise Violation(
        f"{name} {symptom}",
        f"the {name}{label} at {place}{f', channel {channel}' if name == 'output' else ''} is {got[at]:.7g}, "
        f"and should be {want[at]:.7g} {limit}; {len(wrong_rows)} of {len(rows)} compared rows are wrong",
        worst={"sequence": sequence, "query": query, "head": head, "channel": channel},
        got=_brief(got[index, head, near]),
        want=_brief(want[index, head, near]),
        bound=_brief(bound[index, head, near]),
        wrong_elements=f"{int(wrong.sum())} of {wrong.numel()}",
        wrong_queries=" ".join("{}:{}".format(*locate(row)) for row in wrong_rows[:32]),
        wrong_heads=" ".join(map(str, wrong.any(2).any(0).nonzero()[:32, 0].tolist())),
        wrong_channels=" ".join(map(str, wrong.any(1).any(0).nonzero()[:32, 0].tolist())),
    )


def _brief(values: Tensor) -> str:
    """As text, because JSON has no NaN."""
    return " ".join(f"{value:.7g}" for value in values.tolist())
