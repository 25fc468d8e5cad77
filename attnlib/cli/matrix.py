"""`attnlib matrix`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from attnlib.cli.shared import AsJson, print_json
from attnlib.diagnostics.matrix import VERSION, Cell, Matrix, build
from attnlib.errors import InvalidInputError

_LEGEND = "S: supported (declared). V: verified by conformance on this card. -: not supported."
_INSTALL_LEGEND = "U: usable in this install. x: not usable. ?: not tried yet; attnlib doctor tries it."
_CARDS = ("H100", "B200", "A100", "L4", "T4", "MI300X")
_PAGE = f"""\
# The capability matrix

Generated from the backends' regions and the recorded conformance reports.
[Choosing a backend](choosing.md#the-matrix) says how to read it, and how to make it again.

{_LEGEND}"""


def matrix(
    gpu: Annotated[
        str | None, typer.Option(help=f"A card, such as {', '.join(_CARDS)}; or, with --markdown, all of those.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print backends against features, for this machine or a named card."""
    if markdown and as_json:
        raise InvalidInputError("choose one of --markdown and --json")
    if gpu and gpu.lower() == "all":
        if not markdown:
            raise InvalidInputError("--gpu all prints a page, so it needs --markdown")
        print(_PAGE, *(_markdown(build(card)) for card in _CARDS), sep="\n\n")
        return
    found = build(gpu)
    legend = [_LEGEND, _INSTALL_LEGEND] if any(column.install for column in found.backends) else [_LEGEND]
    if as_json:
        print_json(VERSION, indent=2, **asdict(found))
    elif markdown:
        print(_markdown(found, legend))
    else:
        header, *rows = _rows(found)
        table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
        for row in rows:
            table.add_row(*map(Text, row))
        print(f"{found.device}, in {found.dtype}")
        Console(width=None if Console().is_terminal else 140).print(table)
        print("\n".join(["", *legend, *_notes(found)]))
        if found.device == "CPU":
            print("This machine has no GPU. To see a card's matrix, name it: attnlib matrix --gpu H100")


def _markdown(found: Matrix, legend: Sequence[str] = ()) -> str:
    header, *rows = _rows(found)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    notes = [f"- {note}" for note in (*legend, *_notes(found))]
    return "\n".join([f"## {found.device}, in {found.dtype}", "", *lines, "", *notes]).rstrip()


def _rows(found: Matrix) -> list[list[str]]:
    columns = found.backends
    rows = [["", *(column.backend for column in columns)]]
    for name in columns[0].features:
        rows.append([name, *(_marks(column.features[name], column.install is not None) for column in columns)])
    rows.append(["graph buckets", *(column.graph_support or "-" for column in columns)])
    words = {None: "-", True: "ignored", False: "may leak"}
    return [*rows, ["NaN in unused slots", *(words[column.ignores_unused_nan] for column in columns)]]


def _marks(cell: Cell, here: bool) -> str:
    if not cell.supported:
        return "-"
    usable = {True: "U", False: "x", None: "?"}[cell.usable]
    return "S" + f" {usable}" * here + " V" * cell.verified + f" ({cell.only})" * bool(cell.only)


def _notes(found: Matrix) -> list[str]:
    notes = []
    for column in found.backends:
        facts = [column.install] if column.install else []
        if column.verified_with:
            files = sorted({name for cell in column.features.values() for name in cell.reports})
            facts.append(f"verified with {' and '.join(column.verified_with)}, in {', '.join(files)}")
        elif column.compiles:
            facts.append("compiles for this card, but has not been verified on it")
        if facts:
            notes.append(f"{column.backend}: {'; '.join(facts)}")
    return notes
