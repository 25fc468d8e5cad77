"""One interface over attention kernels: the fastest backend that is right, or exactly why there is none."""

from importlib import import_module
from types import ModuleType

from attnlib.attention import Attention
from attnlib.backend import Backend
from attnlib.base.checks import DTYPE_NAMES
from attnlib.base.mask import Mask
from attnlib.base.version import __version__ as __version__
from attnlib.batch import Batch
from attnlib.cache import KVCache
from attnlib.capabilities import Exclusion, Region
from attnlib.errors import AttnlibError, BackendUnavailableError, InvalidInputError, NoBackendError, UnsupportedError
from attnlib.registry import backend_names, get_backend
from attnlib.runtime.merging import merge
from attnlib.selection.api import explain, select
from attnlib.selection.explanation import Explanation
from attnlib.spec import Spec
from attnlib.wrapping import wrap

__all__ = [
    "DTYPE_NAMES",
    "Attention",
    "AttnlibError",
    "Backend",
    "BackendUnavailableError",
    "Batch",
    "Exclusion",
    "Explanation",
    "InvalidInputError",
    "KVCache",
    "Mask",
    "NoBackendError",
    "Region",
    "Spec",
    "UnsupportedError",
    "backend_names",
    "explain",
    "get_backend",
    "merge",
    "select",
    "wrap",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "conformance"):
        return import_module(f"attnlib.{name}")
    raise AttributeError(f"module 'attnlib' has no attribute {name!r}")
