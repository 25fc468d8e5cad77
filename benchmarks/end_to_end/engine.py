"""Whole-engine benchmarks: ours on each backend, and vLLM or transformers on the same requests."""

import math
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from random import Random
from statistics import median
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import torch

from attnlib import Spec
from attnlib._process import Child, ChildLost
from attnlib.benchmarks.end_to_end.reads import Reads
from attnlib.benchmarks.reporting.tables import Table, figure
from attnlib.errors import AttnlibError, summarise

VERSION = 1
_MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


class Traffic(NamedTuple):
    """Requests that arrive together. Lengths are uniform between their bounds."""

    requests: int
    prompts: tuple[int, int]
    outputs: tuple[int, int]
    shared: int = 0
    """How many tokens come before each prompt: the same ones in every request of a draw."""
    sampling: Mapping[str, Any] = {"temperature": 0.6}

    @property
    def warm_up(self) -> "Traffic":
        return self._replace(requests=min(self.requests, 256), outputs=(2, self.outputs[1] // 16))

    def draw(self, seed: int, vocab_size: int) -> tuple[list[list[int]], list[int]]:
        random, top = Random(seed), min(10_000, vocab_size - 1)
        prompts = [[random.randint(0, top) for _ in range(random.randint(*self.prompts))] for _ in range(self.requests)]
        lengths = [random.randint(*self.outputs) for _ in prompts]
        prefix = [random.randint(0, top) for _ in range(self.shared)]
        return [prefix + prompt for prompt in prompts], lengths


TRAFFIC = {
    "batch_1": Traffic(1, (128, 128), (512, 512)),
    "batch_32": Traffic(32, (12, 128), (12, 128)),
    "batch_256": Traffic(256, (100, 1024), (100, 1024)),
    "batch_2560": Traffic(2560, (100, 1024), (100, 1024)),
    "shared_128": Traffic(128, (20, 60), (128, 128), shared=3000),
    "greedy_1": Traffic(1, (128, 128), (512, 512), sampling={"temperature": 0.0}),
    "sampling_64": Traffic(
        64, (100, 300), (200, 200), sampling={"temperature": 0.6, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1}
    ),
}

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_DEEPSEEK = {
    **{"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    **{"first_k_dense_replace": 1, "q_lora_rank": None, "kv_lora_rank": 512, "num_key_value_heads": 16, "head_dim": 64},
}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "qwen3-0.6b": ("Qwen3", (151936, 1024, 3072, 28, 16), {"tie_word_embeddings": True}),
    "qwen2.5-3b": ("Qwen2", (151936, 2048, 11008, 36, 16), {"tie_word_embeddings": True, "num_key_value_heads": 2}),
    "llama-8b": ("Llama", (128256, 4096, 14336, 32, 32), {}),
    "qwen3-30b-a3b": ("Qwen3_Moe", (151936, 2048, 6144, 48, 32), {**_QWEN_EXPERTS, "num_key_value_heads": 4}),
    "deepseek-v2-lite": ("Deepseek_V2", (102400, 2048, 10944, 27, 16), _DEEPSEEK),
}


@dataclass
class WorkloadRun:
    workload: str
    tokens_per_s: float
    first_token_ms: float | None
    """The median over requests, as is `per_token_ms`. Peers report neither."""
    per_token_ms: float | None
    host_mib: float
    """The peak resident memory of the process so far."""
    read_gb_per_s: float | None = None
    """The bytes that decoding must read, by `Reads`, over the whole run's time. Peers leave it out."""
    drafted_percent: float | None = None
    """With speculation, the share of the output that came from accepted drafts."""


@dataclass
class EngineResult:
    engine: str
    detail: str
    """What ran, or why nothing did."""
    start_s: float | None = None
    """From the start of its process to its first token."""
    runs: list[WorkloadRun] = field(default_factory=list)


Latencies: TypeAlias = tuple[float, float] | None
Generate: TypeAlias = Callable[[list[list[int]], list[int], Mapping[str, Any]], Latencies]


class Loaded(NamedTuple):
    detail: str
    vocab_size: int
    generate: Generate
    reads: Callable[[], Reads] | None = None
    accepted: Callable[[], int] | None = None
    """Draft tokens so far."""


@contextmanager
def model_of(name: str, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`LLM`'s arguments for a checkpoint, or for one of `SHAPES` with random weights."""
    if name.lower() not in SHAPES:
        yield options | {"model": name}
        return
    from transformers import AutoConfig

    family, sizes, more = SHAPES[name.lower()]
    fields: dict[str, Any] = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192, **more}
    architecture = family.replace("_", "") + "ForCausalLM"
    fields |= dict(zip(_SIZES, sizes, strict=True), architectures=[architecture], dtype="bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family.lower(), **fields).save_pretrained(folder)
        yield options | {"model": folder, "load_format": "dummy"}


def measure(engine: str, options: dict[str, Any], workloads: list[str], repeats: int) -> EngineResult:
    """Run a backend of ours, or a peer, in a new process. A failure is a result with no runs."""
    with closing(Child(_child_main, engine, options, workloads, repeats, monotonic(), echo=True)) as child:
        try:
            entry: EngineResult = child.receive(math.inf)
        except ChildLost as error:
            return EngineResult(engine, str(error))
        child.close(grace=10)  # an engine's exit handlers end its workers, and remove their shared memory
    return entry


def describe(entries: list[EngineResult]) -> Iterator[Table | str]:
    header = [
        "engine",
        "workload",
        "output tokens/s",
        "first token, ms",
        "per token, ms",
        "host MiB",
        "GB/s read",
        "% drafted",
    ]
    rows = [
        [entry.engine, name, *("" if value is None else figure(value) for value in values)]
        for entry in entries
        for name, *values in map(astuple, entry.runs)
    ]
    yield Table(header, rows, 2)
    for entry in entries:
        outcome = f"first token {entry.start_s:.1f} s after its process started" if entry.runs else "did not run"
        yield f"{entry.engine}: {outcome} ({entry.detail})"


def vllm_rate(llm: Any, traffic: Traffic, seed: int) -> float:
    """Output tokens per second."""
    prompts, lengths = traffic.draw(seed, llm.llm_engine.model_config.get_vocab_size())
    start = monotonic()
    _generate_in_vllm(llm, prompts, lengths, traffic.sampling)
    return sum(lengths) / (monotonic() - start)


def _generate_in_vllm(llm: Any, prompts: list[list[int]], lengths: list[int], sampling: Mapping[str, Any]) -> None:
    settings = partial(import_module("vllm").SamplingParams, **sampling, ignore_eos=True)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    llm.generate(requests, [settings(max_tokens=length) for length in lengths], use_tqdm=False)


def _child_main(pipe: Connection, engine: str, *arguments: Any) -> None:
    try:
        pipe.send(_measure(engine, *arguments))
    except Exception as error:
        pipe.send(EngineResult(engine, str(error) if isinstance(error, AttnlibError) else summarise(error)))


def _measure(engine: str, options: dict[str, Any], workloads: list[str], repeats: int, started: float) -> EngineResult:
    load = {"vllm": _vllm, "transformers": _transformers}.get(engine, _ours)
    detail, vocab_size, generate, count_reads, accepted = load(engine, options)
    generate(TRAFFIC["batch_1"].draw(10**7, vocab_size)[0], [1], TRAFFIC["batch_1"].sampling)
    entry = EngineResult(engine, detail, monotonic() - started)
    reads = count_reads() if count_reads and not accepted else None  # drafts read less than it counts
    for i, name in enumerate(workloads):
        traffic = TRAFFIC[name]
        generate(*traffic.warm_up.draw(10**6 + i, vocab_size), traffic.sampling)
        for seed in range(i * repeats, (i + 1) * repeats):  # no seed twice, or prompts would hit the prefix cache
            prompts, lengths = traffic.draw(seed, vocab_size)
            before, start = accepted() if accepted else 0, monotonic()
            first, each = generate(prompts, lengths, traffic.sampling) or (None, None)
            seconds = monotonic() - start
            read = reads.total([*map(len, prompts)], lengths, traffic.shared) / seconds / 1e9 if reads else None
            drafted = 100 * (accepted() - before) / sum(lengths) if accepted else None
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAXRSS_PER_MIB
            entry.runs.append(WorkloadRun(name, sum(lengths) / seconds, first, each, peak, read, drafted))
    return entry


def _ours(backend: str, options: dict[str, Any]) -> Loaded:
    from attnlib.reference_engine import LLM, SamplingParams
    from attnlib.reference_engine.models.checkpoint import Checkpoint

    llm = LLM(**options, backend=backend, skip_tokenizer_init=True, enable_prefix_caching=True)

    def generate(prompts: list[list[int]], lengths: list[int], sampling: Mapping[str, Any]) -> Latencies:
        start, firsts, gaps = monotonic(), dict[str, float](), []
        for prompt, length in zip(prompts, lengths, strict=True):
            params = SamplingParams(**sampling, ignore_eos=True, max_tokens=length)
            if len(prompt) + length > llm.max_model_len:
                raise AttnlibError(f"the workload needs more than the model's {llm.max_model_len} tokens")
            llm.engine.add(prompt, params)
        while llm.engine.busy:
            changed, now = llm.engine.step(), monotonic()
            for sequence in changed:
                first, output = firsts.setdefault(sequence.request.request_id, now), sequence.output
                if output.finish_reason == "error":
                    raise AttnlibError(str(output.stop_reason))
                if output.finish_reason:
                    gaps.append((now - first) / max(len(output.token_ids) - 1, 1))
        return 1e3 * (median(firsts.values()) - start), 1e3 * median(gaps)

    def reads() -> Reads:
        return Reads.of(Checkpoint(options["model"], False).meta_model(llm.dtype), llm.engine.runner.attention.layers)

    names = dict.fromkeys(each.name for each in llm.backends.values())
    accepted = partial(getattr, llm.engine.drafter, "accepted") if llm.engine.drafter else None
    return Loaded(", ".join(names), llm.engine.vocab_size, generate, reads, accepted)


def _vllm(_: str, options: dict[str, Any]) -> Loaded:
    vllm = import_module("vllm")
    llm = vllm.LLM(**options, skip_tokenizer_init=True, enable_prefix_caching=True)
    return Loaded(vllm.__version__, llm.llm_engine.model_config.get_vocab_size(), partial(_generate_in_vllm, llm))


def _transformers(_: str, options: dict[str, Any]) -> Loaded:
    """One batch, padded on the left, that runs until its longest output ends."""
    if options["kv_cache_dtype"] != "auto":
        raise AttnlibError("transformers has no fp8 cache")
    if options.get("speculative_config"):
        raise AttnlibError("transformers takes no speculative_config")
    transformers, usual, name = import_module("transformers"), Spec(1, 1), options["model"]
    factory, dtype = transformers.AutoModelForCausalLM, usual.dtype if options["dtype"] == "auto" else options["dtype"]
    if options["load_format"] == "dummy":
        model = factory.from_config(transformers.AutoConfig.from_pretrained(name), dtype=dtype)
    else:
        model = factory.from_pretrained(name, dtype=dtype)
    model.to(usual.device).eval()

    def generate(prompts: list[list[int]], lengths: list[int], sampling: Mapping[str, Any]) -> None:
        settings = {"do_sample": True, "top_k": 0, **sampling} if sampling["temperature"] else {}
        model.generation_config = transformers.GenerationConfig(**settings, pad_token_id=0)
        rows = [torch.tensor(prompt, device=usual.device) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        model.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=max(lengths), min_new_tokens=max(lengths)
        )

    return Loaded(transformers.__version__, model.config.get_text_config().vocab_size, generate)
