from dataclasses import FrozenInstanceError, replace
from math import inf, nan

import numpy as np
import pytest
import torch

from attnlib import AttnlibError, InvalidInputError, Spec


def test_defaults():
    spec = Spec(8, 64, device="cpu")
    assert (spec.num_kv_heads, spec.dtype, spec.kv_dtype) == (8, torch.float32, torch.float32)
    assert (spec.page_size, spec.layout, spec.causal, spec.scale) == (16, "NHD", True, 0.125)
    assert (spec.soft_cap, spec.sliding_window) == (None, None)
    assert not any([spec.alibi, spec.sinks, spec.batch_invariant, spec.allow_fp8_query, spec.device_lengths])


def test_the_default_device_is_the_gpu_if_there_is_one():
    spec, gpu = Spec(num_heads=8, head_dim=64), torch.cuda.is_available()
    assert spec.device == torch.empty(0, device="cuda" if gpu else "cpu").device
    assert spec.dtype.itemsize == (2 if gpu else 4)


def test_specs_that_mean_the_same_are_one_key():
    plain = Spec(8, 64, device="cpu", soft_cap=30.0)
    spelled = Spec(
        np.int64(8), 64, num_kv_heads=8, kv_dtype=torch.float32, device="cpu:0", scale=0.125, soft_cap=np.float32(30)
    )
    assert len({plain, spelled, replace(plain), replace(plain, soft_cap=30)}) == 1
    assert plain != replace(plain, sliding_window=4096)


def test_a_spec_cannot_change():
    with pytest.raises(FrozenInstanceError):
        Spec(8, 64).causal = False


BAD = {
    "num_heads": [0, -8, True, 8.0, "8", None, 2**31],
    "head_dim": [0, 64.5, [64], torch.tensor([64, 64])],
    "num_kv_heads": [0, 3, 16, True],
    "dtype": [torch.int8, torch.float8_e4m3fn, "float16", np.float16, np.zeros(2)],
    "kv_dtype": [torch.bfloat16, torch.uint8, torch.float8_e4m3fnuz, "fp8"],
    "device": ["gpu", "", 1.5],
    "page_size": [0, -16, 16.0, True],
    "layout": ["nhd", "BSHD", None, np.array(["NHD", "HND"])],
    "causal": [None, 1, "False"],
    "scale": [0, -1.0, nan, inf, True, "0.1", 1e-60, 10**400],
    "soft_cap": [True, False, 0, -30.0, nan, inf, 1e60],
    "sliding_window": [True, False, 0, -1, 4.5, (4096, 0)],
    "alibi": [torch.ones(8), 1],
    "sinks": [torch.ones(8), None],
    "batch_invariant": ["yes"],
    "allow_fp8_query": [0],
    "device_lengths": [None],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_field_is_named(field):
    for value in BAD[field]:
        with pytest.raises(InvalidInputError, match=field) as caught:
            Spec(**{"num_heads": 8, "head_dim": 64, "device": "cpu", field: value})
        assert isinstance(caught.value, AttnlibError)
        assert isinstance(caught.value, ValueError)


def test_a_dtypes_name_is_answered_with_the_dtype():
    with pytest.raises(InvalidInputError, match=r"dtype takes torch\.bfloat16, not the string 'bfloat16'"):
        Spec(8, 64, dtype="bfloat16")
