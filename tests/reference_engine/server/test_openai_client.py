"""The official client, a real server process and a real model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.reference_engine.chat_templates import calls_of, tool
from tests.reference_engine.server.servers import serving

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.forks, pytest.mark.hub, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# The model's own template, with a place for tools and calls added.
TEMPLATE = r"""
{%- if tools %}{{ "<|im_start|>system\nYou can call these functions: " + tools | tojson + "<|im_end|>\n" }}
{%- elif messages[0].role != "system" %}
    {{- "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n" }}
{%- endif %}
{%- for m in messages %}
    {{- "<|im_start|>" + m.role.replace("tool", "user") + "\n" + (m.content or "") }}
    {%- for call in m.tool_calls %}I will use {{ call.function.name }}: {{ call.function.arguments }}{% endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}"""


class City(pydantic.BaseModel, extra="forbid"):
    name: str
    size: Literal["small", "large"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    flags = "--max-model-len", 256, "--num-pages", 256, "--chat-template", TEMPLATE
    with serving(tmp_path_factory.mktemp("server"), MODEL, *flags) as server:
        yield server.openai


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]


def test_chat_whole_and_streamed(client):
    request = {"model": MODEL, "messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "The capital of France is Paris.")
    assert choice.finish_reason == "stop"
    scores = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in scores) == b"The capital of France is Paris.<|im_end|>"
    assert whole.usage.completion_tokens == len(scores) == whole.usage.total_tokens - whole.usage.prompt_tokens
    for each in scores:
        first, second = each.top_logprobs
        assert 0 >= each.logprob == first.logprob > second.logprob

    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    [piecewise] = streamed.choices
    assert (piecewise.message.content, piecewise.finish_reason) == (choice.message.content, "stop")
    assert streamed.usage == whole.usage
    assert [each.token for each in piecewise.logprobs.content] == [each.token for each in scores]
    for answer in (whole, streamed):
        openai.types.chat.ChatCompletion.model_validate(answer.to_dict())


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ("1, 2, 3,", {"stop": ", 6"}, " 4, 5"),
        ("1, 2, 3,", {"stop": ", 5!", "max_tokens": 5}, " 4, 5"),
        ("Smile:", {"extra_body": {"guided_regex": "🦊日本"}}, "🦊日本"),
    ],
)
def test_streamed_text_equals_whole_text(client, prompt, options, expected):
    request = {"model": MODEL, "prompt": prompt, "temperature": 0, **options}
    [whole] = client.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text == expected
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]


def test_errors_become_the_clients_own(client):
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="other", prompt="Hi")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=MODEL, messages=QUESTION, max_completion_tokens=256, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_response_format(client):
    request = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 40}
    assert "Paris" in client.chat.completions.parse(**request, response_format=City).choices[0].message.parsed.name
    [choice] = client.chat.completions.create(**request, response_format={"type": "json_object"}).choices
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_its_result_and_the_answer(client, stream):
    """The model was not trained for tools, so it calls only when it must."""
    lookup = tool("get_temperature", {"city": {"type": "string"}}, strict=True)
    messages = [{"role": "user", "content": "What is the temperature in Paris?"}]

    def ask(tool_choice):
        request = {"model": MODEL, "messages": messages, "tools": [lookup], "temperature": 0, "max_tokens": 40}
        if not stream:
            return client.chat.completions.create(**request, tool_choice=tool_choice).choices[0].message
        with client.chat.completions.stream(**request, tool_choice=tool_choice) as events:
            return events.get_final_completion().choices[0].message

    message = ask({"type": "function", "function": {"name": "get_temperature"}})
    assert calls_of(message) == [("get_temperature", {"city": "Paris"})]
    result = "Result: 23 degrees"
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]
    print(answer := ask("none").content)
    assert "23" in answer


def test_100_guided_generations(client):
    address, date = r"((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)", r"\d{4}-\d\d-\d\d"
    colours = ["Red", "Green", "Blue", "Blue-green"]
    numbers = {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 99}, "minItems": 2}

    def fits(schema):
        return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))

    cases = [
        ("My IP address is ", {"guided_regex": address}, re.compile(address, re.ASCII).fullmatch),
        ("Date: ", {"structured_outputs": {"regex": date}}, re.compile(date, re.ASCII).fullmatch),
        ("Pick a colour:\n", {"guided_choice": colours}, colours.__contains__),
        ("A city as JSON: ", {"guided_json": City.model_json_schema()}, fits(City.model_json_schema())),
        ("Three numbers: ", {"structured_outputs": {"json": numbers}}, fits(numbers)),
    ]

    def generate(case):
        prompt, guide, matches = case
        answer = client.completions.create(model=MODEL, prompt=prompt, n=20, seed=0, max_tokens=48, extra_body=guide)
        assert len({choice.text for choice in answer.choices}) > 1
        return [(choice.text, matches) for choice in answer.choices if choice.finish_reason == "stop"]

    with ThreadPoolExecutor(len(cases)) as pool:
        finished = [each for texts in pool.map(generate, cases) for each in texts]
    print(f"{len(finished)} of 100 finished")
    assert len(finished) >= 90
    assert not [text for text, matches in finished if not matches(text)]
