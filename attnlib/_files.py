"""Writing files, and the user's cache folder, which holds profiles, conformance reports and the doctor's findings."""

import os
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

from attnlib.errors import InvalidInputError


def cache_folder() -> Path:
    return Path(os.environ.get("ATTNLIB_CACHE_DIR") or user_cache_path("attnlib")).expanduser()


def check_writable(path: Path) -> None:
    """Refuse a report's path before a long run, whose results would otherwise be lost."""
    # Unlike Path's methods, those of os.path do not raise in a folder that may not be read.
    exists, refusal = os.path.exists(path), f"cannot write a report to {path}"
    if os.path.isdir(path):
        raise InvalidInputError(f"{refusal}: it is a folder")
    if exists and not os.access(path, os.W_OK):
        raise InvalidInputError(f"{refusal}: it is read-only")
    if os.path.isfile(path) or not exists:  # a device or a pipe needs no draft beside it
        folder = next(each for each in path.absolute().parents if os.path.exists(each))
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InvalidInputError(f"{refusal}: {folder} is not a folder that you may write to")


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part. Raises `OSError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
