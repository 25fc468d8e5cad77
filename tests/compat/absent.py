"""A process without FlashAttention, whatever this machine has, in which the stand-in does not outlast a test."""

import sys
from contextlib import contextmanager

from attnlib.compat import flash_attn, install


def _take_out():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "flash_attn"}


@contextmanager
def without_flash_attn():
    real, finders, path = _take_out(), sys.meta_path[:], flash_attn.__path__
    sys.modules["flash_attn"] = None
    try:
        yield
    finally:
        _take_out()
        sys.modules.update(real)
        sys.meta_path[:], flash_attn.__path__ = finders, path
        install._refresh_transformers()
