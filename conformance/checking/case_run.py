"""One case on one backend: the calls and assertions that properties are built from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from attnlib.conformance.case import Case
from attnlib.conformance.checking.compare import Violation, assert_within_bound
from attnlib.conformance.checking.oracle import Expected, expect
from attnlib.conformance.generation.layout import DeviceInputs, bits, place
from attnlib.conformance.generation.values import Problem, SequenceValues, generate
from attnlib.conformance.target import BackendUnderTest
from attnlib.kernel import Result


class Inapplicable(Exception):
    """The property does not apply to this case."""


def require(condition: bool) -> None:
    if not condition:
        raise Inapplicable


class CaseRun:
    def __init__(self, tested: BackendUnderTest, case: Case) -> None:
        self.tested, self.backend, self.case = tested, tested.backend, case
        self.used = (0.0, 0.0)
        """The largest shares of the output's and the LSE's bounds so far."""

    @cached_property
    def problem(self) -> Problem:
        return generate(self.case, self.tested.device)

    @cached_property
    def expected(self) -> Expected:
        return expect(self.problem)

    def variant(self, sequences: list[SequenceValues] | None = None, **changes: Any) -> Problem:
        """The same values, rearranged. Raises `Inapplicable` if that leaves the backend's regions."""
        problem = replace(self.problem, sequences=sequences or self.problem.sequences)
        case = replace(self.case, lengths=problem.lengths, **changes)
        require(self.tested.admits(case))
        return replace(problem, case=case)

    def place(self, problem: Problem) -> DeviceInputs:
        return place(problem, self.backend.alignment)

    def call(self, problem: Problem) -> Result:
        inputs = self.place(problem)
        with self.guard_inputs(inputs):
            return inputs.call(self.backend)

    @contextmanager
    def guard_inputs(self, inputs: DeviceInputs) -> Iterator[None]:
        """Raise a `Violation` if the block changes an input."""
        before = {name: bits(x).clone() for name, x in inputs.tensors().items()}
        yield
        for name, x in inputs.tensors().items():
            if not bits(x).equal(before[name]):
                raise Violation("input changed", f"the call changed {name}")

    def verify(self, result: Result, label: str = "", problem: Problem | None = None) -> Result:
        """Assert that a result is within the bound of `problem`, or of the case itself, and return it."""
        expected = expect(problem) if problem else self.expected
        out, lse = assert_within_bound(problem or self.problem, expected, result, label)
        self.used = max(self.used[0], out), max(self.used[1], lse)
        return result

    def assert_identical(self, first: Result, second: Result, symptom: str, when: str) -> None:
        for name, a, b in zip(("output", "LSE"), first, second, strict=True):
            if a is not None and b is not None and (differ := a != b).any():
                most = float((a.double() - b.double())[differ].abs().max())
                rows = " ".join(map(str, differ.flatten(1).any(1).nonzero()[:32, 0].tolist()))
                message = f"{int(differ.sum())} elements of the {name} differ, by up to {most:.3g}, {when}"
                raise Violation(symptom, message, rows=rows)
