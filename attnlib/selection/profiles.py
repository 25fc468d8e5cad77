"""Measured kernel times per GPU: the user's profile over the shipped one.

A profile is the part of a bench report that selection needs, so a recorded report serves as a shipped profile:

    {"version": 1, "gpu": ..., "workloads": [{"name": ..., <shape>, "rows": [{"backend": ..., "us": ...}]}]}
"""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch

from attnlib._files import cache_folder, write_atomically
from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.base.features import FEATURES, Features, features_on
from attnlib.base.version import __version__
from attnlib.errors import AttnlibError
from attnlib.hardware import Hardware

VERSION = 1
AUTO = "auto"
"""The name for whatever `select` chooses. In a report, its rows never rank anything."""
SHIPPED = Path(__file__).parents[1] / "benchmarks" / "recorded"
DAMAGE = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)
"""What reading and parsing a damaged file may raise."""

_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct"}
_PLAIN_NAMES = {"h100-80gb-hbm3": "h100"}  # the SXM card; the PCIe and NVL ones are slower, and keep their names
_DTYPES = tuple(checks.show(dtype) for dtype in checks.FLOAT_DTYPES + checks.FP8_DTYPES)
_ROW_FIELDS = ("backend", "build", "version", "us")


@dataclass(frozen=True, kw_only=True)
class Timing(Features):
    """One build of one backend on one workload. `soft_cap` is `True` where a profile did not keep its value."""

    backend: str
    build: str | None
    version: str | None
    workload: str
    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: str
    kv_dtype: str
    page_size: int | None
    """`None` for packed keys."""
    sequences: tuple[tuple[int, int, int], ...]
    """Each is `(query_len, kv_len, count)`."""
    us: float
    source: str = field(default="", compare=False)
    """Where the row was read, in words for `explain`. It is not stored."""


class Profile(dict[str, tuple[Timing, ...]]):
    """A GPU's rows, by backend. `select` keys its cache on this object's identity, which a `save` changes."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


def timings(hardware: Hardware) -> Profile:
    return _timings(hardware.name, os.environ.get("ATTNLIB_CACHE_DIR"))


def identify(backend: Backend) -> tuple[str | None, str | None]:
    """The `build` and `version` that a row measured here would have. Raises `BackendUnavailableError`."""
    installed = backend.installed
    if installed is None:
        return None, f"{torch.__version__.partition('+')[0]}+attnlib.{__version__}"
    if installed.library.module == "triton":  # only the compiler: the kernels are ours
        return installed.library.build, f"{installed.version}+attnlib.{__version__}"
    return installed.library.build, installed.version


def card(gpu: str) -> str:
    """The name that a GPU's files go by: `h100` for both "H100" and "NVIDIA H100 80GB HBM3"."""
    name = "-".join(word for word in re.findall(r"[a-z0-9]+", gpu.lower()) if word not in _BRANDS)
    return _PLAIN_NAMES.get(name, name or "unknown")


def path_for(gpu: str) -> Path:
    """The user's profile for the GPU of this name."""
    return cache_folder() / "profiles" / f"{card(gpu)}.json"


def save(gpu: str, rows: Iterable[Timing]) -> Path:
    """Merge rows into the user's profile for the GPU of this name. A file that cannot be read is kept beside it."""
    from filelock import FileLock  # it takes longer to import than a profile takes to read

    path = path_for(gpu)
    rows = parse(_document(gpu, rows))  # one bad row would void the whole file
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            try:
                earlier = _read(path, "")
            except DAMAGE as error:
                earlier, kept = [], next(p for n in count(1) if not (p := path.with_suffix(f".{n}.bak")).exists())
                path.rename(kept)
                warnings.warn(f"attnlib moved the profile {path} to {kept}: {describe(error)}", stacklevel=2)
            write_atomically(path, json.dumps(_document(gpu, _merge([*earlier, *rows])), separators=(",", ":")))
    except OSError as error:
        raise AttnlibError(f"cannot save the profile {path}: {error}") from None
    forget()
    return path


def forget() -> None:
    """Read the files again on the next `timings`."""
    _timings.cache_clear()
    _load.cache_clear()


