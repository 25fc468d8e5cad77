"""Whatever is reported about a text agrees with the text that is returned, and that with the tokenizer.

Only the choice of tokens is scripted. They pass through the server's own parsing, sequences and rendering.
"""

import json
import shutil
from random import Random

import pytest
import torch

from attnlib.reference_engine.sampling.logprobs import PendingLogprobs
from attnlib.reference_engine.server.engine_thread import Progress
from attnlib.reference_engine.server.preprocess import Preprocessor
from attnlib.reference_engine.server.protocol import ChatBody, CompletionBody
from attnlib.reference_engine.server.responses import ChatBuilder, CompletionBuilder
from tests.reference_engine import models
from tests.reference_engine import tokenizers_of_each_kind as kinds
from tests.reference_engine.server.servers import events

FRAGMENTS = ["Hi", " red", " blue", " green", "?", "A", " ", "  ", "\n", "é", " €", "😀", "<s>", "<|eot|>", "<think>"]
MESSAGES = [{"role": "user", "content": "Hi"}]
BROKEN = "\N{REPLACEMENT CHARACTER}"


class Scripted:
    def __init__(self, folder):
        self.llm = models.load(folder, skip_tokenizer_init=False)
        self.tokenizer, self._preprocessor = self.llm.get_tokenizer(), Preprocessor(self.llm)

    def ids(self, *names):
        return self.tokenizer.convert_tokens_to_ids(list(names))

    def choices(self, tokens, runner_up=0, **fields):
        """The choice of a whole answer, or of each chunk. Each token is the likeliest, and `runner_up` the next."""
        chat = "messages" in fields
        body = (ChatBody if chat else CompletionBody).parse(json.dumps({"max_tokens": len(tokens)} | fields).encode())
        builder = (ChatBuilder if chat else CompletionBuilder)(body, "model", self._preprocessor)
        inputs = builder.prepare() if chat else self._preprocessor.completion(body)
        [(text, prompt)], admission = inputs.prompts, self.llm.engine.admission
        [sequence] = admission.sequences(prompt, inputs.params, text, inputs.reply)
        chosen = torch.tensor(prompt[1:] + tokens)
        logits = torch.zeros(len(chosen), models.VOCAB).index_fill_(1, torch.tensor(runner_up), 16)
        positions = PendingLogprobs(logits.scatter_(1, chosen[:, None], 20), chosen, 2).wait(admission.vocabulary)
        if sequence.request.prompt_logprobs:
            sequence.score(positions[: len(prompt) - 1])
        data, output = b"", sequence.output
        for token, position in zip(tokens, positions[len(prompt) - 1 :], strict=True):
            sequence.append(token, position)
            if body.stream or output.finish_reason:
                progress = Progress(output.text, len(output.token_ids), output.finish_reason)
                data += builder.render([sequence.request], [progress])
            if output.finish_reason:
                break
        return [
            each["choices"][0] for each in (events(data.decode().split("\n")) if body.stream else [json.loads(data)])
        ]

    def answer(self, tokens, **fields):
        """The whole answer's text, log-probabilities and choice, once the stream is seen to add up to the same."""
        [whole], chunks = (self.choices(tokens, stream=stream, **fields) for stream in (False, True))
        text = whole["message"]["content"] if "message" in whole else whole["text"]
        assert text == "".join(x["delta"].get("content") or "" if "delta" in x else x["text"] for x in chunks)
        assert all(chunks[-1][name] == whole[name] for name in ("finish_reason", "stop_reason"))
        for name, values in (whole["logprobs"] or {}).items():
            assert (values or []) == [each for chunk in chunks for each in chunk["logprobs"][name] or []]
        return text, whole["logprobs"], whole

    def draw(self, random):
        """Mostly the tokens of real text, some cut short, with a stray one here and there."""
        tokens = []
        for _ in range(random.randint(1, 6)):
            if random.random() < 0.15:
                tokens.append(random.randrange(3, models.VOCAB))
            else:
                own = self.tokenizer.encode(random.choice(FRAGMENTS), add_special_tokens=False)
                tokens += own[random.random() < 0.3 : len(own) - (random.random() < 0.1)]
        return tokens or self.draw(random)


