"""Attention that is not plainly causal, under vLLM's own layers, against masks that are written out here.

On a GPU, vLLM's Triton backend must give the same results, which shows that these are the masks that vLLM means.
"""

from functools import partial
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("vllm.config")

from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    chunked_local_attention,
    cross_attention,
    encoder_only_attention,
)
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from attnlib.integrations.vllm.backend import AttnlibBackend
from tests.backends.subjects import DTYPE, HEAD_DIM, capture
from tests.cases import DEVICE, REFERENCE
from tests.integrations import vllm_runner
from tests.integrations.vllm_runner import HEADS, KV_HEADS, OPTIONS, ROWS, SEQS, Runner, assert_all_close
from tests.reference_engine.models import refused

model, settings = vllm_runner.model, vllm_runner.settings


@pytest.fixture(params=["attnlib", pytest.param("vllm", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    chosen = AttnlibBackend
    if request.param == "vllm":
        chosen = import_module("vllm.v1.attention.backends.triton_attn").TritonAttentionBackend
    for module in (chunked_local_attention, cross_attention, encoder_only_attention):
        monkeypatch.setattr(module, "get_attn_backend", lambda *_, **__: chosen)
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", torch.cuda.is_available())
    return chosen


def masked(rule, kind, q, k, v, query_lens, kv_lens):
    """`rule(sequence, query positions, key positions, window)` says what is seen."""
    options, outputs = OPTIONS[kind][1].copy(), []
    window = options.pop("sliding_window", 10**6)
    for seq, (q_, k_, v_) in enumerate(zip(q.split(query_lens), k.split(kv_lens), v.split(kv_lens), strict=True)):
        keys = torch.arange(len(k_), device=DEVICE)
        seen = rule(seq, keys[: len(q_), None] + len(k_) - len(q_), keys, window)
        inputs = q_.double(), k_.double(), v_.double(), [len(q_)], [len(k_)]
        outputs.append(REFERENCE.prefill(*inputs, scale=0.2, causal=False, bias=seen, **options))
    return torch.cat(outputs).to(DTYPE)


def both_ways(seq, i, j, window):
    return (i - j).abs() < window


class Ruled(Runner):
    def __init__(self, rule, *arguments, **options):
        super().__init__(*arguments, **options)
        self.rule = rule

    def want(self, layer, kind, *inputs):
        return masked(self.rule, kind, *inputs)


@pytest.fixture
def with_images(settings, monkeypatch):
    monkeypatch.setattr(type(settings.model_config), "is_mm_prefix_lm", True)
    return settings


def image_rule(spans, seq, i, j, window):
    seen = j <= i
    for first, last in spans.get(seq, ()):
        seen = seen | ((first <= i) & (i <= last) & (first <= j) & (j <= last))
    return seen & (i - j < window)


def test_images_see_themselves_whole(with_images, backend):
    spans = {0: [(2, 9), (12, 31)], 2: [(18, 26)], 3: []}
    runner = Ruled(partial(image_rule, spans), with_images, ["plain", "window and cap"], backend)
    # Two images; text after them; an image after cached keys, beside decodes; and decodes alone.
    for query_lens in ([35, 5], [9, 1, 17], [1, 1, 12, 3], [1, 1, 1, 1]):
        runner.check(query_lens, mm_req_doc_ranges={i: each for i, each in spans.items() if i < len(query_lens)})


@pytest.mark.parametrize("kind", ["clamped window", "window and cap"])
def test_an_image_that_is_longer_than_the_window(with_images, kind):
    def rule(seq, i, j, window):
        inside = (i >= 3) & (i <= 40) & (j >= 3) & (j <= 40)
        return image_rule({0: [(3, 40)]}, seq, i, j, window) | (inside & (kind != "clamped window"))

    Ruled(rule, with_images, [kind]).check([50], mm_req_doc_ranges={0: [(3, 40)]})


def test_drafts_beside_an_image_are_placed_by_the_lengths_on_the_device(with_images):
    spans = {0: [(2, 9)]}
    runner = Ruled(partial(image_rule, spans), with_images, ["plain"])
    with_images.speculative_config = type("Drafts", (), {"num_speculative_tokens": 2})
    runner.check([20, 3], mm_req_doc_ranges=spans, seq_lens_cpu_upper_bound=torch.tensor([20, 5]))


def test_a_model_may_keep_images_causal_in_some_layers(with_images):
    runner = Runner(with_images, ["plain"])
    want, metadata = runner.fill([12]), runner.metadata([12], 12, mm_req_doc_ranges={0: [(2, 9)]})
    assert metadata["layers.0"].mm_prefix_range
    metadata["layers.0"].mm_prefix_range = None  # as Gemma-4 does
    assert_all_close(runner.forward(metadata, 12), want)


def test_decodes_after_an_image_replay_a_graph(with_images):
    spans = {0: [(2, 9)]}
    runner = Ruled(partial(image_rule, spans), with_images, ["plain"])
    assert runner.graphs.min_cg_support == AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    metadata = runner.metadata([1] * SEQS, SEQS, for_cudagraph_capture=True)
    replay = capture(lambda: runner.forward(metadata, SEQS))
    runner.check([13, 7, 2, 9], mm_req_doc_ranges=spans)
    want = runner.fill([1] * SEQS)
    assert_all_close(replay(), want)


def test_images_with_alibi_are_refused(with_images):
    with refused("ALiBi with images"):
        Runner(with_images, ["sinks and alibi"])


def test_a_decoders_step_may_see_both_ways(settings, backend):
    # In a window on both sides, vLLM's Triton backend drops the values that a tile's first query does not see.
    kinds = ["plain", "window and cap"] if backend is AttnlibBackend else ["plain"]
    runner = Ruled(both_ways, settings, kinds, backend)
    for query_lens in ([33, 5], [4, 30, 17]):
        runner.check(query_lens, causal=False)
    runner.rule = partial(image_rule, {})
    runner.check([3, 1, 2])


def test_a_block_of_drafts_that_sees_both_ways_replays_a_graph(settings, monkeypatch):
    monkeypatch.setattr(type(settings), "num_speculative_tokens", 2)
    runner, tokens = Ruled(both_ways, settings, ["plain"]), 3 * SEQS
    metadata = runner.metadata([3] * SEQS, tokens, for_cudagraph_capture=True, causal=False)
    replay = capture(lambda: runner.forward(metadata, tokens))
    runner.check([13, 7, 2, 9], causal=False)
    want = runner.fill([3] * SEQS)
    assert_all_close(replay(), want)


def test_chunked_local_attention(settings, backend):
    def rule(seq, i, j, window):
        return (j <= i) & (i // 16 == j // 16)

    settings.scheduler_config.max_num_seqs = SEQS  # fewer than the chunks of a step
    layer = partial(chunked_local_attention.ChunkedLocalAttention, attention_chunk_size=16)
    runner = Ruled(rule, settings, ["plain"], layer=layer)
    for query_lens in ([35, 15, 14], [1, 1, 20, 33], [1, 1, 1, 1]):
        runner.check(query_lens)


def test_cross_attention_writes_the_encoders_keys_once_and_replays_a_graph(settings, backend, monkeypatch):
    monkeypatch.setattr(settings.model_config, "max_model_len", 16)  # shorter than what the encoder gives
    runner = Runner(settings, ["plain"], layer=cross_attention.CrossAttention)
    [layer], kv_lens, lengths = runner.layers, [40, 3, 17, 4], torch.zeros_like(runner.lens)
    host = np.array(kv_lens, np.int32)
    encoder = SimpleNamespace(
        get_extra_common_attn_kwargs=lambda *_: {"encoder_seq_lens": lengths, "encoder_seq_lens_cpu": host},
        get_extra_attn_kwargs=lambda *_: {},
    )

    def run(metadata, k=None, v=None):
        with set_forward_context(metadata, settings, slot_mapping={}):
            return [layer(runner.q, k, v).view(runner.q.shape)]

    def check(query_lens, forward):
        runner.fill(query_lens)
        outputs = forward(runner.metadata(query_lens, sum(query_lens), model_specific_attn_metadata=encoder))
        q = runner.q[: sum(query_lens)]
        want = REFERENCE.prefill(q.double(), k.double(), v.double(), query_lens, kv_lens, scale=0.2, causal=False)
        assert_all_close(outputs, [want.to(DTYPE)])

    k, v = torch.randn(2, sum(kv_lens), KV_HEADS, HEAD_DIM, generator=runner.generator).to(DEVICE, DTYPE)
    dummy = runner.metadata([1] * SEQS, SEQS, model_specific_attn_metadata=encoder, for_cudagraph_capture=True)
    replay = capture(partial(run, dummy)) if backend is AttnlibBackend else None
    lengths.copy_(torch.from_numpy(host))
    check([4, 6, 1, 2], partial(run, k=k, v=v))
    check([1, 2, 1, 1], run)
    check([1] * SEQS, (lambda _: replay()) if replay else run)


@pytest.mark.parametrize("wrapped", [True, False])
def test_an_encoder_attends_over_its_own_tokens(settings, backend, wrapped):
    query_lens, kinds = [33, 1, 20], ["plain", "window and cap"]
    make = partial(Attention, attn_backend=backend, attn_type="encoder_only")
    make = encoder_only_attention.EncoderOnlyAttention if wrapped else make
    vllm_runner.set_layout(settings, None)  # vLLM chooses one later
    with set_default_torch_dtype(DTYPE), torch.device(DEVICE):
        layers = [make(HEADS, HEAD_DIM, 0.2, num_kv_heads=KV_HEADS, prefix=x, **OPTIONS[x][0]) for x in kinds]
    q, k, v = torch.randn(ROWS, HEADS + 2 * KV_HEADS, HEAD_DIM).to(DEVICE, DTYPE).split([HEADS, KV_HEADS, KV_HEADS], 1)
    spec = AttentionSpec(block_size=16, num_kv_heads=KV_HEADS, head_size=HEAD_DIM, dtype=DTYPE)
    builder = layers[0].get_attn_backend().get_builder_cls()(spec, kinds, settings, q.device)
    starts, rows = torch.tensor([*accumulate(query_lens, initial=0)], dtype=torch.int32), sum(query_lens)
    unused = torch.zeros(3, 1, dtype=torch.int32, device=DEVICE), torch.zeros(rows, dtype=torch.int64, device=DEVICE)
    common = CommonAttentionMetadata(starts.to(DEVICE), starts, starts.diff().to(DEVICE), 3, rows, 33, 33, *unused)
    metadata = dict.fromkeys(kinds, builder.build(0, common))
    with set_forward_context(metadata, settings, slot_mapping=dict.fromkeys(kinds, unused[1])):
        outputs = [layer(q, k, v).view(q.shape) for layer in layers]
    inputs = q[:rows], k[:rows], v[:rows], query_lens, query_lens
    # vLLM's Triton backend leaves the soft-cap out of encoders.
    compared = kinds if backend is AttnlibBackend else kinds[:1]
    assert_all_close(outputs[: len(compared)], [masked(both_ways, kind, *inputs) for kind in compared])
    assert backend is not AttnlibBackend or builder.get_cudagraph_support(settings, spec) == AttentionCGSupport.NEVER
