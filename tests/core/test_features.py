"""The table of features: no field of a `Spec` goes unasked, and no backend gets a feature without naming it."""

import inspect
from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib import Batch, Region, Spec, UnsupportedError
from attnlib.base.features import DECLARED, FEATURES, OPTIONS, TENSORS
from attnlib.benchmarks.workloads import Workload
from attnlib.capabilities import demand_of
from attnlib.conformance import Case
from attnlib.diagnostics.rows import MATRIX_ROWS
from attnlib.hardware import hardware_of
from attnlib.kernel import Call
from attnlib.spec import FIELDS

BASE = Spec(8, 64, num_kv_heads=4, dtype=torch.float16, kv_dtype=torch.float8_e4m3fn, device="cpu")
OTHER_VALUES = {name: feature.typical for name, feature in FEATURES.items()} | {
    "num_heads": 16,
    "head_dim": 128,
    "num_kv_heads": 2,
    "dtype": torch.bfloat16,
    "kv_dtype": torch.float8_e5m2,
    "device": "meta",
    "page_size": 32,
    "layout": "HND",
    "causal": False,
    "scale": 0.5,
}


def typical(name):
    return {"head_dim": 64, name: FEATURES[name].typical, **FEATURES[name].beside}


def demand(spec):
    return demand_of(spec, "decode", hardware_of(spec.device))


@pytest.mark.parametrize("name", FIELDS)
def test_backends_are_asked_about_every_field_of_a_spec(name):
    assert name in OTHER_VALUES, "put the new field in the table of features, or give it another value above"
    base = replace(BASE, top_k=16) if name == "index_block" else BASE
    changed = replace(base, **{name: OTHER_VALUES[name]})
    assert demand(changed) != demand(base), "every backend would accept this field: ask about it in demand_of"
    assert str(changed) != str(base) or name == "device"  # a probe's finding is kept under this text


@pytest.mark.parametrize("name", DECLARED)
def test_a_backend_has_a_feature_only_by_naming_it(name):
    spec = Spec(8, device="cpu", **typical(name))
    others = dict.fromkeys(DECLARED[name].beside.keys() & DECLARED.keys(), True)
    silent = Region(device=None, dtype=(spec.dtype,), head_dim=None, **others)
    assert silent.misses(demand(spec)) == [name]
    assert replace(silent, **{name: True}).misses(demand(spec)) == []
    with pytest.raises(UnsupportedError, match=rf"{name}( \d+)? is not supported"):
        attnlib.wrap("silent", prefill=print, device="cpu").build(spec).plan(Batch([1]))


@pytest.mark.parametrize("name", DECLARED)
def test_the_oracle_defines_each_feature_and_the_matrix_shows_it(name):
    assert attnlib.get_backend("reference").supports(Spec(8, device="cpu", **typical(name)))
    assert any([*row.change][:1] == [name] for row in MATRIX_ROWS)


@pytest.mark.parametrize("name", FEATURES)
def test_cases_workloads_and_select_carry_each_feature_into_their_spec(name):
    on = {field: value for field, value in typical(name).items() if field != "num_kv_heads"}
    case = Case(phase="decode", dtype="float32", **on)
    asked = attnlib.explain(gpu="H100", **{name: True})
    assert [getattr(spec, name) for spec in (case.spec("cpu"), Workload(**on).spec("cpu"), asked.spec)] == [
        on[name]
    ] * 3


def test_each_tensor_is_a_keyword_of_run_and_reaches_the_kernel():
    attnlib.get_backend("torch").build(BASE)  # registers the custom op
    op = [argument.name for argument in torch.ops.attnlib.run.default._schema.arguments]
    for names in (inspect.signature(attnlib.Attention.run).parameters, op, Call._fields):
        assert set(TENSORS) <= set(names)


@pytest.mark.parametrize("name", [name for name in FEATURES if name in OPTIONS])
def test_a_single_call_passes_each_option_on(name):
    class Recording(type(attnlib.get_backend("reference"))):
        def kernel(self, spec, *rest):
            self.spec = spec
            return super().kernel(spec, *rest)

    backend, x = Recording(), torch.zeros(1, 1, 8)
    backend.prefill(x, x, x, [1], indices=torch.zeros(1, 1, dtype=torch.int32), **{name: FEATURES[name].small})
    assert getattr(backend.spec, name) == FEATURES[name].small


def test_a_spec_refuses_a_keyword_that_is_no_field():
    with pytest.raises(TypeError, match="softcap"):
        Spec(8, 64, softcap=30.0)
