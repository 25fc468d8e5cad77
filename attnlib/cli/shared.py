"""What several commands share: options, the form of their JSON, and the check that an extra is installed."""

import json
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

from attnlib.base import checks
from attnlib.errors import AttnlibError

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str | None, Option(help="By default, the GPU if there is one.")]
Model = Annotated[str, Argument(help="A Hugging Face model name, or a folder.")]
Dtype = Annotated[str, Option(help="auto, float32, float16 or bfloat16.")]
KVCacheDtype = Annotated[str, Option(help="auto, fp8, fp8_e4m3 or fp8_e5m2.")]
ChatTemplate = Annotated[str | None, Option(help="A Jinja file or text, in place of the model's.")]
LoadFormat = Annotated[str, Option(help="auto, or dummy for random weights.")]

_MODULES = {
    "benchmarks": ("matplotlib",),
    "engine": ("transformers",),
    "server": ("transformers", "llguidance", "fastapi", "uvicorn", "prometheus_client"),
}


def require_extra(command: str, extra: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise AttnlibError(f"{command} needs the {extra} extra: pip install 'attnlib[{extra}]'")


def print_json(version: int, *, indent: int | None = None, **fields: object) -> None:
    print(json.dumps({"version": version, **fields}, indent=indent, default=checks.show))
