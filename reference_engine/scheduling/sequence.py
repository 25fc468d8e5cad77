"""One completion in progress: its tokens, its pages, and the rules that end it."""

from array import array
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from attnlib.reference_engine.outputs import CompletionOutput, FinishReason, Logprobs, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.text.detokenizer import Detokenizer
from attnlib.reference_engine.text.guide import Guide
from attnlib.reference_engine.text.images import Image
from attnlib.reference_engine.text.stops import Stop, find_stop
from attnlib.reference_engine.text.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Span:
    """Tokens of a prompt whose keys depend on more than the token ids up to them."""

    start: int
    end: int
    digest: bytes
    """Of what else they depend on."""
    whole: bool
    """Whether each of them sees all the others, so that they must run in one step."""
    image: Image | None = None


class Draft(NamedTuple):
    """A tree of guesses at a sequence's next tokens. A parent comes before its children."""

    tokens: list[int]
    parents: list[int]
    """-1 is the sequence's last token."""
    depths: list[int]

    def accepted(self, first: int, sampled: list[int]) -> list[int]:
        """The nodes that were right, given the token sampled at the sequence's end and the one at each node."""
        path: list[int] = []
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if (parent, token) == ((path[-1], sampled[path[-1]]) if path else (-1, first)):
                path.append(node)
        return path


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    request: RequestOutput
    output: CompletionOutput
    params: SamplingParams
    max_len: int
    """Prompt and output together."""
    random: Random
    end_tokens: frozenset[int] = frozenset()
    detokenizer: Detokenizer | None = None
    guide: Guide | None = None
    spans: tuple[Span, ...] = ()
    stalled: bool = False
    """Whether it sits out each step until its grammar's mask has come."""
    logit_bias: "tuple[array[int], array[float]] | None" = field(init=False, default=None)
    """`params.logit_bias` as token ids and their biases, which each step copies whole."""
    tokens: "array[int]" = field(init=False)
    pending_row: int | None = None
    """While its next token is only on the device: that token's row in `ModelRunner.sampled`."""
    unscored: range = range(0)
    """The prompt positions whose logits are still wanted."""
    tables: list["array[int]"] = field(default_factory=list)
    """Its pages, while it runs."""
    computed: int = 0
    """How many tokens have their keys in the cache."""
    page_hashes: list[bytes] = field(default_factory=list)
    published: int = 0
    """How many of its pages are in the prefix cache."""
    seeds: list[int] = field(default_factory=list)
    """Those of its next tokens, if a draft has needed them early."""
    draft_at: int = 0
    """The length from which it may have a draft again, `draft_pause` after the last one."""
    draft_pause: int = 0

    def __post_init__(self) -> None:
        self.tokens = array("q", self.request.prompt_token_ids)
        if bias := self.params.logit_bias:
            self.logit_bias = array("q", bias), array("f", bias.values())
        if self.request.prompt_logprobs is not None and not self.output.index:  # the first completion scores it
            self.unscored = range(len(self.tokens) - 1)

    @property
    def next_is_last(self) -> bool:
        """Whether the next token reaches `max_len`, so that no step follows it."""
        return len(self.tokens) + 1 >= self.max_len

    @property
    def penalised(self) -> bool:
        """Whether its logits depend on which tokens it has."""
        params = self.params
        return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

    def seed(self, depth: int = 0) -> int:
        """Take its next token's seed, and then look at those `depth` tokens further. Drafts change no token's seed."""
        if not depth:
            return self.seeds.pop(0) if self.seeds else self.random.getrandbits(53)
        self.seeds += [self.random.getrandbits(53) for _ in range(depth - len(self.seeds))]
        return self.seeds[depth - 1]

    def boundary(self, position: int) -> int:
        """The last place up to `position` where a chunk or a cached prefix may end."""
        return next((s.start for s in self.spans if s.whole and s.start < position < s.end), position)

    def decode_with(self, vocabulary: Vocabulary, reply: bool) -> None:
        """Give the output a text. A chat's `reply` is decoded alone, and any other output continues the prompt."""
        prompt, skip = self.request.prompt_token_ids, self.params.skip_special_tokens
        if self.params.guided:  # the grammar has matched a leading space, so it must stay
            previous: int | None = prompt[-1]
        else:
            previous = None if reply else vocabulary.last_read(prompt, skip)
        self.detokenizer = Detokenizer(vocabulary, previous, skip)
        if self.output.logprobs is not None:
            self.output.token_spans = []

    def score(self, positions: list[Logprobs]) -> None:
        """Take the log-probabilities of the prompt's next tokens."""
        scored = self.request.prompt_logprobs
        assert scored is not None
        done = len(scored)
        scored += positions
        if self.detokenizer and not (self.request.prompt or "").startswith(" "):
            special = self.detokenizer.vocabulary.special
            first = next((i for i, token in enumerate(self.tokens) if token not in special), 0)
            if done <= first < len(scored):
                self._read_as_first(positions[first - done])

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Take the next token, and finish if a rule says so."""
        output, params, detokenizer = self.output, self.params, self.detokenizer
        self.tokens.append(token)
        output.token_ids.append(token)
        if logprobs is not None and output.logprobs is not None:
            if detokenizer and detokenizer.previous is None:
                self._read_as_first(logprobs)
            output.logprobs.append(logprobs)
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprobs[token].logprob
        ends, full = token in self.end_tokens, len(self.tokens) >= self.max_len
        if detokenizer and (stop := self._decode(detokenizer, token, ends, full)):
            self._publish(detokenizer, stop.end if params.include_stop_str_in_output else stop.start, final=True)
            output.finish_reason, output.stop_reason = "stop", stop.string
        elif ends:
            self.finish("stop", token if token in (params.stop_token_ids or ()) else None)
        elif full:
            self.finish("length")
        elif detokenizer:
            held = max(map(len, params.stop)) - 1 if params.stop else 0  # a stop string may start there
            self._publish(detokenizer, max(detokenizer.settled[0] - held, len(output.text)), final=False)

    def finish(self, reason: FinishReason, cause: int | str | None = None) -> None:
        if self.detokenizer:
            self.detokenizer.flush()
            self._publish(self.detokenizer, len(self.detokenizer.text), final=True)
        self.output.finish_reason, self.output.stop_reason = reason, cause

    def _decode(self, detokenizer: Detokenizer, token: int, ends: bool, full: bool) -> Stop | None:
        """Add a token's text, and return the stop string that it completes."""
        params, changed, skipped = self.params, len(detokenizer.text), len(detokenizer.skipped)
        if ends and not params.include_stop_str_in_output:
            detokenizer.leave_out()
        else:
            changed = detokenizer.add(token)
        if ends or full:
            changed = min(changed, detokenizer.flush())
        if not params.stop or len(self.output.token_ids) <= params.min_tokens:
            return None
        hidden = () if ends else detokenizer.skipped  # an end token gives its own reason, whatever it spells
        return find_stop(params.stop, detokenizer.text, changed, hidden, len(hidden) > skipped)

    def _publish(self, detokenizer: Detokenizer, length: int, final: bool) -> None:
        """Give the output its text up to `length`, and the spans of the tokens that lie in it."""
        self.output.text = detokenizer.text[:length]
        if (spans := self.output.token_spans) is not None:
            for i in range(len(spans), len(detokenizer.spans) if final else detokenizer.settled[1]):
                start, end = detokenizer.spans[i]
                if end > length and not final:
                    break
                spans.append((min(start, length), min(end, length)))

    def _read_as_first(self, position: Logprobs) -> None:
        assert self.detokenizer
        for token, entry in position.items():
            entry.decoded_token = self.detokenizer.vocabulary.text(token, first=True)
