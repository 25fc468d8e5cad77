"""A report as one HTML page, with no script and nothing to fetch."""

from base64 import b64encode
from html import escape

from attnlib.benchmarks.reporting import tables
from attnlib.benchmarks.reporting.plots import Plot, plots
from attnlib.benchmarks.reporting.report import BenchReport
from attnlib.benchmarks.reporting.tables import Strong, Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 64rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; font-size: 1.2rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
th { border-color: #1c1c1c }
.words { text-align: left }
tbody tr:hover { background: #f2f6fa }
figure { margin: 1.5rem 0 }
img { width: 56rem; max-width: 100% }
figcaption { color: #555 }
summary { cursor: pointer; margin: .6rem 0; font-weight: 600 }
"""
_METHOD = (
    "Each output was checked against float32 before it was timed. A time is a median, and its spread is the "
    "interquartile range. On a GPU, it is of CUDA graph replays with a cold L2. Planning and the host's part of an "
    "eager run are timed apart. The fastest backend is in bold, and a dash is one that declined."
)


def to_html(report: BenchReport) -> str:
    title = f"attnlib bench: {_text(report.gpu)}"
    findings = "".join(f"<li>{_text(each)}</li>" for each in tables.findings(report))
    shapes = Table(["workload", "sequences x (queries of keys); layer"], [[x.name, str(x)] for x in report.results], 2)
    figures = [*map(_figure, plots(report))]
    parts = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
        f"<p>{_text(tables.heading(report))}</p>",
        _table(tables.winners(report)),
        *figures[:1],
        f"<h2>Times</h2>\n<p>{_text(_METHOD)}</p>",
        _table(tables.overview(report)),
        *(f"<p>{_text(each)}</p>" for each in tables.notes(report)),
        *figures[1:],
        "<h2>Host time</h2>",
        _table(tables.host_times(report)),
        f"<h2>Not timed</h2>\n<ul>{findings}</ul>" if findings else "",
        "<h2>Details</h2>",
        f"<details><summary>Every row</summary>{_table(tables.details(report))}</details>",
        f"<details><summary>The workloads</summary>{_table(shapes)}</details>",
        "</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _text(words: str) -> str:
    plain = escape(tables.printable(words))
    return f"<strong>{plain}</strong>" if isinstance(words, Strong) else plain


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        starts = [f'<{tag} class="words">' if i < table.words else f"<{tag}>" for i in range(len(cells))]
        return "<tr>" + "".join(f"{x}{_text(cell)}</{tag}>" for x, cell in zip(starts, cells, strict=True)) + "</tr>\n"

    head, body = line("th", table.header), "".join(line("td", row) for row in table.rows)
    return f'<div class="scroll"><table>\n<thead>{head}</thead>\n<tbody>{body}</tbody></table></div>'


def _figure(plot: Plot) -> str:
    """As images, since the identifiers inside several inline SVGs would clash."""
    source, caption = f"data:image/svg+xml;base64,{b64encode(plot.svg.encode()).decode()}", _text(plot.caption)
    return f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'
