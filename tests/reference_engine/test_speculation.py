"""Drafts from n-grams change how many steps an output takes, and nothing else."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import attnlib
from attnlib.reference_engine import SamplingParams
from attnlib.reference_engine.config import Speculation
from attnlib.reference_engine.execution import cuda_graphs
from attnlib.reference_engine.scheduling.drafts import draft_from, find_matches
from attnlib.reference_engine.scheduling.sequence import Draft
from tests.reference_engine import models
from tests.reference_engine.models import refused, tokens_of

NGRAM = {"method": "ngram", "num_speculative_tokens": 6, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# Held to three tokens, a random model repeats itself often, and not always in the same way.
FEW = dict.fromkeys([5, 6, 7], 100)
PROMPTS = [{"prompt_token_ids": each} for each in ([5, 6, 5, 7, 7, 6, 6, 5, 5], [9, 7], [6, 7, 5, 40, 7, 7, 5])]


def watch(llm):
    """Records the accepted nodes of each draft."""
    drafter, paths = llm.engine.drafter, []
    settle = drafter.settle
    drafter.settle = lambda sequence, draft, accepted: paths.append(accepted) or settle(sequence, draft, accepted)
    return paths


def test_a_draft_is_a_tree_of_what_followed_before():
    def draft(tokens, size, shortest=1, longest=2):
        sequence = models.sequence(tokens)
        matches = find_matches(sequence, Speculation(size, shortest, longest))
        return draft_from(sequence, matches, size) if matches else None

    assert draft([1, 2, 3, 4, 9, 1, 2, 3, 5, 8, 1, 2], 4) == Draft([3, 5, 8, 4], [-1, 0, 1, 0], [1, 2, 3, 2])
    assert draft([1, 2, 3, 0, 2, 4, 1, 2], 1).tokens == [3]  # the longer match wins over the later one
    assert draft([1, 2, 1], 5) == Draft([2, 1, 2, 1, 2], [-1, 0, 1, 2, 3], [1, 2, 3, 4, 5])
    assert draft([2, 3, 2, 2], 3, shortest=2) is draft([1], 3) is None


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "deepseek_v3", "llama4_text"])
def test_greedy_tokens_equal_transformers_through_chunking_preemption_and_prefix_hits(checkpoint, family):
    llm = models.load(
        checkpoint(family), page_size=2, num_pages=22, max_num_batched_tokens=16, speculative_config=NGRAM
    )
    judge, paths = models.judge(checkpoint(family)), watch(llm)
    bias = [[[token], 100.0] for token in FEW]
    expected = [models.greedy_tokens(judge, each["prompt_token_ids"], 30, sequence_bias=bias) for each in PROMPTS]
    for llm.engine.overlap in (False, True):
        results = llm.generate(PROMPTS, models.greedy(30, logit_bias=FEW, logprobs=0), use_tqdm=False)
        assert tokens_of(results) == expected
        for result in results:
            [output] = result.outputs
            scores = models.forced_logits(judge, result)[-30:].log_softmax(dim=1)[range(30), output.token_ids]
            found = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
            torch.testing.assert_close(torch.tensor(found), scores, atol=1e-3, rtol=0)
    # A later prompt reads the keys that drafts wrote.
    [first] = llm.generate({"prompt_token_ids": [7, 6, 5, 5, 6, 7, 7, 5]}, models.greedy(24, logit_bias=FEW))
    longer = first.prompt_token_ids + first.outputs[0].token_ids
    [again] = llm.generate({"prompt_token_ids": longer}, models.greedy(4, logit_bias=FEW))
    assert again.num_cached_tokens == 30
    assert again.outputs[0].token_ids == models.greedy_tokens(judge, longer, 4, sequence_bias=bias)
    assert llm.engine.scheduler.preemptions
    assert not llm.engine.scheduler.pool.ref_counts
    assert any(len(path) > 1 for path in paths)
    assert any(path != [*range(len(path))] for path in paths) == (family != "llama4_text")  # a side branch


@pytest.mark.parametrize("overlap", [False, True])
def test_seeded_requests_give_what_they_would_without_drafts(chat_model, llm, overlap):
    """So the distribution is the same too."""
    drafting = models.load(chat_model, skip_tokenizer_init=False, speculative_config=NGRAM)
    drafting.engine.overlap, paths = overlap, watch(drafting)
    usual = SamplingParams(seed=1, max_tokens=24, logit_bias=FEW, temperature=2)
    changes = [
        {"n": 2},
        {"top_k": 2, "top_p": 0.9},
        {"max_tokens": 7},
        {"stop_token_ids": [7], "min_tokens": 12},
        {"frequency_penalty": 0.5},
        {"guided_regex": "[&'(]{9}", "stop_token_ids": [2]},
        *({"stop": llm.get_tokenizer().decode(tokens), "seed": 2} for tokens in ([5, 6, 7], [7, 7, 5], [6, 6, 6])),
    ]
    params = [replace(usual, **each) for each in changes]
    found, expected = (each.generate(PROMPTS * 3, params, use_tqdm=False) for each in (drafting, llm))
    assert [each.outputs for each in found] == [each.outputs for each in expected]
    assert sum(map(len, paths)) == drafting.engine.drafter.accepted > 20
    assert not drafting.engine.scheduler.pool.ref_counts


def test_right_drafts_save_steps_and_wrong_ones_are_seldom_tried(checkpoint):
    llm = models.load(checkpoint("llama"), speculative_config=NGRAM)
    engine, paths, steps = llm.engine, watch(llm), 0
    engine.overlap = True
    request = engine.add([5, 5], models.greedy(72, logit_bias={5: 100}))
    while engine.busy:
        steps += bool(engine.step())
    assert (request.outputs[0].token_ids, steps) == ([5] * 72, 12)
    paths.clear()
    # Every token has a match in this prompt, and hardly any follows it as it did there.
    llm.generate({"prompt_token_ids": [*range(models.VOCAB)]}, SamplingParams(seed=0, temperature=99, max_tokens=130))
    assert paths == [[]] * 7


def test_a_request_is_aborted_while_its_draft_is_pending(checkpoint):
    engine = models.load(checkpoint("llama"), page_size=2, speculative_config=NGRAM).engine
    engine.overlap = True
    first, second = (engine.add([5, 5], models.greedy(20, logit_bias={5: 100})) for _ in range(2))
    engine.step(), engine.step()
    assert len(engine._pending.drafts) == 2
    engine.abort(first)
    while engine.busy:
        engine.step()
    assert (tokens_of([first, second]), engine.scheduler.pool.ref_counts) == ([[5], [5] * 20], {})


def test_drafts_are_verified_in_graphs(checkpoint, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(cuda_graphs, "_DRAFT_SIZES", [16])
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "speculative_config": NGRAM}
    llm = models.load(checkpoint("qwen3"), backend="triton", device=models.DEVICE, dtype="float32", **sizes)
    runner, paths, replayed = llm.engine.runner, watch(llm), []
    if models.DEVICE.type == "cpu":  # a replay is then the same call on the same buffers
        monkeypatch.setattr(cuda_graphs, "_capturing", lambda device: nullcontext(lambda call: call))
        runner.capture(16, 6)
    run = runner.graphs.run
    runner.graphs.run = lambda step: replayed.append((step.kind, (rows := run(step)) is not None)) or rows
    params = [models.greedy(n, logit_bias=FEW) for n in (10, 6)]
    found, expected = (each.generate(PROMPTS[::2], params) for each in (llm, models.load(checkpoint("qwen3"))))
    assert tokens_of(found) == tokens_of(expected)
    assert {each for kind, each in replayed if kind == "drafts"} == {True}
    assert any(path != [*range(len(path))] for path in paths)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("ngram", "must be a mapping"),
        ({"method": "eagle", "num_speculative_tokens": 2}, "any method or model but"),
        (NGRAM | {"model": "small"}, "any method or model but"),
        ({"method": "ngram"}, "num_speculative_tokens must be an integer"),
        (NGRAM | {"num_speculative_tokens": 64}, "num_speculative_tokens must be at most 63"),
        (NGRAM | {"prompt_lookup_min": 4}, "prompt_lookup_max must be at least 4"),
        (NGRAM | {"parallel_drafting": True}, "not supported with 'parallel_drafting'"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with refused(cause):
        models.load("never/read", speculative_config=settings)


def test_a_backend_without_trees_is_refused_before_weights_load(tmp_path):
    models.config("llama").save_pretrained(tmp_path)
    plain = attnlib.wrap("plain", decode=attnlib.get_backend("torch").decode, device="cpu")
    with pytest.raises(attnlib.UnsupportedError, match=r"plain cannot run .*tree"):
        models.load(tmp_path, backend=plain, speculative_config=NGRAM)
