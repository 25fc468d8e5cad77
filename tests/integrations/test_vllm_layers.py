"""The plug-in under vLLM's own layers, caches and metadata, against the reference. It needs vLLM, but no GPU."""

import gc
import inspect
import logging
import runpy
import subprocess
import sys
import weakref

import pytest
import torch

pytest.importorskip("vllm.config")

import vllm
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import utils as backend_utils

import attnlib
from attnlib.integrations.vllm import register, releases
from attnlib.integrations.vllm.backend import AttnlibBackend
from tests.backends.subjects import HEAD_DIM, capture
from tests.cases import DEVICE
from tests.integrations import vllm_runner
from tests.integrations.vllm_runner import (
    HEADS,
    KV_HEADS,
    LAYOUTS,
    RELEASE,
    ROWS,
    SEQS,
    Runner,
    assert_all_close,
    set_layout,
)
from tests.reference_engine.models import refused

model, settings = vllm_runner.model, vllm_runner.settings


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prompts_chunks_and_decodes(settings, layout):
    set_layout(settings, layout)
    runner = Runner(settings, ["plain", "window and cap", "sinks and alibi", "window and cap"])
    for query_lens in ([33, 5], [1, 30, 17], [1, 1, 1], [1, 1, 1, 9]):
        runner.check(query_lens)
    runner.check([1, 4, 1, 2], seq_lens_cpu_upper_bound=None)
    layer, builder = runner.layers[0], runner.metadata([1], 1)["layers.0"].builder
    assert builder.attentions["layers.0"].spec.layout == LAYOUTS[layout]
    assert (layer.kv_cache.stride(1) > layer.kv_cache.stride(2)) == (LAYOUTS[layout] == "HND")


def test_an_fp8_cache_takes_the_layers_scales(settings):
    settings.cache_config.cache_dtype = "fp8"
    runner = Runner(settings, ["plain"])
    runner.layers[0]._k_scale.fill_(2.0**-6)
    runner.layers[0]._v_scale.fill_(2.0**-5)
    runner.check([33, 5])
    runner.check([1, 1])
    assert runner.layers[0].kv_cache.view(torch.float8_e4m3fn).float().abs().max() > 100


@pytest.mark.parametrize("shape", [(), (1,), (KV_HEADS,)])
def test_scales_that_are_rewritten_in_place_reach_steps_and_graphs(settings, shape):
    settings.cache_config.cache_dtype = "fp8"
    runner = Runner(settings, ["plain"])
    [layer] = runner.layers
    layer._k_scale, layer._v_scale = torch.ones(shape, device=DEVICE), torch.ones(shape, device=DEVICE)
    metadata = runner.metadata([1] * SEQS, SEQS, for_cudagraph_capture=True)
    replay = capture(lambda: runner.forward(metadata, SEQS))
    layer.kv_cache = layer.kv_cache[:]  # a new view of the same memory must leave the graph its scales
    for power, replaying in ((-6, False), (-4, True)):
        powers = power + torch.arange(layer._k_scale.numel()).view(shape)
        layer._k_scale.copy_(2.0**powers)
        layer._v_scale.copy_(2.0 ** (powers + 1))
        runner.history.clear()
        if replaying:
            want = runner.fill([1] * SEQS)
            assert_all_close(replay(), want)
        else:
            runner.check([9, 5])
        # Stale scales would give nearly the same output, but not the same bytes.
        stored = layer.kv_cache.view(torch.float8_e4m3fn)[runner.tables[0, 0, 0], :, 0, :HEAD_DIM]
        assert stored.float().equal((runner.k[0].float() / layer._k_scale.view(-1, 1)).to(stored.dtype).float())


def test_a_step_that_runs_again_is_planned_again(settings):
    """A drafter may advance the lengths on the device, and keep its metadata."""
    runner = Runner(settings, ["plain", "plain"])
    runner.check([13, 7, 2, 9])
    metadata = runner.metadata([1] * SEQS, SEQS)
    for _ in range(2):
        want = runner.fill([1] * SEQS)
        assert_all_close(runner.forward(metadata, SEQS), want)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_padded_decode_graph_follows_vllms_buffers(settings, monkeypatch, queries):
    monkeypatch.setattr(VllmConfig, "num_speculative_tokens", queries - 1)
    runner, tokens = Runner(settings, ["plain", "window and cap"]), SEQS * queries
    assert runner.graphs.min_cg_support == AttentionCGSupport.UNIFORM_BATCH
    metadata = runner.metadata([queries] * SEQS, tokens, for_cudagraph_capture=True)
    replay = capture(lambda: runner.forward(metadata, tokens))
    for seqs in (4, 2, 3):
        runner.check([13, 7, 2, 9])
        query_lens = [queries] * seqs + [0] * (SEQS - seqs)
        want, metadata = runner.fill(query_lens), runner.metadata(query_lens, tokens)
        outputs = replay()
        assert_all_close(outputs, want)
        assert not any(out[seqs * queries : tokens].any() for out in outputs)  # which only a bucket's plan ensures


def test_lengths_on_the_host_are_not_believed_under_speculation(settings):
    runner = Runner(settings, ["plain"])
    settings.speculative_config = type("Drafts", (), {"num_speculative_tokens": 2})
    runner.check([20, 3], seq_lens_cpu_upper_bound=torch.tensor([20, 5]))


