"""A vLLM plug-in: `attention_backend="CUSTOM"` runs a model's attention through attnlib."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this through an entry point, in each of its processes. The backend loads only if it is chosen."""
    from attnlib.integrations.vllm.releases import VERSIONS, log

    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # vLLM has one slot for all plug-ins, and installing attnlib must not take it from another.
        if not AttentionBackendEnum.CUSTOM.is_overridden():
            register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.AttnlibBackend")
    except (ImportError, AttributeError, TypeError) as error:  # raising would stop vLLM on its own attention too
        log.warning("%s cannot register its attention backend: %r", VERSIONS, error)
