"""A vLLM engine in a process of its own, so that several can start at once and then take turns."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
_llm: Any = None  # in an engine's process


class Attention(NamedTuple):
    """What an engine turned out to run."""

    layers: list[str]
    """The classes of its layers' implementations."""
    backends: list[str]
    """attnlib's, if it runs the plug-in."""
    graphs: str


class VllmProcess:
    """Takes the options of `vllm.LLM`, which must include `kv_cache_memory_bytes`: engines share the card."""

    def __init__(self, environment: dict[str, str], **options: Any) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._compiled = TemporaryDirectory()  # engines with equal settings would write the same files at once
        self.started = self._pool.submit(_start, {"VLLM_CACHE_ROOT": self._compiled.name, **environment}, options)

    def submit(self, function: Callable[..., _T], *arguments: object) -> Future[_T]:
        """Queue `function(llm, *arguments)`."""
        return self._pool.submit(_call, function, *arguments)

    def close(self) -> None:
        self._pool.submit(_stop)
        self._pool.shutdown()
        self._compiled.cleanup()


class Witness:
    """vLLM mixes this into its worker."""

    def describe_attention(self: Any) -> tuple[list[str], list[str], str]:
        settings = self.vllm_config.compilation_config
        builders = [group.get_metadata_builder(0) for groups in self.model_runner.attn_groups for group in groups]
        ours = {each.backend.name for builder in builders for each in getattr(builder, "attentions", {}).values()}
        layers = {type(layer.impl).__name__ for layer in settings.static_forward_context.values()}
        return sorted(layers), sorted(ours), settings.cudagraph_mode.name


def _start(environment: dict[str, str], options: dict[str, Any]) -> Attention:
    global _llm
    os.environ.update(environment)
    # With the cache's size given in bytes, this share is only what must be free at the start.
    shared = {"skip_tokenizer_init": True, "gpu_memory_utilization": 0.02, "seed": 0}
    _llm = import_module("vllm").LLM(worker_extension_cls=f"{__name__}.Witness", **shared, **options)
    return Attention(*_llm.collective_rpc("describe_attention")[0])


def _call(function: Callable[..., _T], *arguments: object) -> _T:
    return function(_llm, *arguments)


def _stop() -> None:
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()
