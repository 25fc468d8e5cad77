"""Turning the options of `attnlib bench` into a list of workloads."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from attnlib import InvalidInputError
from attnlib.base import checks
from attnlib.base.features import features_on
from attnlib.benchmarks import workloads
from attnlib.benchmarks.workloads import Workload
from attnlib.hardware import hardware_of

# The batch sizes and lengths of a sweep, at full size and small.
_SWEEPS = {
    "decode": (("1,8,64", "1k,4k,16k"), ("1,4,8", "64,256,1k")),
    "prefill": (("1,4", "512,2k,8k"), ("1,4", "32,128,512")),
}
_MOST_SEQUENCES, _MOST_WORKLOADS = 2**16, 1000
_DTYPES = torch.float16, torch.bfloat16, torch.float32


def choose(
    device: torch.device,
    names: Sequence[str] = (),
    *,
    model: str | None = None,
    sweep: str | None = None,
    batch: str | None = None,
    length: str | None = None,
    page_size: int | None = None,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    small: bool | None = None,
) -> list[Workload]:
    """The named suites and workloads, and then a sweep or a model's layers. With none of these, the baseline.

    Each change to a shape also changes its name, since a profile tells workloads apart by name.
    """
    small = device.type == "cpu" if small is None else small
    sweep = sweep or ("decode" if batch is not None or length is not None else None)
    layers = [Workload()] if model is None else model_layers(model)
    chosen = [each for name in names for each in workloads.named(name)]
    if not sweep and (model is not None or not names):
        chosen += workloads.BASELINE if model is None else [x for layer in layers for x in workloads.batches(layer)]
    chosen = [each.small() if small else each for each in chosen]
    if sweep:
        sweep = checks.one_of("--sweep", sweep.strip().lower(), _SWEEPS)
        usual_sizes, usual_lengths = _SWEEPS[sweep][small]
        sizes = _sizes("--batch", usual_sizes if batch is None else batch)
        lengths = _sizes("--length", usual_lengths if length is None else length)
        if max(sizes) > _MOST_SEQUENCES or len(sizes) * len(lengths) > _MOST_WORKLOADS:
            raise InvalidInputError(f"a sweep takes batches up to {_MOST_SEQUENCES}, and {_MOST_WORKLOADS} workloads")
        checks.count("--batch times --length", max(sizes) * max(lengths))
        chosen += [each for layer in layers for each in workloads.sweep(layer, sweep, sizes, lengths)]

    usual = checks.show(hardware_of(device).usual_dtype)
    if usual != "bfloat16":  # this device has no fast bfloat16
        chosen = [each.in_dtype(usual) for each in chosen]
    if dtype is not None:
        dtype = checks.dtype_name("--dtype", dtype, _DTYPES)
        chosen = [_changed(each, each.in_dtype(dtype), dtype) for each in chosen]
    if kv_dtype is not None:
        kv_dtype = checks.dtype_name("--kv-dtype", kv_dtype, checks.FP8_DTYPES)
        chosen = [_changed(x, replace(x, kv_dtype=kv_dtype), kv_dtype) if x.page_size else x for x in chosen]
    if page_size is not None:
        checks.count("--page-size", page_size)
        chosen = [_changed(x, replace(x, page_size=x.page_size and page_size), f"page{page_size}") for x in chosen]
    return list({each.name: each for each in chosen}.values())


def model_layers(model: str) -> list[Workload]:
    """The distinct attention layers of a Hugging Face model, from its config alone."""
    from attnlib.reference_engine.models.checkpoint import Checkpoint
    from attnlib.reference_engine.models.layer_specs import layer_specs

    path = Path(model).expanduser()
    folder = path.parent if path.name == "config.json" else path
    checkpoint = Checkpoint(model if folder is path else folder.absolute(), trust_remote_code=False)
    name = (folder.resolve() if folder.is_dir() else folder).name.lower()
    shapes = ("num_heads", "num_kv_heads", "head_dim")
    layers = dict.fromkeys(
        Workload(**{field: getattr(spec, field) for field in shapes}, **features_on(spec))
        for spec in layer_specs(checkpoint, torch.bfloat16, device="cpu")
    )
    dtype = "float16" if checkpoint.config.dtype == torch.float16 else "bfloat16"
    found = []
    for layer in layers:
        window = f"-window{layer.sliding_window}" if layer.sliding_window else ""
        head_dim = f"-d{layer.head_dim}" if len({each.head_dim for each in layers}) > 1 else ""
        found.append(replace(layer, name=name + head_dim + window).in_dtype(dtype))
    return found


def _sizes(option: str, text: str) -> list[int]:
    found = [re.fullmatch(r"([0-9]{1,10})(k?)", each) for each in text.lower().replace(",", " ").split()]
    if not found or not all(found):
        raise InvalidInputError(f"{option} must be a list of sizes such as 1,64,4k, not {text!r}")
    if any(each and len(each[1]) > 1 and each[1].startswith("0") for each in found):
        raise InvalidInputError(f"commas separate the sizes of {option}; write {text!r} without thousands separators")
    return [checks.count(option, int(each[1]) * (1024 if each[2] else 1)) for each in found if each]


def _changed(before: Workload, after: Workload, suffix: str) -> Workload:
    return before if after == before else replace(after, name=f"{after.name}-{suffix}")
