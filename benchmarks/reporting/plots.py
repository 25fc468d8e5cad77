"""A report's plots, as SVG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, TypeAlias

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from attnlib.benchmarks.reporting.report import BenchReport
from attnlib.benchmarks.reporting.tables import figure, printable
from attnlib.benchmarks.workloads import Workload
from attnlib.selection.profiles import AUTO

_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attnlib",  # the same report gives the same bytes
    "text.parse_math": False,  # a name may hold a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e4e4",
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")  # safe for the colour-blind
_WIDTH = 8.5  # inches
_LEAST_POINTS = 3  # of a sweep's curve

Curves: TypeAlias = dict[str, dict[int, Workload]]
"""For each panel's title, the workload at each value of the swept size."""


class Plot(NamedTuple):
    name: str
    caption: str
    svg: str


def plots(report: BenchReport) -> Iterator[Plot]:
    if not report.timed():
        return
    caption = "Each backend's time over the fastest's. Further left is better."
    yield Plot("times", caption, _draw(report, _times))
    caption = "The roofline: what each run reached, under the two limits measured on this device."
    yield Plot("roofline", caption, _draw(report, _roofline))
    axis, curves = _sweeps(report)
    if curves:
        yield Plot("sweep", f"Time by {axis}.", _draw(report, partial(_sweep, axis, curves)))


class _Series(NamedTuple):
    label: str
    style: dict[str, Any]
    us: dict[Workload, float]


def _series(report: BenchReport) -> Iterator[_Series]:
    """A backend without times also uses up a style, so that each keeps its colour from card to card."""
    styles = zip(cycle(_COLOURS), cycle("osD^vP"))
    for key, label in report.labels().items():
        colour, marker = next(styles)
        style = {"color": colour, "marker": marker, "markersize": 5, "alpha": 0.85}
        if key[0] == AUTO:
            style = {"color": "black", "marker": "o", "markersize": 9, "fillstyle": "none", "markeredgewidth": 0.8}
        if times := {workload: row.us for workload, row in report.timed() if row.key == key}:
            yield _Series(printable(label), style, times)


def _draw(report: BenchReport, paint: Callable[[BenchReport, Figure, list[_Series]], None]) -> str:
    series, file = list(_series(report)), io.StringIO()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        canvas = Figure((_WIDTH, 4.6), layout="constrained")
        paint(report, canvas, series)
        marks = [Line2D([], [], linestyle="", **each.style) for each in series]
        canvas.legend(marks, [each.label for each in series], loc="outside upper center", ncols=7, frameon=False)
        canvas.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return file.getvalue()


def _times(report: BenchReport, canvas: Figure, series: list[_Series]) -> None:
    best = {workload: row.us for workload in report.results if (row := report.fastest(workload))}
    line = {workload: i for i, workload in enumerate(best)}
    canvas.set_figheight(1.1 + 0.21 * len(best))
    axes = canvas.subplots()
    for each in series:
        ratios = [us / best[workload] for workload, us in each.us.items()]
        axes.plot(ratios, [line[workload] for workload in each.us], linestyle="", **each.style)
    axes.set_xscale("log")
    axes.set_xlim(min(axes.get_xlim()[0], 0.93), max(axes.get_xlim()[1], 2.1))
    axes.set_yticks(range(len(best)), [_shortened(workload.name) for workload in best])
    axes.set(xlabel="time over the fastest backend's", ylim=(len(best) - 0.4, -0.6))
    _plain_ticks(axes.xaxis)


def _roofline(report: BenchReport, canvas: Figure, series: list[_Series]) -> None:
    axes = canvas.subplots()
    intensity = {workload: workload.operations / workload.bytes_moved for workload in report.results}
    ridge = report.peak_tflops * 1e3 / report.peak_gbs
    corners = [min(ridge, *intensity.values()) / 2, ridge, max(ridge, *intensity.values()) * 2]
    axes.loglog(corners, [min(x / ridge, 1) * report.peak_tflops for x in corners], color="#444444", linewidth=1.2)
    for each in series:
        rates = [workload.operations / us / 1e6 for workload, us in each.us.items()]
        axes.plot([intensity[workload] for workload in each.us], rates, linestyle="", **each.style)
    limits = f"{printable(report.gpu)}: {figure(report.peak_gbs)} GB/s and {figure(report.peak_tflops)} TFLOP/s"
    axes.set(xlabel="operations per byte that must move", ylabel="TFLOP/s", title=limits)
    _plain_ticks(axes.xaxis, axes.yaxis)


def _sweeps(report: BenchReport) -> tuple[str, Curves]:
    """The curves over length or, if there are none, those over batch size."""
    by_length: Curves = defaultdict(dict)
    by_size: Curves = defaultdict(dict)
    layers: dict[Workload, str] = {}
    for workload, _ in report.timed():
        (queries, keys, count), *others = workload.sequences
        if not others and queries in (1, keys):
            kind = "decode" if queries == 1 else "prefill"
            layer = layers.setdefault(workload.layer, _shortened(workload.name))
            by_length[f"{kind}, batch of {count}\nthe layer of {layer}"][keys] = workload
            by_size[f"{kind}, length {keys}\nthe layer of {layer}"][count] = workload
    for axis, curves in (("length", by_length), ("batch size", by_size)):
        if found := {title: points for title, points in curves.items() if len(points) >= _LEAST_POINTS}:
            return axis, found if len(layers) > 1 else {title.split("\n")[0]: each for title, each in found.items()}
    return "", {}


def _sweep(axis: str, curves: Curves, _: BenchReport, canvas: Figure, series: list[_Series]) -> None:
    columns = min(len(curves), 3)
    rows = -(-len(curves) // columns)
    canvas.set_figheight(0.5 + 2.7 * rows)
    for panel, (title, points) in enumerate(curves.items(), 1):
        axes: Axes = canvas.add_subplot(rows, columns, panel)
        for each in series:
            sizes = sorted(size for size, workload in points.items() if workload in each.us)
            axes.loglog(sizes, [each.us[points[size]] for size in sizes], linewidth=1, **each.style)
        axes.set_title(title, fontsize=9)
        axes.set(xlabel=axis, ylabel="µs")
        _plain_ticks(axes.xaxis, axes.yaxis)
        axes.set_xticks(sorted(points)[:: -(-len(points) // 6)])


def _plain_ticks(*axes: Any) -> None:
    for axis in axes:
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 1000 * low else (1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_locator(NullLocator())


def _shortened(name: str) -> str:
    return printable(name if len(name) <= 48 else f"{name[:16]}…{name[-31:]}")
