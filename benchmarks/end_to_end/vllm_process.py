"""A vLLM engine in a process of its own, so that several can start at once and then take turns."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any, NamedTuple, TypeVar

from attnlib._process import Child

_T = TypeVar("_T")


class AttentionInUse(NamedTuple):
    """What an engine turned out to run."""

    layers: list[str]
    """The classes of its layers' implementations."""
    backends: list[str]
    """attnlib's, if it runs the plug-in."""
    graphs: str


class VllmProcess:
    """Takes the options of `vllm.LLM`, which must include `kv_cache_memory_bytes`: engines share the card."""

    def __init__(self, environment: dict[str, str], **options: Any) -> None:
        self._compiled = TemporaryDirectory()  # engines with equal settings would write the same files at once
        environment = {"VLLM_CACHE_ROOT": self._compiled.name, **environment}
        self._cancel, self._queue = Event(), ThreadPoolExecutor(1)
        self._child = Child(_child_main, options, environment=environment, echo=True, cancel=self._cancel)
        self.started: Future[AttentionInUse] = self._queue.submit(self._child.receive, math.inf)

    def submit(self, function: Callable[..., _T], *arguments: object) -> Future[_T]:
        """Queue `function(llm, *arguments)`, which must not be defined in `__main__`. An error ends the engine."""
        return self._queue.submit(self._call, function, *arguments)

    def close(self) -> None:
        self._cancel.set()
        self._queue.shutdown(cancel_futures=True)
        self._child.send(None)
        self._child.close(grace=10)  # vLLM ends its workers, and removes their shared memory
        self._compiled.cleanup()

    def _call(self, *call: object) -> Any:
        self._child.send(call)
        return self._child.receive(math.inf)


class Witness:
    """vLLM mixes this into its worker."""

    def describe_attention(self: Any) -> tuple[list[str], list[str], str]:
        settings = self.vllm_config.compilation_config
        builders = [group.get_metadata_builder(0) for groups in self.model_runner.attn_groups for group in groups]
        ours = {each.backend.name for builder in builders for each in getattr(builder, "attentions", {}).values()}
        layers = {type(layer.impl).__name__ for layer in settings.static_forward_context.values()}
        return sorted(layers), sorted(ours), settings.cudagraph_mode.name


def _child_main(pipe: Connection, options: dict[str, Any]) -> None:
    # With the cache's size given in bytes, this share is only what must be free at the start.
    shared = {"skip_tokenizer_init": True, "gpu_memory_utilization": 0.02, "seed": 0}
    llm = import_module("vllm").LLM(worker_extension_cls=f"{__name__}.Witness", **shared, **options)
    try:
        pipe.send(AttentionInUse(*llm.collective_rpc("describe_attention")[0]))
        for function, *arguments in iter(pipe.recv, None):
            pipe.send(function(llm, *arguments))
    finally:
        llm.llm_engine.engine_core.shutdown()
