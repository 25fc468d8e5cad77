"""What one server answers, to good requests and bad, alone and in a crowd."""

import asyncio
import json

import httpx
import pytest

from attnlib.reference_engine import SamplingParams
from attnlib.reference_engine.server import protocol
from attnlib.reference_engine.text.constraints import MAX_GRAMMAR_CHARS
from tests.reference_engine import models
from tests.reference_engine.server.servers import CONTEXT, ENDLESS, KEY, error_of, events, serving

pytestmark = pytest.mark.forks

QUEUE = 256
HELLO = [{"role": "user", "content": "Hello"}]
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    flags = "--served-model-name", "tiny", "--served-model-name", "alias", "--max-queue", QUEUE, "--max-num-seqs", 64
    with serving(
        tmp_path_factory.mktemp("server"), long_model, *flags, "--page-size", 16, "--num-pages", 8200
    ) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def post_raw(server, route, content):
    """Sent as JSON, whether or not it is."""
    return server.http.post(route, content=content, headers={"Content-Type": "application/json"})


def choices(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def test_it_listens_on_loopback_under_each_name(server):
    assert server.address[0] == "127.0.0.1"
    assert [model.id for model in server.openai.models.list()] == ["tiny", "alias"]
    assert server.complete(prompt="a", max_tokens=1, model="alias").json()["model"] == "alias"
    assert server.complete(prompt="a", max_tokens=1).json()["model"] == "tiny"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1},
        {"stop_token_ids": list(range(200)), "min_tokens": 3, "include_stop_str_in_output": True, "ignore_eos": True},
        {"guided_grammar": 'start: "a" | "b" start', "stop_token_ids": [256], "skip_special_tokens": False},
    ],
)
def test_several_prompts_get_what_the_offline_engine_gives(server, llm, options):
    options = {"n": 2, "seed": 7, "max_tokens": 12} | options
    prompts = models.prompts(3, 20)
    outputs = [o for result in llm.generate(prompts, SamplingParams(**options), use_tqdm=False) for o in result.outputs]
    body = {"prompt": [prompt["prompt_token_ids"] for prompt in prompts], "return_token_ids": True, **options}
    whole = server.complete(**body)
    assert [(c["text"], c["token_ids"], c["finish_reason"], c["stop_reason"]) for c in choices(whole)] == [
        (o.text, o.token_ids, o.finish_reason, o.stop_reason) for o in outputs
    ]
    made = sum(len(output.token_ids) for output in outputs)
    assert whole.json()["usage"] == {"prompt_tokens": 23, "completion_tokens": made, "total_tokens": 23 + made}

    with server.stream(**body, stream_options={"include_usage": True, "continuous_usage_stats": True}) as response:
        *chunks, last = events(response.iter_lines())
    assert (last["choices"], last["usage"]) == ([], whole.json()["usage"])
    counted, texts = 0, [""] * 4
    for chunk in chunks:
        [choice] = chunk["choices"]
        counted += len(choice["token_ids"])
        texts[choice["index"]] += choice["text"]
        assert chunk["usage"]["completion_tokens"] == counted
    assert texts == [output.text for output in outputs]


