"""A machine with no GPU, and faulty stand-ins for its libraries. They fail as real builds do, and compute nothing."""

import importlib
import sys
from dataclasses import replace

import torch

from attnlib import registry
from attnlib.backends import xformers
from attnlib.backends.torch import Torch
from attnlib.backends.torch.attention import TorchKernel
from attnlib.base import discovery
from attnlib.hardware import hardware_of
from attnlib.libraries import Library
from attnlib.probing.builds import Builds
from attnlib.selection import api

ADAPTERS = ("fa2", "fa3", "fa4", "flashinfer", "xformers")
DISTRIBUTIONS = {
    "flash_attn": ("flash_attn", "2.8.3"),
    "flash_attn_interface": ("flash_attn_3", "3.0.0"),
    "flashinfer": ("flashinfer_python", "0.7.8"),
    "xformers": ("xformers", "0.0.35"),
    "vllm": ("vllm", "0.26.0"),
    "gate": ("gate", "1.0"),
}

SYMBOL = "flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs"
UNEVEN = "This flash attention build does not support headdim not being a multiple of 32."
NO_CAP = "This flash attention build does not support tanh softcapping."
NO_LATENT = "This flash attention build does not support q_v."

UNDEFINED_SYMBOL = f"raise ImportError({SYMBOL!r})"
ABORTS = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print("free(): invalid pointer", flush=True)
os.abort()
"""
HANGS = "import time; time.sleep(600)"
# It imports, and prints what could pass for a probe's answer.
FLASH_ATTN = f"""
print("false")
import torch, types
def flash_attn_varlen_func(q, *arguments, **options):
    raise RuntimeError({UNEVEN!r} if q.shape[-1] % 32 else "CUDA error: no kernel image is available")
flash_attn_with_kvcache = flash_attn_varlen_func
torch.ops.flash_attn._flash_attn_varlen_forward = types.SimpleNamespace(default=flash_attn_varlen_func)
"""
FA4 = {"__init__": "import flash_attn.cute.interface as interface\nTensorwiseScales = tuple", "interface": ""}
FLASHINFER_WITHOUT_MODULES = {
    "__init__": "class BatchPrefillWithPagedKVCacheWrapper: ...",
    "jit/env": "FLASHINFER_AOT_DIRS = [__file__ + '.aot']",
}
XFORMERS_WITHOUT_OPERATORS = {"__init__": "", "ops/fmha/__init__": ""}
GATE = f"""
def admit(spec):
    if spec.latent:
        raise RuntimeError({NO_LATENT!r})
    if spec.head_dim % 32 or spec.soft_cap:
        raise RuntimeError({NO_CAP!r} if spec.soft_cap else {UNEVEN!r})
"""


class _GatedKernel(TorchKernel):
    def run(self, plan, call):
        importlib.import_module("gate").admit(self.spec)
        return super().run(plan, call)


class Gated(Torch):
    """A partial build as a plug-in: the `torch` backend's real kernel, behind a library that refuses some specs."""

    name = "gated"
    regions = tuple(replace(region, head_dim=(64, 80, 128, 192, 576), kv_dtype=()) for region in Torch.regions[:1])
    libraries = (Library(module="gate", distribution="gate", minimum="1", install="rebuild gate", needs_gpu=False),)

    def kernel(self, spec, phase, limits, workspace):
        return _GatedKernel(spec, limits, workspace)


def declare_cpu(assign=setattr):
    """Let the real adapters declare a CPU, so that they outrank `torch` there as they do on a GPU."""
    for backend in map(registry.declared, ADAPTERS):
        regions = [replace(r, device=None, arch=None, dtype=(*r.dtype, torch.float32)) for r in backend.regions]
        assign(backend, "regions", regions)


def _library_modules():
    return [name for name in sys.modules if name.partition(".")[0] in DISTRIBUTIONS]


class Machine:
    """Every library is absent until it is installed, whatever the real machine has."""

    def __init__(self, folder, patch):
        self.folder, self.site, self._patch = folder, folder / "site", patch
        self.site.mkdir()
        patch.syspath_prepend(self.site)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(registry.declared("triton"), "libraries", ())  # each look at it would cost a process
        patch.setattr(sys, "dont_write_bytecode", True)
        settings = {"CUDA_VISIBLE_DEVICES": "", "CUDA_HOME": folder / "no-toolkit", "PYTHONDONTWRITEBYTECODE": 1}
        for name, value in (settings | {"ATTNLIB_CACHE_DIR": folder / "cache"}).items():
            patch.setenv(name, str(value))
        for name in ADAPTERS:
            patch.delenv(f"ATTNLIB_{name.upper()}_BUILD", raising=False)
        self._real = {name: sys.modules[name] for name in _library_modules()}
        self.restart()

    def install(self, module, source, version=None):
        """`source` is the package's text, or that of each of its files."""
        files = {"__init__": source} if isinstance(source, str) else dict(source)
        note = f"import os\nwith open({str(self.folder / module)!r}, 'a') as log: print(os.getpid(), file=log)\n"
        for name, text in (files | {"__init__": note + files["__init__"]}).items():
            self._write(f"{module}/{name}.py", text)
        name, usual = DISTRIBUTIONS[module]
        self.install_metadata(name, version or usual)

    def install_fa4(self, source=FA4, version="4.0.0b43"):
        """As its wheel does: into the folder `flash_attn`, which has no `__init__.py` without FA2."""
        for name, text in source.items():
            self._write(f"flash_attn/cute/{name}.py", text)
        self.install_metadata("flash_attn_4", version)

    def install_metadata(self, name, version):
        self._write(f"{name}-0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        self.restart()

    def install_plug_in(self, name, target):
        self._write(f"{name}-0.dist-info/entry_points.txt", f"[attnlib.backends]\n{name} = {target}\n")
        self.install_metadata(name, "1")

    def install_partial_build(self):
        self.install("gate", GATE)
        self.install_plug_in("gated", f"{__name__}:Gated")

    def rank_adapters_first(self):
        """In this process and in its children."""
        declare_cpu(self._patch.setattr)
        self._write("sitecustomize.py", f"import {__name__}; {__name__}.declare_cpu()")

    def importers(self, module):
        """The id of each process that has imported a stand-in."""
        log = self.folder / module
        return [int(line) for line in log.read_text().split()] if log.exists() else []

    def restart(self):
        """Forget all that a new process would not know."""
        xformers._split_k_is_broken.cache_clear()
        for name in _library_modules():
            del sys.modules[name]
        sys.modules.update(dict.fromkeys(name for name in DISTRIBUTIONS if not (self.site / name).exists()))
        importlib.invalidate_caches()
        for backend in map(registry.declared, (*ADAPTERS, "triton")):
            backend._builds = Builds(backend)
        for each in (discovery.load, discovery.plugins, api._select, hardware_of):
            each.cache_clear()
        api._reported.clear()

    def close(self):
        self._patch.undo()
        self.restart()
        for name in _library_modules():
            del sys.modules[name]
        sys.modules.update(self._real)

    def _write(self, name, text):
        (self.site / name).parent.mkdir(parents=True, exist_ok=True)
        (self.site / name).write_text(text)
