"""Whole models under `torch.compile(fullgraph=True)`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModel, CompileConfig

from attnlib.integrations.transformers.attention import attend
from attnlib.integrations.transformers.masks import create_mask
from tests.integrations import models
from tests.integrations.models import decoder, generated, padded, using
from tests.reference_engine.models import config, refused


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def test_one_graph_serves_every_padding():
    model, compiler = models.gemma4(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for inputs in (padded("left"), padded("left", (19, 19, 3)), padded("right", (19, 17, 18))):
        inputs |= {"use_cache": False, "logits_to_keep": 3}
        want = using("eager", model)(**inputs).logits
        using("attnlib", model)
        torch.testing.assert_close(compiled(**inputs).logits, want, **models.TOLERANCE)
    assert compiler.frame_count == 1


def test_one_graph_serves_every_length():
    model, compiler = models.seeded(AutoModel, config("bert", num_hidden_layers=1)), CompileCounterWithBackend("eager")
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
    for inputs in (padded("right"), padded("right", (5, 9))):
        want = using("eager", model)(**inputs)[0]
        using("attnlib", model)
        torch.testing.assert_close(compiled(**inputs)[0], want, **models.TOLERANCE)
    assert compiler.frame_count == 1


def test_generate_compiles_its_steps_once():
    graphs = []
    settings = CompileConfig(backend=lambda graph, _: graphs.append(graph) or graph, mode=None, fullgraph=True)
    settings._compile_all_devices = True  # on a GPU, a static cache is enough
    run = generated(4, **padded("left"), cache_implementation="static", compile_config=settings)
    want = generated(4, **padded("left"))(using("eager", decoder("llama")))
    torch.testing.assert_close(run(using("attnlib", decoder("llama"))), want, **models.TOLERANCE)
    assert len(graphs) == 1


def test_a_compiled_layer_reads_each_mask_tensor():
    x, layer = torch.randn(1, 2, 6, 8, generator=torch.Generator().manual_seed(0)), torch.nn.Module()
    compiled = torch.compile(lambda mask: attend(layer, x, x, x, mask)[0], backend="aot_eager", fullgraph=True)
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool)
    for edit in (lambda: mask.tril_(2), mask.tril_, mask[..., 5, 2].zero_):  # key ranges, lengths, and a bias
        edit()
        want = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)
        torch.testing.assert_close(compiled(mask), want.transpose(1, 2))


def test_a_position_bias_passes_through_the_graph():
    model, inputs = models.t5(), padded("right") | {"decoder_input_ids": models.tokens(3, 5), "use_cache": False}
    want = using("eager", model)(**inputs).logits
    compiled = torch.compile(using("attnlib", model), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**inputs).logits, want, **models.TOLERANCE)


def test_a_compiled_rule_that_skips_keys_is_refused():
    def rule(batch, head, query, key):
        return (key == 0) | (key == query) | (query == 1)

    make = torch.compile(create_mask, backend="eager", fullgraph=True)
    with refused("skips keys.*4-D attention_mask"):
        make(batch_size=1, q_length=4, kv_length=4, mask_function=rule)
