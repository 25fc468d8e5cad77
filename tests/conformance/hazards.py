"""Backends that end or stall their process. Only a child process may run them."""

import ctypes
from threading import Event

from tests.conformance.kernels import Plain


class ReadsNull(Plain):
    def read(self, cache, pages, length):
        print("a kernel's own chatter")
        if length > 1000:
            ctypes.string_at(0)
        return super().read(cache, pages, length)


class Hangs(Plain):
    def batch(self, *arguments):
        print("hanging", flush=True)
        Event().wait()


READS_NULL, HANGS = ReadsNull.backend(), Hangs.backend()
