"""The plug-in under vLLM's own layers, caches and metadata, against the reference. It needs vLLM, but no GPU."""

import gc
import subprocess
import sys
import weakref
from itertools import accumulate

import pytest
import torch

pytest.importorskip("vllm.config")

from vllm.config import CacheConfig, CUDAGraphMode, DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import create_chunked_local_attention_backend
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.utils import set_kv_cache_layout
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.worker.gpu import attn_utils

import attnlib
from attnlib.integrations.vllm.backend import AttnlibBackend
from tests.backends.subjects import DTYPE, HEAD_DIM, capture
from tests.cases import DEVICE, REFERENCE, assert_close
from tests.reference_engine.models import config, refused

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
        [self.caches] = get_kv_cache_configs(settings, [attn_utils.get_kv_cache_spec(settings)], [2**23])
        self.groups, self.graphs, self.sizes = attn_utils.init_attn_backend(self.caches, settings, self.q.device)
        self.allocate()
        groups, self.generator = len(self.groups), torch.Generator().manual_seed(0)
        pages = torch.randperm(groups * SEQS * PAGES, generator=self.generator) + 1
        self.tables = pages.view(groups, SEQS, PAGES).to(DEVICE, torch.int32)
        self.lens = torch.zeros(SEQS, dtype=torch.int32, device=DEVICE)
        self.slots = torch.full((groups, ROWS), -1, device=DEVICE)

    def allocate(self):
        layers, dtype = self.settings.compilation_config.static_forward_context, self.settings.cache_config.cache_dtype
        attn_utils.init_kv_cache([], layers, self.caches, self.groups, self.q.device, dtype, self.sizes, self.settings)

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
            scales = layer._k_scale, layer._v_scale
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
    with set_current_vllm_config(made), torch.no_grad():
        yield made
    set_kv_cache_layout(None)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_prompts_chunks_and_decodes(settings, layout):
    set_kv_cache_layout(layout)
    runner = Runner(settings, ["plain", "window and cap", "sinks and alibi", "window and cap"])
    for query_lens in ([33, 5], [1, 30, 17], [1, 1, 1], [1, 1, 1, 9]):
        runner.check(query_lens)
    runner.check([1, 4, 1, 2], seq_lens_cpu_upper_bound=None)
    assert runner.layers[0].kv_cache.is_contiguous() == (layout == "HND")


def test_an_fp8_cache_takes_the_layers_scales(settings):
    settings.cache_config.cache_dtype = "fp8"
    runner = Runner(settings, ["plain"])
    runner.layers[0]._k_scale.fill_(2.0**-6)
    runner.layers[0]._v_scale.fill_(2.0**-5)
    runner.check([33, 5])
    runner.check([1, 1])
    assert runner.layers[0].kv_cache.view(torch.float8_e4m3fn).float().abs().max() > 100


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


def test_scales_that_change_are_refused(settings):
    settings.cache_config.calculate_kv_scales = True
    with refused("calculate_kv_scales"):
        Runner(settings, ["plain"])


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
