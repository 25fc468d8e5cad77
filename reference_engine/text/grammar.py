"""Guided decoding: which tokens a regex, a schema or a grammar allows next. llguidance does the matching."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from attnlib import AttnlibError, InvalidInputError, UnsupportedError
from attnlib.reference_engine import validation
from attnlib.reference_engine.params import SamplingParams, StructuredOutputsParams, json_schema

MAX_GRAMMAR_CHARS = 500_000
MAX_PROPERTIES = 5_000  # of one object; compiling takes time in their square
_CACHED_GRAMMARS = 64
_END = "<|end of the grammar|>"
_STACK_BYTES = 2**30  # of address space; memory is taken only as the stack grows
_STACK_SIZE_LOCK = threading.Lock()  # the size is one setting for the whole process
_MESSAGE_CHARS = 400  # llguidance quotes the line at fault, however long it is

# By default llguidance reads ahead through text that the grammar fixes, and allows only the tokenizer's own split of
# it. That takes seconds for `a{1000000}`, and picks a special token where the text spells one.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


class Guide:
    """One completion's state in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, end_tokens: frozenset[int], eos: int) -> None:
        """`eos` is the matcher's own end token, which the model does not know."""
        self._matcher, self._vocab_size, self._end_tokens, self._eos = matcher, vocab_size, end_tokens, eos

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._vocab_size, self._end_tokens, self._eos)

    def mask(self) -> bytes:
        """Bit `t % 8` of byte `t // 8` is set if token `t` may come next. It is padded to whole 32-bit words."""
        mask = bytearray(self._matcher.compute_bitmask())
        may_end = self._matcher.is_accepting()
        _check(self._matcher)
        size = -(-self._vocab_size // 32) * 32
        for token in (self._eos, *range(self._vocab_size, size)):
            _set_bit(mask, token, False)
        for token in self._end_tokens:  # also one that the grammar allows as text, since it would end the output early
            _set_bit(mask, token, may_end)
        del mask[size // 8 :]
        if mask == bytes(len(mask)):
            raise AttnlibError("the grammar allows no token here")
        return bytes(mask)

    def accept(self, token: int) -> None:
        """Move past a token that `mask` allowed."""
        if token not in self._end_tokens:
            self._matcher.consume_token(token)
        elif not self._matcher.is_accepting() and not self._matcher.is_error():
            raise AttnlibError(f"the grammar may not end here, but token {token} ends it")
        _check(self._matcher)


class GrammarCompiler:
    """Compiles grammars for one model, and caches the latest. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: frozenset[int]) -> None:
        """`tokenizer` is transformers', or `None` for an engine without one."""
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, frozenset(end_tokens)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile_on_a_deep_stack)

    def guide(self, params: SamplingParams) -> Guide | None:
        """A new guide at the start of the request's grammar, or `None` if the request has no grammar."""
        if (constraint := params.constraint) is None:
            return None
        kind, source = _source(constraint)
        if len(source) > MAX_GRAMMAR_CHARS:
            raise InvalidInputError(f"the {kind} is too large: {len(source)} characters exceed {MAX_GRAMMAR_CHARS}")
        matcher = self._compiled(kind, source)
        ends = self._end_tokens.union(validation.token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size))
        if not ends:
            raise UnsupportedError("guided decoding needs an end token, and the model has none; set stop_token_ids")
        return Guide(matcher.deep_copy(), self._vocab_size, ends, self.vocabulary().eos_token)

    def vocabulary(self) -> LLTokenizer:
        """Each token's bytes, as llguidance reads them. The first call takes about a second."""
        if self._tokenizer is None:
            raise InvalidInputError("guided decoding needs a tokenizer, and skip_tokenizer_init is set")
        with self._lock:
            if self._vocabulary is None:
                # llguidance needs an end token, and never matches that token as text, so give it an extra one.
                tokenizer = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
                tokenizer.add_special_tokens([_END])
                size = max(self._vocab_size, max(tokenizer.get_vocab().values()) + 1)
                try:
                    self._vocabulary = LLTokenizer(tokenizer.to_str(), size, tokenizer.token_to_id(_END))
                except ValueError as error:
                    raise UnsupportedError(f"llguidance cannot read this tokenizer: {_shorten(error)}") from None
            return self._vocabulary

    def _compile_on_a_deep_stack(self, kind: str, source: str) -> LLMatcher:
        """llguidance recurses along rules and `$ref`s. A long chain overflows a usual stack, and ends the process."""
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = pool.submit(self._compile, kind, source)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, kind: str, source: str) -> LLMatcher:
        vocabulary, limits = self.vocabulary(), LLParserLimits(verbose_errors=False)
        try:
            grammar = LLMatcher.grammar_from_lark(_lark(kind, source) + _NO_FORCING)
        except Exception as error:  # the GBNF parser raises the base class
            raise InvalidInputError(f"the {kind} is invalid: {_shorten(error)}") from None
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # detects a grammar that matches nothing, and builds tables that copies inherit
        if matcher.is_error():
            raise InvalidInputError(f"the {kind} is invalid: {_fault(matcher)}")
        return matcher


