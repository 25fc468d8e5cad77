"""A V of its own width, and latent attention, in the spec, the cache and every way to call."""

import copy
import pickle
from dataclasses import asdict, replace

import pytest
import torch

import attnlib
from attnlib import Batch, InvalidInputError, KVCache, Region, Spec, UnsupportedError
from attnlib.capabilities import demand_of, objections
from attnlib.diagnostics import doctor
from attnlib.hardware import hardware_of
from attnlib.probing.child import launch
from attnlib.probing.probe import probe_for

REFERENCE, TORCH = map(attnlib.get_backend, ("reference", "torch"))
FP8 = torch.float8_e4m3fn
LATENT = Spec(4, 24, num_kv_heads=1, head_dim_v=16, latent=True, page_size=4, device="cpu")
Q, K = (torch.randn(9, heads, 24, generator=torch.Generator().manual_seed(heads)) for heads in (4, 1))
WEIGHTS = (torch.einsum("qhd,kd->hqk", Q, K[:, 0]) / 24**0.5 + torch.full((9, 9), -torch.inf).triu(1)).softmax(-1)
WANT = (WEIGHTS @ K[:, 0, :16]).transpose(0, 1)
PAGED = Batch([9], [9], [[0, 1, 2]])
COPIES = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def filled(spec=LATENT, *scales):
    cache = KVCache.allocate(spec, 3, *scales)
    cache.write(K, None if spec.latent else K[..., :16], range(9))
    return cache


def planned(batch, spec=LATENT):
    attention = TORCH.build(spec)
    attention.plan(batch)
    return attention


@pytest.mark.parametrize("clone", [*COPIES, replace, lambda s: Spec(**asdict(s)), lambda s: Spec(**vars(s))])
def test_a_width_follows_the_head_dim_only_if_it_was_not_given(clone):
    usual, given = clone(Spec(8, 64)), clone(Spec(8, 64, head_dim_v=64))
    assert (usual, hash(usual), str(usual), type(usual.head_dim_v)) == (given, hash(given), str(given), int)
    assert [replace(spec, head_dim=96).head_dim_v for spec in (usual, given)] == [96, 64]
    assert replace(usual, head_dim=96, head_dim_v=usual.head_dim_v).head_dim_v == 64
    assert replace(given, head_dim=96, head_dim_v=None).head_dim_v == 96
    assert clone(LATENT) == LATENT != replace(LATENT, head_dim_v=8)


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("head_dim_v must be an integer from 1", {"head_dim_v": 0}),
        ("head_dim_v must be an integer from 1", {"head_dim_v": True}),
        ("latent must be True or False", {"latent": 512}),
        (r"head_dim_v \(72\) must not exceed head_dim \(64\)", {"latent": True, "head_dim_v": 72}),
    ],
)
def test_a_bad_spec(message, fields):
    with pytest.raises(InvalidInputError, match=message):
        Spec(8, 64, **fields)


def test_a_region_may_list_its_widths():
    regions = [Region(device=None, dtype=(torch.float32,), head_dim=None, head_dim_v=(16, 32))]
    specs = (Spec(8, 64, head_dim_v=width, device="cpu") for width in (64, 32, 48))
    found = [objections(regions, demand_of(spec, "decode", hardware_of(spec.device))) for spec in specs]
    assert found == [[], [], ["head_dim_v 48 is not supported (only 16, 32)"]]


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ({"latent": True}, (576, 512, 1)),
        ({"latent": True, "head_dim_v": True}, (576, 512, 1)),
        ({"latent": True, "head_dim": 576}, (576, 512, 1)),
        ({"latent": True, "head_dim": 320}, (320, 320, 32)),
        ({"latent": True, "head_dim": 320, "head_dim_v": 256, "num_kv_heads": 2}, (320, 256, 2)),
        ({"head_dim_v": True}, (192, 128, 32)),
        ({"head_dim_v": 64}, (128, 64, 32)),
    ],
)
def test_select_fills_in_the_widths_that_models_use(given, want):
    spec = attnlib.explain(gpu="H100", **given).spec
    assert (spec.head_dim, spec.head_dim_v, spec.num_kv_heads) == want


