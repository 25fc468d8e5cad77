"""Backends against features: what is declared, what works in this install, and what conformance has checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from attnlib import registry
from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.conformance.records import Verification, verifications
from attnlib.diagnostics import doctor, marks
from attnlib.diagnostics.rows import MATRIX_ROWS, MatrixRow
from attnlib.hardware import Hardware, hardware_of, named_gpu, resolve_device, sm
from attnlib.libraries import Installed
from attnlib.runtime.support import builds_of
from attnlib.selection.selector import Request, Selector
from attnlib.spec import PHASES, Phase

VERSION = 1


@dataclass(frozen=True)
class Cell:
    supported: bool
    """Declared, in at least one phase."""
    only: Phase | None = None
    """The one phase that has it, where the other lacks it."""
    usable: bool | None = None
    """Whether this install has the kernel. `None` for a named card, and for what no trial launch has tried."""
    verified: bool = False
    reports: tuple[str, ...] = ()
    """The files that verify it."""


@dataclass(frozen=True)
class Column:
    backend: str
    install: str | None
    """The build in use, or why there is none. `None` for a named card."""
    verified_with: list[str]
    compiles: bool
    """Its kernels compile for this card, which says nothing of their results."""
    graph_support: str | None
    ignores_unused_nan: bool | None
    features: dict[str, Cell]


@dataclass(frozen=True)
class Matrix:
    device: str
    dtype: str
    """What each feature is combined with, unless it is a dtype itself."""
    backends: list[Column]


def build(gpu: str | None = None) -> Matrix:
    """For a named card, or else for this machine. It checks imports, and launches nothing."""
    hardware = hardware_of(resolve_device(None)) if gpu is None else named_gpu(gpu)
    Selector(Request(MATRIX_ROWS[0].spec(hardware), hardware, PHASES)).check_imports()
    records = verifications(failed=True)
    columns = [_column(backend, hardware, records) for backend in registry.loadable().values()]
    return Matrix(str(hardware), checks.show(hardware.usual_dtype), columns)


def _column(backend: Backend, hardware: Hardware, records: Sequence[Verification]) -> Column:
    found, install, loads = None, None, None
    if hardware.present:
        problems = builds_of(backend).problems(with_fix=False)
        found = None if problems else backend.installed
        problems = problems or list(filter(None, [backend.obstacle(hardware)]))
        install, loads = "; ".join(problems) or str(found or "built in"), not problems
    reports = marks.standing(backend, hardware, found, records)
    cells = {row.name: _cell(row, backend, hardware, found, loads, reports) for row in MATRIX_ROWS}
    runs = any(cell.supported for cell in cells.values())
    return Column(
        backend.name,
        install,
        list(reports) if any(cell.verified for cell in cells.values()) else [],
        hardware.arch in backend.compiled_for,
        _graph_support(backend, hardware) if runs else None,
        backend.ignores_unused_nan if runs else None,
        cells,
    )


def _cell(
    row: MatrixRow,
    backend: Backend,
    hardware: Hardware,
    found: Installed | None,
    loads: bool | None,
    reports: marks.Standing,
) -> Cell:
    # Another build may have a known fault that this one lacks.
    phases = row.supported(backend, None, hardware) or row.supported(backend, found, hardware)
    if not phases:
        return Cell(supported=False)
    usable = loads
    if loads and found:
        usable = bool(row.supported(backend, found, hardware))
        if usable and backend.third_party:
            known = builds_of(backend).findings(found).faults
            steps = [str(probe) for probe in doctor.trials(backend, found, hardware).get(row.name, ())]
            usable = False if any(map(known.get, steps)) else all(step in known for step in steps) or None
    files = marks.reports_for(row, phases, reports)
    return Cell(True, phases[0] if len(phases) < len(row.phases) else None, usable, bool(files), files)


def _graph_support(backend: Backend, hardware: Hardware) -> str:
    """xFormers' depends on the page size, through an operator that cards before sm80 lack."""
    levels = {size: backend.graph_support(MatrixRow("", {"page_size": size}).spec(hardware)) for size in (16, 64)}
    return levels[16] if levels[16] == levels[64] or hardware.arch in sm(0, 75) else f"{levels[64]}, pages of 64n"
