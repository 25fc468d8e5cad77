"""A job's progress as OpenAI's JSON: one whole body, or the events of a stream."""

import json
import secrets
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

from attnlib.reference_engine.outputs import CompletionOutput, RequestOutput
from attnlib.reference_engine.server.engine_thread import Progress
from attnlib.reference_engine.server.logprobs import CompletionLogprobs, chat_logprobs
from attnlib.reference_engine.server.pacing import CHARS_PER_VALUE, pause
from attnlib.reference_engine.server.preprocess import EngineInput, Preprocessor
from attnlib.reference_engine.server.protocol import Body, ChatBody, CompletionBody
from attnlib.reference_engine.text.reply_parser import ReplyParser, ReplySyntax, ToolCall

Json: TypeAlias = dict[str, Any]

# ASCII, since some clients also end an event's line at U+2028 and the like.
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
DONE = b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return b"data: %s\n\n" % _encoded(data)


def _encoded(data: Json) -> bytes:
    pause()
    return _dumps(data).encode()


class ResponseBuilder(ABC):
    """Tracks what each choice has sent, and renders what is new since. A whole body is everything at once."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, preprocessor: Preprocessor) -> None:
        self.body, self._preprocessor = body, preprocessor
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._sent: dict[int, Progress] = {}
        self._with_ids = body.return_token_ids or preprocessor.tokenizer is None

    def render(self, requests: list[RequestOutput], progress: list[Progress]) -> bytes:
        """The body, or an event per choice with new output, since clients read only the first choice of an event."""
        if not self.body.stream:
            # One call for all choices would hold the GIL throughout.
            choices = b",".join(_encoded(choice) for choice in self._choices(requests, progress))
            return b'%s,"choices":[%s],"usage":%s}' % (
                _encoded(self._head)[:-1],
                choices,
                _encoded(self._usage(requests)),
            )
        options, events = self.body.stream_options, []
        for choice in self._choices(requests, progress):
            usage = self._usage(requests) if options.continuous_usage_stats else None
            events.append(event(self._head | {"choices": [choice], "usage": usage}))
        if all(each.finish_reason for each in progress):
            if options.include_usage:
                events.append(event(self._head | {"choices": [], "usage": self._usage(requests)}))
            events.append(DONE)
        return b"".join(events)

    def size(self, requests: list[RequestOutput], progress: list[Progress]) -> int:
        """About how many values the next `render` handles."""
        new = sum(each.tokens for each in progress) - sum(each.tokens for each in self._sent.values())
        if isinstance(self.body, CompletionBody) and self.body.echo and len(self._sent) < len(progress):
            new += self.body.n * sum(len(request.prompt_token_ids) for request in requests)
        if logprobs := next((each.logprobs for request in requests for each in request.outputs if each.logprobs), None):
            return new * 8 * len(logprobs[0])
        return new if self._with_ids else new * 4 // CHARS_PER_VALUE

    @abstractmethod
    def _content(self, index: int, request: RequestOutput, output: CompletionOutput, text: str, new: slice) -> Json:
        """The route's own fields, for the `new` tokens and the text that they added."""

    def _finish_reason(self, index: int) -> str | None:
        return self._sent[index].finish_reason

    def _choices(self, requests: list[RequestOutput], progress: list[Progress]) -> Iterator[Json]:
        for index, each in enumerate(progress):
            sent, (prompt, nth) = self._sent.get(index, Progress()), divmod(index, self.body.n)
            # The prompt's log-probabilities come with its first completion, so the others wait for that one.
            if each == sent or not progress[index - nth].tokens:
                continue
            request, new = requests[prompt], slice(sent.tokens, each.tokens)
            output = request.outputs[nth]
            self._sent[index] = each
            yield {
                "index": index,
                **self._content(index, request, output, each.text[len(sent.text) :], new),
                "finish_reason": self._finish_reason(index),
                **({"stop_reason": output.stop_reason} if each.finish_reason else {}),
                **({"token_ids": output.token_ids[new]} if self._with_ids else {}),
            }

    def _usage(self, requests: list[RequestOutput]) -> Json:
        prompt = sum(len(request.prompt_token_ids) for request in requests)
        output = sum(each.tokens for each in self._sent.values())
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


