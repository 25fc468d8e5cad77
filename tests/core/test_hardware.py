"""Architectures, named cards, and what each would select."""

from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib import registry
from attnlib.capabilities import demand_of
from attnlib.hardware import Hardware, named_gpu
from attnlib.selection import profiles
from attnlib.selection.selector import Request, Selector
from tests.benchmarks.support import LAYER, by_kind, save


def refusals(name, arch):
    demand = demand_of(attnlib.Spec(8, 128, dtype=torch.float16), "prefill", Hardware("card", "cuda", arch))
    return registry.declared(name).refusals(demand, None)


@pytest.mark.parametrize("arch", ["sm88", "sm107", "sm130", "sm200"])
def test_an_unknown_architecture_is_a_later_one(arch):
    assert [name for name in ("fa3", "flashinfer", "fa2", "triton") if refusals(name, arch)] == ["fa3"]


@pytest.mark.parametrize(
    ("name", "only"),
    [
        ("fa2", "sm80 and later, gfx942"),
        ("fa3", "sm90"),
        ("flashinfer", "sm75, sm80 and later"),
        ("xformers", "sm70 to sm75, sm80 to sm90"),
    ],
)
def test_a_refusal_gives_the_range(name, only):
    assert refusals(name, "sm61") == [f"arch sm61 is not supported (only {only})"]


def test_no_card_before_sm80_defaults_to_bfloat16():
    dtypes = [Hardware("card", "cuda", arch).usual_dtype for arch in ("sm61", "sm75", "sm80", "sm130")]
    assert dtypes == [torch.float16, torch.float16, torch.bfloat16, torch.bfloat16]


@pytest.mark.parametrize(("model", "arch"), [("3090", "sm86"), ("4090", "sm89"), ("5090", "sm120")])
def test_a_consumer_card_by_any_of_its_names(model, arch):
    full = f"NVIDIA GeForce RTX {model}"
    [card] = {named_gpu(name) for name in (model, f"rtx{model}", f"RTX-{model}", f"RTX {model}", full)}
    assert (card.arch, profiles.card(card.name)) == (arch, profiles.card(full))
    assert attnlib.select(gpu=model).name == "flashinfer"
    with pytest.raises(attnlib.InvalidInputError, match="unknown gpu"):
        named_gpu(f"RTX {model} Ti")


@pytest.mark.parametrize(
    ("installed", "fields", "prefill"),
    [
        (["triton", "xformers", "torch"], {}, "xformers"),
        (["triton", "xformers", "torch"], {"sinks": True}, "xformers"),
        (["triton", "torch"], {}, "torch"),
        (["triton", "torch"], {"sliding_window": 9}, "torch"),
        (["triton", "torch"], {"soft_cap": 30.0}, "triton"),
        (["triton", "torch"], {"kv_dtype": torch.float8_e4m3fn}, "triton"),
        (["triton", "torch"], {"dtype": torch.float32}, "triton"),
    ],
)
def test_on_a_t4_prefill_goes_to_what_uses_tensor_cores(installed, fields, prefill):
    spec = attnlib.Spec(8, 128, **{"dtype": torch.float16, "device": "cuda"} | fields)
    selector = Selector(Request(spec, named_gpu("T4"), ("prefill", "decode"), named_card=True))
    winners = selector.winners(installed, [("packed prefill",), ("paged prefill",), ("mixed",), ("decode",)])
    assert list(winners.values()) == [prefill, prefill, "triton", "triton"]


def test_the_t4s_order_is_explained_and_a_profile_overrides_it(machine):
    for phase, name in ((None, "triton+xformers"), ("prefill", "xformers")):
        explained = attnlib.explain(gpu="T4", head_dim=80, phase=phase)
        assert explained.chosen == attnlib.select(gpu="T4", head_dim=80, phase=phase).name == name
        assert "it cannot use this card's tensor cores, so xformers takes prefill" in str(explained)
    layer = replace(LAYER, dtype="float16", kv_dtype="float16")
    save(by_kind({"triton": 100, "xformers": 200, "torch": 300}, layer=layer), gpu="Tesla T4")
    assert attnlib.select(gpu="T4", head_dim=80).name == "triton"
