"""FlashAttention's functions against a plain definition and, on a GPU, against the real library."""

import inspect
from importlib import import_module

import pytest
import torch

import attnlib
from attnlib import AttnlibError
from attnlib.compat import attend, flash_attn, shortcuts
from attnlib.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.compat import definition
from tests.compat.calls import Calls, assert_close

FUNCTIONS = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def compare(name, original, seed, ours=None, **settings):
    """Each side gets its own copy of the same arguments, and must leave the same cache."""
    mine, theirs = (getattr(Calls(seed, **settings), name)() for _ in range(2))
    got, want = (ours or getattr(flash_attn, name))(**mine), getattr(original, name)(**theirs)
    if name == "flash_attn_func" and not ours:  # a repeated call takes a shortcut
        torch.testing.assert_close(flash_attn_func(**mine), got, atol=0, rtol=0)
    got, want = ([x] if isinstance(x, torch.Tensor) else x for x in (got, want))
    dtype, extra = mine["q"].dtype, 2 * mine.get("return_attn_probs", 0) + mine.get("return_softmax_lse", 0)
    try:
        assert (len(got), got[0].dtype, got[0].is_contiguous()) == (1 + extra, dtype, True)
        assert_close(got[0], want[0], dtype)
        assert not extra or got[1].dtype == torch.float32
        # Where its mask is causal, the original leaves a term that is constant in each row out of ALiBi.
        if extra and (original is definition or mine["alibi_slopes"] is None):
            assert_close(
                got[1],
                want[1] if original is definition else want[1].nan_to_num(posinf=torch.inf, neginf=torch.inf),
                dtype,
            )
        for cache in {"k_cache", "v_cache"} & mine.keys():
            assert_close(mine[cache], theirs[cache], dtype)
    except AssertionError as error:
        error.add_note(f"Calls({seed}, **{settings}).{name}()")
        raise


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_computes_the_definition(name):
    for seed in range(200):
        compare(name, definition, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("real", [False, True])
def test_it_computes_the_definition_on_a_gpu(name, real):
    for seed in range(12):
        compare(name, definition, seed, device="cuda", real=real)


@pytest.fixture
def real_library():
    module = pytest.importorskip("flash_attn")
    assert module is not flash_attn
    return module


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("seed", range(12))  # each compiles kernels of its own
def test_it_agrees_with_the_real_library(name, seed, real_library):
    compare(name, real_library, seed, device="cuda", real=True)


@pytest.mark.gpu
@pytest.mark.parametrize("submodule", ["flash_attn_interface", "bert_padding", "layers.rotary", "ops.triton.rotary"])
def test_the_signatures_are_the_real_librarys(submodule, real_library):
    ours, theirs = (import_module(f"{root.__name__}.{submodule}") for root in (flash_attn, real_library))
    names = getattr(ours, "__all__", flash_attn.__all__)
    for name in (name for name in names if not name.startswith("index_")):  # those take only `*args` there
        mine, its = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, theirs))
        assert [(p.name, p.kind, p.default) for p in mine] == [(p.name, p.kind, p.default) for p in its]


@pytest.mark.gpu
def test_a_step_over_a_cache_never_waits_for_the_gpu():
    q, k, v = torch.randn(3, 2, 1, 4, 64, dtype=torch.float16, device="cuda")
    caches = torch.zeros(2, 2, 512, 4, 64, dtype=torch.float16, device="cuda")
    lens = torch.tensor([5, 300], dtype=torch.int32, device="cuda")
    first = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lens)
    sliced = flash_attn_func(q, *caches[:, :, :300])
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lens)
        sliced_again = flash_attn_func(q, *caches[:, :, :300])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, again)
    assert torch.equal(sliced, sliced_again)


@pytest.mark.gpu
def test_offsets_on_the_gpu_are_refused_in_a_graph():
    x, starts = torch.ones(6, 4, 64, dtype=torch.float16, device="cuda"), STARTS.cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x * 2  # torch warns of an empty graph
        with pytest.raises(AttnlibError, match=r"cu_seqlens_q.*CUDA graph"):
            flash_attn_varlen_func(doubled, x, x, starts, starts, 3, 3)


