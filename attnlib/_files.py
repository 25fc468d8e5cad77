"""Writing files, and the user's cache folder, which holds profiles, conformance reports and the doctor's findings."""

import os
from contextlib import suppress
from pathlib import Path
from stat import S_IMODE
from uuid import uuid4

from platformdirs import user_cache_path

from attnlib.errors import InvalidInputError


def cache_folder() -> Path:
    return Path(os.environ.get("ATTNLIB_CACHE_DIR") or user_cache_path("attnlib")).expanduser()


def is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def check_writable(path: Path) -> None:
    """Refuse a report's path before a long run, whose results would otherwise be lost."""
    refusal = f"cannot write a report to {path}"
    try:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # the folder's check explains these
            path.stat()
    except OSError as error:  # a loop of links, or a name that is too long
        raise InvalidInputError(f"{refusal}: {error.strerror}") from None
    # Unlike Path's methods, those of os.path do not raise in a folder that may not be read.
    if os.path.isdir(path):
        raise InvalidInputError(f"{refusal}: it is a folder")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise InvalidInputError(f"{refusal}: it is read-only")
    if not is_stream(path):
        folder = next(each for each in path.resolve().parents if os.path.exists(each))
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InvalidInputError(f"{refusal}: {folder} is not a folder that you may write to")


def write_report(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InvalidInputError(f"cannot write a report to {path}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part. Links, mode and owner are kept. Raises `OSError`."""
    old = path.stat() if path.exists() else None
    if is_stream(path) or (old and old.st_nlink > 1):  # a new file would part from the other hard links
        path.write_text(text, encoding="utf-8")
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".attnlib-{uuid4().hex}")
    try:
        draft.touch(0o600 if old else 0o666)
        draft.write_text(text, encoding="utf-8")
        if old:
            with suppress(OSError):  # only root may give a file away
                os.chown(draft, -1, old.st_gid)
                os.chown(draft, old.st_uid, -1)
            draft.chmod(S_IMODE(old.st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
