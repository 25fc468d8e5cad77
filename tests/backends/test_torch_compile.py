"""`Attention.run` under `torch.compile`."""

import copy
import shutil

import pytest
import torch

import attnlib
from tests.backends.subjects import LENGTHS, both_phases, build, case_for, keys_of, our_backends
from tests.cases import REFERENCE, assert_close, assert_lse_close


def compiled(function):
    """`aot_eager` traces and functionalises as Inductor does, without the wait for a C++ compiler."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@our_backends
@both_phases
def test_a_compiled_run_follows_each_plan(backend, phase):
    case = case_for(backend, LENGTHS[phase], soft_cap=5.0, alibi=True, sinks=True)
    attention, keys = build(backend, case), keys_of(case, phase)
    layer = compiled(lambda q: attention.run(-q, **keys, return_lse=True))
    for again in (False, True):
        if again:
            case.kv_lens = case.kv_lens[::-1] if phase == "prefill" else [3, 50, 0]
        attention.plan(case.batch(phase))
        with torch.compiler.set_stance("fail_on_recompile" if again else "default"):
            out, lse = layer(-case.q)
        want, want_lse = case.run(REFERENCE, phase, return_lse=True)
        assert_close(out, want)
        assert_lse_close(lse, want_lse, out.dtype)


@our_backends
def test_a_compiled_run_keeps_scales_and_fills_out(backend):
    case = case_for(backend, LENGTHS["decode"], kv_dtype=torch.float8_e4m3fn, scales=(torch.tensor([0.1, 0.3]), 0.5))
    attention, out = build(backend, case), torch.empty_like(case.q)
    attention.plan(case.batch())
    compiled(lambda q, cache, out: attention.run(q, cache, out=out))(case.q, case.cache, out)
    assert_close(out, case.want("decode"))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_hands_the_cache_over_with_its_strides():
    backend = attnlib.get_backend("torch")
    case = case_for(backend, LENGTHS["decode"], layout="HND", device="cpu")
    attention = build(backend, case)
    attention.plan(case.batch())
    layer = torch.compile(lambda q, cache: attention.run(q, cache), fullgraph=True)
    assert_close(layer(case.q, case.cache), case.want("decode"))


def test_one_compiled_layer_serves_several_attentions_and_sizes():
    backend, layer = attnlib.get_backend("torch"), compiled(lambda attention, q, cache: attention.run(q, cache))
    for seqs in (2, 3, 4):
        case = case_for(backend, [(1, 20)] * seqs, seed=seqs)
        attention = build(backend, case)
        attention.plan(case.batch())
        assert_close(layer(attention, case.q, case.cache), case.want("decode"))


def test_a_compiled_copy_of_an_attention_follows_its_own_plan():
    backend = attnlib.get_backend("torch")
    case = case_for(backend, [(1, 20)])
    original = build(backend, case)
    original.plan(attnlib.Batch([1], [3], case.table))
    twin = copy.deepcopy(original)
    twin.plan(case.batch())
    assert_close(compiled(lambda q: twin.run(q, case.cache))(case.q), case.want("decode"))
