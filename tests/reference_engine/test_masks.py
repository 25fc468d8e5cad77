"""Each model gets the mask that its own code builds."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, masking_utils

import attnlib
from attnlib.reference_engine.models.masks import MaskInfo, Rule
from tests.reference_engine import models
from tests.reference_engine.models import refused

HRM = {"head_dim": 8, "num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1}
CAUSAL_ONLY = attnlib.wrap("plain", decode=attnlib.get_backend("torch").decode, device="cpu", sliding_window=True)


def with_whole_prompt(model, prompt, max_tokens):
    tokens = list(prompt)
    for done in range(max_tokens):
        marks = torch.tensor([[1] * len(prompt) + [0] * done])
        tokens.append(int(model(torch.tensor([tokens]), token_type_ids=marks, use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("prefix_lm", [True, False])
def test_a_prompt_sees_itself_whole_where_the_config_says_so(tmp_path, prefix_lm):
    models.save(tmp_path, "hrm_text", **HRM, prefix_lm=prefix_lm)
    llm, judge = models.load(tmp_path, page_size=2, num_pages=16, max_num_batched_tokens=12), models.judge(tmp_path)
    prompts = [each["prompt_token_ids"] for each in models.prompts(7, 9, 1, 12)]
    prompts += [prompts[-1], prompts[-1][:8], [*prompts[-1][:-1], 5]]
    for llm.engine.overlap in (False, True):
        results = llm.generate([{"prompt_token_ids": each} for each in prompts], models.greedy(8), use_tqdm=False)
        assert models.tokens_of(results) == [with_whole_prompt(judge, each, 8) for each in prompts]
        assert any(each.num_cached_tokens for each in results) != prefix_lm
    assert llm.engine.scheduler.preemptions


def test_a_span_that_no_step_can_hold_is_refused(tmp_path):
    llm = models.load(models.save(tmp_path, "hrm_text", **HRM), max_num_batched_tokens=300)
    with refused("301 tokens .* one step; raise max_num_batched_tokens"):
        llm.generate(models.prompts(301))
    with refused("prompt_logprobs for no more than 256"):
        llm.generate(models.prompts(257), models.greedy(prompt_logprobs=0))


@pytest.mark.parametrize(("family", "settings"), [("llama4_text", {}), ("hrm_text", HRM)])
def test_a_backend_without_key_ranges_is_refused_before_weights_load(tmp_path, family, settings):
    models.config(family, **settings).save_pretrained(tmp_path)
    with pytest.raises(attnlib.UnsupportedError, match=r"plain cannot run .*key.ranges"):
        models.load(tmp_path, backend=CAUSAL_ONLY)


def test_llama_4_runs_from_its_checkpoint_with_a_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    config = AutoConfig.for_model("llama4", text_config=models.config("llama4_text").to_dict(), vision_config=tower)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    llm = models.load(tmp_path)
    assert [(spec.sliding_window, spec.key_ranges) for spec in llm.backends] == [(6, True), (None, False)]
    models.assert_greedy_like(model, llm, [15, 4], [6, 6])


def test_a_rule_is_read_from_the_function_and_not_from_its_size():
    padding, blocks = torch.zeros(1, dtype=torch.int64, device="meta"), torch.zeros(1, 3, device="meta")
    assert MaskInfo(masking_utils.sliding_window_causal_mask_function(5), 5, False).rule() == Rule(5)
    assert MaskInfo(masking_utils.chunked_causal_mask_function(5, padding), 5, False).rule() == Rule(5, chunked=True)
    for function in (
        masking_utils.sliding_window_causal_mask_function(6),
        masking_utils.sliding_window_bidirectional_mask_function(4),
        masking_utils.or_masks(
            masking_utils.sliding_window_causal_mask_function(5), masking_utils.blockwise_overlay(blocks)
        ),
    ):
        with refused("mask of its own"):
            MaskInfo(function, 5, False).rule()
    assert MaskInfo(function, 5, False).follows(Rule(5, wide_spans=True), with_span=True)
    assert not MaskInfo(function, 5, False).follows(Rule(5), with_span=True)
