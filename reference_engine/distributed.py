"""The collectives of tensor parallelism. Rank 0 schedules and samples, and broadcasts each step to the others."""

import os
import pickle
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnlib import AttnlibError

T = TypeVar("T")
dist: Any = torch.distributed  # its types leave out the process groups and stores

_TIMEOUT = timedelta(minutes=5)
_NO_TIMEOUT = timedelta(days=3650)  # between steps, a server may be idle for any time


def under_torchrun(tp_size: int) -> bool:
    return tp_size > 1 and "TORCHELASTIC_RUN_ID" in os.environ


class TPGroup:
    def __init__(self, store: Any, rank: int, size: int, device: torch.device, *, local: bool) -> None:
        """`local` ranks listen on loopback alone. No default group is made, so several engines may share a process."""
        self.rank, self.size, self._local = rank, size, local
        self.ended: Callable[[], str | None] = lambda: None
        """Says how a worker has ended, if this rank can tell."""
        self._fault: str | None = None
        gloo, options = dist.ProcessGroupGloo, dist.ProcessGroupGloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1") if local else gloo.create_default_device()]
        options._timeout = _TIMEOUT
        with self._collective():
            self._groups = [gloo(dist.PrefixStore("host", store), rank, size, options)]
            """The host's group first, and the device's last."""
            if device.type == "cuda":
                self._groups.append(dist.ProcessGroupNCCL(dist.PrefixStore("device", store), rank, size, _TIMEOUT))
        # gloo's threads free a collective's tensors after it has returned, for which they take the GIL. That aborts
        # an interpreter that is shutting down, so they are joined before.
        weakref.finalize(self, self._groups.clear)

    def all_reduce(self, x: Tensor) -> None:
        with self._collective():
            self._groups[-1].allreduce([x]).wait()

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        with self._collective():
            self._groups[-1].broadcast([x]).wait()

    def broadcast_object(self, value: object = None, root: int = 0, *, bounded: bool = False) -> Any:
        """The root's value, on every rank. With `bounded`, self-started workers must receive it within the timeout."""
        data = bytearray(pickle.dumps(value))
        size, options = torch.tensor([len(data)]), dist.BroadcastOptions()
        options.rootRank, options.timeout = root, _TIMEOUT if bounded and self._local else _NO_TIMEOUT
        with self._collective():
            self._groups[0].broadcast([size], options).wait()
            data = data if self.rank == root else bytearray(int(size))
            self._groups[0].broadcast([torch.frombuffer(data, dtype=torch.uint8)], options).wait()
        return value if self.rank == root else pickle.loads(data)

    def all_gather_results(self, work: Callable[[], T]) -> list[T]:
        """Call `work` on every rank, and return all results. An `AttnlibError` on any rank is raised on all."""
        try:
            mine: T | AttnlibError = work()
        except AttnlibError as error:
            mine = error
        results = [self.broadcast_object(mine, root) for root in range(self.size)]
        for rank, result in enumerate(results):
            if isinstance(result, AttnlibError):
                result.args = (f"rank {rank}: {result}",) if rank else result.args
                raise result
        return results

    def check(self) -> None:
        """Raise if the ranks can no longer work together."""
        if fault := self._fault or self.ended():
            raise AttnlibError(f"tensor parallelism has stopped: {fault}")

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Defer Ctrl-C to the end of the block, since the other ranks would hang in a half-finished step."""
        self.check()
        caught: list[int] = []
        main = threading.current_thread() is threading.main_thread()
        handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number)) if main else None
        try:
            yield
        except BaseException as error:
            self._fault = self._fault or f"a step failed halfway ({error!r})"
            raise
        finally:
            if main:
                signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._fault = self.ended() or f"rank {self.rank} lost touch with another ({' '.join(str(error).split())})"
            self.check()
