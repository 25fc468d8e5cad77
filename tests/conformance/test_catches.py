"""Wrong kernels fail and right ones pass, on one seed and a fixed number of cases."""

import re

import pytest
import torch

import attnlib
from attnlib.conformance import Case, check, reproduce
from tests.conformance import mask_faults, variant_faults
from tests.conformance.catalogue import RIGHT, WRONG
from tests.conformance.kernels import Everything

# An error inside a wrong kernel would count as catching it, so only this one may raise.
RAISES = {"SmallPagesRaise"}
# bfloat16 has the widest bound. Faults of precision are tried in float32 too, and `record.py` tries all in both.
IMPRECISE = [name for name in WRONG if re.search("16|Fp8$|Flushed|Percent|NotRepeatable|Neighbours", name)]
TRIALS = [(name, torch.bfloat16) for name in WRONG] + [(name, torch.float32) for name in IMPRECISE]


@pytest.mark.parametrize(("name", "dtype"), TRIALS, ids=str)
def test_a_wrong_kernel_is_caught_and_named(name, dtype):
    short = WRONG[name].__module__ in (mask_faults.__name__, variant_faults.__name__)  # long sequences add only time
    report = check(WRONG[name].backend(dtype), cases=160, seed=0, max_failures=1, max_len=300 if short else None)
    assert not report.passed
    (failure,) = report.failures
    assert ("raised_at" in failure.evidence) == (name in RAISES), failure
    assert failure.diagnosis == getattr(WRONG[name], "named", None)
    if failure.case.check == "bound":
        reproduce(Everything.backend(dtype), failure.case)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    report = check(RIGHT[name].backend(), cases=60, seed=0)
    assert report.passed, str(report)
    assert 0 < max(report.runs[0].bound_used.values()) <= 1


@pytest.mark.parametrize(("name", "cases"), [("torch", 180), ("reference", 40), ("auto", 20)])
def test_our_cpu_backends_pass(name, cases):
    report = check(name, cases=cases, seed=0, device="cpu")
    assert report.passed, str(report)
    assert report.runs[0].total("passed") + report.runs[0].total("refused") == cases


def test_interpreted_triton_passes():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, Triton does not interpret")
    report = check("triton", cases=8, seed=0, max_len=70, only={"head_dim": [16, 40], "group_size": [1, 3]})
    assert report.passed, str(report)
    assert report.runs[0].checked["phase"] == {"prefill", "decode"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fa2", "fa3", "fa4", "flashinfer", "xformers", "triton"])
def test_gpu_backends_pass(name):
    try:
        attnlib.get_backend(name)
    except attnlib.BackendUnavailableError as error:
        if name == "triton":
            raise
        pytest.skip(str(error))
    report = check(name, cases=150, seed=0, shapes=2)
    if not report.runs[0].counts:
        (pytest.fail if name == "triton" else pytest.skip)("; ".join(report.runs[0].not_run))
    assert report.passed, str(report)


@pytest.mark.parametrize("name", ["reference", "torch"])
@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 16, "lengths": ((1, 14),), "causal": False, "scores": "graded", "seed": 15689612},
        {"head_dim": 8, "lengths": ((1, 2),), "scores": "huge", "level": 20000, "seed": 15564384},
        {"head_dim": 16, "lengths": ((1, 19),), "scores": "graded", "values": "mixed", "seed": 12133473},
    ],
)
def test_a_float64_merge_passes_where_one_half_weighs_almost_nothing(name, fields):
    reproduce(name, Case(phase="prefill", dtype="float64", return_lse=True, check="merge", **fields), device="cpu")
