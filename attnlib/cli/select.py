"""`attnlib select`."""

from contextlib import suppress
from dataclasses import asdict
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import torch
import typer
from typer.core import TyperCommand

import attnlib
from attnlib.base import checks
from attnlib.base.features import FEATURES, features_on
from attnlib.cli.shared import AsJson, Device, print_json, require_extra
from attnlib.errors import InvalidInputError
from attnlib.spec import FIELDS

_FLAGS = {name: "--" + name.replace("_", "-") for name in FEATURES}
_VALUED = [name for name, feature in FEATURES.items() if feature.default is not False]
_TYPICAL = "typical"


class SelectCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A feature's value may be left out, which Typer has no way to declare."""
        valued, following = {_FLAGS[name] for name in _VALUED}, [*args[1:], "--"]
        bare = (arg in valued and after.startswith("--") for arg, after in zip(args, following, strict=False))
        return super().parse_args(ctx, [f"{arg}={_TYPICAL}" if b else arg for arg, b in zip(args, bare, strict=True)])


def select(
    head_dim: Annotated[int | None, typer.Option(help="By default 128, or what goes with the features.")] = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    dtype: Annotated[str | None, typer.Option(help="By default, the device's usual type.")] = None,
    kv_dtype: Annotated[str | None, typer.Option(help="fp8_e4m3 or fp8_e5m2, for an fp8 cache.")] = None,
    fp8_kv: Annotated[bool, typer.Option("--fp8-kv", help="An fp8 cache.")] = False,
    page_size: Annotated[int, typer.Option(help="0 for any.")] = 16,
    layout: str = "NHD",
    causal: bool = True,
    phase: Annotated[str | None, typer.Option(help="prefill or decode. By default, both.")] = None,
    device: Device = None,
    gpu: Annotated[str | None, typer.Option(help="A card that need not be in this machine, such as T4.")] = None,
    backend: Annotated[str | None, typer.Option(help="Force this backend.")] = None,
    model: Annotated[str | None, typer.Option(help="Take the layers from this Hugging Face model or folder.")] = None,
    as_json: AsJson = False,
    **features: bool | str | None,
) -> None:
    """Say which backend would run a layer, and why each other one would not. Exits with 1 if none can."""
    fields = {name: value for name, value in locals().items() if value is not None and name not in ("as_json", "model")}
    fields |= {name: _value(given) for name, given in fields.pop("features").items() if given is not None}
    for name in ("dtype", "kv_dtype"):
        if name in fields:
            fields[name] = getattr(torch, checks.dtype_name(name, fields[name]))
    fields |= {"page_size": page_size or None, "layout": layout.upper()}
    if not fp8_kv:
        del fields["fp8_kv"]
    layers = [attnlib.explain(**fields | layer) for layer in ([{}] if model is None else _layers_of(model, fields))]
    if as_json:
        print_json(1, indent=2, **(_as_json(layers[0]) if model is None else {"layers": [*map(_as_json, layers)]}))
    else:
        print(*(f"{each.chosen or 'No backend can run this.'}\n\n{each}" for each in layers), sep="\n\n")
    if not all(each.chosen for each in layers):
        raise typer.Exit(1)


def _layers_of(model: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    sizes = "num_heads", "num_kv_heads", "head_dim"
    own = [*sizes, *(name for name, feature in FEATURES.items() if feature.changes_result)]
    if clash := [name for name in own if given.get(name)] + ["no_causal"] * (not given["causal"]):
        raise InvalidInputError(f"--model gives the layers, so leave out --{clash[0].replace('_', '-')}")
    require_extra("--model", "engine")
    from attnlib.benchmarks.kernels.choosing import model_layers

    return [{name: getattr(layer, name) for name in sizes} | features_on(layer) for layer in model_layers(model)]


def _as_json(found: attnlib.Explanation) -> dict[str, Any]:
    plain = {name: value for name, value in asdict(found).items() if name != "spec"}
    return {"chosen": found.chosen, "spec": {name: getattr(found.spec, name) for name in FIELDS}, **plain}


def _value(given: bool | str) -> object:
    """Text that is no number is left for `Spec` to refuse."""
    if isinstance(given, str):
        for number in (int, float):
            with suppress(ValueError):
                return number(given)
    return True if given == _TYPICAL else given


def _feature_flag(name: str) -> Parameter:
    flag = typer.Option(_FLAGS[name], help=FEATURES[name].help, metavar="[NUMBER]" if name in _VALUED else None)
    if name in _VALUED:
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, flag])
    return Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, flag])


# Typer makes the options from the signature, so `**features` is spelled out there.
*_own, _ = signature(select).parameters.values()
select.__signature__ = Signature([*_own, *map(_feature_flag, FEATURES)])  # type: ignore[attr-defined]
