"""Measured kernel times per GPU: the user's profile over the shipped one.

A profile is the part of a bench report that selection needs, so a recorded report serves as a shipped profile:

    {"version": 1, "gpu": ..., "workloads": [{"name": ..., <shape>, "rows": [{"backend": ..., "us": ...}]}]}
"""

import json
import math
import os
import re
import warnings
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch

from attnlib import registry
from attnlib._files import cache_folder, write_atomically
from attnlib.backend import Backend
from attnlib.base import checks
from attnlib.base.features import FEATURES, Features, features_on
from attnlib.base.version import __version__
from attnlib.errors import AttnlibError
from attnlib.hardware import Hardware, hardware_of
from attnlib.probing.tuning import PORTABLE, TUNED, Trial
from attnlib.runtime.support import builds_of

VERSION = 1
AUTO = "auto"
"""The name for whatever `select` chooses. In a report, its rows never rank anything."""
SHIPPED = Path(__file__).parents[1] / "benchmarks" / "recorded"
DAMAGE = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)
"""What reading and parsing a damaged file may raise."""

_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct"}
_PLAIN_NAMES = {"h100-80gb-hbm3": "h100"}  # the SXM card; the PCIe and NVL ones are slower, and keep their names
_DTYPES = tuple(checks.show(dtype) for dtype in checks.FLOAT_DTYPES + checks.FP8_DTYPES)
_ROW_FIELDS = ("backend", "build", "version", "kernel", "us", "host_us", "plan_us")
_NOT_SHAPE = (*_ROW_FIELDS, "source", "workload")
_OPTIONAL = {"kernel": None, "host_us": 0.0, "plan_us": 0.0, "causal": True, "span": 0, "shared": 0, "scale": None}
"""Fields that a file leaves out when they have these values."""

_saves = 0
_trials: list[Trial] = []
"""Those whose outcome decides which rows count."""


@dataclass(frozen=True, kw_only=True)
class Timing(Features):
    """One build of one backend on one workload. `soft_cap` is `True` where a profile did not keep its value."""

    backend: str
    build: str | None
    version: str | None
    kernel: str | None = None
    """`"tuned"` or `"portable"`, where the backend has both for this GPU. attnlib 0.1.0 did not say."""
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
    causal: bool = True
    span: int = 0
    shared: int = 0
    """How many leading keys all sequences have in the same pages."""
    us: float
    host_us: float = 0.0
    """What an eager `run` took on the host. It is 0 where the profile did not keep it, as is `plan_us`."""
    plan_us: float = 0.0
    source: str = field(default="", compare=False)
    """Where the row was read, in words for `explain`. It is not stored."""


class Profile(dict[str, tuple[Timing, ...]]):
    """A GPU's rows, by backend. Caches are keyed on this object's identity, which a `save` changes."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


def timings(hardware: Hardware) -> Profile:
    """The rows that count here: of a backend with two kinds of kernel, those that timed the kind that serves."""
    where = hardware.name, os.environ.get("ATTNLIB_CACHE_DIR")
    return _timings(*where, tuple((name, _serving(name, hardware)) for name in _tunable(*where)))


def revision() -> Hashable:
    """It changes with whatever in this process changes `timings`: a save, or a tuned kernel that falls back."""
    faulty = [trial for trial in _trials if trial.fault] if _trials else None
    return (_saves, *faulty) if faulty else _saves


def identify(backend: Backend) -> tuple[str | None, str | None]:
    """The `build` and `version` that a row measured here would have. Raises `BackendUnavailableError`."""
    installed = backend.installed
    if installed is None:
        return None, f"{torch.__version__.partition('+')[0]}+attnlib.{__version__}"
    if installed.library.module == "triton":  # only the compiler: the kernels are ours
        return installed.library.build, f"{installed.version}+attnlib.{__version__}"
    return installed.library.build, installed.version


def kernel_timed(backend: Backend, device: torch.device) -> str | None:
    """The `kernel` that a row measured here would have. Finding out may take a trial."""
    builds_of(backend).tuned(device)
    return builds_of(backend).kernel_name(hardware_of(device))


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
            write_atomically(path, json.dumps(_document(gpu, _updated(earlier, rows)), separators=(",", ":")))
    except OSError as error:
        raise AttnlibError(f"cannot save the profile {path}: {error}") from None
    forget()
    return path


def forget() -> None:
    """Read the files again on the next `timings`."""
    global _saves
    for each in (_timings, _tunable, _load):
        each.cache_clear()
    _saves += 1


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
            backend = backend_of(row)
            given = ["us", *(name for name in ("host_us", "plan_us") if row.get(name, 0) != 0)]
            times: dict[str, Any] = {name: _time(name, row[name]) for name in given}
            code = {key: row.get(key) for key in ("build", "version", "kernel")}
            code |= {key: checks.instance(key, value, str) for key, value in code.items() if value is not None}
            if backend != AUTO and not entry.get("held_out"):
                found.append(Timing(backend=backend, **code, **shape, **times, source=source))
    return found


def stored_fields(holder: Features) -> dict[str, Any]:
    """A row's or a workload's fields. Features that are off are left out, except those that version 1 always has."""
    own = {name: value for name, value in vars(holder).items() if name not in FEATURES}
    own = {name: value for name, value in own.items() if (name, value) not in _OPTIONAL.items()}
    return own | {name: getattr(holder, name) for name in ("soft_cap", "sliding_window", "sinks")} | features_on(holder)


def backend_of(row: dict[str, Any]) -> str:
    """Letter case does not matter in a backend's name."""
    return checks.instance("backend", row["backend"], str).strip().lower()


