"""Starting the other ranks, or joining those that torchrun has started."""

import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from attnlib import AttnlibError, Backend, InvalidInputError
from attnlib.reference_engine.config import Settings
from attnlib.reference_engine.distributed import Ranks
from attnlib.reference_engine.execution.loader import Blueprint
from attnlib.reference_engine.execution.model_runner import Runner

T = TypeVar("T")

_engines = itertools.count()  # under torchrun, every engine of a script meets in the same store


def under_torchrun(size: int) -> bool:
    return size > 1 and "TORCHELASTIC_RUN_ID" in os.environ


def join(settings: Settings) -> Ranks:
    dist: Any = torch.distributed
    if (size := int(os.environ["WORLD_SIZE"])) != settings.ranks:
        raise InvalidInputError(f"tensor_parallel_size is {settings.ranks}, but torchrun started {size} processes")
    store, rank, _ = next(dist.rendezvous("env://"))
    name = f"attnlib/{os.environ['TORCHELASTIC_RESTART_COUNT']}/{next(_engines)}"
    return Ranks(dist.PrefixStore(name, store), rank, size, settings.device, local=False)


def lead_or_follow(ranks: Ranks, runner: Runner, work: Callable[[], T]) -> T:
    """Rank 0 does the work while the others run its steps, and all of them return its result or raise its error."""
    if ranks.rank:
        outcome = runner.follow()
        if isinstance(outcome, BaseException):
            raise outcome
        return cast(T, outcome)
    try:
        return cast(T, ranks.share(work()))
    except BaseException as error:
        ranks.check()
        ranks.share(
            error if isinstance(error, AttnlibError | KeyboardInterrupt) else AttnlibError(f"rank 0: {error!r}")
        )
        raise


class Workers:
    """Each is a fresh interpreter, so none runs the user's script again. They stop with `stop`, or with rank 0."""

    def __init__(self, settings: Settings) -> None:
        device, size = settings.device, settings.ranks
        if isinstance(settings.backend, Backend):
            raise InvalidInputError("with tensor_parallel_size, backend must be a name, which each worker looks up")
        if device.type == "cuda" and device.index + size > (present := torch.cuda.device_count()):
            raise InvalidInputError(
                f"tensor_parallel_size={size} needs {size} GPUs from {device} on, but there are {present}"
            )
        self._settings, self._folder = settings, tempfile.TemporaryDirectory(prefix="attnlib-")
        self._path = os.path.join(self._folder.name, "store")
        self.processes: list[subprocess.Popen[bytes]] = []
        self.stop = weakref.finalize(self, _stop, self.processes)
        for rank in range(1, size):
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _work; _work()"],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for rank 0 alone
            )
            self.processes.append(process)
            own = torch.device("cuda", device.index + rank) if device.type == "cuda" else device
            assert process.stdin
            with process.stdin:
                pickle.dump((replace(settings, device=own), self._path, rank), process.stdin)

    def meet(self) -> Ranks:
        store = _store(self._path)
        while not store.check([f"started/{rank}" for rank in range(1, self._settings.ranks)]):
            if ended := self.ended():
                raise AttnlibError(f"tensor parallelism could not start: {ended}")
            time.sleep(0.05)
        ranks = Ranks(store, 0, self._settings.ranks, self._settings.device, local=True)
        ranks.ended = self.ended
        return ranks

    def ended(self) -> str | None:
        for rank, process in enumerate(self.processes, 1):
            if (status := process.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                return f"the worker of rank {rank} {how}"
        return None


def _store(path: str) -> Any:
    dist: Any = torch.distributed
    return dist.FileStore(path)


def _stop(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def _work() -> None:
    settings, path, rank = pickle.load(sys.stdin.buffer)
    try:
        blueprint = Blueprint(settings)
    except AttnlibError as error:
        sys.exit(f"attnlib: rank {rank}: {error}")
    store = _store(path)
    store.set(f"started/{rank}", "")
    with suppress(AttnlibError):  # rank 0 has either been told of it, or is gone
        blueprint.load(Ranks(store, rank, settings.ranks, settings.device, local=True))[0].follow()