def json_expression(constraint: StructuredOutputsParams) -> str:
    """A JSON constraint as the body of a rule, for use inside a larger grammar."""
    return _lark(*_source(constraint)).removeprefix("start: ")


def _source(constraint: StructuredOutputsParams) -> tuple[str, str]:
    """The kind of a constraint, and its text."""
    if constraint.regex is not None:
        return "regex", constraint.regex
    if constraint.grammar is not None:
        return "grammar", constraint.grammar
    if constraint.choice is not None:
        choices = json.dumps(constraint.choice, ensure_ascii=False, separators=("|", ":"))[1:-1]
        return "list of choices", choices.replace("\x7f", r"\u007f")  # the one character that Lark needs escaped too
    schema = json_schema("the JSON schema", {"type": "object"} if constraint.json_object else constraint.json)
    # Whitespace is fixed unless asked for, since a small model that may write any often writes nothing else.
    options: dict[str, object] = {"whitespace_flexible": False}
    if constraint.whitespace_pattern is not None:
        options = {"whitespace_pattern": constraint.whitespace_pattern}
    elif not constraint.disable_any_whitespace:
        options |= {"item_separator": ", ", "key_separator": ": "}
    if not isinstance(own := schema.get("x-guidance", {}), dict):
        validation.refuse("x-guidance in the JSON schema", "an object", own)
    schema["x-guidance"] = options | own
    try:
        return "JSON schema", json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"the JSON schema is invalid: {_shorten(error)}") from None


def _lark(kind: str, source: str) -> str:
    match kind:
        case "regex":
            return f"start: /{regex_to_lark(source, 'd')}/"  # \d is [0-9], not every script's digits
        case "list of choices":
            return f"start: CHOICE\nCHOICE: {source}"  # as one terminal, they avoid the limit on a rule's branches
        case "JSON schema":
            json.loads(source, object_hook=_check_properties)
            return f"start: %json {source}"
    return any_to_lark(source)


def _check_properties(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(properties := schema.get("properties"), dict) and len(properties) > MAX_PROPERTIES:
        raise InvalidInputError(f"an object has {len(properties)} properties, and the limit is {MAX_PROPERTIES}")
    return schema


def _set_bit(mask: bytearray, token: int, allowed: bool) -> None:
    byte, bit = divmod(token, 8)
    mask[byte] = mask[byte] & ~(1 << bit) | allowed << bit


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise AttnlibError(f"the grammar failed: {_fault(matcher)}")


def _fault(matcher: LLMatcher) -> str:
    message = matcher.get_error().replace("<non-verbose/>", "").partition("<backtrace>")[0]
    return "no text can satisfy it" if message.startswith("NoExtension") else _shorten(message)


def _shorten(error: object) -> str:
    message, half = " ".join(str(error).split()), _MESSAGE_CHARS // 2
    return message if len(message) <= _MESSAGE_CHARS else f"{message[:half]} ... {message[-half:]}"
