"""Plug-in backends for a CPU. All run the portable kernels: some note that they ran, and some then misbehave."""

import os
import signal
import time
from dataclasses import replace

import torch

import attnlib
from attnlib.backend import Backend
from attnlib.backends.torch.attention import TorchKernel
from attnlib.libraries import Library

TORCH = attnlib.get_backend("torch")
RAN = []
"""The backend of each `run` in this process."""


class Noting(Backend):
    third_party = False

    def __init__(self, name, graphs="uniform", module=None, **narrowed):
        self.name, self.graphs = name, graphs
        self.regions = [replace(region, device=("cpu",), **narrowed) for region in TORCH.regions]
        if module:
            library = Library(module=module, distribution=module, minimum="1", install="pip install", needs_gpu=False)
            self.libraries = (library,)

    def kernel(self, spec, phase, limits, workspace):
        kernel = NotingKernel(spec, limits, workspace)
        kernel.name = self.name
        return kernel

    def graph_support(self, spec):
        return "none" if spec.batch_invariant else self.graphs


class NotingKernel(TorchKernel):
    def run(self, plan, call):
        RAN.append(self.name)
        return super().run(plan, call)


def wrapped(name, after, **declared):
    """`after` gets the right output and the KV lengths, and returns the output."""

    def prefill(q, k, v, query_lens, kv_lens, **options):
        return after(TORCH.prefill(q, k, v, query_lens, kv_lens, **options), kv_lens)

    def decode(q, cache, page_table, kv_lens, query_lens, **options):
        return after(TORCH.decode(q, cache, page_table, kv_lens, query_lens, **options), kv_lens)

    return attnlib.wrap(name, prefill=prefill, decode=decode, device="cpu", **declared)


def _note(out, kv_lens):
    RAN.append("plain")
    return out


def _misbehave(out, kv_lens):
    """In a way that the KV length picks."""
    RAN.append(kv_lens[0])
    match kv_lens[0]:
        case 11:
            os.write(2, b"last words \x1b[31m<b>\n")
            os.kill(os.getpid(), signal.SIGKILL)
        case 12:
            torch.empty(2**60, dtype=torch.uint8)
        case 13:
            return out * 1.01
        case 14:
            raise RuntimeError("an internal error")
        case 15:
            time.sleep(600)
        case 16 if RAN.count(16) > 1:
            return out * 0
        case 17:
            raise attnlib.BackendUnavailableError("this build has no kernel")
    return out


def _crash(out, kv_lens):
    os._exit(3)


alpha = Noting("alpha")
beta = Noting("beta")
eager = Noting("eager", graphs="none")
hosted = Noting("hosted", device_lengths=False)
missing = Noting("missing", module="a_library_that_is_not_installed")
versioned = Noting("versioned", module="packaging")
plain = wrapped("plain", _note)
faulty = wrapped("faulty", _misbehave)
doomed = wrapped("doomed", _crash)