def describe(error: Exception) -> str:
    """What is wrong with a file, from the error of reading it."""
    if isinstance(error, json.JSONDecodeError | UnicodeError):
        return f"it is not JSON ({error})"
    return f"it lacks the field {error}" if isinstance(error, KeyError) else str(error)


def _time(name: str, us: Any) -> float:
    if type(us) not in (int, float) or not 0 < float(us) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, not {us!r}")
    return float(us)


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
    shape["causal"] = checks.flag("causal", entry.get("causal", True))
    for name in ("span", "shared"):
        shape[name] = checks.count(name, entry.get(name, 0), least=0)
    shape["sequences"] = tuple(tuple(checks.count("a length", n) for n in each) for each in entry["sequences"])
    if {len(each) for each in shape["sequences"]} != {3}:
        raise ValueError("sequences must be a list of [query_len, kv_len, count]")
    if shape["num_heads"] % shape["num_kv_heads"]:
        raise ValueError("num_heads must be a multiple of num_kv_heads")
    return shape


def _document(gpu: str, rows: Iterable[Timing]) -> dict[str, Any]:
    entries: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        stored = stored_fields(row)
        shape = {name: value for name, value in stored.items() if name not in _NOT_SHAPE}
        entry = entries.setdefault((row.workload, *shape.items()), {"name": row.workload, **shape, "rows": []})
        entry["rows"].append({name: stored[name] for name in _ROW_FIELDS if name in stored})
    return {"version": VERSION, "gpu": gpu, "workloads": list(entries.values())}


def _updated(earlier: list[Timing], rows: list[Timing]) -> list[Timing]:
    """A row replaces those of its build and workload, except of the backend's other kernel, which may serve again."""
    new = {(row.backend, row.build, row.workload): row for row in rows}

    def stays(old: Timing) -> bool:
        row = new.get((old.backend, old.build, old.workload))
        return row is None or not _counts(old, row.kernel)

    return [*filter(stays, earlier), *new.values()]


def _counts(row: Timing, serving: str | None) -> bool:
    """attnlib 0.1.0 named no kernel. It ran `triton`'s tuned one with Triton 3.6, and with no other."""
    timed = row.kernel
    if timed is None and row.backend == "triton" and row.version:
        timed = TUNED if row.version.startswith("3.6.") else PORTABLE
    return None in (timed, serving) or timed == serving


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


def _rows(gpu: str) -> list[Timing]:
    name, own = card(gpu), path_for(gpu)
    return _load(SHIPPED / f"{name}.json", f"the shipped {name.upper()} profile") + _load(own, str(own))


@cache
def _tunable(gpu: str, _cache_dir: str | None) -> list[str]:
    """The backends whose rows may be of another kernel than the one that serves."""
    return sorted({row.backend for row in _rows(gpu) if row.kernel or row.backend == "triton"})


def _serving(name: str, hardware: Hardware) -> str | None:
    with suppress(AttnlibError):  # a profile may name a plug-in that is broken, or gone
        if name in registry.backend_names():
            builds = builds_of(registry.declared(name))
            if (trial := builds.trial(hardware)) and trial not in _trials:
                _trials.append(trial)
            return builds.kernel_name(hardware)
    return None


@cache
def _timings(gpu: str, _cache_dir: str | None, kernels: tuple[tuple[str, str | None], ...]) -> Profile:
    serving = dict(kernels)
    counted = (row for row in _rows(gpu) if _counts(row, serving.get(row.backend)))
    rows = {(row.backend, row.build, row.workload): row for row in counted}.values()  # later rows replace earlier ones
    names = dict.fromkeys(row.backend for row in rows)
    return Profile({backend: tuple(row for row in rows if row.backend == backend) for backend in names})