@pytest.mark.parametrize("backend", [REFERENCE, TORCH], ids=repr)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_every_form_of_call_gives_the_plain_formula(backend, layout):
    spec, view = replace(LATENT, layout=layout), K[..., :16]
    own = replace(spec, latent=False)
    calls = [
        lambda: backend.prefill(Q, K, None, [9], spec=spec),
        lambda: backend.prefill(Q, K, view, [9], spec=spec),
        lambda: backend.prefill(Q, K, None, [9], latent=True, head_dim_v=16),
        lambda: backend.prefill(Q, K, view, [9], latent=True),
        lambda: backend.prefill(Q, K, view.clone(), [9]),
        lambda: backend.prefill(Q, K.mT.contiguous().mT.repeat_interleave(2, 2)[..., ::2], None, [9], spec=spec),
        lambda: backend.decode(Q, filled(spec), [[0, 1, 2]], [9], [9]),
        lambda: backend.decode(Q, filled(own), [[0, 1, 2]], [9], [9]),
        lambda: backend.decode(Q, filled(spec), [[0, 1, 2]], [9], [9], spec=own),
    ]
    for call in calls:
        for _ in range(3):  # a repeat takes short cuts
            torch.testing.assert_close(call(), WANT)


def test_a_repeated_prefill_follows_the_width_of_v():
    for width in (24, 24, 16, 16, 24):
        out = TORCH.prefill(Q, K, K[..., :width].clone(), [9])
        assert out.shape[2] == width
        torch.testing.assert_close(out[..., :16], WANT)


def test_spare_rows_and_out_have_the_width_of_v():
    attention, q = planned(PAGED), torch.cat([Q, Q[:2]])
    out, lse = attention.run(q, filled(), return_lse=True)
    torch.testing.assert_close(out, torch.cat([WANT, torch.zeros(2, 4, 16)]))
    torch.testing.assert_close(attnlib.merge(out, lse, out, lse)[0], out)
    torch.testing.assert_close(attention.run(q, filled(), out=q[..., :16])[:9], WANT)
    attention.plan(Batch([], [], []))
    assert attention.run(Q[:0], filled()).shape == (0, 4, 16)


@pytest.mark.parametrize(
    ("message", "given"),
    [
        ("v must be left out or be the view", {"k": K, "v": K.clone()[..., :16]}),
        ("v must be left out or be the view", {"k": K, "v": K[..., 8:]}),
        ("v must be left out or be the view", {"k": K, "v": K.flatten()[:144].view(9, 1, 16)}),
        (r"v must have shape \[9, 1, 16\]", {"k": K, "v": K}),
        (r"k must have shape \[keys, 1, 24\]", {"k": K[0, 0, 0]}),
        ("k must be a Tensor", {"v": K[..., :16]}),
        (r"out must have shape \[9, 4, 16\]", {"k": K, "out": torch.empty_like(Q)}),
        ("its V is not a view of K", {"cache": KVCache(filled().k, filled().v)}),
        ("the cache's head_dim_v is 8, but the spec's is 16", {"cache": KVCache(filled().k, filled().k[..., :8])}),
    ],
)
def test_tensors_that_do_not_fit_are_refused_even_after_some_that_did(message, given):
    paged = "cache" in given
    attention = planned(PAGED if paged else Batch([9]))
    attention.run(Q, **{"cache": filled()} if paged else {"k": K, "v": K[..., :16]})
    with pytest.raises(InvalidInputError, match=message):
        attention.run(Q, **given)


@pytest.mark.parametrize(
    ("message", "v", "options"),
    [
        ("v must be a Tensor", None, {}),
        ("latent attention needs head_dim_v", None, {"latent": True}),
        ("must not exceed head_dim", None, {"latent": True, "head_dim_v": 32}),
        (r"v must have shape \[9, 1, 16\]", K, {"head_dim_v": 16}),
    ],
)
def test_a_bad_single_call(message, v, options):
    with pytest.raises(InvalidInputError, match=message):
        TORCH.prefill(Q, K, v, [9], **options)


@pytest.mark.parametrize("clone", [lambda x: x, *COPIES])
def test_a_latent_cache_is_one_tensor(clone):
    cache = clone(filled())
    assert (cache.latent, cache.v.data_ptr(), cache.v.stride()) == (True, cache.k.data_ptr(), cache.k.stride())
    cache.write(-K[:2], None, [-1, 5])
    assert cache.v[1, 1].equal(-K[1, :, :16])
    assert cache.k[0].equal(K[:4])


@pytest.mark.parametrize(
    ("message", "latent", "v"),
    [
        ("to write a latent cache, pass None for v", True, K[..., :16]),
        ("only a latent cache has its values in its keys", False, None),
        (r"v must have shape \[9, 1, 16\]", False, K),
    ],
)
def test_a_bad_write_leaves_the_cache_as_it_was(message, latent, v):
    cache = KVCache.allocate(replace(LATENT, latent=latent), 3)
    with pytest.raises(InvalidInputError, match=message):
        cache.write(K, v, range(9))
    assert not cache.k.any()


