"""One completion in progress: its tokens, its pages, and the rules that end it."""

from array import array
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

from attnlib.reference_engine.outputs import CompletionOutput, FinishReason, Logprobs, RequestOutput
from attnlib.reference_engine.params import SamplingParams
from attnlib.reference_engine.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from attnlib.reference_engine.text.grammar import Guide


@dataclass(eq=False, slots=True)
class Sequence:
    request: RequestOutput
    output: CompletionOutput
    params: SamplingParams
    max_len: int
    """Prompt and output together."""
    random: Random
    end_tokens: frozenset[int] = frozenset()
    detokenizer: Detokenizer | None = None
    guide: "Guide | None" = None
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
    text: str = ""
    """The output's text, including the tail that is held back because a stop string may start there."""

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

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Take the next token, and finish if a rule says so."""
        output, params = self.output, self.params
        self.tokens.append(token)
        output.token_ids.append(token)
        if logprobs is not None and output.logprobs is not None:
            output.logprobs.append(logprobs)
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprobs[token].logprob
        ends, searched = token in self.end_tokens, len(self.text)
        if self.detokenizer and (not ends or params.include_stop_str_in_output):
            self.text += self.detokenizer.add(token)
        if ends:
            self.finish("stop", token if token in (params.stop_token_ids or ()) else None)
        elif params.stop and (stop := self._cut_at_stop_string(searched)):
            output.text, output.finish_reason, output.stop_reason = self.text, "stop", stop
        elif len(self.tokens) >= self.max_len:
            self.finish("length")
        elif params.stop:
            output.text = self.text[: max(len(self.text) - max(map(len, params.stop)) + 1, 0)]
        else:
            output.text = self.text

    def finish(self, reason: FinishReason, cause: int | str | None = None) -> None:
        self.output.text = self.text + (self.detokenizer.flush() if self.detokenizer else "")
        self.output.finish_reason, self.output.stop_reason = reason, cause

    def _cut_at_stop_string(self, searched: int) -> str | None:
        """Truncate the text at the first stop string that ends after `searched` characters, and return that string."""
        if len(self.output.token_ids) <= self.params.min_tokens:
            return None
        starts = {stop: self.text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self.params.stop or ()}
        found = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)
        self.text = self.text[: end if self.params.include_stop_str_in_output else start]
        return stop
