"""A forced backend that declares little."""

import os
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch

import attnlib


@contextmanager
def lengths_alone():
    """Force a backend that, like FlashAttention, declares no key ranges, no bias and no V of its own width."""
    backend = _plain_backend()
    with (
        patch.dict(os.environ, ATTNLIB_BACKEND=backend.name),
        patch.object(attnlib, "select", partial(_select, backend)),
    ):
        yield


@cache
def _plain_backend():
    declared = {
        "device": "cpu",
        "dtype": (torch.float32, torch.float64),
        "causal": (True, False),
        "sliding_window": True,
    }
    return attnlib.wrap("lengths", prefill=attnlib.get_backend("torch").prefill, **declared)


def _select(backend, spec, phase):
    try:
        backend.require(spec, phase)
    except attnlib.UnsupportedError as error:
        raise attnlib.NoBackendError(str(error)) from None
    return backend
