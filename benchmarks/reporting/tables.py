"""A report as tables and notes, and those for a terminal, as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterator
from statistics import geometric_mean, median
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from attnlib.benchmarks.reporting.report import DECLINED, BenchReport, BenchRow
from attnlib.selection import profiles
from attnlib.selection.profiles import AUTO


class Strong(str):
    """A cell that is set in bold."""


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    words: int = 1
    """How many of the first columns hold words, not figures."""


def figure(value: float) -> str:
    """Two digits below ten, and three or more above."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2g}"


def printable(text: str) -> str:
    """A library's output may hold terminal escapes."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def heading(report: BenchReport) -> str:
    limits = f"{figure(report.peak_tflops)} TFLOP/s and {figure(report.peak_gbs)} GB/s"
    return f"{report.gpu}, {report.date}; {report.software}. Measured limits: {limits}."


def winners(report: BenchReport) -> Table:
    """One line per backend, the most often fastest first."""
    lines = []
    for key, label in report.labels().items():
        pairs = [(row, best) for x, row in report.timed() if row.key == key and (best := report.fastest(x))]
        if ratios := [row.us / best.us for row, best in pairs]:
            wins, mean = sum(row is best for row, best in pairs), geometric_mean(ratios)
            lines.append((-wins, mean, [label, str(wins), str(len(ratios)), f"{mean:.2f}", f"{max(ratios):.2f}"]))
    header = ["backend", "fastest on", "ran", "time over the fastest's, geometric mean", "at worst"]
    return Table(header, [cells for *_, cells in sorted(lines)])


def overview(report: BenchReport) -> Table:
    """One line per workload: each backend's time, and the rates of the fastest."""
    timed = {row.key for _, row in report.timed()}
    labels = {key: label for key, label in report.labels().items() if key in timed}
    lines = []
    for workload, rows in report.results.items():
        best, by_key = report.fastest(workload), {row.key: row for row in rows}
        times = [_time(by_key[key], best) if key in by_key else "" for key in labels]
        lines.append([workload.name, *times, *(_rates(*report.rates(workload, best)) if best else [""] * 3)])
    return Table(["workload (µs)", *labels.values(), "best TFLOP/s", "GB/s", "of limit"], lines)


def details(report: BenchReport) -> Table:
    """One line per row that its backend did not decline, the fastest first."""
    labels, lines = report.labels(), []
    for workload, rows in report.results.items():
        name, best = workload.name, report.fastest(workload)
        for row in sorted((row for row in rows if row.status not in DECLINED), key=lambda row: (not row.us, row.us)):
            label, rest = labels[row.key], [""] * 6
            if row.status == "ok":
                rates = _rates(*report.rates(workload, row))
                rest = [figure(row.spread_us), *rates, figure(row.plan_us), figure(row.host_us)]
                label += f" ({row.detail})" if row.detail else ""
            lines.append([name, label, _time(row, best), *rest])
            name = ""
    return Table(["workload", "backend", "µs", "spread", "TFLOP/s", "GB/s", "of limit", "plan µs", "host µs"], lines, 2)


def host_times(report: BenchReport) -> Table:
    """Each backend's median over the workloads that it ran."""
    lines = []
    for key, label in report.labels().items():
        if rows := [row for _, row in report.timed() if row.key == key]:
            times = median(row.plan_us for row in rows), median(row.host_us for row in rows)
            lines.append([label, str(len(rows)), *map(figure, times)])
    return Table(["backend", "workloads", "plan, median µs", "eager run on the host, median µs"], lines)


