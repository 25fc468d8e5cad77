"""One case on one backend: the steps that properties are written in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from attnlib.conformance.case import Case
from attnlib.conformance.checking.compare import Violation, judge
from attnlib.conformance.checking.oracle import Expected, expect
from attnlib.conformance.generation.layout import Inputs, Result, bits, place
from attnlib.conformance.generation.values import Problem, Sequence, generate
from attnlib.conformance.target import Subject


class Inapplicable(Exception):
    """The property says nothing about this case."""


def require(condition: bool) -> None:
    if not condition:
        raise Inapplicable


class Trial:
    def __init__(self, subject: Subject, case: Case) -> None:
        self.subject, self.backend, self.case = subject, subject.backend, case
        self.used = (0.0, 0.0)
        """The largest shares of the output's and the LSE's bounds so far."""

    @cached_property
    def problem(self) -> Problem:
        return generate(self.case, self.subject.device)

    @cached_property
    def expected(self) -> Expected:
        return expect(self.problem)

    def variant(self, sequences: list[Sequence] | None = None, **changes: Any) -> Problem:
        """The same values, rearranged. Raises `Inapplicable` if that leaves the backend's regions."""
        problem = replace(self.problem, sequences=sequences or self.problem.sequences)
        case = replace(self.case, lengths=problem.lengths, **changes)
        require(self.subject.admits(case))
        return replace(problem, case=case)

    def place(self, problem: Problem) -> Inputs:
        return place(problem, self.backend.alignment)

    def call(self, problem: Problem) -> Result:
        inputs = self.place(problem)
        with self.watching(inputs):
            return inputs.call(self.backend)

    @contextmanager
    def watching(self, inputs: Inputs) -> Iterator[None]:
        """Raise a `Violation` if the block changes an input."""
        before = {name: bits(x).clone() for name, x in inputs.tensors().items()}
        yield
        for name, x in inputs.tensors().items():
            if not bits(x).equal(before[name]):
                raise Violation("input changed", f"the call changed {name}")

    def judge(self, result: Result, subject: str = "", problem: Problem | None = None) -> None:
        """Hold a result to the bound of `problem`, or of the case itself."""
        out, lse = judge(problem or self.problem, expect(problem) if problem else self.expected, result, subject)
        self.used = max(self.used[0], out), max(self.used[1], lse)

    def same(self, first: Result, second: Result, symptom: str, when: str) -> None:
        for name, a, b in zip(("output", "LSE"), first, second, strict=True):
            if a is not None and b is not None and (differ := a != b).any():
                most = float((a.double() - b.double())[differ].abs().max())
                rows = " ".join(map(str, differ.flatten(1).any(1).nonzero()[:32, 0].tolist()))
                message = f"{int(differ.sum())} elements of the {name} differ, by up to {most:.3g}, {when}"
                raise Violation(symptom, message, rows=rows)
