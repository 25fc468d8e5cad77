"""The backends under test, and the few shapes that tests share: on a GPU, each new shape costs seconds to compile."""

from dataclasses import replace
from functools import wraps
from importlib.util import find_spec

import pytest
import torch

import attnlib
from attnlib.capabilities import demand_of
from attnlib.hardware import hardware_of
from tests.cases import DEVICE, Case

GPU = DEVICE == "cuda"
DTYPE, HEAD_DIM = (torch.bfloat16, 128) if GPU else (torch.float16, 32)
OURS = ("torch", "triton")
# Many queries over packed keys, and one each over pages: one build of `triton` per phase.
LENGTHS = {"prefill": [(37, 37), (18, 70)], "decode": [(1, 37), (1, 70), (1, 1)]}

both_phases = pytest.mark.parametrize("phase", ["prefill", "decode"])


def _over(names):
    """Parametrises a test's `backend`. Only a library that is not ours may be absent, or lack a kernel."""

    def decorate(test):
        @wraps(test)
        def run(*, backend, **arguments):
            try:
                test(backend=attnlib.get_backend(backend), **arguments)
            except attnlib.BackendUnavailableError as error:
                if backend in OURS and find_spec(backend):
                    raise
                pytest.skip(str(error))

        return pytest.mark.parametrize("backend", names)(run)

    return decorate


our_backends = _over(OURS)
every_backend = _over([name for name in attnlib.backend_names() if name != "reference"] if GPU else OURS)


def case_for(backend, lengths, **fields):
    """A case in the shared shape, with a page size that the backend takes if there is one."""
    fields = {"heads": (8, 2), "head_dim": HEAD_DIM, "dtype": DTYPE, **fields}
    if "page_size" not in fields:
        spec = replace(Case([], **fields).spec, page_size=None)
        fields["page_size"] = backend.page_size(spec) if backend.supports(spec, "decode") else 16
    return Case(lengths, **fields)


def graph_case_for(backend, lengths):
    """Some libraries can be captured only over larger pages."""
    case = case_for(backend, lengths)
    if backend.graph_support(case.spec) == "none" and backend.supports(replace(case.spec, page_size=64), "decode"):
        return case_for(backend, lengths, page_size=64)
    return case


def declares(backend, case, phase, **extra):
    demand = demand_of(case.spec, phase, hardware_of(case.spec.device)) | extra
    pairs = set(zip(case.query_lens, case.kv_lens, strict=True))
    lengths = [{"query_len": q, "kv_len": n, "excess_queries": q > n} for q, n in pairs]
    return not any(backend.refusals(demand | each, backend.installed) for each in [{}, *lengths])


def refuses(backend, case, phase, **extra):
    """Whether the backend leaves the case undeclared, in which case it must raise. Ours may refuse nothing."""
    if declares(backend, case, phase, **extra):
        return False
    assert backend.name not in OURS
    with pytest.raises(attnlib.UnsupportedError, match=backend.name):
        case.run(backend, phase, **extra)
    return True


def refuses_buckets(attention, batch, bucket):
    """Whether the backend has no graph buckets, in which case it must raise."""
    if attention.graph_support != "none":
        return False
    with pytest.raises(attnlib.UnsupportedError, match="graph_support"):
        attention.plan(batch, graph=bucket)
    return True


def build(backend, case, **limits):
    return backend.build(case.spec, **{"max_seqs": 8, "max_tokens": 128, "max_kv_len": 256, **limits})


def keys_of(case, phase):
    """The arguments of `run`, other than `q`."""
    return ({"k": case.k, "v": case.v} if phase == "prefill" else {"cache": case.cache}) | case.tensors


def capture(run):
    """A function that repeats `run`: a CUDA graph on a GPU, and `run` itself on a CPU."""
    if not GPU:
        return run
    run()  # compiling is not allowed during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    def replay():
        graph.replay()
        return out

    return replay


def device_batch(case, phase, max_kv_len):
    """The case's batch with its lengths and pages known only to the device."""
    host = case.batch(phase)
    kv_lens = torch.tensor(case.kv_lens, dtype=torch.int32, device=DEVICE)
    table = None if host.page_table is None else host.page_table.to(DEVICE, torch.int32)
    batch = attnlib.Batch(case.query_lens, kv_lens, table, max_kv_len=max_kv_len)
    # Batch reads a CPU tensor as host values. Putting it back sends a CPU down the same path as a GPU.
    batch.kv_lens, batch.max_kv_len = kv_lens, max_kv_len
    batch._validated = batch.query_lens[:], kv_lens, batch._table, batch._extent(batch._table), max_kv_len
    return batch
