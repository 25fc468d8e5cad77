"""Requests through `LLM`: stops, chat, refusals, and an engine that outlives them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import DEFAULT, patch

import pytest
from transformers import GenerationConfig

import attnlib
from attnlib.reference_engine import SamplingParams
from tests.reference_engine import models
from tests.reference_engine.models import greedy, refused, tokens_of


def complete(llm, prompt="Once", max_tokens=12, **options):
    return llm.generate(prompt, greedy(max_tokens, **options), use_tqdm=False)[0].outputs[0]


@pytest.fixture(scope="module")
def plain(llm):
    return complete(llm)


def assert_usable(llm, plain):
    assert not llm.engine.busy
    assert llm.engine.scheduler.pool.free == llm.num_pages
    assert complete(llm) == plain


def test_text_and_token_prompts_agree(llm, plain):
    ids = llm.get_tokenizer().encode("Once")
    results = llm.generate(["Once", {"prompt": "Once"}, {"prompt_token_ids": ids}], greedy(12))
    assert [(r.prompt, r.prompt_token_ids, r.outputs, r.finished) for r in results] == [
        (text, ids, [plain], True) for text in ("Once", "Once", None)
    ]
    assert (plain.text, plain.finish_reason) == (llm.get_tokenizer().decode(plain.token_ids), "length")
    assert llm.generate([]) == []


def test_each_prompt_has_its_own_params(llm, plain):
    results = llm.generate(["Once"] * 3, [greedy(2), SamplingParams(n=3, max_tokens=4), greedy(12)])
    assert [[len(output.token_ids) for output in result.outputs] for result in results] == [[2], [4, 4, 4], [12]]
    assert results[2].outputs == [plain]


def test_a_seed_holds_whatever_the_batch_and_through_preemption(llm, chat_model):
    params, [prompt, *others] = SamplingParams(seed=5, max_tokens=20), models.prompts(6, 9, 7)
    small = models.load(chat_model, page_size=2, num_pages=20, max_num_batched_tokens=5)
    crowded = small.generate([*others, prompt], [SamplingParams(), greedy(20), params])
    assert small.engine.scheduler.preemptions
    assert tokens_of(crowded)[2:] == tokens_of(llm.generate(prompt, params))
    assert tokens_of(crowded)[2:] != tokens_of(llm.generate(prompt, SamplingParams(seed=6, max_tokens=20)))


def test_the_engines_seed_repeats_unseeded_requests(chat_model):
    first, same, other = (tokens_of(models.load(chat_model, seed=n).generate(models.prompts(4))) for n in (0, 0, 1))
    assert first == same != other


def test_repetition_penalty_equals_transformers(llm, chat_model):
    [prompt] = models.prompts(150)
    expected = models.greedy_tokens(models.judge(chat_model), prompt["prompt_token_ids"], 12, repetition_penalty=1.7)
    assert complete(llm, prompt, repetition_penalty=1.7).token_ids == expected != complete(llm, prompt).token_ids


def test_stop_tokens_end_tokens_and_min_tokens(llm, plain, chat_model, tmp_path):
    token = plain.token_ids[3]
    head = plain.token_ids[: plain.token_ids.index(token) + 1]
    stopped = complete(llm, stop_token_ids=[token])
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (head, "stop", token)
    assert stopped.text == llm.get_tokenizer().decode(head[:-1])

    shutil.copytree(chat_model, tmp_path, dirs_exist_ok=True)
    GenerationConfig(eos_token_id=[0, token]).save_pretrained(tmp_path)
    ending = models.load(tmp_path, skip_tokenizer_init=False)
    ended = complete(ending)
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == (head, stopped.text, "stop", None)
    assert complete(ending, ignore_eos=True) == plain
    assert complete(ending, min_tokens=len(head) - 1) == ended
    longer = complete(ending, min_tokens=len(head)).token_ids
    assert len(longer) > len(head)
    assert token not in longer[: len(head)]


def test_a_stop_string_cuts_the_text(llm, plain):
    stop = next(char for char in plain.text[2:] if char.isalnum())
    output = complete(llm, stop=stop)
    assert (output.text, output.finish_reason, output.stop_reason) == (plain.text.split(stop)[0], "stop", stop)


def test_output_stops_at_the_context_or_the_pool(chat_model):
    short, small = models.load(chat_model, max_model_len=20), models.load(chat_model, num_pages=1)
    [prompt] = models.prompts(10)
    outputs = complete(short, prompt, 10**9), complete(short, prompt, None), complete(small, prompt, None)
    assert [(len(each.token_ids), each.finish_reason) for each in outputs] == [(n, "length") for n in (10, 10, 7)]
    with refused("too large for the pool: 10 prompt and 8 output tokens"):
        complete(small, prompt, 8)


def test_logprobs_equal_transformers(llm, chat_model):
    [result] = llm.generate(models.prompts(300), greedy(3, n=2, logprobs=2, prompt_logprobs=2))
    output, exact = result.outputs[1], models.forced_logits(models.judge(chat_model), result).log_softmax(dim=1)
    assert result.prompt_logprobs[0] is None
    entries, tokens = result.prompt_logprobs[1:] + output.logprobs, result.prompt_token_ids[1:] + output.token_ids
    for entry, token, row in zip(entries, tokens, exact, strict=True):
        assert entry.keys() == {token, *row.topk(2).indices.tolist()}
        assert [each.logprob for each in entry.values()] == pytest.approx(row[list(entry)].tolist(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < entry[token].rank <= (row > row[token] - 1e-3).sum()
        assert entry[token].decoded_token == llm.get_tokenizer().decode([token])
    assert output.cumulative_logprob == pytest.approx(exact[-3:].amax(dim=1).sum().item(), abs=1e-3)


@pytest.mark.parametrize("load", [models.load, models.through_transformers])
def test_logits_are_computed_only_where_they_are_used(chat_model, load):
    llm, rows = load(chat_model, max_num_batched_tokens=16), []
    run = llm.engine.runner.run
    llm.engine.runner.run = lambda chunks: rows.append(len(logits := run(chunks))) or logits
    llm.generate(models.prompts(40, 3), greedy(2))
    assert rows == [0, 0, 2, 2]


def test_chat_applies_the_template(llm):
    hello = [{"role": "user", "content": "Hi"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    results = llm.chat(hello, greedy()) + llm.chat([hello, parts], greedy())
    assert [result.prompt for result in results] == ["<s>user: Hi\nbot:"] * 3
    assert tokens_of(results) == tokens_of(llm.generate("<s>user: Hi\nbot:", greedy())) * 3


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "conversation is empty"),
        ("Hi", {}, "messages must be a list"),
        ([{"content": "Hi"}], {}, "a message must be"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "takes no images"),
        ([{"role": "user", "content": "Hi"}], {"chat_template": "{{ raise_exception('No users') }}"}, "No users"),
    ],
)
def test_a_bad_conversation_is_refused(llm, messages, options, cause):
    with refused(cause):
        llm.chat(messages, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ("x" * 512, {}, "too long.*max_model_len=512"),
        pytest.param("x" * 10**7, {}, "too long: 10000000 characters", id="huge"),
        ("x" * 510, {"min_tokens": 3}, "too long"),
        ({"prompt_token_ids": [1, 300]}, {}, "token id 300 .*0 to 299"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.5]}, {}, "must be an integer"),
        ({"prompt": "x", "cache_salt": "y"}, {}, "a prompt must be"),
        (None, {}, "a prompt must be"),
        ("\ud800", {}, "not valid Unicode"),
        ("x", {"stop_token_ids": [300]}, "stop_token_ids"),
        ("x", {"logprobs": 301}, "logprobs must be at most 300"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_is_named_and_harms_nothing(llm, plain, prompt, options, cause):
    with refused(f"request 1: .*{cause}"):
        llm.generate(["fine", prompt], [greedy(), greedy(**options)])
    assert_usable(llm, plain)


def test_a_refusal_spares_other_requests_and_the_prefix_cache(llm, plain):
    llm.generate("A prompt that fills a page")
    queued = llm.engine.add(llm.get_tokenizer().encode("Once"), greedy(12))
    with refused("empty"):
        llm.generate(["fine", ""])
    assert llm.generate("A prompt that fills a page")[0].num_cached_tokens == 16
    assert queued.outputs == [plain]


def test_params_must_match_the_prompts(llm):
    with refused("2 prompts, but sampling_params has 1"):
        llm.generate(["a", "b"], [greedy()])
    with refused("sampling_params must be"):
        llm.generate("a", {"temperature": 0})
    changed = greedy()
    changed.top_p = 7
    with refused("top_p"):
        llm.generate("a", changed)


def test_text_needs_a_tokenizer(chat_model):
    llm = models.load(chat_model)
    with refused("skip_tokenizer_init"):
        llm.generate("text")
    with refused("stop strings need a tokenizer"):
        llm.generate(models.prompts(3), greedy(stop="."))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("calls", [1, 2, 3])
def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable(llm, plain, overlap, calls):
    cache, prompt = llm.engine.runner.attention.caches[1], f"{overlap} {calls}, and long enough to fill a page"
    interrupt = patch.object(
        cache, "write", wraps=cache.write, side_effect=[DEFAULT] * (calls - 1) + [KeyboardInterrupt]
    )
    with interrupt, patch.object(llm.engine, "overlap", overlap), pytest.raises(KeyboardInterrupt):
        llm.generate([prompt, "second"])  # stops with one layer's keys written
    assert_usable(llm, plain)
    assert llm.generate(prompt)[0].num_cached_tokens == 0


def test_logits_that_overflow_are_an_error(chat_model):
    llm = models.load(chat_model, dtype="float16")
    llm.engine.runner.model.final_norm.weight.fill_(6e4)
    with pytest.raises(attnlib.AttnlibError, match="not finite"):
        llm.generate(models.prompts(4))


def test_engines_and_threads_share_a_process(llm, checkpoint):
    jobs = [llm, models.load(checkpoint("gemma2"))] * 3

    def run(engine):
        return tokens_of(engine.generate(models.prompts(5, 12), greedy(), use_tqdm=False))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, jobs)) == [run(engine) for engine in jobs[:2]] * 3


def test_progress_goes_to_stderr_when_asked(llm, capsys):
    llm.generate(["a", "b"], greedy(1), use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"], greedy(1))
    out, err = capsys.readouterr()
    assert not out
    assert "2/2" in err
