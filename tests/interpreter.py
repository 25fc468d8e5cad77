"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    # It tests each integer operation for overflow, and then drops the answer, since it never runs in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` again at every call of a device function. The patches last until the launch ends,
    # and depend only on the function's module.
    patch_lang, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_lang(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
