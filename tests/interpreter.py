"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter


def speed_up():
    # It tests each integer operation for overflow, and then drops the answer, since it never runs in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_language_once_a_launch()
    _remember_types()


def _patch_language_once_a_launch():
    """It patches `triton.language` again at every call of a device function.

    The patches last until the launch ends, and depend only on the function's module.
    """
    patch_lang, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_lang(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_types():
    """Every operation works out its types and shapes anew. Here Triton's own code does so once for each."""
    to_numpy, make_block, make_tensor = interpreter._get_np_dtype, core.block_type.__init__, core.tensor.__init__
    numpy_types, blocks, tensors = {}, {}, {}

    def numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = to_numpy(dtype)
        return numpy_types[dtype.name]

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    interpreter._get_np_dtype, core.block_type.__init__, core.tensor.__init__ = numpy_type, block, tensor