def parse(document: Any, source: str = "") -> list[Timing]:
    """The rows of a profile or report that may rank backends: timed, of a named backend, and not held out."""
    version = checks.count("version", checks.instance("the file", document, dict)["version"])
    if version > VERSION:
        raise ValueError(f"its format version is {version}, and this attnlib reads up to {VERSION}; upgrade attnlib")
    found = []
    for entry in checks.instance("workloads", document["workloads"], list):
        shape = _shape(checks.instance("each workload", entry, dict))
        for row in checks.instance("rows", entry["rows"], list):
            if checks.instance("each row", row, dict).get("status", "ok") != "ok":
                continue
            backend, us = backend_of(row), row["us"]
            if type(us) not in (int, float) or not 0 < float(us) < math.inf:
                raise ValueError(f"us must be a positive, finite number, not {us!r}")
            code: dict[str, Any] = {name: _optional_text(name, row.get(name)) for name in ("build", "version")}
            if backend != AUTO and not entry.get("held_out"):
                found.append(Timing(backend=backend, **code, **shape, us=float(us), source=source))
    return found


def stored_fields(holder: Features) -> dict[str, Any]:
    """A row's or a workload's fields. Features that are off are left out, except those that version 1 always has."""
    own = {name: value for name, value in vars(holder).items() if name not in FEATURES}
    return own | {name: getattr(holder, name) for name in ("soft_cap", "sliding_window", "sinks")} | features_on(holder)


def backend_of(row: dict[str, Any]) -> str:
    """Letter case does not matter in a backend's name."""
    return checks.instance("backend", row["backend"], str).strip().lower()


def describe(error: Exception) -> str:
    """What is wrong with a file, from the error of reading it."""
    if isinstance(error, json.JSONDecodeError | UnicodeError):
        return f"it is not JSON ({error})"
    return f"it lacks the field {error}" if isinstance(error, KeyError) else str(error)


def _optional_text(name: str, value: object) -> str | None:
    return None if value is None else checks.instance(name, value, str)


def _shape(entry: dict[str, Any]) -> dict[str, Any]:
    shape: dict[str, Any] = {"workload": checks.instance("name", entry["name"], str)}
    for name in ("num_heads", "num_kv_heads", "head_dim"):
        shape[name] = checks.count(name, entry[name])
    shape["page_size"] = None if entry["page_size"] is None else checks.count("page_size", entry["page_size"])
    for name in ("dtype", "kv_dtype"):
        shape[name] = checks.one_of(name, entry[name], _DTYPES)
    for name, feature in FEATURES.items():
        value = entry.get(name, feature.default)  # a feature that is left out is off
        as_switch = name == "soft_cap" and isinstance(value, bool)
        shape[name] = (value or None) if as_switch else feature.checked(name, value)
    shape["sequences"] = tuple(tuple(checks.count("a length", n) for n in each) for each in entry["sequences"])
    if {len(each) for each in shape["sequences"]} != {3}:
        raise ValueError("sequences must be a list of [query_len, kv_len, count]")
    if shape["num_heads"] % shape["num_kv_heads"]:
        raise ValueError("num_heads must be a multiple of num_kv_heads")
    return shape


def _document(gpu: str, rows: Iterable[Timing]) -> dict[str, Any]:
    entries: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        shape = {
            name: value
            for name, value in stored_fields(row).items()
            if name not in (*_ROW_FIELDS, "source", "workload")
        }
        entry = entries.setdefault((row.workload, *shape.items()), {"name": row.workload, **shape, "rows": []})
        entry["rows"].append({name: getattr(row, name) for name in _ROW_FIELDS})
    return {"version": VERSION, "gpu": gpu, "workloads": list(entries.values())}


def _merge(rows: Iterable[Timing]) -> list[Timing]:
    """A later row replaces an earlier one of the same build and workload, and no other."""
    return list({(row.backend, row.build, row.workload): row for row in rows}.values())


def _read(path: Path, source: str) -> list[Timing]:
    try:
        return parse(json.loads(path.read_bytes()), source)
    except (FileNotFoundError, NotADirectoryError):
        return []


@cache
def _load(path: Path, source: str) -> list[Timing]:
    try:
        return _read(path, source)
    except DAMAGE as error:
        warnings.warn(f"attnlib ignores the profile {path}: {describe(error)}", stacklevel=2)
        return []


@cache
def _timings(gpu: str, _cache_dir: str | None) -> Profile:
    name, own = card(gpu), path_for(gpu)
    rows = _merge(_load(SHIPPED / f"{name}.json", f"the shipped {name.upper()} profile") + _load(own, str(own)))
    names = dict.fromkeys(row.backend for row in rows)
    return Profile({backend: tuple(row for row in rows if row.backend == backend) for backend in names})
