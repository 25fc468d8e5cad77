"""vLLM's own layers, caches and metadata, driven as its model runner drives them."""

import inspect
from itertools import accumulate

import pytest
import torch
import vllm
from vllm.config import CacheConfig, CUDAGraphMode, DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backend_utils
from vllm.v1.engine import core
from vllm.v1.worker.gpu import attn_utils

from attnlib.integrations.vllm.backend import AttnlibBackend
from tests.backends.subjects import DTYPE, HEAD_DIM
from tests.cases import DEVICE, REFERENCE, assert_close
from tests.reference_engine.models import config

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
    "clamped window": (
        {"per_layer_sliding_window": 20, "mm_prefix_clamp_sliding_window": True},
        {"sliding_window": 20},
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

    def __init__(self, settings, kinds, backend=AttnlibBackend, layer=Attention):
        self.settings, self.kinds, self.history = settings, kinds, {}
        shared = {"num_kv_heads": KV_HEADS, "cache_config": settings.cache_config}
        shared |= {"attn_backend": backend} if layer is Attention else {}  # its subclasses ask vLLM's selector
        with set_default_torch_dtype(DTYPE), torch.device(DEVICE):
            self.layers = [
                layer(HEADS, HEAD_DIM, 0.2, prefix=f"layers.{i}", **shared, **OPTIONS[kind][0])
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
    made.compilation_config.cudagraph_capture_sizes = [16]
    set_layout(made, next(iter(LAYOUTS)))
    with set_current_vllm_config(made), torch.no_grad():
        yield made
    set_layout(made, None)
