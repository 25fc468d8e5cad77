import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from attnlib import AttnlibError
from attnlib.reference_engine import SamplingParams, StructuredOutputsParams
from attnlib.reference_engine.text.constraints import MAX_GRAMMAR_CHARS, MAX_PROPERTIES, source_of
from attnlib.reference_engine.text.grammar import GrammarCompiler
from attnlib.reference_engine.text.guide import Matcher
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


def guide_of(llm, params):
    return llm.engine.admission.check(params).matcher.guide()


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


@pytest.mark.parametrize("number", [2**53, 10**22, -1e-20, 0.30000000000000004, 123456789.12345679, 1 / 3, 2**63 - 1])
def test_a_number_is_exact_or_refused(llm, number):
    try:
        written = {json.loads(text) for text in texts(llm, guided_json={"enum": [number]})}
    except AttnlibError as error:
        written = {number} if "would be rounded" in str(error) and number != 2**53 else error
    assert written == {number}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**63 - 1, "default": {"const": 2**63 - 1}},
        {"type": "number", "minimum": 0, "maximum": 6.283185307179586},
        {"type": "object", "minProperties": 1},
        {"required": ["a"], "minProperties": 2},
        {"properties": {"minProperties": {"type": "null"}, "pattern": {"const": "\\"}}},
        {"const": {"pattern": "\\", "minProperties": 5, "text": '%json {"const": 9007199254740993}'}},
    ],
)
def test_schemas_that_only_look_like_faulty_ones_compile(llm, schema):
    assert allowed(guide_of(llm, guided(guided_json=schema)))


def test_guided_and_free_requests_share_a_batch(llm):
    each = [guided(guided_regex="[a-z]{9}"), models.greedy(12), guided(guided_json=Pet), SamplingParams(seed=3)]
    alone = [models.tokens_of(llm.generate("Go", params, use_tqdm=False))[0] for params in each]
    assert models.tokens_of(llm.generate(["Go"] * 4, each, use_tqdm=False)) == alone


@pytest.mark.parametrize("vocab_size", [models.VOCAB - 10, models.VOCAB, 320, 333])
def test_the_mask_fits_a_model_with_more_or_fewer_tokens_than_its_tokenizer(llm, vocab_size):
    tokenizer = llm.get_tokenizer()
    compiler = GrammarCompiler(tokenizer.backend_tokenizer, vocab_size)
    guide = Matcher(compiler, source_of(StructuredOutputsParams(regex="(?s).*")), frozenset({END})).guide()
    assert len(guide.mask()) == -(-vocab_size // 32) * 4
    assert max(allowed(guide)) == min(vocab_size, tokenizer.bos_token_id) - 1


def test_an_end_token_is_allowed_only_at_the_end_even_if_it_is_also_text(llm):
    a, b = llm.get_tokenizer().encode("ab")
    guide = guide_of(llm, SamplingParams(guided_regex="[ab]a?", stop_token_ids=[b]))
    start = guide.matcher.guide()
    guide.accept(a)
    assert (allowed(start), allowed(guide)) == ({a}, {a, b})
    with pytest.raises(AttnlibError, match="may not end here"):
        start.accept(b)


def test_threads_get_guides_of_their_own(llm):
    def walk(digit):
        guide = guide_of(llm, guided(guided_regex=f"x{digit}"))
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
        assert allowed(guide_of(llm, guided(**options))) == {*llm.get_tokenizer().encode("7")}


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
        ({"guided_regex": "a\\"}, "regex is invalid.*ends in a backslash"),
        ({"guided_json": {"pattern": "a\\\\\\"}}, "ends in a backslash"),
        ({"guided_json": {"patternProperties": {"a\\": {}}}}, "ends in a backslash"),
        ({"guided_json": {"enum": [1234567890123456789]}}, "1234567890123456789 would be rounded"),
        ({"guided_json": {"properties": {"enum": {"const": {"id": [-(2**53) - 1]}}}}}, "would be rounded"),
        ({"guided_json": {"$ref": "#/own/id", "own": {"id": {"const": 2**64 + 1}}}}, "would be rounded"),
        ({"guided_grammar": 'start: "#" /"/ %json {"const": 9007199254740993}'}, "grammar is invalid.*rounded"),
        ({"guided_json": {"type": "integer", "minimum": 2**53 + 1}}, "minimum 9007199254740993 would be rounded"),
        ({"guided_json": {"type": "integer", "exclusiveMinimum": 2**53}}, "would be rounded"),
        ({"guided_json": {"type": "integer", "maximum": 2**53 + 3}}, "would be rounded"),
        ({"guided_json": {"type": "object", "minProperties": 2}}, "minProperties of 2 cannot be enforced"),
        ({"guided_json": {"items": {"required": ["a"], "minProperties": 3}}}, "minProperties of 3"),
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


def test_guidance_needs_a_tokenizer(chat_model):
    with models.refused("needs a tokenizer"):
        models.load(chat_model).generate(models.prompts(2), guided(guided_regex="a"))
