import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from attnlib import AttnlibError
from attnlib.reference_engine import SamplingParams, StructuredOutputsParams
from attnlib.reference_engine.text.grammar import MAX_GRAMMAR_CHARS, MAX_PROPERTIES, GrammarCompiler
from tests.reference_engine import models

END = 256  # of the byte tokenizer's entries, the first that is a word


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=6)
    legs: int = pydantic.Field(ge=0, le=8)


def guided(**options):
    return SamplingParams(**{"max_tokens": 200, "stop_token_ids": [END], "seed": 0} | options)


def structured(**options):
    return {"structured_outputs": StructuredOutputsParams(**options)}


def texts(llm, **options):
    [result] = llm.generate("Go", guided(n=4, **options), use_tqdm=False)
    assert [output.finish_reason for output in result.outputs] == ["stop"] * 4
    return [output.text for output in result.outputs]


def allowed(guide):
    mask = int.from_bytes(guide.mask(), "little")
    return {token for token in range(mask.bit_length()) if mask >> token & 1}


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]{2}"}, "[0-9]{3}/[a-c]{2}"),
        (structured(regex="é|日本|🙂"), "é|日本|🙂"),
        ({"guided_regex": "<s>"}, "<s>"),  # as text, not as the special token that would be skipped
        ({"guided_choice": ["a.*", 'say "b"\n', "\\\x7f\0", ""]}, r'a\.\*|say "b"\n|\\\x7f\0|'),
        (structured(choice=["yes", "no"]), "yes|no"),
        ({"guided_grammar": 'start: "(" /[xy]/ ")"'}, r"\([xy]\)"),
        (structured(grammar='root ::= "k" [0-9]'), "k[0-9]"),
        ({"guided_json": {"const": {"a": [1, 2]}}}, r'\{"a": \[1, 2\]\}'),
        (structured(json={"const": {"a": [1, 2]}}, disable_any_whitespace=True), r'\{"a":\[1,2\]\}'),
        (structured(json={"const": [1]}, whitespace_pattern=r"\t"), r"\[\t*1\t*\]"),
    ],
)
def test_a_random_model_writes_only_what_is_allowed(llm, options, pattern):
    for text in texts(llm, **options):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("schema", [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())])
def test_each_form_of_a_schema(llm, schema):
    written = texts(llm, guided_json=schema)
    assert len(set(written)) > 1
    for text in written:
        jsonschema.validate(json.loads(text), Pet.model_json_schema())


def test_guided_and_free_requests_share_a_batch(llm):
    each = [guided(guided_regex="[a-z]{9}"), models.greedy(12), guided(guided_json=Pet), SamplingParams(seed=3)]
    alone = [models.tokens_of(llm.generate("Go", params, use_tqdm=False))[0] for params in each]
    assert models.tokens_of(llm.generate(["Go"] * 4, each, use_tqdm=False)) == alone


@pytest.mark.parametrize("vocab_size", [models.VOCAB - 10, models.VOCAB, 320, 333])
def test_the_mask_fits_a_model_with_more_or_fewer_tokens_than_its_tokenizer(llm, vocab_size):
    tokenizer = llm.get_tokenizer()
    guide = GrammarCompiler(tokenizer, vocab_size, frozenset({END})).guide(SamplingParams(guided_regex="(?s).*"))
    assert len(guide.mask()) == -(-vocab_size // 32) * 4
    assert max(allowed(guide)) == min(vocab_size, tokenizer.bos_token_id) - 1


def test_an_end_token_is_allowed_only_at_the_end_even_if_it_is_also_text(llm):
    a, b = llm.get_tokenizer().encode("ab")
    guide = llm.engine.admission.grammars.guide(SamplingParams(guided_regex="[ab]a?", stop_token_ids=[b]))
    start = guide.copy()
    guide.accept(a)
    assert (allowed(start), allowed(guide)) == ({a}, {a, b})
    with pytest.raises(AttnlibError, match="may not end here"):
        start.accept(b)


def test_threads_get_guides_of_their_own(llm):
    def walk(digit):
        guide = llm.engine.admission.grammars.guide(guided(guided_regex=f"x{digit}"))
        guide.accept(*llm.get_tokenizer().encode("x"))
        return llm.get_tokenizer().decode(list(allowed(guide)))

    with ThreadPoolExecutor(4) as pool:
        assert "".join(pool.map(walk, "01230123" * 4)) == "01230123" * 4


def test_long_chains_of_rules_and_references_do_not_overflow_the_stack(llm):
    rules = "".join(f"r{i}: r{i + 1}\n" for i in range(20_000))
    references = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(10_000)} | {"d10000": {"const": 7}}
    for options in (
        {"guided_grammar": f'start: r0\n{rules}r20000: "7"'},
        {"guided_json": {"$defs": references, "$ref": "#/$defs/d0"}},
    ):
        assert allowed(llm.engine.admission.grammars.guide(guided(**options))) == {*llm.get_tokenizer().encode("7")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guided_regex": "(a"}, "regex is invalid.*unclosed group"),
        ({"guided_regex": "(?=a)a"}, "look-around"),
        ({"guided_regex": "a" * (MAX_GRAMMAR_CHARS + 1)}, "regex is too large"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "JSON schema is invalid"),
        ({"guided_json": {"items": {"properties": dict.fromkeys(range(MAX_PROPERTIES + 1), True)}}}, "5001 properties"),
        ({"guided_json": {"$ref": "#"}}, "no text can satisfy it"),
        ({"guided_json": {"x-guidance": 3}}, "x-guidance"),
        ({"guided_json": "[]"}, "guided_json must be a JSON schema"),
        ({"guided_choice": []}, "guided_choice must be"),
        ({"guided_grammar": "start: missing"}, "grammar is invalid.*missing"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "one grammar"),
        ({"guided_json": {"type": "boolean"}, "min_tokens": 64}, "min_tokens cannot be combined"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos cannot be combined"),
        ({"guided_regex": "a", "stop_token_ids": None}, "needs an end token"),
    ],
)
def test_refusals(llm, options, cause):
    with models.refused(cause):
        llm.generate("Go", guided(**options), use_tqdm=False)


@pytest.mark.parametrize("options", [{}, {"regex": "a", "json_object": True}, {"json_object": False}])
def test_structured_outputs_names_exactly_one_constraint(options):
    with models.refused("exactly one"):
        StructuredOutputsParams(**options)


def test_guidance_needs_a_tokenizer():
    with models.refused("needs a tokenizer"):
        GrammarCompiler(None, models.VOCAB, frozenset({END})).guide(guided(guided_regex="a"))