def test_chat_takes_parts_and_the_templates_options(server, llm):
    [result] = llm.chat(HELLO, models.greedy(6), add_generation_prompt=False, use_tqdm=False)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    body = {"messages": messages, "temperature": 0, "max_completion_tokens": 6, "add_generation_prompt": False}
    [choice] = choices(server.http.post(CHAT, json=body | {"chat_template_kwargs": {"enable_thinking": False}}))
    assert choice["message"] == {"role": "assistant", "content": result.outputs[0].text}


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, llm, max_tokens):
    [result] = llm.generate("aéb", models.greedy(3, logprobs=1, prompt_logprobs=1), use_tqdm=False)
    [output], size = result.outputs, 4 + max_tokens
    positions = zip(result.prompt_logprobs + output.logprobs, result.prompt_token_ids + output.token_ids, strict=True)
    expected = [at and pytest.approx(at[token].logprob, abs=1e-4) for at, token in positions][:size]
    body = {"prompt": result.prompt_token_ids, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    [choice] = choices(server.complete(**body))
    scores = choice["logprobs"]
    assert choice["text"] == "aéb" + (output.text if max_tokens else "")
    assert scores["token_logprobs"] == expected
    assert (scores["tokens"][:4], scores["text_offset"][:4]) == (["a", r"bytes:\xc3", r"bytes:\xa9", "b"], [0, 1, 1, 2])
    assert [top and top[token] for token, top in zip(scores["tokens"], scores["top_logprobs"], strict=True)] == expected
    with server.stream(**body) as response:
        chunks = [chunk["choices"][0] for chunk in events(response.iter_lines())]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for name in ("tokens", "text_offset"):
        assert [each for chunk in chunks for each in chunk["logprobs"][name]] == scores[name]


def test_nulls_and_options_that_ask_for_nothing_are_accepted(server):
    nothing = {"best_of": 1, "logit_bias": {}, "suffix": None, "stop": None, "n": None, "tools": [], "user": "me"}
    assert server.complete(prompt="a", **nothing).json()["usage"]["completion_tokens"] == 16


HARMLESS = {
    "metadata": {"run": "7"},
    "prompt_cache_key": "key",
    "prompt_cache_options": {"ttl": "30m"},
    "safety_identifier": "someone",
    "request_id": "1",
    "priority": 0,
    "function_call": "none",
    "echo": False,
    "store": False,
    "service_tier": "auto",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "length_penalty": 1.0,
}


@pytest.mark.parametrize(("route", "body"), [(TEXT, {"prompt": "a"}), (CHAT, {"messages": HELLO})], ids=[TEXT, CHAT])
def test_harmless_fields_change_nothing(server, route, body):
    body = body | {"temperature": 0, "max_tokens": 4}
    assert choices(server.http.post(route, json=body | HARMLESS)) == choices(server.http.post(route, json=body))


def test_text_becomes_tokens_and_comes_back_even_past_the_context(server, llm):
    tokenizer, text = llm.get_tokenizer(), "<s>é" + "a" * CONTEXT
    answer = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["tokens"] == tokenizer.encode(text)
    assert (answer["count"], answer["max_model_len"], answer["token_strs"][0]) == (CONTEXT + 3, CONTEXT, "<s>")
    assert server.http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}
    assert server.http.post("/tokenize", json={"prompt": "", "add_special_tokens": False}).json()["tokens"] == []


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "tools": []}, "tools goes with messages"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "'chat_template' is not supported"),
        ("/tokenize", {"prompt": "a" * (protocol.MAX_TOKENIZED + 1)}, f"the limit is {protocol.MAX_TOKENIZED}"),
        ("/detokenize", {"tokens": [1] * (protocol.MAX_TOKENIZED + 1)}, f"the limit is {protocol.MAX_TOKENIZED}"),
        ("/detokenize", {"tokens": [models.VOCAB]}, "token id 300"),
        ("/detokenize", {"tokens": ["a"]}, "tokens.0"),
    ],
)
def test_the_tokenizers_routes_refuse_with_a_cause(server, route, body, cause):
    assert cause in error_of(server.http.post(route, json=body), 400)["message"]


