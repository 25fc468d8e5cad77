"""Budgets, and what a slow or a dead grammar process does to the engine."""

from contextlib import closing, suppress

import psutil
import pytest

from attnlib.reference_engine import StructuredOutputsParams
from attnlib.reference_engine.text import grammar, guide
from attnlib.reference_engine.text.constraints import source_of
from attnlib.reference_engine.text.grammar import Budget
from tests.reference_engine import models
from tests.reference_engine.server.servers import until
from tests.reference_engine.test_grammar import guided

# Compiling takes time in the square of an object's properties.
SLOW_SCHEMA = {"prefixItems": [{"properties": {f"{name}{i}": {} for i in range(5000)}} for name in "abcdefgh"]}
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"


@pytest.fixture
def own(chat_model):
    """An engine, and a function that lists its processes: the first at depth 0, grammars' at 1 and requests' at 2."""
    before = set(psutil.Process().children())

    def processes(depth):
        found = set(psutil.Process().children()) - before
        with suppress(psutil.NoSuchProcess):
            for _ in range(depth):
                found = {child for each in found for child in each.children()}
        return list(found)

    with closing(models.load(chat_model, skip_tokenizer_init=False, max_num_seqs=2, page_size=4)) as llm:
        yield llm, processes
        left = [each for depth in range(3) for each in processes(depth)]
    until(lambda: not any(map(runs, left)))


def runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def step_until(engine, condition):
    while not condition():
        assert engine.busy
        engine.step()


@pytest.mark.parametrize(("budget", "cause"), [(Budget(seconds=0.1), "0.1 s of processor"), (Budget(mib=8), "8 MiB")])
def test_compiling_has_a_budget(own, budget, cause):
    llm, processes = own
    llm.engine.admission.grammars.budget = budget
    with models.refused(f"schema cannot be compiled: it needs more than {cause}"):
        llm.generate("Go", guided(guided_json=SLOW_SCHEMA), use_tqdm=False)
    until(lambda: not processes(1))


def test_masks_have_a_budget(own):
    llm, _ = own
    llm.engine.admission.grammars.budget = Budget(seconds=0.1)
    each = [guided(guided_grammar=AMBIGUOUS, max_tokens=240, logit_bias={256: -100}), guided(guided_regex="a{9}")]
    slow, quick = (result.outputs[0] for result in llm.generate(["Go"] * 2, each, use_tqdm=False))
    assert (slow.finish_reason, quick.text) == ("error", "a" * 9)
    assert slow.stop_reason == "the grammar failed: it needs more than 0.1 s of processor time"


@pytest.mark.parametrize("overlap", [False, True])
def test_a_late_mask_stalls_its_request_alone_and_changes_no_token(own, overlap):
    llm, processes = own
    engine, prompt = llm.engine, [5, 6, 7]
    each = [guided(guided_regex="[a-z]{20}", n=2, logprobs=0), guided(guided_regex="[a-z]{20}"), models.greedy(20)]
    expected = llm.generate([{"prompt_token_ids": prompt}] * 3, each, use_tqdm=False)
    until(lambda: not processes(2))

    engine.overlap, engine.mask_seconds = overlap, 0
    slow = engine.add(prompt, each[0])
    step_until(engine, lambda: len(slow.outputs[0].token_ids) > 3)
    [process] = processes(2)
    process.suspend()
    try:  # its two completions would fill the batch, and another request has the same grammar
        others = [engine.add(prompt, params) for params in each[1:]]
        step_until(engine, lambda: all(request.finished for request in others))
        assert not any(output.finish_reason for output in slow.outputs)
    finally:
        process.resume()
    step_until(engine, lambda: not engine.busy)
    for request, wanted in zip([slow, *others], expected, strict=True):
        assert [output.token_ids for output in request.outputs] == [output.token_ids for output in wanted.outputs]
    assert slow.outputs[1].cumulative_logprob == pytest.approx(expected[0].outputs[1].cumulative_logprob, abs=1e-3)
    assert engine.scheduler.pool.free == engine.scheduler.pool.num_pages


def test_a_request_that_is_aborted_ends_its_process(own):
    llm, processes = own
    request = llm.engine.add([5], guided(guided_regex="a{99}", n=3))
    step_until(llm.engine, lambda: len(request.outputs[0].token_ids) > 2)
    [process] = processes(2)
    llm.engine.abort(request)
    until(lambda: not runs(process))


def test_killed_processes_fail_only_the_request_that_was_running(own):
    llm, processes = own
    params = guided(guided_regex="a{99}")
    request = llm.engine.add([5], params)
    step_until(llm.engine, lambda: len(request.outputs[0].token_ids) > 2)
    killed = [each for depth in range(3) for each in processes(depth)]
    for each in killed:
        each.kill()
    until(lambda: not any(runs(each) or (each.is_running() and each.num_threads() > 1) for each in killed))
    step_until(llm.engine, lambda: request.finished)
    assert request.outputs[0].stop_reason == "the grammar failed: its process has ended"
    assert llm.generate("Go", params, use_tqdm=False)[0].outputs[0].text == "a" * 99


def test_prompts_of_one_call_share_a_process_for_each_grammar(own, monkeypatch):
    llm, _ = own
    forks, channel = [], guide.Channel
    monkeypatch.setattr(guide, "Channel", lambda parent: forks.append(parent) or channel(parent))
    regexes = ["abc", "xyz"] * 4
    results = llm.generate(["Go"] * 8, [guided(guided_regex=each) for each in regexes], use_tqdm=False)
    assert ([result.outputs[0].text for result in results], len(forks)) == (regexes, 2)


def test_a_batch_may_have_more_grammars_than_the_cache(own, monkeypatch):
    llm, processes = own
    monkeypatch.setattr(grammar, "CACHED_GRAMMARS", 2)
    results = llm.generate(["Go"] * 8, [guided(guided_regex=f"x{i}y") for i in range(8)], use_tqdm=False)
    assert [result.outputs[0].text for result in results] == [f"x{i}y" for i in range(8)]
    until(lambda: len(processes(1)) == 2)
    assert llm.engine.admission.grammars.find(source_of(StructuredOutputsParams(regex="x7y")))
