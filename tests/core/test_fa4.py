"""FA4 lives in FA2's package. These stand-ins for the two only import."""

import sys

import pytest

import attnlib
from attnlib import registry
from attnlib.compat import install_flash_attn
from attnlib.runtime.support import builds_of
from attnlib.selection import profiles
from tests.compat.absent import without_flash_attn
from tests.core import machine as faults

pytestmark = pytest.mark.forks


def diagnosis(name):
    builds = builds_of(registry.declared(name))
    library = builds.backend.libraries[-1]
    if (found := builds.diagnose(library)).state == "present":
        builds.examine(found.found)
    return builds.diagnose(library)


def test_fa4_alone_is_not_taken_for_fa2(machine):
    machine.install_fa4()
    assert (diagnosis("fa2").state, diagnosis("fa4").state) == ("absent", "present")
    assert str(attnlib.get_backend("fa4").installed) == "flash_attn.cute 4.0.0b43"


def test_the_early_copy_inside_fa2_is_not_taken_for_fa4(machine):
    machine.install("flash_attn", {"__init__": faults.FLASH_ATTN, "cute/__init__": ""})
    assert (diagnosis("fa2").state, diagnosis("fa4").state) == ("present", "absent")
    machine.install_metadata("flash_attn_4", "4.0.0b43")
    assert "installing FA2 after it overwrites" in diagnosis("fa4").cause


def test_both_work_side_by_side(machine):
    machine.install("flash_attn", faults.FLASH_ATTN)
    machine.install_fa4()
    assert (diagnosis("fa2").state, diagnosis("fa4").state) == ("present", "present")


def test_a_broken_fa2_is_named_as_the_cause(machine):
    machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
    machine.install_fa4()
    assert "FA2 shares its package and does not load" in diagnosis("fa4").cause


@pytest.mark.parametrize(("version", "old"), [("4.0.0b9", True), ("4.0.0b43", False), ("4.0.0", False)])
def test_an_earlier_beta_is_too_old(version, old):
    assert registry.declared("fa4").libraries[0].too_old(version) == old


def test_it_loads_under_the_stand_in_for_fa2(machine):
    machine.install_fa4()
    with without_flash_attn():
        del sys.modules["flash_attn"]  # so that the folder can be found
        assert install_flash_attn()
        builds_of(attnlib.get_backend("fa4")).activate()
        assert sys.modules["flash_attn.cute"].interface.__name__ == "flash_attn.cute.interface"
        assert diagnosis("fa2").state == "absent"
        del sys.modules["flash_attn"].cute


def test_it_leads_the_default_order_only_where_it_can_split_keys(machine, monkeypatch, tmp_path):
    """Profiles are cached by cache folder, so the machine's own keeps this empty one from other tests."""
    monkeypatch.setattr(profiles, "SHIPPED", tmp_path / "no profiles")
    chosen = {card: attnlib.select(gpu=card, phase="prefill").name for card in ("B200", "RTX 5090", "H200")}
    assert [card for card, name in chosen.items() if "fa4" in name] == ["B200"]


@pytest.mark.parametrize("card", ["H100", "H200"])
def test_on_hopper_it_gets_the_dense_batches_that_it_won_and_no_paged_ones(card):
    layer = {"gpu": card, "num_heads": 16, "head_dim": 64}
    assert "fa4" in attnlib.select(**layer, phase="prefill", causal=False).name
    assert "fa4" not in attnlib.select(**layer, phase="decode").name


@pytest.mark.parametrize(
    ("card", "fields", "declared"),
    [
        ("A100", {}, False),
        ("H100", {"head_dim": 72, "phase": "prefill"}, True),
        ("H100", {"head_dim": 72, "phase": "decode"}, False),
        ("H100", {"head_dim": 160}, True),
        ("RTX 5090", {"phase": "prefill"}, True),
        ("RTX 5090", {"phase": "decode"}, False),
        ("B200", {"head_dim": 160}, False),
        ("B200", {"head_dim": 192}, False),
        ("B200", {"head_dim_v": True}, True),
        ("H100", {"latent": True}, False),
        ("B200", {"latent": True}, True),
        ("B200", {"latent": True, "sliding_window": 128}, False),
        ("H100", {"fp8_kv": True, "allow_fp8_query": True}, False),
        ("B200", {"fp8_kv": True, "allow_fp8_query": True}, True),
        ("B200", {"fp8_kv": True}, False),
    ],
)
def test_what_each_card_takes(card, fields, declared):
    assert bool(attnlib.explain(gpu=card, backend="fa4", **fields).chosen) == declared
