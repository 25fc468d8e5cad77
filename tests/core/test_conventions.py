"""`wrap` on functions that are called like SDPA, or like FlashAttention's `varlen`."""

import json

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnlib
from attnlib import AttnlibError, InvalidInputError, UnsupportedError, conformance
from attnlib.compat.flash_attn import flash_attn_varlen_func
from tests import commands

ON_A_CPU = {"device": "cpu", "dtype": torch.float32, "head_dim": [16, 24]}
EVERY_OPTION = {"soft_cap": True, "sliding_window": True, "alibi": True, "return_lse": True}


def tutorial(q, k, v, causal, sm_scale):
    """As many kernels do, it takes equal heads, and equal lengths when it is causal."""
    assert q.shape[1] == k.shape[1]
    assert not causal or q.shape == k.shape
    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)


def masked_only(q, k, v, attn_mask=None):
    return scaled_dot_product_attention(q, k, v, attn_mask)


def reordered(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k, causal=True):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(q, k, v, *lengths, causal=causal), "more"


@pytest.mark.parametrize(
    "given",
    [
        {"sdpa": scaled_dot_product_attention, "sliding_window": True},
        {"sdpa": tutorial},
        {"sdpa": masked_only, "sliding_window": True},
        {"varlen": flash_attn_varlen_func, **EVERY_OPTION},
        {"varlen": reordered},
    ],
    ids=lambda given: next(iter(given.values())).__name__,
)
def test_a_right_function_passes_conformance_without_glue(given):
    report = conformance.check(attnlib.wrap("mine", **given, **ON_A_CPU), cases=40, max_len=200, max_score=30)
    assert report.passed, str(report)
    assert report.runs[0].checked["causal"] == {False, True}


def test_a_wrong_function_fails_it():
    def top_left(q, k, v, starts_q, starts_k, longest_q, longest_k, causal):
        parts = zip(
            q.split(starts_q.diff().tolist()), *(x.split(starts_k.diff().tolist()) for x in (k, v)), strict=True
        )
        dense = ([x.transpose(0, 1) for x in part] for part in parts)
        outs = [scaled_dot_product_attention(*each, is_causal=causal, enable_gqa=True) for each in dense]
        return torch.cat(outs, 1).transpose(0, 1)

    report = conformance.check(attnlib.wrap("mine", varlen=top_left, **ON_A_CPU), cases=30, max_len=64, max_failures=1)
    (failure,) = report.failures
    assert failure.case.causal
    assert any(queries != keys for queries, keys in failure.case.lengths)


@pytest.mark.parametrize(("options", "cause"), [({"causal": True}, "causal"), ({"scale": 2.0}, "scale")])
def test_what_a_function_has_no_option_for_is_refused_and_not_dropped(options, cause):
    backend, x = attnlib.wrap("mine", sdpa=lambda q, k, v: v, **ON_A_CPU), torch.ones(2, 1, 16)
    with pytest.raises(UnsupportedError, match=cause):
        backend.prefill(x, x, x, [2], **{"causal": False} | options)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sdpa": tutorial, "soft_cap": True}, "sdpa= has no way to pass soft_cap"),
        ({"sdpa": tutorial, "sliding_window": True}, "takes no attn_mask"),
        ({"varlen": reordered, "soft_cap": True}, "takes no softcap"),
        ({"sdpa": lambda q, k, v: v, "causal": [True, False]}, "takes no causal"),
        ({"varlen": reordered, "sinks": True}, "varlen= has no way to pass sinks"),
        ({"varlen": reordered, "sdpa": tutorial}, "one function for packed keys, not sdpa and varlen"),
    ],
)
def test_a_declaration_that_cannot_reach_the_function_is_refused(given, cause):
    with pytest.raises(InvalidInputError, match=cause):
        attnlib.wrap("mine", **given)


def test_an_output_in_another_layout_is_named():
    backend = attnlib.wrap("mine", sdpa=lambda q, k, v: q.transpose(1, 2), **ON_A_CPU)
    with pytest.raises(AttnlibError, match=r"must return torch.float32 of shape \[1, 1, 3, 16\]"):
        backend.prefill(*[torch.ones(3, 1, 16)] * 3, [3], causal=False)


def test_the_commands_take_a_file_that_checks_its_own_backend(tmp_path):
    (path := tmp_path / "Mine.py").write_text(
        "import attnlib, torch\n"
        "class K:\n"
        "    check = torch.nn.functional.scaled_dot_product_attention\n"
        "mine = attnlib.wrap('mine', sdpa=K.check, device='cpu')\n"
        "attnlib.conformance.check(mine, budget=600)\n"
    )
    assert conformance.check(f"{path}:mine", cases=2).passed
    result = commands.run("bench", "-b", f"{path}:mine", "-w", "packed-prefill-256", "--device", "cpu", "--json")
    (row,) = json.loads(result.out)["workloads"][0]["rows"]
    assert (row["backend"], row["us"] > 0) == (f"{path}:mine", True)
