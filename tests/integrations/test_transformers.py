"""Models with `attn_implementation="attnlib"` give eager attention's float32 logits, or refuse."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache, LlamaModel

import attnlib
from attnlib.integrations.transformers import register, steps
from tests.forcing import lengths_alone
from tests.integrations import models
from tests.integrations.models import assert_like_eager, decoder, generated, logits, padded, tokens, using
from tests.reference_engine.models import config, refused

every_family = pytest.mark.parametrize("family", models.FAMILIES)
either_side = pytest.mark.parametrize("side", ["left", "right"])
either_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def selected(monkeypatch):
    """The specs for which a backend is selected."""
    steps._calls.cache_clear()
    specs, select = [], attnlib.select
    monkeypatch.setattr(attnlib, "select", lambda spec, **options: specs.append(spec) or select(spec, **options))
    return specs


@every_family
def test_forward(family):
    assert_like_eager(decoder(family), logits(input_ids=tokens(2, 17)))


@every_family
@either_side
def test_forward_with_padding(family, side):
    inputs = padded(side, (19, 14, 16))  # each token of right padding still has a key in its window
    assert_like_eager(decoder(family), logits(**inputs))
    inputs = padded(side)
    assert_like_eager(decoder(family), lambda model: model(**inputs).logits[inputs["attention_mask"].bool()])


@every_family
@either_side
@either_cache
def test_generate(family, side, cache):
    inputs = padded(side, (19, 4, 11) if side == "left" else (7, 3, 5))
    assert_like_eager(decoder(family), generated(**inputs, cache_implementation=cache))


@every_family
def test_a_cache_takes_several_tokens_after_a_hole(family):
    inputs = padded("right", (12, 9))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)

    def second_turn(model):
        cache = DynamicCache(config=model.config)
        model(**inputs, past_key_values=cache)
        return model(tokens(2, 8), attention_mask=mask, past_key_values=cache).logits

    assert_like_eager(decoder(family), second_turn)


@pytest.mark.parametrize(
    ("family", "marked_by"),
    [(family, "cu_seq_lens") for family in models.FAMILIES]
    + [(family, "position_ids") for family in ("llama", "gemma2", "mistral", "phi")],  # the others' masks ignore them
)
def test_packed_sequences_do_not_see_one_another(family, marked_by):
    lengths, ids = [9, 1, 1, 12], tokens(1, 23)
    marks = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if marked_by == "cu_seq_lens":
        marks |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, *lengths]).cumsum(0))
    want = torch.cat([using("eager", decoder(family))(each).logits for each in ids.split(lengths, 1)], 1)
    got = using("attnlib", decoder(family))(ids, **marks, use_cache=marked_by == "cu_seq_lens").logits
    torch.testing.assert_close(got, want, **models.TOLERANCE)


def test_qwen_vl_selects_for_its_tower_and_its_language_model_apart(selected):
    assert_like_eager(models.qwen_vl(), logits(**models.with_an_image()))
    assert {(spec.head_dim, spec.causal) for spec in selected} == {(80, False), (128, True)}


@either_cache
def test_qwen_vl_generates(cache):
    assert_like_eager(models.qwen_vl(), generated(4, **models.with_an_image(), cache_implementation=cache))


def test_layers_of_one_kind_share_a_plan(selected):
    deep = models.seeded(AutoModelForCausalLM, config("gemma2", num_hidden_layers=6, layer_types=None))
    using("attnlib", deep)(tokens(1, 20))
    assert [(spec.sliding_window, spec.soft_cap) for spec in selected] == [(6, 2.0), (None, 2.0)]


@either_cache
def test_deepseek_v3_gives_the_backend_its_own_v(cache, selected):
    assert_like_eager(models.deepseek_v3(), generated(3, **padded("left"), cache_implementation=cache))
    assert {(spec.head_dim, spec.head_dim_v) for spec in selected} == {(192, 128)}


@either_side
def test_deepseek_v3_runs_on_a_backend_whose_v_is_as_wide_as_k(side):
    with lengths_alone():
        assert_like_eager(models.deepseek_v3(), generated(3, **padded(side, (7, 3, 5))))


def test_gemma4_selects_for_its_wide_layers_apart(selected):
    assert_like_eager(models.gemma4(512), generated(3, **padded("left")))
    assert {spec.head_dim for spec in selected} == {8, 512}


def test_a_window_on_both_sides():
    inputs, model = padded("left"), models.seeded(AutoModel, config("modernbert", local_attention=6, pad_token_id=0))
    assert_like_eager(model, lambda model: model(**inputs)[0][inputs["attention_mask"].bool()])


def test_cross_attention():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.3}
    model = models.seeded(AutoModel, config("bart", decoder_attention_heads=4, **sizes))
    assert_like_eager(model, lambda model: model(**padded("right"), decoder_input_ids=tokens(3, 5))[0])


def test_a_mask_tensor_is_honoured():
    seen = torch.ones(12, 12, dtype=torch.bool).tril()
    seen[:5, :5] = True  # a prefix that sees itself whole
    additive = torch.where(seen, 0, -torch.inf)[None, None]
    want = using("eager", decoder("llama"))(tokens(2, 12), attention_mask=additive).logits
    for mask in (additive, seen.expand(2, 4, 12, 12)):
        got = using("attnlib", decoder("llama"))(tokens(2, 12), attention_mask=mask).logits
        torch.testing.assert_close(got, want, **models.TOLERANCE)


def test_a_forced_backend_runs_or_refuses(monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "reference")
    assert_like_eager(decoder("gpt_oss"), logits(**padded("left")))
    monkeypatch.setenv("ATTNLIB_BACKEND", "fa3")
    with pytest.raises(attnlib.NoBackendError, match="fa3"):
        using("attnlib", decoder("gpt_oss"))(tokens(1, 4))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not use Triton's interpreter")
def test_triton_reads_a_padded_cache_in_place(monkeypatch):
    monkeypatch.setenv("ATTNLIB_BACKEND", "triton")
    assert_like_eager(decoder("gemma2"), generated(2, **padded("left", (9, 3))))


CAUSAL = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
STARTS = torch.tensor([0, 2, 5])


@pytest.mark.parametrize(
    ("message", "inputs"),
    [
        ("bools or floats", {"attention_mask": CAUSAL.long()}),
        (r"broadcast to \[1, 4, 6, 6\]", {"attention_mask": CAUSAL[..., :5]}),
        ("output_attentions", {"output_attentions": True}),
        ("position_bias must be 4-D and broadcast", {"position_bias": torch.zeros(1, 3, 6, 6)}),
        ("passes head_mask.*sdpa", {"head_mask": torch.ones(4)}),
        ("cu_seq_lens_q must rise from 0 to 6", {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS}),
        ("cu_seq_lens_k must", {"cu_seq_lens_q": torch.tensor([0, 6])}),
    ],
)
def test_what_cannot_be_honoured_is_refused(message, inputs):
    with refused(message):
        using("attnlib", decoder("llama"))(tokens(1, 6), **inputs)


def test_dropout_is_refused():
    model = using("attnlib", models.seeded(AutoModelForCausalLM, config("llama", attention_dropout=0.1)))
    with refused("dropout"):
        model.train()(tokens(1, 6))


@either_side
def test_gradients_are_refused(side):
    with torch.enable_grad(), refused("no backward pass"):
        using("attnlib", decoder("llama"))(**padded(side))


@pytest.mark.parametrize(
    ("family", "advice"),
    [(family, "eager") for family in ("bloom", "mpt", "xglm", "deberta-v2", "wavlm", "xlnet", "fsmt", "mamba")]
    + [("git", "eager"), ("gpt_neo", "eager"), ("sam", "sdpa"), ("data2vec-vision", "sdpa")],
)
def test_a_model_that_would_not_call_attnlib_is_refused_as_it_loads(family, advice):
    register()
    with torch.device("meta"), refused(f'outside transformers. attention interface.*="{advice}"$'):
        AutoModel.from_config(AutoConfig.for_model(family), attn_implementation="attnlib")


def test_a_part_of_a_model_may_keep_its_own_attention(selected):
    class Listener(LlamaModel):
        def __init__(self, settings):
            super().__init__(settings)
            self.ear = AutoModel.from_config(config("deberta-v2"), attn_implementation="attnlib")
            self.post_init()

    register()
    Listener(config("llama", attn_implementation="attnlib")).eval()(tokens(1, 6))
    assert selected


def test_a_model_that_computes_with_its_mask_is_refused():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = using("attnlib", models.seeded(AutoModel, config("git", vision_config=tower)))
    with refused('outside transformers. attention interface.*"sdpa"'):
        model(tokens(1, 6))


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_model_may_slice_its_mask(kept):
    model, inputs = models.gemma4(), padded("left")
    rows = inputs["attention_mask"].bool()[:, -kept:]
    assert_like_eager(model, lambda model: model(**inputs, logits_to_keep=kept).logits[rows])


@either_cache
def test_a_model_that_slices_its_mask_generates(cache):
    assert_like_eager(models.gemma4(), generated(3, **padded("left"), cache_implementation=cache))
