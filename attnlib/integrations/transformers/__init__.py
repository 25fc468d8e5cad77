"""`attn_implementation="attnlib"` for transformers' models."""

from importlib.util import find_spec

from attnlib import AttnlibError

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="attnlib"` known to transformers. Models that do not ask for it are unaffected."""
    if find_spec("transformers") is None:
        raise AttnlibError("the transformers integration needs the engine extra: pip install 'attnlib[engine]'")
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnlib.integrations.transformers import hooks
    from attnlib.integrations.transformers.attention import attend
    from attnlib.integrations.transformers.masks import create_mask

    AttentionInterface.register("attnlib", attend)
    AttentionMaskInterface.register("attnlib", create_mask)
    hooks.install()