@pytest.fixture(scope="module")
def scripted(checkpoint, tmp_path_factory):
    made = {}
    for kind in kinds.KINDS:
        folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("text"), dirs_exist_ok=True)
        kinds.make(kind).save_pretrained(folder)
        made[kind] = Scripted(folder)
    return made


@pytest.fixture(params=kinds.KINDS)
def server(request, scripted):
    return scripted[request.param]


def cases(server, count=120):
    for seed in range(count):
        random = Random(seed)
        tokens = server.draw(random) + [server.tokenizer.eos_token_id] * (random.random() < 0.3)
        yield random, tokens, random.random() < 0.7


def spoken(server, tokens):
    return [token for token in tokens if token != server.tokenizer.eos_token_id]


def test_a_reply_is_what_the_tokenizer_decodes_and_its_bytes_add_up_to_it(server):
    for _, tokens, skip in cases(server):
        text, scores, _ = server.answer(
            tokens, messages=MESSAGES, skip_special_tokens=skip, logprobs=True, top_logprobs=2
        )
        assert text == server.tokenizer.decode(spoken(server, tokens), skip_special_tokens=skip)
        hidden = kinds.SPECIAL if skip else ["</s>"]
        data = b"".join(bytes(each["bytes"]) for each in scores["content"] if each["token"].strip() not in hidden)
        assert data.decode(errors="replace") == text or BROKEN in text
        for each in scores["content"]:
            assert each["top_logprobs"][0] == {name: each[name] for name in ("token", "logprob", "bytes")}
            assert each["token"].startswith("bytes:") or each["token"].encode() == bytes(each["bytes"])


def test_a_completion_continues_its_prompt_and_each_token_stands_at_its_offset(server):
    for random, tokens, skip in cases(server):
        given = "".join(random.choices(FRAGMENTS, k=random.randint(1, 5)))
        prompt = server.tokenizer.encode(given)
        echo, as_ids = random.random() < 0.7, random.random() < 0.3
        fields = {"prompt": prompt if as_ids else given, "echo": echo, "skip_special_tokens": skip, "logprobs": 2}
        text, scores, _ = server.answer(tokens, **fields)
        echoed = (server.tokenizer.decode(prompt) if as_ids else given) * echo
        before, both = (
            server.tokenizer.decode(prompt + x, skip_special_tokens=skip) for x in ([], spoken(server, tokens))
        )
        if both.startswith(before):  # a stray byte may break the prompt's last character
            assert text == echoed + both[len(before) :]
        names, offsets = scores["tokens"], scores["text_offset"]
        assert len(names) == len(prompt) * echo + len(tokens)
        assert offsets == sorted(offsets)
        assert offsets[0] == 0
        for name, start, end, top in zip(
            names, offsets, [*offsets[1:], len(text)], scores["top_logprobs"], strict=True
        ):
            assert top is None or max(top, key=top.get) == name
            if name in kinds.SPECIAL:
                assert text[start:end] in ("", name, BROKEN)
            elif not name.startswith("bytes:"):
                assert text[start:end] in (name, BROKEN), (given, names, offsets)


