"""Writing a report to files, in the format that each one's suffix names."""

from collections.abc import Callable
from pathlib import Path

from attnlib import AttnlibError, InvalidInputError
from attnlib._files import check_writable, write_report
from attnlib.benchmarks.reporting import tables
from attnlib.benchmarks.reporting.report import BenchReport


def check(path: Path) -> None:
    """Raise now whatever `write` would raise after a long run."""
    _renderer(path)
    check_writable(path)


def write(report: BenchReport, path: Path) -> None:
    write_report(path, _renderer(path)(report))


def _markdown(report: BenchReport) -> str:
    return tables.markdown(
        tables.heading(report), tables.overview(report), *tables.notes(report), *tables.findings(report)
    )


def _renderer(path: Path) -> Callable[[BenchReport], str]:
    suffix = path.suffix.lower()
    if suffix in (".html", ".htm"):
        try:
            from attnlib.benchmarks.reporting.page import to_html
        except ImportError as error:
            raise AttnlibError(
                f"HTML needs the benchmarks extra (pip install 'attnlib[benchmarks]'): {error}"
            ) from None
        return to_html
    renderers: dict[str, Callable[[BenchReport], str]] = {
        ".json": BenchReport.to_json,
        ".csv": tables.to_csv,
        ".md": _markdown,
    }
    if suffix not in renderers:
        raise InvalidInputError(f"cannot tell the format of {path}; end its name with .json, .csv, .html or .md")
    return renderers[suffix]