class CompletionBuilder(ResponseBuilder):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, model: str, preprocessor: Preprocessor) -> None:
        super().__init__(body, model, preprocessor)
        self._logprobs = defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(preprocessor.token_bytes))

    def _choices(self, requests: list[RequestOutput], progress: list[Progress]) -> Iterator[Json]:
        if not self.body.echo_only:
            yield from super()._choices(requests, progress)
        elif all(each.finish_reason for each in progress):  # the engine had to sample one token, which is left out
            for index in range(len(progress)):
                request = requests[index // self.body.n]
                content = self._content(index, request, request.outputs[0], "", slice(0, 0))
                ids: Json = {"token_ids": []} if self._with_ids else {}
                yield {"index": index, **content, "finish_reason": "length", "stop_reason": None, **ids}

    def _content(self, index: int, request: RequestOutput, output: CompletionOutput, text: str, new: slice) -> Json:
        echoes = self.body.echo and new.start == 0
        reported = None
        if output.logprobs is not None:
            if echoes and (vocabulary := self._preprocessor.vocabulary):
                self._logprobs[index].echo(request, self._preprocessor.tokenizer, vocabulary)
            reported = self._logprobs[index].take(output, new.stop, len(self._sent.get(index, Progress()).text))
        return {"text": f"{request.prompt}{text}" if echoes else text, "logprobs": reported}


class ChatBuilder(ResponseBuilder):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, model: str, preprocessor: Preprocessor) -> None:
        super().__init__(body, model, preprocessor)
        self._syntax = ReplySyntax()
        self._parsers = defaultdict[int, ReplyParser](lambda: ReplyParser(self._syntax))

    def prepare(self) -> EngineInput:
        """Preprocess the request, which also settles how its replies are read."""
        inputs, self._syntax = self._preprocessor.chat(self.body)
        return inputs

    def _content(self, index: int, request: RequestOutput, output: CompletionOutput, text: str, new: slice) -> Json:
        message: Json = {} if new.start else {"role": "assistant"}
        message |= self._parsed(index, text) if self._syntax.think or self._syntax.calls else {"content": text}
        reported = None
        if output.logprobs is not None:
            tokens, positions = output.token_ids[new], output.logprobs[new]
            reported = chat_logprobs(self._preprocessor.token_bytes, tokens, positions, self.body.top_logprobs)
        return {"delta" if self.body.stream else "message": message, "logprobs": reported}

    def _parsed(self, index: int, text: str) -> Json:
        parser, last = self._parsers[index], bool(self._sent[index].finish_reason)
        reply, fields = parser.feed(text, last), dict[str, Any]()
        if reply.content or (last and not parser.num_calls):
            fields["content"] = reply.content
        elif not self.body.stream:
            fields["content"] = None
        if reply.reasoning:  # clients read one name or the other
            fields["reasoning"] = fields["reasoning_content"] = reply.reasoning
        if reply.calls:
            numbered = enumerate(reply.calls, parser.num_calls - len(reply.calls))
            fields["tool_calls"] = [self._call(nth, call) for nth, call in numbered]
        return fields

    def _call(self, nth: int, call: ToolCall) -> Json:
        name = f"call_{uuid.uuid4().hex[:24]}"
        if self._syntax.calls and self._syntax.calls.mistral:  # its templates take back no other form
            name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        index = {"index": nth} if self.body.stream else {}
        return {**index, "id": name, "type": "function", "function": call._asdict()}

    def _finish_reason(self, index: int) -> str | None:
        reason = super()._finish_reason(index)
        return "tool_calls" if reason == "stop" and self._parsers[index].num_calls else reason