def test_a_cache_that_vllm_replaces_is_let_go(settings):
    runner = Runner(settings, ["plain"])
    runner.check([5])
    storage = weakref.ref(runner.layers[0].kv_cache.untyped_storage())
    runner.allocate()
    gc.collect()
    assert storage() is None
    runner.history.clear()
    runner.check([7, 2])


def test_a_pass_without_metadata_gives_zeros(settings):
    [out] = Runner(settings, ["plain"]).forward(None, ROWS)
    assert not out.any()


@pytest.mark.gpu
def test_a_mixed_batch_cannot_be_captured(settings):
    runner = Runner(settings, ["plain"])
    runner.fill([20, 1])
    metadata = runner.metadata([20, 1], 21)
    with refused("decode batches only"):
        capture(lambda: runner.forward(metadata, 21))


def test_what_cannot_be_honoured_is_refused(settings):
    runner = Runner(settings, ["plain"])
    with refused("mix causal and other requests"):
        runner.check([3], causal=torch.ones(1))
    runner.layers[0].impl.scale = 0.3
    with refused("changed its scale"):
        runner.check([3])
    with refused("dual_chunk_attention_config"):
        Attention(HEADS, HEAD_DIM, 0.2, attn_backend=AttnlibBackend, dual_chunk_attention_config={})
    with refused("of the type encoder"):
        Attention(HEADS, HEAD_DIM, 0.2, attn_backend=AttnlibBackend, attn_type="encoder")


def test_steps_that_vllm_rewrites_in_another_way_are_refused(settings):
    with refused("FastPrefillAttentionBuilder"):
        Runner(settings, ["plain"], backend_utils.create_fast_prefill_custom_backend("Fast", AttnlibBackend))


def objections(**changes):
    asked = dict.fromkeys(["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    asked |= {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 48}
    asked |= {"device_capability": DeviceCapability(9, 0), "attn_type": "decoder", "has_sliding_window": True}
    return AttnlibBackend.validate_configuration(**asked | changes)


def test_vllms_selector_accepts_what_attnlib_serves_and_no_more():
    assert not objections(has_sink=True, use_per_head_quant_scales=True, use_batch_invariant=True)
    assert not objections(use_non_causal=True, use_mm_prefix=True)
    assert not objections(attn_type="encoder_only") + objections(attn_type="encoder_decoder")
    beyond = [{"block_size": 8}, {"kv_cache_dtype": "nvfp4"}, {"use_mla": True}, {"attn_type": "encoder"}]
    beyond += [{"use_adaptive_verification": True}] if RELEASE >= (0, 28) else []
    assert all(objections(**each) for each in beyond)


@pytest.fixture
def warned(caplog, monkeypatch):
    monkeypatch.setattr(releases.log, "handlers", [caplog.handler])
    monkeypatch.setattr(releases.log, "propagate", False)
    return lambda: [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("version", "count"), [("0.25.1", 1), ("0.26.0", 0), ("0.35.1rc1+cpu", 0), ("0.36.0", 1), ("dev", 1)]
)
def test_an_untested_release_gets_one_warning(settings, monkeypatch, warned, version, count):
    monkeypatch.setattr(vllm, "__version__", version)
    Runner(settings, ["plain", "window and cap"], runpy.run_path(inspect.getfile(AttnlibBackend))["AttnlibBackend"])
    assert len(warned()) == count
    assert all("tested on vLLM 0.26 to 0.35" in each for each in warned())


def test_a_failure_names_both_versions(settings, monkeypatch, warned):
    both = f"attnlib {attnlib.__version__} in vLLM {vllm.__version__}"
    runner = Runner(settings, ["plain"])
    with pytest.raises(attnlib.UnsupportedError) as refusal:
        runner.check([3], causal=torch.ones(1))
    assert refusal.value.__notes__ == [f"This is {both}."]
    monkeypatch.setattr(runner.groups[0][0].get_metadata_builder(0), "vllm_config", object())
    with pytest.raises(attnlib.UnsupportedError, match=f"{both} failed .* no attribute"):
        runner.check([3])
    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend")
    with pytest.raises(attnlib.UnsupportedError, match=f"{both} failed .*cannot import"):
        runpy.run_path(inspect.getfile(AttnlibBackend))
    monkeypatch.delattr("vllm.v1.attention.backends.registry.register_backend")
    register()  # it runs in every vLLM, chosen or not, so it only warns
    assert warned()[-1].startswith(f"{both} cannot register")


def test_a_forced_backend_that_cannot_serve_says_why(settings, monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "xformers")
    with pytest.raises(attnlib.NoBackendError, match="xformers"):
        Runner(settings, ["plain"])


REGISTERING = """
import sys
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends, register_backend
from attnlib.integrations.vllm import register

register()
assert [each for each in Backends if each.is_overridden()] == [Backends.CUSTOM]
assert not {"attnlib.integrations.vllm.backend", "attnlib.backends"} & set(sys.modules)
assert Backends.CUSTOM.get_class().__name__ == "AttnlibBackend"
register_backend(Backends.CUSTOM, "another.Backend")
register()
assert Backends.CUSTOM.get_path() == "another.Backend"
"""


def test_registering_loads_nothing_and_displaces_no_one():
    assert subprocess.run([sys.executable, "-c", REGISTERING]).returncode == 0
