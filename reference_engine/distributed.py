"""What the ranks of a tensor-parallel engine say to one another. Rank 0 schedules and samples; the others follow."""

import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnlib import AttnlibError

T = TypeVar("T")

_PATIENCE = timedelta(minutes=5)
_FOREVER = timedelta(days=3650)  # between steps, a server may be idle for any time


class Ranks:
    def __init__(self, store: Any, rank: int, size: int, device: torch.device, *, local: bool) -> None:
        """`local` ranks listen on loopback alone. No default group is made, so several engines may share a process."""
        dist: Any = torch.distributed
        self.rank, self.size, self._local = rank, size, local
        self.ended: Callable[[], str | None] = lambda: None
        """Says how a worker has ended, if this rank can tell."""
        self._fault: str | None = None
        gloo, options = dist.ProcessGroupGloo, dist.ProcessGroupGloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1") if local else gloo.create_default_device()]
        options._timeout = _PATIENCE
        self._options = dist.BroadcastOptions
        with self._talking():
            self._host = self._device = gloo(dist.PrefixStore("host", store), rank, size, options)
            if device.type == "cuda":
                self._device = dist.ProcessGroupNCCL(dist.PrefixStore("device", store), rank, size, _PATIENCE)

    def add_up(self, x: Tensor) -> None:
        with self._talking():
            self._device.allreduce([x]).wait()

    def copy(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        with self._talking():
            self._device.broadcast([x]).wait()

    def share(self, value: object = None, root: int = 0, *, awaited: bool = False) -> Any:
        """The root's value, on every rank. If it is `awaited`, a worker that does not take it has stalled."""
        data = bytearray(pickle.dumps(value))
        size, options = torch.tensor([len(data)]), self._options()
        options.rootRank, options.timeout = root, _PATIENCE if awaited and self._local else _FOREVER
        with self._talking():
            self._host.broadcast([size], options).wait()
            data = data if self.rank == root else bytearray(int(size))
            self._host.broadcast([torch.frombuffer(data, dtype=torch.uint8)], options).wait()
        return value if self.rank == root else pickle.loads(data)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank is refused, all raise that error."""
        try:
            mine: T | AttnlibError = work()
        except AttnlibError as error:
            mine = error
        results = [self.share(mine, root) for root in range(self.size)]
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
    def together(self) -> Iterator[None]:
        """Work that the others would wait on for ever if it stopped halfway, so Ctrl-C takes effect after it."""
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
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._fault = self.ended() or f"rank {self.rank} lost touch with another ({' '.join(str(error).split())})"
            self.check()
