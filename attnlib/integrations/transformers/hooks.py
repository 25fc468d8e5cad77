"""Three of transformers' methods, wrapped where it has no interface for another implementation.

It checks that a model can run its own implementations, but takes a registered one on trust. And its continuous
batching knows only its own.
"""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from traceback import walk_stack
from typing import Any, NoReturn

from transformers import AttentionInterface, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from attnlib import UnsupportedError


@cache
def install() -> None:
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _before_layers)
    _wrap(PreTrainedModel, "post_init", _after_layers)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_attnlib)


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs)))


def _before_layers(original: Callable[..., str], model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    """Some models look their attention class up in a table, by the implementation's name."""
    chosen = original(model, *args, **kwargs)
    if chosen == "attnlib":
        for name, table in _globals(type(model)):
            if name.endswith("ATTENTION_CLASSES"):
                table["attnlib"] = partial(_refuse, type(model))
    return chosen


def _after_layers(original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """One part of a model, such as an audio tower, may keep attention of its own. The whole of it may not."""
    original(model, *args, **kwargs)
    if model.config._attn_implementation != "attnlib":
        return
    kinds = {type(module) for module in model.modules()}
    if any(isinstance(value, AttentionInterface) for kind in kinds for _, value in _globals(kind)):
        return
    builders = (frame.f_locals.get("self") for frame, _ in walk_stack(None) if frame.f_code.co_name == "__init__")
    if not any(isinstance(each, PreTrainedModel) and each is not model for each in builders):
        _refuse(type(model))


def _globals(kind: type) -> list[tuple[str, Any]]:
    """Those of the files that define a class and its bases, leaving out the bases that every model has."""
    files = {base.__module__ for base in kind.__mro__ if base not in PreTrainedModel.__mro__}
    return [item for name in files & sys.modules.keys() for item in vars(sys.modules[name]).items()]


def _refuse(kind: type[PreTrainedModel], *_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        f"{kind.__name__} computes outside transformers' attention interface, so attnlib cannot run it; "
        f'use attn_implementation="{"sdpa" if kind._supports_sdpa else "eager"}"'
    )


def _keep_attnlib(
    original: Callable[..., None], manager: object, model: PreTrainedModel, *args: Any, **kwargs: Any
) -> None:
    """transformers would switch the model to FlashAttention, or refuse it."""
    if model.config._attn_implementation != "attnlib":
        original(manager, model, *args, **kwargs)
