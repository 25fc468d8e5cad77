"""The user's cache folder, which holds profiles, conformance reports and the doctor's findings."""

import os
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("ATTNLIB_CACHE_DIR") or user_cache_path("attnlib")).expanduser()


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part. Raises `OSError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
