"""transformers on a GPU's kernels."""

from copy import deepcopy

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, Gemma2Config
from transformers.masking_utils import sdpa_mask

import attnlib
from attnlib.integrations.transformers.attention import attend
from attnlib.integrations.transformers.masks import create_mask
from tests.integrations import models
from tests.integrations.models import padded, using
from tests.reference_engine.models import config, refused

pytestmark = pytest.mark.gpu


@torch.no_grad()
def test_gemma2_at_8192_tokens_is_as_accurate_as_eager_attention():
    settings = Gemma2Config(num_hidden_layers=2, vocab_size=models.VOCAB, initializer_range=0.05)  # Gemma-2-2B's layers
    model, ids = models.seeded(AutoModelForCausalLM, settings).to("cuda", torch.bfloat16), models.tokens(1, 8192).cuda()
    got, eager = (using(name, model)(ids).logits for name in ("attnlib", "eager"))
    want = model.float()(ids).logits
    assert (got - want).norm() <= 1.5 * (eager - want).norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])  # transformers compiles the steps over a static cache
@torch.no_grad()
def test_generating_is_as_accurate_as_eager_attention(cache):
    settings = config("gemma2", head_dim=128, query_pre_attn_scalar=128, initializer_range=0.2)
    model = models.seeded(AutoModelForCausalLM, settings).to("cuda", torch.bfloat16)
    inputs = {name: x.cuda() for name, x in padded("left").items()}
    ids, steps = models.generated(**inputs, cache_implementation=cache)(using("attnlib", model))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(steps) - 1), value=1)
    forced = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": len(steps)}
    eager = using("eager", model)(ids[:, :-1], **forced).logits
    want = model.float()(ids[:, :-1], **forced).logits
    assert (torch.stack(steps, 1) - want).norm() <= 2 * (eager - want).norm()


LONG = (150, 90)
MASKED = {
    "t5": lambda: padded("right", LONG) | {"decoder_input_ids": models.tokens(2, 7), "use_cache": False},
    "swin": lambda: {"pixel_values": models.pixels(8, 16).bfloat16()},
    "llama4": lambda: padded("right", LONG) | {"use_cache": False},
    "gemma3": lambda: models.with_gemma_images("right", LONG) | {"use_cache": False},
}


@pytest.mark.parametrize("family", MASKED)
@torch.no_grad()
def test_key_ranges_and_biases_are_as_accurate_as_eager_attention(family):
    model = deepcopy(getattr(models, family)(head_dim=64)).to("cuda", torch.bfloat16)
    inputs = {name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in MASKED[family]().items()}
    rows = inputs["attention_mask"].bool() if family in ("llama4", "gemma3") else ...
    with models.watched(attnlib.Attention, "run") as run:
        got, eager = (using(name, model)(**inputs).logits[rows] for name in ("attnlib", "eager"))
    inputs |= {name: x.float() for name, x in inputs.items() if name == "pixel_values"}
    want = model.float()(**inputs).logits[rows]
    assert any(call.args[0].spec.key_ranges or call.args[0].spec.bias for call in run.call_args_list)
    assert (got - want).norm() <= 2 * (eager - want).norm()


def layer_inputs(queries, side="left"):
    """A padded batch whose cache holds 700 keys, and the arguments of its mask."""
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(3, heads, tokens, 128, generator=generator, dtype=torch.bfloat16, device="cuda")
        for heads, tokens in ((8, queries), (2, 700), (2, 700))
    )
    real = padded(side, (700, 33, 411))["attention_mask"].bool().cuda()
    sizes = {"batch_size": 3, "q_length": queries, "kv_length": 700, "q_offset": 700 - queries}
    return q, k, v, sizes | {"attention_mask": real, "device": q.device}


@pytest.mark.parametrize("backend", ["triton", "fa3", "fa2", "flashinfer", "xformers", "torch"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("queries", [1, 5, 700])
@torch.no_grad()
def test_each_backend_reads_a_padded_cache_in_place(monkeypatch, backend, side, queries):
    """The view's heads overlap in memory, and it has sequences without queries and sequences without keys."""
    monkeypatch.setenv("ATTNLIB_BACKEND", backend)
    q, k, v, options = layer_inputs(queries, side)
    try:
        got, _ = attend(torch.nn.Module(), q, k, v, create_mask(**options))
    except attnlib.NoBackendError:
        pytest.skip(f"{backend} cannot run here")
    seen = sdpa_mask(**options, allow_is_causal_skip=False)
    want = scaled_dot_product_attention(q.double(), k.double(), v.double(), seen, enable_gqa=True)
    want = want.masked_fill(~seen.any(3, keepdim=True), 0).transpose(1, 2)
    torch.testing.assert_close(got.double(), want, atol=2e-2, rtol=2e-2)


@torch.no_grad()
def test_a_step_over_a_cache_takes_a_bias_for_each_row_and_a_hole():
    q, k, v, options = layer_inputs(1)
    options["attention_mask"][:, 680:690] = False
    bias = k[:, :1, None, :, 0].expand(-1, 8, -1, -1)
    got, _ = attend(torch.nn.Module(), q, k, v, create_mask(**options), position_bias=bias)
    both = torch.where(sdpa_mask(**options, allow_is_causal_skip=False), bias.double(), -torch.inf)
    want = scaled_dot_product_attention(q.double(), k.double(), v.double(), both, enable_gqa=True)
    torch.testing.assert_close(got.double(), want.transpose(1, 2), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_a_layer_never_waits_for_the_gpu(side):
    for queries, mode in ((700, "default"), (699, "error")):  # the first selects and compiles
        q, k, v, options = layer_inputs(queries, side)
        mask = create_mask(**options)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            out, _ = attend(torch.nn.Module(), q, k, v, mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert out.isfinite().all()


@torch.no_grad()
def test_streams_share_no_attention():
    q, k, v, _ = layer_inputs(1)
    torch.cuda.synchronize()
    with models.watched(attnlib.Attention, "run") as run:
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                attend(torch.nn.Module(), q, k, v, None)
    torch.cuda.synchronize()
    assert len({call.args[0] for call in run.call_args_list}) == 2


@torch.no_grad()
def test_a_captured_graph_is_refused():
    q, k, v, _ = layer_inputs(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = q * 2  # torch warns of an empty graph
        with refused("captured CUDA graph"):
            attend(torch.nn.Module(), doubled, k, v, None)


@torch.no_grad()
def test_a_whole_model_compiles_with_cuda_graphs():
    model = models.seeded(AutoModelForCausalLM, config("gemma2")).cuda()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for shortest in (4, 9, 2, 15):  # a warm-up, a capture and two replays
        inputs = {name: x.cuda() for name, x in padded("left", (19, shortest)).items()}
        run = models.logits(**inputs, use_cache=False)
        want = run(using("eager", model))
        using("attnlib", model)
        torch.testing.assert_close(run(compiled), want, atol=2e-3, rtol=0)


@torch.no_grad()
def test_generate_batch():
    model = using("eager", models.seeded(AutoModelForCausalLM, config("gemma2")).cuda())
    prompts = [models.tokens(4, 23)[i, :n].cuda() for i, n in enumerate((23, 2, 11, 7))]
    want = [models.generated(5, input_ids=each[None])(model)[0][0, len(each) :].tolist() for each in prompts]
    assert models.batched(using("attnlib", model), prompts, 5) == want
