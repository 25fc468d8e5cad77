"""`run`, `prefill`, `decode` and `KVCache.write` under `torch.compile`."""

import copy
import shutil

import pytest
import torch

import attnlib
from tests.backends.subjects import LENGTHS, both_phases, build, case_for, keys_of, our_backends
from tests.cases import REFERENCE, Case, assert_close, assert_lse_close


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


@our_backends
@both_phases
@pytest.mark.parametrize("form", ["options", "spec"])
def test_a_compiled_single_call_keeps_every_option(backend, phase, form):
    case = case_for(backend, LENGTHS[phase], soft_cap=5.0, sliding_window=9, scale=0.3, alibi=True, sinks=True)
    options = (case.options if form == "options" else {"spec": case.spec, **case.tensors}) | {"return_lse": True}
    lengths = case.query_lens, case.kv_lens
    if phase == "prefill":
        out, lse = compiled(lambda q: backend.prefill(-q, case.k, case.v, *lengths, **options))(-case.q)
    else:
        out, lse = compiled(lambda q: backend.decode(-q, case.cache, case.table, *lengths[::-1], **options))(-case.q)
    want, want_lse = case.run(REFERENCE, phase, return_lse=True)
    assert_close(out, want)
    assert_lse_close(lse, want_lse, out.dtype)


def test_one_compiled_prefill_follows_its_lengths_its_spec_and_its_backend():
    layer = compiled(lambda backend, spec, q, k, v, lens: backend.prefill(q, k, v, lens, spec=spec))
    for lens, fields in (([4, 5], {}), ([6, 7], {}), ([8, 3], {"scale": 0.5}), ([8, 3], {"causal": False})):
        case = Case([(n, n) for n in lens], **fields)
        assert_close(layer(attnlib.get_backend("torch"), case.spec, case.q, case.k, case.v, lens), case.want("prefill"))
    zeros = attnlib.wrap("zeros", prefill=lambda q, *_, **__: torch.zeros_like(q), dtype=torch.float16)
    assert not layer(zeros, case.spec, case.q, case.k, case.v, lens).any()
    with pytest.raises(attnlib.InvalidInputError, match="q has 11 rows"):
        layer(zeros, case.spec, case.q, case.k, case.v, [8, 4])


@pytest.mark.parametrize(
    ("compiler", "pool", "fields"),
    [
        ("aot_eager", "apart", {"kv_dtype": torch.float8_e4m3fn, "scales": (torch.tensor([0.1, 0.3]), 0.5)}),
        ("aot_eager", "fused", {}),
        pytest.param(
            *("inductor", "fused", {"device": "cpu"}),
            marks=pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler"),
        ),
    ],
)
def test_a_compiled_layer_writes_and_then_decodes(compiler, pool, fields):
    backend, case = attnlib.get_backend("torch"), Case([(1, 3)], **fields)
    cache = attnlib.KVCache.allocate(case.spec, case.cache.num_pages, case.cache.k_scale, case.cache.v_scale)
    if pool == "fused":
        cache = attnlib.KVCache(*torch.stack([cache.k, cache.v], 1).unbind(1))

    def layer(q, k, v, slots, table, kv_lens):
        cache.write(k, v, slots)
        return backend.decode(q, cache, table, kv_lens)

    torch.compiler.reset()
    layer, slots = torch.compile(layer, fullgraph=True, backend=compiler), case.slots
    for i, slot in enumerate(slots):
        case.kv_lens, (k, v) = [i + 1], (x[i : i + 1].clone() for x in (case.k, case.v))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            out = layer(case.q, k, v, torch.tensor([slot]), torch.tensor(case.table), torch.tensor(case.kv_lens))
        assert_close(out, case.want("decode"))
    for ours, theirs in ((cache.k, case.cache.k), (cache.v, case.cache.v)):
        assert torch.equal(ours.flatten(0, 1).float()[slots], theirs.flatten(0, 1).float()[slots])


def test_a_compiled_write_validates_listed_slots():
    case = Case([(2, 2)])
    write = compiled(lambda slots: case.cache.write(case.k, case.v, slots))
    write([0, -1])
    assert torch.equal(case.cache.v[0, 0], case.v[0])
    with pytest.raises(attnlib.InvalidInputError, match="twice"):
        write([3, 3])
