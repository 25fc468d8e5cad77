"""The processes that run llguidance, whose calls cannot be interrupted and have no firm bound on time or memory.

The first reads the vocabulary, and forks one for each grammar. That compiles it, and forks one for each request, which
computes masks. Each answers on its own socket, and ends when the other end is closed or its budget is spent.

This file runs as a script. It imports nothing of attnlib, since torch would be slow to load and unsafe to fork.
"""

import fcntl
import os
import pickle
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

LARGE_MIB, MAX_LARGE = 32, 4
"""Only so many requests at once may take more than this memory for their masks."""
REFILL = 0.02
"""The share of its time budget that a request gets back with each mask."""

_TICK_SECONDS = 0.01
_SLOW_SECONDS = 0.02
_STACK_BYTES = 2**30  # of address space. llguidance recurses along rules and `$ref`s, and long chains need it.
_END = "<|end of the grammar|>"

# By default llguidance reads ahead through text that the grammar fixes, and allows only the tokenizer's own split of
# it. That takes seconds for `a{1000000}`, and picks a special token where the text spells one.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


class _Job:
    """This process's socket and budget. A second thread checks them, since llguidance releases the GIL as it works."""

    def __init__(self, channel: socket.socket, seconds: float, mib: int, permits: int | None = None) -> None:
        self.channel, self.seconds, self.mib, self._permits = channel, seconds, mib, permits
        self._base, self._sending, self._worker = _peak_mib(), threading.Lock(), threading.get_native_id()
        self._started, self._deadline = time.process_time(), time.process_time() + seconds
        self.begin(0)
        threading.Thread(target=self._watch, daemon=True).start()
        signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)  # it ticks only while the process works

    @property
    def grown_mib(self) -> int:
        return _peak_mib() - self._base

    def begin(self, masks: int) -> None:
        self._started = now = time.process_time()
        self._deadline = min(self._deadline, now + self.seconds) + REFILL * self.seconds * masks
        # `consume_token` keeps the GIL, so the watching thread may never run. This timer's signal ends the process.
        signal.setitimer(signal.ITIMER_VIRTUAL, max(self._deadline - now, 0) + 1)

    def lift(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def send(self, *message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self.channel.sendall(len(data).to_bytes(4) + data)

    def end(self, *message: object) -> NoReturn:
        with suppress(OSError):
            self.send(*message)
        os._exit(0)

    def _watch(self) -> None:
        hang_up = select.poll()
        hang_up.register(self.channel, select.POLLHUP)
        while signal.sigwait({signal.SIGPROF}) and not hang_up.poll(0):
            if time.process_time() > self._deadline:
                self.end("time", f"it needs more than {self.seconds:g} s of processor time")
            if self.grown_mib > self.mib:
                self.end("memory", f"it needs more than {self.mib} MiB of memory")
            if self._permits is None:
                continue
            if self.grown_mib > LARGE_MIB and not any(_lock(self._permits, byte) for byte in range(MAX_LARGE)):
                self.end("memory", f"it needs more than {LARGE_MIB} MiB of memory, as {MAX_LARGE} others do already")
            if time.process_time() - self._started > _SLOW_SECONDS:
                with suppress(OSError):  # only Linux gives a thread its own priority
                    os.setpriority(os.PRIO_PROCESS, self._worker, 19)
        os._exit(0)


def _peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def _lock(file: int, byte: int) -> bool:
    """The system releases such a lock however its process ends."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError:
        return False
    return True


def _fork_for_each(control: socket.socket) -> tuple[socket.socket, list[int]]:
    """Fork for each socket that arrives, and return it in the child, with the files that came with it."""
    while files := socket.recv_fds(control, 1, 2)[1]:
        with suppress(OSError):  # then the socket closes unanswered, which fails that request alone
            if os.fork() == 0:
                control.close()
                return socket.socket(fileno=files[0]), files[1:]
        for file in files:
            os.close(file)
    os._exit(0)


def _messages(file: Any) -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            yield pickle.load(file)


def _read(descriptor: int) -> Any:
    with open(descriptor, "rb") as file:
        return pickle.load(file)


class _Matching:
    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        from llguidance import LLTokenizer, gbnf_to_lark  # noqa: F401 (once here, not in each child)
        from tokenizers import Tokenizer

        # llguidance needs an end token, and never matches that token as text, so give it an extra one.
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.add_special_tokens([_END])
        size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
        self._vocabulary = LLTokenizer(tokenizer.to_str(), size, tokenizer.token_to_id(_END))
        self._bytes = -(-vocab_size // 32) * 4
        self._unknown = [self._vocabulary.eos_token, *range(vocab_size, self._bytes * 8)]  # to the model

    def compile(self, syntax: str, text: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits, gbnf_to_lark, regex_to_lark

        if syntax == "regex":
            text = f"start: /{regex_to_lark(text, 'd')}/"  # \d is [0-9], not every script's digits
        elif syntax == "lark or gbnf":
            text = gbnf_to_lark.any_to_lark(text)
        return LLMatcher(self._vocabulary, text + _NO_FORCING, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def state(self, matcher: Any) -> tuple[bytearray, bool] | str:
        """The tokens that may come next and whether the text may end, or llguidance's error."""
        mask, may_end = bytearray(matcher.compute_bitmask()), matcher.is_accepting()
        for token in self._unknown:
            mask[token // 8] &= ~(1 << token % 8)
        return str(matcher.get_error()) if matcher.is_error() else (mask[: self._bytes], may_end)


def _admits(schema: str, text: str) -> bool | None:
    """Whether llguidance lets a schema produce an ASCII text. `None` if it refuses the schema."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), f"start: %json {schema}", log_level=0)
    return None if matcher.is_error() else matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _serve(control: socket.socket, vocabulary_file: int) -> None:
    try:
        matching: _Matching | str = _Matching(*_read(vocabulary_file))
    except ValueError as error:
        matching = str(error)
    permits = tempfile.TemporaryFile()  # noqa: SIM115

    channel, [source_file] = _fork_for_each(control)
    syntax, text, probes, trial_seconds, seconds, mib, shared = _read(source_file)
    os.nice(10 if shared else 0)
    job = _Job(channel, trial_seconds or seconds, mib)
    if isinstance(matching, str):
        job.end("tokenizer", matching)
    for schema, sample, expected, fault in probes:
        if _admits(schema, sample) not in (None, expected):
            job.end("invalid", fault)
    try:
        start = matching.compile(syntax, text)
    except Exception as error:  # the GBNF parser raises the base class
        job.end("invalid", str(error))
    if isinstance(first := matching.state(start), str):  # also for a grammar that matches nothing
        job.end("invalid", first)
    job.lift()
    job.send("done", (first, job.grown_mib))

    channel, _ = _fork_for_each(channel)
    job, matchers = _Job(channel, seconds, mib, permits.fileno() if shared else None), dict[int, Any]()
    for tokens in _messages(channel.makefile("rb")):
        job.begin(len(tokens))
        states = {}
        for completion, token in tokens.items():
            matcher = matchers.pop(completion, None) or start.deep_copy()
            if token is not None:  # else that completion has ended
                matcher.consume_token(token)
                matchers[completion], states[completion] = matcher, matching.state(matcher)
        job.send("done", states)


def _main(control: int, vocabulary_file: int) -> None:
    def serve() -> None:
        threading.stack_size(0)
        try:
            _serve(socket.socket(fileno=control), vocabulary_file)
        except ConnectionError:
            pass
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)

    # A service manager signals every process of a server, and open requests must still finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPROF})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
