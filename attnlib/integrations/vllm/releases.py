"""The releases of vLLM that the plug-in is tested on, and what differs between them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Literal

import vllm

import attnlib

TESTED = [f"0.{minor}" for minor in range(26, 36)]
VERSIONS = f"attnlib {attnlib.__version__} in vLLM {vllm.__version__}"
_RANGE = f"the plug-in is tested on vLLM {TESTED[0]} to {TESTED[-1]}"
log = logging.getLogger("vllm.attnlib")  # vLLM prints only what is logged under its own name


def warn_if_untested() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED:
        log.warning("%s: %s. Compare its output with that of vLLM's own attention.", VERSIONS, _RANGE)


@contextmanager
def naming_versions() -> Iterator[None]:
    """A failure keeps its type, on which vLLM may act, unless it is the kind that a changed interface causes."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise attnlib.UnsupportedError(f"{VERSIONS} failed ({_RANGE}): {error!r}") from error
    except Exception as error:
        error.add_note(f"This is {VERSIONS}.")
        raise


def cache_layout(cache_config: Any = None) -> Literal["NHD", "HND"]:
    """Whether tokens or heads come first in memory. Where vLLM puts layers and pages changes only strides."""
    if hasattr(cache_config, "get_resolved_kv_cache_layout"):
        order = cache_config.get_resolved_kv_cache_layout().name  # such as LBNHC
    else:  # before 0.29, a process has one layout
        order = import_module("vllm.v1.attention.backends.utils").get_kv_cache_layout()
    return "NHD" if order.index("N") < order.index("H") else "HND"
