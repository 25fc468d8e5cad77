"""Making `import flash_attn` give the stand-in, for code that cannot be edited."""

import logging
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attnlib.compat import flash_attn as stand_in

_NAME = "flash_attn"
_IN_TRIAL = "_ATTNLIB_TRYING_FLASH_ATTN"
_TRIAL = "import torch; from flash_attn import flash_attn_varlen_func"  # FA4 installs a bare `flash_attn`
_TRIAL_SECONDS = 120

_log = logging.getLogger("attnlib")


def install_flash_attn() -> bool:
    """From here on, `import flash_attn` gives `attnlib.compat.flash_attn`, unless the real library imports.

    Returns whether the stand-in is in place. It lasts for this process, and nothing is written to disk.
    """
    if sys.modules.get(_NAME) is stand_in:
        return True
    if _IN_TRIAL in os.environ or hasattr(sys.modules.get(_NAME), "flash_attn_varlen_func"):
        return False  # a `sitecustomize` that calls this runs in the trial's process too
    blocked = sys.modules.pop(_NAME, False) is None
    if real := None if blocked else find_spec(_NAME):
        if not (fault := _fault()):
            return False
        _log.warning("attnlib stands in for flash_attn, which is installed but does not load: %s", fault)
    # Once xFormers has found a `flash_attn`, it reaches for that library's binary. Let it look first.
    with suppress(Exception):
        import_module("xformers.ops")
    own = [str(Path(stand_in.__file__).parent)]
    for name in [stand_in.__name__, *(each.name for each in pkgutil.walk_packages(own, f"{stand_in.__name__}."))]:
        sys.modules[_NAME + name.removeprefix(stand_in.__name__)] = import_module(name)
    # Other submodules that are on disk still import, such as FA4's `flash_attn.cute`.
    stand_in.__path__ = [*own, *((real and real.submodule_search_locations) or ())]
    sys.meta_path.insert(0, _Finder())
    _refresh_transformers()
    return True


def _fault() -> str | None:
    """Why the real library does not load. A child tries first, since a bad binary can end the process that loads it."""
    environment = os.environ | {_IN_TRIAL: "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-Pc", _TRIAL]
    try:
        child = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_SECONDS
        )
        if child.returncode:
            last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return last_line or f"importing it ends the process with status {child.returncode}"
        import_module(_NAME)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


class _Distribution(metadata.Distribution):
    """Code asks `importlib.metadata` for the version. By `INSTALLER`, attnlib knows this record for its own."""

    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {stand_in.__version__}\nSummary: attnlib's stand-in\n"
        return {"METADATA": fields, "top_level.txt": _NAME, "INSTALLER": "attnlib"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def find_spec(self, *arguments: object, **options: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        name = getattr(context, "name", None) or _NAME
        if name.lower().replace("-", "_") == _NAME and sys.modules.get(_NAME) is stand_in:
            yield _Distribution()


def _refresh_transformers() -> None:
    """transformers remembers what it found, and may have looked already."""
    module = sys.modules.get("transformers.utils.import_utils")
    for name, value in vars(module).items() if module else ():
        if name == "PACKAGE_DISTRIBUTION_MAPPING":
            value[_NAME] = [_NAME, *value.get(_NAME, ())]
        elif (_NAME in name or "distribution_mapping" in name) and hasattr(value, "cache_clear"):
            value.cache_clear()