@pytest.mark.parametrize("width", [16, 24])
def test_a_latent_fp8_cache_has_one_scale(width):
    spec = replace(LATENT, kv_dtype=FP8, head_dim_v=width)
    cache, stored = filled(spec, 0.03), (K / 0.03).to(FP8).float() * 0.03
    want = REFERENCE.prefill(Q, stored, stored[..., :width], [9])
    torch.testing.assert_close(planned(PAGED, spec).run(Q, cache), want)
    for v_scale in (1.0, 0.5):
        with pytest.raises(InvalidInputError, match=f"one scale, but k_scale is 0.03 and v_scale is {v_scale}"):
            KVCache.allocate(spec, 3, 0.03, v_scale)


def test_the_scale_of_a_narrower_view_follows_that_of_k():
    pages = torch.zeros(3, 4, 2, 24, dtype=FP8)
    cache = KVCache(pages, pages[..., :16], torch.tensor([0.5, 2.0]))
    assert cache.scales.tolist() == [[0.5, 2.0]] * 2
    cache.k_scale = 4.0
    with pytest.raises(InvalidInputError, match="one scale"):
        cache.v_scale = 2.0
    assert cache.scales.tolist() == [[4.0, 4.0]] * 2
    assert KVCache(pages, pages[..., :16].clone(), 0.5).v_scale == 1


def test_one_tensor_as_both_k_and_v_keeps_two_scales_unless_the_spec_is_latent():
    spec = replace(LATENT, kv_dtype=FP8, head_dim_v=None)
    one = filled(spec, 0.5)
    two, attention = KVCache(one.k, one.k, 0.5), planned(PAGED, spec)
    torch.testing.assert_close(TORCH.decode(Q, two, [[0, 1, 2]], [9], [9]), 2 * attention.run(Q, one))
    for call in (lambda: attention.run(Q, two), lambda: two.write(K, None, range(9))):
        with pytest.raises(InvalidInputError, match="one scale"):
            call()


def test_a_wrapped_function_is_told_of_latent_keys_and_must_return_the_width_of_v():
    def prefill(q, k, v, query_lens, kv_lens, *, causal, scale, latent):
        return TORCH.prefill(q, k, v, query_lens) if latent else q

    backend = attnlib.wrap("mine", prefill=prefill, device="cpu", latent=True, head_dim_v=16)
    torch.testing.assert_close(backend.prefill(Q, K, None, [9], spec=LATENT), WANT)
    with pytest.raises(attnlib.AttnlibError, match=r"must have shape \[9, 4, 16\]"):
        backend.prefill(Q, K, K[..., :16], [9])
    with pytest.raises(UnsupportedError, match=r"head_dim_v 8 is not supported \(only 16\)"):
        backend.prefill(Q, K, K[..., :8], [9])


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("latent", [True, False])
def test_a_probe_keeps_what_kernels_are_built_for_and_can_be_launched(phase, latent):
    probe = probe_for(TORCH, None, replace(LATENT, latent=latent, top_k=2048, index_block=3), phase)
    assert (probe.spec.head_dim_v, probe.spec.latent, probe.spec.top_k, probe.spec.index_block) == (16, latent, 6, 3)
    launch(TORCH, TORCH, probe)


def test_the_doctor_tries_wide_latent_and_sparse_layers():
    specs = [probe.spec for row in doctor.trials(TORCH, None, hardware_of(LATENT.device)).values() for probe in row]
    tried = {(spec.head_dim, spec.head_dim_v, spec.latent, bool(spec.top_k), spec.index_block) for spec in specs}
    assert {(512, 512, False, False, 1), (192, 128, False, False, 1), (576, 512, True, False, 1)} <= tried
    assert {(128, 128, False, True, 1), (128, 128, False, True, 64)} <= tried


def test_a_latent_and_sparse_layer_compiles_whole():
    spec = replace(LATENT, top_k=3, index_block=4)
    cache, paged, packed = KVCache.allocate(spec, 3), planned(PAGED, spec), planned(Batch([9]), spec)

    def layer(q, k, indices):
        cache.write(k, None, list(range(9)))
        return (
            paged.run(q, cache, indices=indices),
            packed.run(q, k=k, indices=indices),
            TORCH.decode(q, cache, [[0, 1, 2]], [9], [9], indices=indices, index_block=4),
            TORCH.prefill(q, k, None, [9], spec=spec, indices=indices),
            TORCH.prefill(q, k, k[..., :16] + 0, [9]),
        )

    for out in torch.compile(layer, fullgraph=True, backend="aot_eager")(Q, K, torch.tensor([[2, 0, 1]] * 9)):
        torch.testing.assert_close(out, WANT)
