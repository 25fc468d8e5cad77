"""Pictures sent with OpenAI's client."""

import json

import openai
import pytest

from attnlib.reference_engine.server import preprocess
from attnlib.reference_engine.server.protocol import ApiError, ChatBody
from tests.reference_engine import models, vision_models
from tests.reference_engine.server.servers import serving
from tests.reference_engine.vision_models import picture, question, url


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_models.save(tmp_path_factory.mktemp("vision"), "qwen2_5_vl")


def test_a_picture_gives_transformers_tokens_and_a_bad_one_fails_alone(folder, tmp_path):
    image, drafts = picture(20, 12), {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    prompt, tokens, _ = vision_models.expected(folder, "u:<begin><image><end>what?\na:", [image], 40)
    with serving(tmp_path, folder, "--num-pages", 32, "-sc", json.dumps(drafts)) as server:

        def ask(*parts):
            options = {"max_tokens": 40, "temperature": 0, "extra_body": {"return_token_ids": True}}
            return server.openai.chat.completions.create(model=str(folder), messages=question(*parts), **options)

        for bad, cause in ((f"{server.url}/a.png", "fetches nothing"), (url(image)[:422], "damaged")):
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(bad)
        answer = ask(image, "what?")
        assert (answer.choices[0].token_ids, answer.usage.prompt_tokens) == (tokens, len(prompt))
        assert server.http.post("/tokenize", json={"messages": question(image, "what?")}).json()["tokens"] == prompt
        assert server.metrics()["draft_tokens_total"] > 0
        assert "a.png" not in server.log.read_text()


def test_open_requests_hold_a_bounded_amount_of_images(folder, monkeypatch):
    monkeypatch.setattr(preprocess, "MAX_IMAGE_MEMORY", 1)
    preprocessor = preprocess.Preprocessor(models.load(folder, skip_tokenizer_init=False))
    body = ChatBody.parse(json.dumps({"messages": question(picture(8, 8))}).encode())
    held = preprocessor.chat(body)
    with pytest.raises(ApiError) as refusal:
        preprocessor.chat(body)
    assert refusal.value.status == 429
    del held
    assert len(preprocessor.chat(body)[0].images) == 1