REFUSALS = [
    (CHAT, {"echo": True}, "'echo' is not supported"),
    (CHAT, {"priority": 1}, "'priority' is not supported"),
    (CHAT, {"logit_bias": {"word": 5}}, "logit_bias"),
    (TEXT, {"prompt": None}, "prompt: Field required"),
    (TEXT, {"prompt": ""}, "the prompt is empty"),
    (TEXT, {"prompt": []}, "the prompt is empty"),
    (TEXT, {"prompt": 7}, "prompt must be text"),
    (TEXT, {"prompt": [1, "a"]}, "must be an integer"),
    (TEXT, {"prompt": [[1], [models.VOCAB]], "max_tokens": CONTEXT - 1}, "prompt 1: token id 300"),
    (TEXT, {"prompt": [-1], "echo": True}, "token id -1"),
    (TEXT, {"prompt": "\ud800"}, "not valid JSON"),
    (TEXT, {"prompt": "word " * 3_000_000}, "too long"),
    (TEXT, {"prompt": ["a"] * (protocol.MAX_PROMPTS + 1)}, "at most 2048"),
    (TEXT, {"prompt": ["a"] * 3, "n": 100}, "300 completions, and the limit is 256"),
    (TEXT, {"n": protocol.MAX_N + 1}, "n: Input should be less than or equal to 128"),
    (TEXT, {"max_tokens": CONTEXT}, f"exceed max_model_len={CONTEXT}"),
    (TEXT, {"max_tokens": 0}, "max_tokens must be at least 1"),
    (TEXT, {"temperature": "hot"}, "temperature: Input should be a valid number"),
    (TEXT, {"temperature": 10**400}, "temperature"),
    (TEXT, {"temperature": float("nan")}, "not valid JSON"),
    (TEXT, {"top_p": 0}, "top_p must be"),
    (TEXT, {"seed": 2**70}, "seed must be at most"),
    (TEXT, {"logprobs": protocol.MAX_LOGPROBS + 1}, "logprobs"),
    (TEXT, {"stop": ["a"] * (protocol.MAX_STOPS + 1)}, "at most 256"),
    (TEXT, {"stop": "a" * (protocol.MAX_STOP_CHARS + 1)}, "at most 1024"),
    (TEXT, {"stream_options": {"include_usage": True}}, "needs stream=true"),
    (TEXT, {"best_of": 2}, "'best_of' is not supported"),
    (TEXT, {"logit_bias": {"300": 5}}, "token id 300 in logit_bias"),
    (TEXT, {"suffix": "end"}, "'suffix' is not supported"),
    (TEXT, {"temprature": 0}, "'temprature' is not supported"),
    (TEXT, {"guided_regex": "(", "stream": True}, "regex is invalid"),
    (TEXT, {"guided_regex": "a" * (MAX_GRAMMAR_CHARS + 1)}, "regex is too large"),
    (TEXT, {"structured_outputs": {"structural_tag": "x"}}, "'structural_tag' is not supported"),
    (TEXT, {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "one grammar"),
    (CHAT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "one grammar"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "need each other"),
    (CHAT, {"messages": []}, "the conversation is empty"),
    (CHAT, {"messages": HELLO * (protocol.MAX_MESSAGES + 1)}, "at most 16384"),
    (CHAT, {"messages": ["Hello"]}, "a message must be"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "takes no images"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0] must be"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "'chat_template' is not supported"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs=true"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
]


@pytest.mark.parametrize(("route", "fields", "cause"), REFUSALS, ids=[cause for _, _, cause in REFUSALS])
def test_a_bad_request_is_refused_with_its_cause(server, route, fields, cause):
    body = json.dumps(({"prompt": "a"} if route == TEXT else {"messages": HELLO}) | fields)
    error = error_of(post_raw(server, route, body), 400)
    assert cause in error["message"]
    assert error["type"] == "invalid_request_error"
    assert server.every_page_comes_back()


def test_errors_of_http_have_the_same_shape(server):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        assert "the body" in error_of(post_raw(server, TEXT, body), 400)["message"]
    assert "application/json" in error_of(server.http.post(TEXT, data={"prompt": "a"}), 415)["message"]
    assert "/v1/embeddings" in error_of(server.http.post("/v1/embeddings"), 404)["message"]
    assert "GET" in error_of(server.http.get(TEXT), 405)["message"]


def test_a_large_body_is_refused_before_it_has_arrived(server):
    with server.send({}, length=protocol.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    unannounced = (b" " * 2**20 for _ in range(protocol.MAX_BODY_BYTES // 2**20 + 1))
    response = post_raw(server, TEXT, unannounced)
    assert str(protocol.MAX_BODY_BYTES) in error_of(response, 413)["message"]


def test_a_grammar_that_fails_halfway_fails_its_request_alone(server):
    # After the "a", more rules apply at once than llguidance will follow.
    rules = 'start: "a" "a" r0\n' + "".join(f'r{i}: "b" | r{i + 1}\n' for i in range(3000)) + 'r3000: "c"'
    body = {"prompt": "a", "guided_grammar": rules, "stop_token_ids": [256]}
    with server.stream(**ENDLESS):
        assert "the grammar failed" in error_of(server.complete(**body), 400)["message"]
        with server.stream(**body) as response:
            assert "the grammar failed" in events(response.iter_lines())[-1]["error"]["message"]
        assert server.wait_for(1)["sequences_running"] == 1
    assert server.every_page_comes_back()


def test_a_full_queue_answers_429_until_clients_leave_and_free_their_pages(server):
    before = server.metrics()
    with server.stream(**ENDLESS, n=QUEUE // 2), server.send(ENDLESS | {"n": QUEUE // 2}):
        full = server.wait_for(QUEUE)
        assert full["pages_free"] < full["pages"]
        response = server.complete(prompt="a")
        assert error_of(response, 429)["type"] == "rate_limit_error"
        assert response.headers["retry-after"] == "1"
    assert server.every_page_comes_back()
    assert len(choices(server.complete(prompt=["a", "b"], n=QUEUE // 2, max_tokens=1))) == QUEUE
    assert server.metrics()["requests_total:499"] == before.get("requests_total:499", 0) + 2


def test_every_route_but_health_needs_the_key(server):
    routes = ("POST", TEXT), ("POST", CHAT), ("GET", "/v1/models"), ("GET", "/metrics"), ("GET", "/health/x")
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        for given in (None, b"Bearer", KEY.encode(), f"Basic {KEY}".encode(), f"Bearer {KEY}é".encode()):
            for method, path in routes:
                response = client.request(method, path, headers={"Authorization": given} if given else {})
                assert error_of(response, 401)["code"] == "invalid_api_key"
        assert client.get("/health").status_code == 200


def test_the_log_holds_no_prompt_and_no_key(server):
    assert choices(server.complete(prompt="my secret", echo=True))
    assert "my secret" in error_of(server.http.post(CHAT, json={"messages": ["my secret"]}), 400)["message"]
    log = server.log.read_text()
    assert f"POST {CHAT}" in log
    assert "secret" not in log
    assert KEY not in log


def test_metrics_count_a_request(server):
    before = server.wait_for(0)
    assert choices(server.complete(prompt="abc", n=2, max_tokens=5))
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (3, 10)
    for name in ("requests_total:200", "time_to_first_token_seconds_count", "request_latency_seconds_count"):
        assert grown[name] == 1


def test_200_clients_of_which_a_fifth_misbehave(server, llm):
    prompts = models.prompts(*range(1, 201))
    expected = [result.outputs[0].text for result in llm.generate(prompts, models.greedy(), use_tqdm=False)]
    bad = {"prompt": ""}, {"prompt": [models.VOCAB]}, {"prompt": "a", "guided_regex": "["}, {"prompt": "a", "n": 0}

    async def visit(client, i):
        body = {"prompt": prompts[i]["prompt_token_ids"], "temperature": 0, "max_tokens": 8, "stream": i % 2 == 0}
        if i % 5:
            response = (await client.post(TEXT, json=body)).raise_for_status()
            parts = events(response.iter_lines()) if body["stream"] else [response.json()]
            return "".join(part["choices"][0]["text"] for part in parts)
        match i // 5 % 4:
            case 0:
                async with client.stream("POST", TEXT, json=ENDLESS | {"stream": True}) as response:
                    response.raise_for_status()
            case 1:
                with server.send(ENDLESS):
                    await asyncio.sleep(i / 1000)
            case 2:
                server.send({}, length=100).close()
            case 3:
                error_of(await client.post(TEXT, json=bad[i // 20 % 4]), 400)
        return None

    async def crowd():
        async with httpx.AsyncClient(**server.options, limits=httpx.Limits(max_keepalive_connections=0)) as client:
            return await asyncio.gather(*(visit(client, i) for i in range(200)))

    assert asyncio.run(crowd()) == [text if i % 5 else None for i, text in enumerate(expected)]
    assert server.every_page_comes_back()