def test_offsets_that_change_without_a_trace_are_followed():
    q, k, v = Calls(0, dtype=torch.float32).randn(3, 9, 2, 8)
    with torch.inference_mode():
        starts = torch.tensor([0, 0, 9])
        for cut in (2, 5):
            starts.numpy()[1] = cut
            out = flash_attn_varlen_func(q, k, v, starts, starts, 9, 9)
            assert_close(out[cut:], definition.attention(q[cut:], k[cut:], v[cut:])[0], torch.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_compiles_whole(name):
    for seed in range(3):
        torch.compiler.reset()
        compare(name, definition, seed, torch.compile(getattr(flash_attn, name), fullgraph=True, backend="aot_eager"))


def test_a_compiled_step_follows_its_lengths_and_writes_to_a_fused_cache():
    def step(qkv, cache, lens):
        q, k, v = qkv.unbind(2)
        return flash_attn_with_kvcache(q, cache[:, :, 0], cache[:, :, 1], k, v, cache_seqlens=lens, causal=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    qkv, cache, lens = (
        Calls(0, dtype=torch.float32).randn(2, 7, 3, 2, 8),
        torch.zeros(2, 12, 2, 2, 8),
        torch.zeros(2).int(),
    )
    outs = []
    for chunk in qkv.split([3, 2, 2], 1):
        outs.append(compiled(chunk.contiguous(), cache, lens))
        lens += chunk.shape[1]
    torch.testing.assert_close(torch.cat(outs, 1), flash_attn.flash_attn_qkvpacked_func(qkv, causal=True))
    assert torch.equal(cache[:, :7], qkv[:, :, 1:])


def test_the_packed_forms_pass_on_every_argument():
    qkv, starts = Calls(0, dtype=torch.float32).randn(2, 5, 3, 2, 8), torch.tensor([0, 5, 10], dtype=torch.int32)
    options = {
        "softmax_scale": 0.3,
        "causal": True,
        "window_size": (2, 2),
        "softcap": 1.0,
        "alibi_slopes": torch.ones(2),
    }
    want, lse = definition.flash_attn_func(*qkv.unbind(2), True, **options)
    flat, options = qkv.flatten(0, 1), options | {"return_attn_probs": True}
    dense = (
        flash_attn.flash_attn_qkvpacked_func(qkv, **options),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
    )
    for got in dense:
        torch.testing.assert_close(got, (want.float(), lse.float(), torch.empty(0)))
    for got in (
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, starts, 5, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], starts, starts, 5, 5, **options),
    ):
        torch.testing.assert_close(got, (want.flatten(0, 1).float(), torch.cat([*lse], 1).float(), torch.empty(0)))


def test_tokens_outside_every_sequence_give_zeros():
    q, k, v = Calls(0, dtype=torch.float32).randn(3, 9, 2, 8)
    out = flash_attn_varlen_func(q, k, v, torch.tensor([2, 6]), torch.tensor([1, 8]), 4, 7, causal=True)
    assert_close(out[2:6], definition.attention(q[2:6], k[1:8], v[1:8], causal=True)[0], torch.float32)
    assert not out[[0, 1, 6, 7, 8]].any()


@pytest.mark.parametrize("window", [(-1, -1), (1, 3)])
def test_a_repeated_call_is_not_translated_again_and_follows_its_tensors(window, monkeypatch):
    calls = Calls(0, dtype=torch.float32)
    flash_attn_func(*calls.randn(2, 9, 3, 2, 8).unbind(2), window_size=window)
    monkeypatch.delattr(attend, "_on_backend")
    q, k, v = calls.randn(3, 9, 3, 2, 8)[1:].unbind(2)
    want, _ = definition.flash_attn_func(q, k, v, False, window_size=window)
    assert_close(flash_attn_func(q, k, v, window_size=window), want, torch.float32)
    monkeypatch.setenv("ATTNLIB_BACKEND", "fa3")
    with pytest.raises(attnlib.NoBackendError, match="fa3"):
        flash_attn_func(q, k, v, window_size=window)


@pytest.mark.parametrize("layout", ["dense", "fused", "slice", "slice of 16", "heads first", "heads first, slice"])
def test_a_decode_step_hands_the_backend_the_callers_own_keys(layout, monkeypatch):
    calls, seen, run = Calls(0), [], attend._on_backend
    monkeypatch.setattr(shortcuts, "_known", {})
    monkeypatch.setattr(attend, "_on_backend", lambda *given: seen.append(given[2]) or run(*given))
    q, (k, v) = calls.randn(3, 1, 4, calls.dim), (calls.strided(3, 9, 2, layout) for _ in "kv")
    torch.testing.assert_close(flash_attn_func(q, k, v), flash_attn_with_kvcache(q, k, v))
    assert [(keys.k.data_ptr(), keys.v.data_ptr()) for keys in seen] == [(k.data_ptr(), v.data_ptr())] * 2


