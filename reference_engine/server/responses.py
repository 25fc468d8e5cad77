"""A job's progress as OpenAI's JSON: one whole body, or the events of a stream."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

from attnlib.reference_engine.outputs import CompletionOutput, RequestOutput
from attnlib.reference_engine.server import logprobs
from attnlib.reference_engine.server.jobs import Mark
from attnlib.reference_engine.server.preprocess import Preparer, Work
from attnlib.reference_engine.server.protocol import Body, ChatBody, CompletionBody

Json: TypeAlias = dict[str, Any]

# ASCII, since some clients also end an event's line at U+2028 and the like.
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
DONE = b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return f"data: {_dumps(data)}\n\n".encode()


class Answer(ABC):
    """Remembers what each choice has sent, and renders what is new. A whole body is a single such piece."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, preparer: Preparer) -> None:
        self.body, self._preparer = body, preparer
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._sent: dict[int, Mark] = {}
        self._with_ids = body.return_token_ids or preparer.tokenizer is None

    @abstractmethod
    def prepare(self) -> Work: ...

    @property
    @abstractmethod
    def scored(self) -> bool:
        """Whether it holds log-probabilities, which may take seconds to render."""

    def whole(self, requests: list[RequestOutput], marks: list[Mark]) -> bytes:
        choices = list(self._choices(requests, marks))
        return _dumps(self._head | {"choices": choices, "usage": self._usage(requests)}).encode()

    def events(self, requests: list[RequestOutput], marks: list[Mark]) -> bytes:
        """One per choice that has news, since clients read only the first choice of an event."""
        options, events = self.body.stream_options, []
        for choice in self._choices(requests, marks):
            usage = self._usage(requests) if options.continuous_usage_stats else None
            events.append(event(self._head | {"choices": [choice], "usage": usage}))
        if all(mark.finish_reason for mark in marks):
            if options.include_usage:
                events.append(event(self._head | {"choices": [], "usage": self._usage(requests)}))
            events.append(DONE)
        return b"".join(events)

    @abstractmethod
    def _content(self, index: int, request: RequestOutput, output: CompletionOutput, text: str, new: slice) -> Json:
        """The route's own fields, for the `new` tokens and the text that they added."""

    def _choices(self, requests: list[RequestOutput], marks: list[Mark]) -> Iterator[Json]:
        for index, mark in enumerate(marks):
            sent, (prompt, place) = self._sent.get(index, Mark()), divmod(index, self.body.n)
            # A prompt's first completion scores it, so the others wait for that one.
            if mark == sent or not marks[index - place].tokens:
                continue
            request, new = requests[prompt], slice(sent.tokens, mark.tokens)
            output = request.outputs[place]
            self._sent[index] = mark
            yield {
                "index": index,
                **self._content(index, request, output, mark.text[len(sent.text) :], new),
                "finish_reason": mark.finish_reason,
                **({"stop_reason": output.stop_reason} if mark.finish_reason else {}),
                **({"token_ids": output.token_ids[new]} if self._with_ids else {}),
            }

    def _usage(self, requests: list[RequestOutput]) -> Json:
        prompt = sum(len(request.prompt_token_ids) for request in requests)
        output = sum(mark.tokens for mark in self._sent.values())
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


class CompletionAnswer(Answer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, model: str, preparer: Preparer) -> None:
        super().__init__(body, model, preparer)
        self._logprobs: dict[int, logprobs.CompletionLogprobs]
        self._logprobs = defaultdict(lambda: logprobs.CompletionLogprobs(preparer.spell))

    def prepare(self) -> Work:
        return self._preparer.completion(self.body)

    @property
    def scored(self) -> bool:
        return self.body.logprobs is not None

    def _choices(self, requests: list[RequestOutput], marks: list[Mark]) -> Iterator[Json]:
        if not self.body.echo_only:
            yield from super()._choices(requests, marks)
        elif all(mark.finish_reason for mark in marks):  # the engine had to make one token, which is left out
            for index in range(len(marks)):
                request = requests[index // self.body.n]
                content = self._content(index, request, request.outputs[0], "", slice(0, 0))
                ids: Json = {"token_ids": []} if self._with_ids else {}
                yield {"index": index, **content, "finish_reason": "length", "stop_reason": None, **ids}

    def _content(self, index: int, request: RequestOutput, output: CompletionOutput, text: str, new: slice) -> Json:
        echoes = self.body.echo and new.start == 0
        scores = None
        if output.logprobs is not None:
            tokens = (request.prompt_token_ids if echoes else []) + output.token_ids[new]
            before = (request.prompt_logprobs or []) if echoes else []
            scores = self._logprobs[index].add(tokens, [*before, *output.logprobs[new]])
        return {"text": f"{request.prompt}{text}" if echoes else text, "logprobs": scores}


class ChatAnswer(Answer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def prepare(self) -> Work:
        return self._preparer.chat(self.body)

    @property
    def scored(self) -> bool:
        return self.body.logprobs

    def _content(self, index: int, request: RequestOutput, output: CompletionOutput, text: str, new: slice) -> Json:
        message = {"content": text} if new.start else {"role": "assistant", "content": text}
        scores = None
        if output.logprobs is not None:
            tokens, positions = output.token_ids[new], output.logprobs[new]
            scores = logprobs.for_chat(self._preparer.spell, tokens, positions, self.body.top_logprobs)
        return {"delta" if self.body.stream else "message": message, "logprobs": scores}
