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
from typing import TypeVar, cast

import torch

from attnlib import AttnlibError, Backend, InvalidInputError
from attnlib.reference_engine.config import EngineConfig
from attnlib.reference_engine.distributed import TPGroup, dist
from attnlib.reference_engine.execution.loader import ModelLoader
from attnlib.reference_engine.execution.model_runner import ModelRunner

T = TypeVar("T")

_engines = itertools.count()  # under torchrun, a script's engines share one store, so each needs a key prefix


def join_torchrun(config: EngineConfig) -> TPGroup:
    if (size := int(os.environ["WORLD_SIZE"])) != config.tp_size:
        raise InvalidInputError(f"tensor_parallel_size is {config.tp_size}, but torchrun started {size} processes")
    store, rank, _ = next(dist.rendezvous("env://"))
    name = f"attnlib/{os.environ['TORCHELASTIC_RESTART_COUNT']}/{next(_engines)}"
    return TPGroup(dist.PrefixStore(name, store), rank, size, config.device, local=False)


def lead_or_follow(tp_group: TPGroup, runner: ModelRunner, work: Callable[[], T]) -> T:
    """Rank 0 does the work while the others run its steps, and all of them return its result or raise its error."""
    if tp_group.rank:
        outcome = runner.follow()
        if isinstance(outcome, BaseException):
            raise outcome
        return cast(T, outcome)
    try:
        return cast(T, tp_group.broadcast_object(work()))
    except BaseException as error:
        tp_group.check()
        picklable = isinstance(error, AttnlibError | KeyboardInterrupt)
        tp_group.broadcast_object(error if picklable else AttnlibError(f"rank 0: {error!r}"))
        raise


class Workers:
    """Ranks 1 and up, as fresh interpreters that do not rerun the user's script. They end with `stop` or rank 0."""

    def __init__(self, config: EngineConfig) -> None:
        device, size = config.device, config.tp_size
        if isinstance(config.backend, Backend):
            raise InvalidInputError("with tensor_parallel_size, backend must be a name, which each worker looks up")
        if device.type == "cuda" and device.index + size > (present := torch.cuda.device_count()):
            raise InvalidInputError(
                f"tensor_parallel_size={size} needs {size} GPUs from {device} on, but there are {present}"
            )
        self._config, self._folder = config, tempfile.TemporaryDirectory(prefix="attnlib-")
        self._path = os.path.join(self._folder.name, "store")
        self.processes: list[subprocess.Popen[bytes]] = []
        self.stop = weakref.finalize(self, _stop, self.processes)
        for rank in range(1, size):
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _worker_main; _worker_main()"],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for rank 0 alone
            )
            self.processes.append(process)
            own = torch.device("cuda", device.index + rank) if device.type == "cuda" else device
            assert process.stdin
            with process.stdin:
                pickle.dump((config, own, self._path, rank), process.stdin)

    def connect(self) -> TPGroup:
        store = dist.FileStore(self._path)
        while not store.check([f"started/{rank}" for rank in range(1, self._config.tp_size)]):
            if ended := self.ended():
                raise AttnlibError(f"tensor parallelism could not start: {ended}")
            time.sleep(0.05)
        tp_group = TPGroup(store, 0, self._config.tp_size, self._config.device, local=True)
        tp_group.ended = self.ended
        return tp_group

    def ended(self) -> str | None:
        for rank, process in enumerate(self.processes, 1):
            if (status := process.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                return f"the worker of rank {rank} {how}"
        return None


def _stop(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def _worker_main() -> None:
    config, device, path, rank = pickle.load(sys.stdin.buffer)
    config.device = device
    try:
        loader = ModelLoader(config)
    except AttnlibError as error:
        sys.exit(f"attnlib: rank {rank}: {error}")
    store = dist.FileStore(path)
    store.set(f"started/{rank}", "")
    with suppress(AttnlibError):  # rank 0 has either received the same error, or exited
        loader.load(TPGroup(store, rank, config.tp_size, config.device, local=True))[0].follow()