def test_a_backend_that_reads_unused_slots_or_has_no_lse_is_passed_over(monkeypatch):
    def unfit(*arguments, **options):
        raise AssertionError("it was called")

    select, other = (
        attnlib.select,
        attnlib.wrap("unfit", prefill=unfit, decode=unfit, device=("cpu",), dtype=(torch.float32,)),
    )
    monkeypatch.setattr(attnlib, "select", lambda spec, **how: select(spec, **how) if "backend" in how else other)
    x = torch.ones(1, 1, 2, 64)
    assert torch.equal(flash_attn_with_kvcache(x, x, x), x)
    assert torch.equal(flash_attn_func(x, x, x, return_attn_probs=True)[0], x)
    sliced = torch.ones(2, 5, 2, 64)[:, :3]
    for _ in range(2):  # the second is a shortcut
        torch.testing.assert_close(flash_attn_func(sliced, sliced, sliced), sliced)


def test_a_cache_made_in_inference_mode_can_be_written_outside_it():
    with torch.inference_mode():
        caches = torch.zeros(2, 1, 4, 2, 8)
    x = torch.ones(1, 1, 2, 8)
    assert torch.equal(flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=0), x)


X, ONES, STARTS = torch.ones(2, 3, 4, 8), torch.ones(2, dtype=torch.int32), torch.tensor([0, 3, 6])
PACKED = {"cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS, "max_seqlen_q": 3, "max_seqlen_k": 3}


@pytest.mark.parametrize(
    "mistake",
    [
        {"dropout_p": 0.1},
        {"q": X.clone().requires_grad_()},
        {"q": X[0]},
        {"k": X[:, :, :3], "v": X[:, :, :3]},
        {"k": X.half()},
        {"v": X[..., :4]},
        {"softmax_scale": float("nan")},
        {"softcap": None},
        {"window_size": 4},
        {"window_size": (None, None)},
        {"window_size": (1.5, 0)},
        {"alibi_slopes": torch.ones(3, 4)},
        {"cu_seqlens_q": torch.tensor([0, 4, 3])},
        {"cu_seqlens_q": torch.tensor([0, 3, 7])},
        {"cu_seqlens_q": STARTS[:0]},
        {"cu_seqlens_k": STARTS[:2]},
        {"cu_seqlens_k": [0, 3, 6]},
        {"block_table": torch.tensor([[0], [2]]), "k": X, "v": X},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_a_refusal_names_the_argument(mistake):
    name = next(iter(mistake))
    packed = name.startswith(("cu_", "block_"))
    arguments = dict.fromkeys("qkv", X.flatten(0, 1)) | PACKED if packed else dict.fromkeys("qkv", X)
    flash_attn_func(X, X, X)  # its shortcut must not let the mistake through
    with pytest.raises(AttnlibError, match=rf"^{name}\b"):
        (flash_attn_varlen_func if packed else flash_attn_func)(**arguments | mistake)


@pytest.mark.parametrize(
    "mistake",
    [
        {"cache_seqlens": 4},
        {"cache_seqlens": -1},
        {"cache_seqlens": torch.tensor([0, 4])},
        {"cache_seqlens": ONES.float()},
        {"cache_seqlens": None},
        {"cache_batch_idx": torch.tensor([0, -1])},
        {"cache_batch_idx": ONES, "block_table": ONES[:, None]},
        {"cache_leftpad": 2 * ONES},
        {"block_table": torch.tensor([[0], [-1]])},
        {"v": None},
        {"rotary_cos": torch.ones(5, 4), "rotary_sin": torch.ones(5, 4)},
        {"rotary_sin": None, "rotary_cos": torch.ones(6, 4)},
        {"alibi_slopes": torch.ones(3)},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_a_refused_step_leaves_the_cache_as_it_was(mistake):
    caches = torch.zeros(2, 2, 6, 4, 8)
    with pytest.raises(AttnlibError, match=rf"\b{next(iter(mistake))}\b"):
        flash_attn_with_kvcache(X, *caches, **{"k": X, "v": X, "cache_seqlens": ONES} | mistake)
    assert not caches.any()
