"""The plug-in under vLLM's own layers, caches and metadata, against the reference. It needs vLLM, but no GPU."""

import gc
import inspect
import logging
import runpy
import subprocess
import sys
import weakref
from itertools import accumulate

import pytest
import torch

pytest.importorskip("vllm.config")

import vllm
from vllm.config import CacheConfig, CUDAGraphMode, DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import create_chunked_local_attention_backend
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import utils as backend_utils
from vllm.v1.engine import core
from vllm.v1.worker.gpu import attn_utils

import attnlib
from attnlib.integrations.vllm import register, releases
from attnlib.integrations.vllm.backend import AttnlibBackend
from tests.backends.subjects import DTYPE, HEAD_DIM, capture
from tests.cases import DEVICE, REFERENCE, assert_close
from tests.reference_engine.models import config, refused

RELEASE = vllm.__version_tuple__[:2]
HEADS, KV_HEADS, SEQS, PAGES, ROWS = 8, 2, 4, 6, 64
SLOPES = [2.0**-i for i in range(1, HEADS + 1)]
SINKS = torch.linspace(-1, 3, HEADS, device=DEVICE)
# vLLM's name for each option, and attnlib's.
OPTIONS = {
    "plain": ({}, {}),
    "window and cap": (
        {"per_layer_sliding_window": 20, "logits_soft_cap": 2.0},
        {"sliding_window": 20, "soft_cap": 2.0},
    ),
    "sinks and alibi": (
        {"sinks": SINKS, "alibi_slopes": SLOPES},
        {"sinks": SINKS, "alibi_slopes": torch.tensor(SLOPES, device=DEVICE)},
    ),
}
# Each order of a cache in memory that this release has, and what attnlib calls it.
LAYOUTS = {"NHD": "NHD", "HND": "HND"}
if RELEASE >= (0, 29):
    LAYOUTS = dict.fromkeys(["LBNHC", "BLNHC"], "NHD") | dict.fromkeys(["LBHNC", "LHBNC", "BLHNC", "BHLNC"], "HND")


def set_layout(settings, name):
    if RELEASE >= (0, 29):
        settings.cache_config.kv_cache_layout = name
    else:
        backend_utils.set_kv_cache_layout(name)


def call(function, **offered):
    """With those of the arguments that this release takes."""
    return function(**{name: offered[name] for name in inspect.signature(function).parameters if name in offered})


def divide_memory(settings):
    """vLLM's own plan for a cache of 8 MiB."""
    read = attn_utils.get_kv_cache_layer_configs if RELEASE >= (0, 35) else attn_utils.get_kv_cache_spec
    layers = [read(settings)]
    groups = [core.get_global_kv_cache_groups(settings, layers)] if RELEASE >= (0, 33) else []
    if RELEASE >= (0, 36):
        return core.plan_kv_cache(settings, layers, [2**23], *groups)[1][0]
    return core.get_kv_cache_configs(settings, layers, [2**23], *groups)[0]


