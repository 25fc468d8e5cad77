"""The format of a report's file, which its suffix names."""

from collections.abc import Callable
from pathlib import Path

from attnlib import InvalidInputError
from attnlib.benchmarks.reporting import tables
from attnlib.benchmarks.reporting.report import BenchReport

_Renderer = Callable[[BenchReport], str]


def _markdown(report: BenchReport) -> str:
    return tables.markdown(
        tables.heading(report), tables.overview(report), *tables.notes(report), *tables.findings(report)
    )


def renderer(path: Path) -> _Renderer:
    """Raises `InvalidInputError` for an unknown suffix."""
    suffix = path.suffix.lower()
    if suffix in (".html", ".htm"):
        from attnlib.benchmarks.reporting.page import to_html  # it needs matplotlib

        return to_html
    renderers: dict[str, _Renderer] = {".json": BenchReport.to_json, ".csv": tables.to_csv, ".md": _markdown}
    if suffix not in renderers:
        raise InvalidInputError(f"cannot tell the format of {path}; end its name with .json, .csv, .html or .md")
    return renderers[suffix]
