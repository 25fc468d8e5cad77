"""The child process that imports a library and launches small kernels, so that a crash or a hang ends only itself.

It answers each step with what went wrong, or with `None`.
"""

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from attnlib.base import discovery
from attnlib.base.features import INPUTS, OPTIONS
from attnlib.cache import KVCache
from attnlib.errors import BackendUnavailableError, summarise
from attnlib.libraries import Installed
from attnlib.probing.probe import Probe
from attnlib.spec import Spec

_BATCHES = ([(37, 300), (1, 70), (20, 20)], [(1, 300), (1, 9)])  # libraries have other kernels for decode alone
# Several tiles of queries, over enough keys to be split and to go round a pipeline, beside a decode step.
_TUNED_BATCHES = ([(150, 2500), (1, 70), (40, 40)],)


def _chosen(blocks: int, top_k: int) -> torch.Tensor:
    """At most half of the blocks, so that the choice shows, and -1 among them."""
    row = torch.full((top_k,), -1, dtype=torch.int32)
    count = max(min(blocks // 2, top_k - 1), 1)
    row[torch.randperm(top_k)[:count]] = torch.randperm(blocks, dtype=torch.int32)[:count]
    return row


def _options(spec: Spec, batch: list[tuple[int, int]]) -> dict[str, Any]:
    per_head = torch.full((spec.num_heads,), 0.1, device=spec.device)
    inputs = {
        "alibi_slopes": per_head,
        "sinks": per_head,
        "bias": torch.randn(spec.num_heads, *map(max, zip(*batch, strict=True)), dtype=spec.dtype, device=spec.device),
        "key_ranges": [(i % 5, keys) for queries, keys in batch for i in range(queries)],
        "parents": [i - 1 if i < queries - 8 else i // 2 - 1 for queries, _ in batch for i in range(queries)],
    }
    if spec.top_k:
        blocks = [-(-keys // spec.index_block) for queries, keys in batch for _ in range(queries)]
        inputs["indices"] = torch.stack([_chosen(count, spec.top_k) for count in blocks]).to(spec.device)
    given = {name: inputs[name] for name, field in INPUTS.items() if getattr(spec, field)}
    return {name: getattr(spec, name) for name in OPTIONS} | given


def launch(backend: Any, oracle: Any, probe: Probe, tuned: bool = False) -> None:
    """Raise unless the backend comes near the oracle. Conformance judges accuracy; this finds what is plainly wrong."""
    spec, page_size = probe.spec, probe.spec.page_size or 1
    draw = partial(torch.randn, dtype=spec.dtype, device=spec.device)
    torch.manual_seed(0)
    for batch in _TUNED_BATCHES if tuned else _BATCHES:
        query_lens, kv_lens = [q for q, _ in batch], [n for _, n in batch]
        q, options = draw(sum(query_lens), spec.num_heads, spec.head_dim), _options(spec, batch)
        if probe.phase == "prefill":
            k, v = (draw(sum(kv_lens), spec.num_kv_heads, width) for width in (spec.head_dim, spec.head_dim_v))
            v = k[..., : spec.head_dim_v] if spec.latent else v
            got, want = (each.prefill(q, k, v, query_lens, kv_lens, **options) for each in (backend, oracle))
        else:
            table = torch.arange(len(batch) * -(-max(kv_lens) // page_size)).view(len(batch), -1)
            cache = KVCache.allocate(spec, table.numel())
            for pages in (cache.k, cache.v):
                pages.copy_(draw(pages.shape))
            got, want = (each.decode(q, cache, table, kv_lens, query_lens, **options) for each in (backend, oracle))
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error < (0.15 if spec.allow_fp8_query else 0.02):
            raise BackendUnavailableError(f"its kernel gave a wrong result, with a relative error of {error:.2g}")


def serve(pipe: Connection, name: str, installed: Installed, probes: list[Probe], tuned: bool) -> None:
    backend = discovery.load(name)
    backend.installed, backend._builds.in_probe = installed, tuned
    steps: list[Callable[[], None]] = [partial(backend.load, installed.library)]
    steps += [partial(launch, backend, discovery.load("reference"), probe, tuned) for probe in probes]
    pipe.send(None)  # started: from here on, the time and any crash are the library's
    for step in steps:
        try:
            step()
        except BackendUnavailableError as error:
            pipe.send(summarise(error.__cause__) if error.__cause__ else str(error))
        except BaseException as error:
            pipe.send(summarise(error))
            pipe.send(False)  # no more answers: a CUDA error would fail every later launch too
            break
        else:
            pipe.send(None)