class Runner:
    """Like vLLM's model runner, it keeps buffers at fixed addresses, and fills them for each step."""

    def __init__(self, settings, kinds, backend=AttnlibBackend):
        self.settings, self.kinds, self.history = settings, kinds, {}
        shared = {"num_kv_heads": KV_HEADS, "cache_config": settings.cache_config, "attn_backend": backend}
        with set_default_torch_dtype(DTYPE), torch.device(DEVICE):
            self.layers = [
                Attention(HEADS, HEAD_DIM, 0.2, prefix=f"layers.{i}", **shared, **OPTIONS[kind][0])
                for i, kind in enumerate(kinds)
            ]
            self.q, self.k, self.v = torch.zeros(ROWS, HEADS + 2 * KV_HEADS, HEAD_DIM).split(
                [HEADS, *[KV_HEADS] * 2], 1
            )
        self.caches = divide_memory(settings)
        self.groups, self.graphs, self.sizes = attn_utils.init_attn_backend(self.caches, settings, self.q.device)
        self.allocate()
        groups, self.generator = len(self.groups), torch.Generator().manual_seed(0)
        pages = torch.randperm(groups * SEQS * PAGES, generator=self.generator) + 1
        self.tables = pages.view(groups, SEQS, PAGES).to(DEVICE, torch.int32)
        self.lens = torch.zeros(SEQS, dtype=torch.int32, device=DEVICE)
        self.slots = torch.full((groups, ROWS), -1, device=DEVICE)

    def allocate(self):
        call(
            attn_utils.init_kv_cache,
            runner_kv_caches=[],
            forward_context=self.settings.compilation_config.static_forward_context,
            kv_cache_config=self.caches,
            attn_groups=[each for group in self.groups for each in group] if RELEASE >= (0, 32) else self.groups,
            device=self.q.device,
            cache_dtype=self.settings.cache_config.cache_dtype,
            kernel_block_sizes=self.sizes,
            vllm_config=self.settings,
        )

    def fill(self, query_lens):
        """Give the first sequences new tokens, and return what each layer should then say."""
        rows = sum(query_lens)
        for x in (self.q, self.k, self.v):
            x.copy_(torch.randn(x.shape, generator=self.generator))
        self.slots.fill_(-1)
        for seq, (start, n) in enumerate(zip(accumulate(query_lens, initial=0), query_lens, strict=False)):
            past = self.history.setdefault(seq, [])
            at = torch.arange(len(past), len(past) + n, device=DEVICE)
            self.slots[:, start : start + n] = self.tables[:, seq, at // 16] * 16 + at % 16
            past.extend(torch.stack([self.k, self.v], 1)[start : start + n])
        kv_lens = [len(self.history[seq]) if n else 0 for seq, n in enumerate(query_lens)]
        self.lens.copy_(torch.tensor(kv_lens + [0] * (SEQS - len(kv_lens))))
        k, v = torch.stack([each for seq, n in enumerate(query_lens) if n for each in self.history[seq]]).unbind(1)
        return [self.want(layer, kind, self.q[:rows], k, v, query_lens, kv_lens) for layer, kind in self.pairs]

    @property
    def pairs(self):
        return zip(self.layers, self.kinds, strict=True)

    def want(self, layer, kind, q, k, v, query_lens, kv_lens):
        q, k, v = (x.double() for x in (q, k, v))
        if layer.kv_cache_dtype == "fp8":
            scales = layer._k_scale.view(-1, 1), layer._v_scale.view(-1, 1)
            k, v = ((x / s).to(torch.float8_e4m3fn).double() * s for x, s in zip((k, v), scales, strict=True))
        return REFERENCE.prefill(q, k, v, query_lens, kv_lens, scale=0.2, **OPTIONS[kind][1]).to(DTYPE)

    def metadata(self, query_lens, tokens, **options):
        seqs, starts = len(query_lens), torch.tensor([*accumulate(query_lens, initial=0)], dtype=torch.int32)
        return attn_utils.build_attn_metadata(
            *(self.groups, seqs, tokens, starts.to(DEVICE), starts, max(query_lens), self.lens, PAGES * 16),
            *(self.tables[:, :seqs], self.slots[:, :tokens], self.caches),
            **{"seq_lens_cpu_upper_bound": self.lens.cpu(), **options},
        )

    def forward(self, metadata, tokens):
        slots = attn_utils.build_slot_mappings_by_layer(self.slots[:, :tokens], self.caches)
        with set_forward_context(metadata, self.settings, slot_mapping=slots):
            return [layer(self.q, self.k, self.v).view(self.q.shape) for layer in self.layers]

    def check(self, query_lens, **options):
        want, tokens = self.fill(query_lens), sum(query_lens)
        assert_all_close(self.forward(self.metadata(query_lens, tokens, **options), tokens), want)


def assert_all_close(outputs, wanted):
    for out, want in zip(outputs, wanted, strict=True):
        assert_close(out[: len(want)], want)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config("llama", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype=DTYPE, max_model_len=PAGES * 16)


@pytest.fixture
def settings(model):
    made = VllmConfig(model_config=model, cache_config=CacheConfig(block_size=16), device_config=DeviceConfig(DEVICE))
    made.scheduler_config.disable_hybrid_kv_cache_manager = False
    made.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    made.compilation_config.max_cudagraph_capture_size = 16
    set_layout(made, next(iter(LAYOUTS)))
    with set_current_vllm_config(made), torch.no_grad():
        yield made
    set_layout(made, None)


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
    with refused("causal attention only"):
        runner.check([3], causal=False)
    runner.layers[0].impl.scale = 0.3
    with refused("changed its scale"):
        runner.check([3])
    with refused("dual_chunk_attention_config"):
        Attention(HEADS, HEAD_DIM, 0.2, attn_backend=AttnlibBackend, dual_chunk_attention_config={})
    with refused("decoder attention only"):
        Attention(HEADS, HEAD_DIM, 0.2, attn_backend=AttnlibBackend, attn_type="encoder_only")


def test_vllms_rewritten_batches_are_refused(settings):
    with refused("ChunkedLocalAttention"):
        Runner(settings, ["plain"], create_chunked_local_attention_backend(AttnlibBackend, 32))


def objections(**changes):
    asked = dict.fromkeys(["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    asked |= {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 48}
    asked |= {"device_capability": DeviceCapability(9, 0), "attn_type": "decoder", "has_sliding_window": True}
    return AttnlibBackend.validate_configuration(**asked | changes)


def test_vllms_selector_accepts_what_attnlib_serves_and_no_more():
    assert not objections(has_sink=True, use_per_head_quant_scales=True, use_batch_invariant=True)
    beyond = [{"block_size": 8}, {"kv_cache_dtype": "nvfp4"}, {"use_mla": True}, {"use_non_causal": True}]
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
        runner.check([3], causal=False)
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
