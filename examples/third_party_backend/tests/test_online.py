"""Run these after `pip install '.[test]'`: the backend is found by name, through its entry point."""

import attnlib


def test_it_conforms(conformance):
    assert conformance("online", cases=200, seed=0, device="cpu").passed


def test_select_takes_it_for_what_it_declares():
    assert attnlib.select(head_dim=64, soft_cap=True, device="cpu").name == "online"
    assert attnlib.select(head_dim=64, sliding_window=True, device="cpu").name == "torch"
