"""Compiling grammars, each in a process of its own and within a budget. `grammar_process.py` is the other side."""

import os
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from attnlib import AttnlibError, InvalidInputError, UnsupportedError
from attnlib.reference_engine.text import grammar_process
from attnlib.reference_engine.text.constraints import Probe, Source, check, shorten

CACHED_GRAMMARS, CACHED_MIB = 64, 256

State: TypeAlias = tuple[bytearray, bool]
"""The tokens that may come next, and whether the text may end."""


class Budget(NamedTuple):
    """For compiling a grammar, and again for each request's masks."""

    seconds: float = 30
    """Of processor time, so that a busy machine refuses nothing that an idle one takes."""
    mib: int = 2048
    shared: bool = False
    """Whether clients share the machine. Then the work has a low priority, and few may take much memory at once."""


class TrialTooShort(InvalidInputError):
    """The grammar did not compile in the part of its budget that it was given."""


class Channel:
    """The socket to one process, which ends soon after the socket is closed or dropped."""

    def __init__(self, parent: socket.socket, *files: int) -> None:
        """Has the process behind `parent` fork."""
        self.socket, theirs = socket.socketpair()
        self.close = weakref.finalize(self, self.socket.close)
        self._received = bytearray()
        with theirs:
            socket.send_fds(parent, [b"."], [theirs.fileno(), *files])
        self.socket.setblocking(False)

    def receive(self) -> tuple[str, Any] | None:
        """The outcome and its value, or `None` if they have not all come yet."""
        data = self._received
        while len(data) < (end := 4 + int.from_bytes(data[:4])):
            try:
                part = self.socket.recv(2**16)
            except BlockingIOError:
                return None
            except ConnectionError:
                part = b""
            if not part:
                return "lost", "its process has ended"
            data += part
        message: tuple[str, Any] = pickle.loads(data[4:end])
        del data[:end]
        return message


def wait_for_any(channels: Iterable[Channel], seconds: float | None) -> bool:
    poll = select.poll()
    for channel in channels:
        poll.register(channel.socket, select.POLLIN)
    return bool(poll.poll(None if seconds is None else seconds * 1000))


class Grammar:
    """A process that compiles a grammar, and then holds it for as long as this object lives."""

    first: State
    mib: int

    def __init__(self, source: Source, channel: Channel, trial: bool) -> None:
        self.source, self.channel, self._trial = source, channel, trial

    def compiled(self) -> bool:
        """Never waits. Raises if the grammar is refused."""
        match self.channel.receive():
            case None:
                return False
            case "done", (first, mib):
                self.first, self.mib = first, mib
                return True
            case "time", _ if self._trial:
                raise TrialTooShort
            case "tokenizer", cause:
                raise UnsupportedError(f"llguidance cannot read this tokenizer: {shorten(cause)}")
            case "invalid", cause:
                raise self.source.invalid(fault(cause))
            case answer:
                raise InvalidInputError(f"the {self.source.kind} cannot be compiled: {answer[1]}")


class GrammarCompiler:
    """Compiles grammars for one model, and caches the latest. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        """`tokenizer` is from the tokenizers library."""
        self.budget = Budget()
        self._vocabulary = tokenizer.to_str(), vocab_size
        self._control: socket.socket | None = None
        self._live = weakref.WeakValueDictionary[Source, Grammar]()
        self._latest: dict[Source, Grammar] = {}
        self._starting, self._caching = threading.Lock(), threading.Lock()

    def compile(self, source: Source) -> Grammar:
        if grammar := self.find(source):
            return grammar
        grammar = self.start(source, check(source))
        try:
            while not grammar.compiled():
                wait_for_any([grammar.channel], None)
        except BaseException:
            grammar.channel.close()
            raise
        return self.keep(grammar)

    def start(self, source: Source, probes: list[Probe], trial_seconds: float | None = None) -> Grammar:
        """Begin to compile. `keep` takes the grammar once it is `compiled`."""
        job = source.syntax, source.text, [tuple(each) for each in probes], trial_seconds, *self.budget
        try:
            with _file_of(job) as file, self._starting:
                if self._control:
                    with suppress(ConnectionError):  # something has killed the first process, so start another
                        return Grammar(source, Channel(self._control, file), trial_seconds is not None)
                return Grammar(source, Channel(self._launch(), file), trial_seconds is not None)
        except OSError as error:
            raise AttnlibError(f"cannot start a process for the {source.kind}: {error}") from None

    def find(self, source: Source) -> Grammar | None:
        """The grammar, if it is cached or in use."""
        with self._caching:
            grammar = self._live.get(source)
        # A compiled grammar's process sends nothing more, so its socket is readable only if it has been killed.
        return None if grammar is None or wait_for_any([grammar.channel], 0) else self.keep(grammar)

    def keep(self, grammar: Grammar) -> Grammar:
        with self._caching:
            latest = self._latest
            latest.pop(grammar.source, None)
            self._live[grammar.source] = latest[grammar.source] = grammar
            while len(latest) > CACHED_GRAMMARS or sum(each.mib for each in list(latest.values())[:-1]) > CACHED_MIB:
                del latest[next(iter(latest))]
        return grammar

    def held(self) -> list[int]:
        """The MiB of each grammar that is cached or in use."""
        with self._caching:
            return [grammar.mib for grammar in self._live.values()]

    def close(self) -> None:
        with self._starting, self._caching:
            self._latest.clear()
            if self._control:
                self._stop()
                self._control = None

    def _launch(self) -> socket.socket:
        control, theirs = socket.socketpair()
        with theirs, _file_of(self._vocabulary) as file:
            process = subprocess.Popen(
                [sys.executable, "-PWignore", grammar_process.__file__, str(theirs.fileno()), str(file)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), file],
                process_group=0,
            )
        self._control, self._stop = control, weakref.finalize(self, _stop, process, control)
        return control


def fault(error: str) -> str:
    """llguidance's error, for a user."""
    message = error.replace("<non-verbose/>", "").partition("<backtrace>")[0]
    return "no text can satisfy it" if message.startswith("NoExtension") else shorten(message)


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    with process, control:
        process.kill()


@contextmanager
def _file_of(value: object) -> Iterator[int]:
    """A descriptor to read a value from. Writing a large one to a socket would wait for its reader."""
    with tempfile.TemporaryFile() as file:
        pickle.dump(value, file)
        file.seek(0)
        yield file.fileno()
