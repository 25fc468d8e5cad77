import gc
import os
import signal
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

from attnlib.runtime import kept_plans
from tests.forking import forked_children

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.pop("ATTNLIB_BACKEND", None)
# A shell starts a background job with SIGINT ignored, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    """Tests neither read nor change the user's profiles and findings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNLIB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_kept_plans():
    """A test that patches a backend must not be served a kernel that an earlier test built."""
    kept_plans.forget()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The mark covers the fixtures that the test starts, too."""
    with forked_children() if item.get_closest_marker("forks") else nullcontext():
        return (yield)


def pytest_configure():
    gc.set_threshold(50_000, 20, 20)  # a full collection walks all of torch and transformers
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        from tests import interpreter

        interpreter.speed_up()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