def test_text_ends_at_the_first_stop_string_with_or_without_its_special_tokens(server):
    stopped = 0
    for random, tokens, skip in cases(server, 200):
        tokens = server.tokenizer.encode("Hi", add_special_tokens=False) + spoken(server, tokens)

        def decode(n, skip, tokens=tokens):
            return server.tokenizer.decode(tokens[:n], skip_special_tokens=skip)

        source, include = decode(None, random.random() < 0.5), random.random() < 0.3
        stops = [source[(i := random.randrange(len(source))) : i + random.randint(1, 9)] for _ in range(2)]
        if BROKEN in decode(None, False) + decode(None, True):
            stops = [stop for stop in stops if "<" not in stop] or ["never"]
        fields = {"stop": stops, "skip_special_tokens": skip, "include_stop_str_in_output": include}
        text, _, choice = server.answer(tokens, messages=MESSAGES, return_token_ids=True, **fields)
        count, stop = len(choice["token_ids"]), choice["stop_reason"]
        assert decode(count, skip).startswith(text) or BROKEN in decode(count, skip)
        assert not any(each in text[: len(text) - include] for each in stops)
        if BROKEN not in decode(None, False):
            hits = [
                n for n in range(1, len(tokens) + 1) for x in stops if x in decode(n, skip) or x in decode(n, False)
            ]
            assert (count, bool(stop)) == (min(hits, default=len(tokens)), bool(hits))
            if stop and stop in (shown := decode(count, skip)) and shown == decode(count, False):
                assert text == shown[: shown.index(stop) + len(stop) * include]
        stopped += bool(stop)
        text, scores, _ = server.answer(tokens, prompt="Hi", logprobs=1, **fields)
        assert max(scores["text_offset"]) <= len(text)
    assert stopped > 150


@pytest.mark.parametrize(
    ("stop", "include", "text"),
    [
        ("<|eot|>", False, " red"),
        ("<|eot|>", True, " red"),
        ("<|eo", False, " red"),
        ("d<|eot|> b", False, " re"),
        ("d<|eot|> b", True, " red b"),
        ("|> blue", False, " red"),
        ("red blue", False, " "),
    ],
)
def test_a_stop_string_may_hold_a_special_token_that_is_skipped(scripted, stop, include, text):
    server = scripted["sentencepiece"]
    tokens = server.ids("▁red", "<|eot|>", "▁blue", "▁green")
    found, _, choice = server.answer(tokens, prompt="Hi", stop=stop, include_stop_str_in_output=include)
    assert (found, choice["stop_reason"]) == (text, stop)


@pytest.mark.parametrize(("token", "runner_up"), [("A", "<0x41>"), ("<0x41>", "A")])
def test_of_two_tokens_that_read_the_same_the_likelier_is_kept(scripted, token, runner_up):
    server = scripted["sentencepiece"]
    _, scores, _ = server.answer(server.ids(token), runner_up=server.ids(runner_up), prompt="Hi", logprobs=3)
    assert scores["top_logprobs"] == [{"A": scores["token_logprobs"][0]}]


@pytest.mark.parametrize(
    ("kind", "prompt", "offsets"),
    [
        ("sentencepiece", "Hi red blue? green", [0, 0, 2, 6, 11, 12]),
        ("byte-level", "e\N{COMBINING ACUTE ACCENT} red  blue", [0, 2, 6, 7]),  # it is normalised to one character
    ],
)
def test_the_offsets_of_an_echo_index_the_prompt_as_it_was_given(scripted, kind, prompt, offsets):
    text, scores, _ = scripted[kind].answer([5], prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    assert (text, scores["text_offset"]) == (prompt, offsets)


def test_the_first_space_is_dropped_only_from_a_reply_that_stands_alone(scripted):
    server = scripted["sentencepiece"]
    llm, [red] = server.llm, server.ids("▁red")
    params = models.greedy(2, logit_bias={red: 100}, logprobs=0, prompt_logprobs=0)
    begun = [*MESSAGES, {"role": "assistant", "content": "Hi"}]
    results = [
        *llm.chat(MESSAGES, params),
        *llm.chat(begun, params, add_generation_prompt=False, continue_final_message=True),
        *llm.chat(MESSAGES, models.greedy(2, logit_bias={red: 100}, logprobs=0, guided_regex="( red)+")),
        *llm.generate(["Hi" + "<|eot|>" * 20, "Hi red"], params),
    ]
    assert [result.outputs[0].text for result in results] == ["red red", *[" red red"] * 4]
    for [output] in (result.outputs for result in results):
        texts = [position[red].decoded_token for position in output.logprobs]
        assert texts == [output.text[start:end] for start, end in output.token_spans]
    scored = zip(results[-1].prompt_logprobs[1:], results[-1].prompt_token_ids[1:], strict=True)
    assert [position[token].decoded_token for position, token in scored] == ["Hi", " red"]