def notes(report: BenchReport) -> Iterator[str]:
    """The notes under a table: versions, the timing method, and how well `auto` chose."""
    labels, timed = report.labels(), report.timed()
    versions = dict.fromkeys(
        f"{row.backend} {row.version}" + (f" ({row.build})" if row.build not in (None, "upstream") else "")
        for _, row in sorted(timed, key=lambda each: labels[each[1].key])
        if row.version
    )
    if versions:
        yield f"Versions: {', '.join(versions)}."
    if any(row.eager for _, row in timed):
        yield "* Timed by plain calls, not by graph replays."
    for held_out, kind in ((False, "workload"), (True, "held-out workload")):
        if regret := report.regret(held_out):
            kind += "s" * (regret.workloads > 1)
            yield (
                f"{AUTO} over the fastest backend, on {regret.workloads} {kind}: {regret.mean:.3f} in the geometric "
                f"mean, and at worst {regret.worst:.3f} ({regret.worst_at}). A repeated select takes "
                f"{figure(regret.select_us)} µs."
            )


def findings(report: BenchReport, declined: bool = True) -> Iterator[str]:
    """Why each row without a time has none, faults first. Rows with one cause share a line."""
    labels, causes = report.labels(), dict[tuple[bool, str, str, str], list[str]]()
    for workload, row in report.rows():
        if row.status != "ok" and (declined or row.status not in DECLINED):
            cause = row.status in DECLINED, labels[row.key], row.status, row.detail
            causes.setdefault(cause, []).append(workload.name)
    for (_, label, status, detail), names in sorted(causes.items()):
        where = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
        yield f"{label}, {status} ({where}): {detail}"


def show(*parts: Table | str) -> None:
    """Print, wider than the terminal if need be: a figure is never cut short."""
    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        if isinstance(part, str):
            console.print(Text(printable(part)), soft_wrap=True)
            continue
        table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for i, title in enumerate(part.header):
            table.add_column(Text(printable(title)), justify="left" if i < part.words else "right")
        for row in part.rows:
            table.add_row(*(Text(printable(cell), "bold" if isinstance(cell, Strong) else "") for cell in row))
        width = console.measure(table, options=console.options.update_width(10_000)).maximum
        Console(width=width).print(table)


def markdown(*parts: Table | str) -> str:
    def text(words: str) -> str:
        plain = re.sub(r"([\\`*_|<>\[\]&#~])", r"\\\1", printable(words))
        return f"**{plain}**" if isinstance(words, Strong) else plain

    def grid(table: Table) -> str:
        rule = ["---" if i < table.words else "--:" for i in range(len(table.header))]
        return "\n".join(f"| {' | '.join(map(text, row))} |" for row in (table.header, rule, *table.rows))

    return "\n\n".join(text(part) if isinstance(part, str) else grid(part) for part in parts) + "\n"


def to_markdown(report: BenchReport) -> str:
    return markdown(heading(report), overview(report), *notes(report), *findings(report))


def to_csv(report: BenchReport) -> str:
    """Every row, with its workload's shape. A row without a time has empty figures."""
    stored = (name for workload in report.results for name in profiles.stored_fields(workload))
    columns = [*dict.fromkeys(name for name in stored if name not in ("name", "held_out")), "held_out"]
    records = []
    for workload, row in report.rows():
        sequences = " ".join(f"{count}x{queries}/{keys}" for queries, keys, count in workload.sequences)
        shape = {name: getattr(workload, name) for name in columns} | {"sequences": sequences}
        record = {"gpu": report.gpu, "workload": workload.name}
        if row.status == "ok":
            rates = {name: float(f"{rate:.4g}") for name, rate in report.rates(workload, row)._asdict().items()}
            records.append(record | vars(row) | rates | shape)
        else:
            words = {name: value if isinstance(value, str) else None for name, value in vars(row).items()}
            records.append(record | words | dict.fromkeys(("tflops", "gbs", "share")) | shape)
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows([*records[:1], *([_inert(value) for value in record.values()] for record in records)])
    return file.getvalue()


def _time(row: BenchRow, best: BenchRow | None) -> str:
    if row.status != "ok":
        return "-" if row.status in DECLINED else row.status
    return (Strong if row is best else str)(figure(row.us) + "*" * row.eager)


def _rates(tflops: float, gbs: float, share: float) -> list[str]:
    return [figure(tflops), figure(gbs), f"{share:.0%}"]


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
