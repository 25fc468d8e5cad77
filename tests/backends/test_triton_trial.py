"""The Hopper kernel's trial, with the installed Triton passing for a release that is not tested."""

import pytest
import torch

import attnlib
from attnlib.backends.triton import BACKEND
from attnlib.hardware import hardware_of, resolve_device
from attnlib.libraries import Library
from attnlib.probing.builds import Builds

pytestmark = pytest.mark.gpu

RENAMES_THE_BARRIER = """
from triton.experimental.gluon import language
for name in ("barrier", "thread_barrier"):
    vars(language).pop(name, None)
"""


@pytest.fixture(autouse=True)
def hardware(monkeypatch, tmp_path):
    found = hardware_of(resolve_device(None))
    if found.arch != "sm90":
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("ATTNLIB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Library, "version", lambda _: "3.99.0")
    monkeypatch.setattr(BACKEND, "_builds", Builds(BACKEND))
    return found


def test_the_tuned_kernel_passes(hardware, caplog, tmp_path):
    assert BACKEND._builds.tuned(resolve_device(None)), caplog.text
    [findings] = tmp_path.glob("findings/triton-tuned-*.json")
    assert findings.read_text().count('"fault": null') == 1 + len(BACKEND._tuned_kernels.trials)
    assert not caplog.messages


def test_the_portable_kernel_serves_when_gluon_changes(hardware, caplog, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(RENAMES_THE_BARRIER)
    monkeypatch.syspath_prepend(tmp_path / "site")  # only the child process reads it
    monkeypatch.setattr("attnlib.backends.triton.hopper.attend", None)
    q, k, v = torch.randn(3, 300, 4, 64, dtype=torch.bfloat16, device="cuda")
    got = attnlib.select(head_dim=64, backend="triton").prefill(q, k, v, [300])
    want = attnlib.get_backend("reference").prefill(q, k, v, [300])
    assert (got - want).float().norm() < 0.01 * want.float().norm()
    [warning] = caplog.messages
    assert "failed their trial with triton 3.99.0" in warning
    assert "barrier" in warning
    assert Builds(BACKEND).kernel_name(hardware) == "portable"
