"""Writing a report to files, in the format that each one's suffix names."""

import os
from collections.abc import Callable
from pathlib import Path

from attnlib import AttnlibError, InvalidInputError
from attnlib.benchmarks import tables
from attnlib.benchmarks.report import Report
from attnlib.storage import write_atomically


def check(path: Path) -> None:
    """Raise now whatever `write` would raise after a long run."""
    _renderer(path)
    folder = next(each for each in path.absolute().parents if os.path.exists(each))
    if os.path.isdir(path):
        raise InvalidInputError(f"cannot write {path}: it is a folder")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InvalidInputError(f"cannot write {path}: {folder} is not a folder that you may write to")


def write(report: Report, path: Path) -> None:
    try:
        write_atomically(path, _renderer(path)(report))
    except OSError as error:
        raise AttnlibError(f"cannot write {path}: {error}") from None


def _markdown(report: Report) -> str:
    return tables.markdown(
        tables.heading(report), tables.overview(report), *tables.notes(report), *tables.findings(report)
    )


def _renderer(path: Path) -> Callable[[Report], str]:
    suffix = path.suffix.lower()
    if suffix in (".html", ".htm"):
        try:
            from attnlib.benchmarks.page import to_html
        except ImportError as error:
            raise AttnlibError(
                f"HTML needs the benchmarks extra (pip install 'attnlib[benchmarks]'): {error}"
            ) from None
        return to_html
    renderers: dict[str, Callable[[Report], str]] = {".json": Report.to_json, ".csv": tables.to_csv, ".md": _markdown}
    if suffix not in renderers:
        raise InvalidInputError(f"cannot tell the format of {path}; end its name with .json, .csv, .html or .md")
    return renderers[suffix]
