"""Starts Python child processes by forking one that has already imported torch and transformers.

Those imports are most of a short child's time. The result is a real child of the caller, with its own arguments,
environment, folder, streams and process group, and it imports attnlib itself. Its own children start as usual.
A test of what a new interpreter imports, or of how one exits, must not use this.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import io
import os
import pickle
import re
import runpy
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from unittest.mock import patch

import torch

_PRELOADED = (
    "fastapi",
    "transformers.generation.utils",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
_SET_CHILD_SUBREAPER = 36
_PYTHON_PATH = os.environ.get("PYTHONPATH", "")  # before any test has changed it
_execute, _one_at_a_time = subprocess.Popen._execute_child, threading.Lock()


@contextmanager
def forked_children():
    """Where there is a GPU, which a fork may not be able to use, children start as usual."""
    usable = sys.platform == "linux" and not torch.cuda.is_available()
    with patch.object(subprocess.Popen, "_execute_child", _fork if usable else _execute):
        yield


@cache
def _server():
    """A socket to it. It ends with this process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, patch.object(subprocess.Popen, "_execute_child", _execute):
        environment = os.environ | {"PYTHONPATH": _PYTHON_PATH}
        process = subprocess.Popen([sys.executable, "-Pu", __file__], stdin=theirs, env=environment)
    atexit.register(lambda: (process.kill(), process.wait()))
    return ours


def _fork(process, command, *others):
    """Any other program, and Python with any flag but `-P` and `-u`, starts as usual."""
    command = command if isinstance(command, str) else list(map(os.fspath, command))
    given = inspect.signature(_execute).bind(process, command, *others).arguments
    if command[0] != sys.executable or not re.fullmatch(r"-[cm]|-[Pu]+|[^-].*", command[1]) or given["preexec_fn"]:
        return _execute(process, command, *others)
    with _one_at_a_time:
        server = _server()
    streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
    files = {number: number if file == -1 else file for number, file in enumerate(streams)}
    files |= {file: file for file in given["pass_fds"]}
    environment, folder = dict(os.environ if given["env"] is None else given["env"]), given["cwd"] or "."
    group = None if given["start_new_session"] else given["process_group"]
    request = list(files), command[1:], environment, os.path.abspath(folder), group
    prctl, (answer, theirs) = ctypes.CDLL(None).prctl, socket.socketpair()
    with _one_at_a_time, answer:
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            with theirs:
                socket.send_fds(server, [pickle.dumps(request)], [theirs.fileno(), *files.values()])
            process.pid, process._child_created = int(answer.recv(16)), True
        finally:
            prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    ends = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
    return process._close_pipe_fds(*(given[name] for name in ends))


def _serve():
    """Returns only in a child, with its files and what it is to run."""
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as callers:
        while (message := socket.recv_fds(callers, 2**20, 64))[0]:
            request, (answer, *files), *_ = message
            numbers, *request = pickle.loads(request)
            read, write = os.pipe()
            if not (between := os.fork()):  # it ends at once, so that the caller adopts its child
                if child := os.fork():
                    os.write(write, b"%d" % child)
                    os._exit(0)
                _close(answer, read, write)
                return dict(zip(numbers, files, strict=True)), *request
            os.waitpid(between, 0)
            os.write(answer, os.read(read, 16))
            _close(answer, read, write, *files)
    os._exit(0)


def _close(*files):
    for file in files:
        os.close(file)


def _become(files, arguments, environment, folder, group):
    """Do what `exec` and Python's start would have done, and run the program."""
    spare = max(*files, *files.values()) + 1
    moved = [os.dup2(file, spare + i) for i, file in enumerate(files.values())]  # one may hold another's number
    _close(*files.values())
    for number, file in zip(files, moved, strict=True):
        os.dup2(file, number)
    _close(*moved)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(n, "w", closefd=False), write_through=True) for n in (1, 2))
    if group is None:
        os.setsid()
    elif group >= 0:
        os.setpgid(0, group)
    os.chdir(folder)
    inherited = _python_path()
    os.environ.clear()
    os.environ.update(environment)
    flags = arguments.pop(0) if re.fullmatch("-[Pu]+", arguments[0]) else ""
    form = arguments.pop(0) if arguments[0] in ("-c", "-m") else None
    first = [] if "P" in flags else [folder if form else os.path.dirname(os.path.abspath(arguments[0]))]
    sys.path[:] = [*first, *_python_path(), *(each for each in sys.path if each not in inherited)]
    sys.argv[:], sys.dont_write_bytecode = arguments, bool(environment.get("PYTHONDONTWRITEBYTECODE"))
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    if find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if form == "-m":
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    elif form == "-c":
        sys.argv[0] = form
        exec(arguments[0], {"__name__": "__main__"})
    else:
        runpy.run_path(arguments[0], run_name="__main__")


def _python_path():
    return [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]


def _main():
    request, status = _serve(), 0
    try:
        _become(*request)
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    os._exit(status)  # taking torch apart would cost as much as many a child's work


if __name__ == "__main__":
    _main()
