"""The public names and signatures change only on purpose.

After a deliberate change, `python -m tests.test_public_api` rewrites `public_api.txt`. Review its diff.
"""

import inspect
from functools import cached_property
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "attnlib",
    "attnlib.compat",
    "attnlib.compat.flash_attn",
    "attnlib.compat.flash_attn.bert_padding",
    "attnlib.compat.flash_attn.layers.rotary",
    "attnlib.conformance",
    "attnlib.integrations.transformers",
    "attnlib.integrations.vllm",
    "attnlib.reference_engine",
]
# What a backend's author imports besides.
KERNEL = ["Call", "Kernel", "Limits", "Plan"]


def signature(function):
    """Names, kinds and defaults. Annotations are left to mypy: their text differs between Python's releases."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value) if callable(value) else ''}"
    elif issubclass(value, BaseException):
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    else:
        yield f"class {name}{signature(value)}"
        ours = [kind for kind in reversed(value.__mro__) if kind.__module__.startswith("attnlib")]
        members = {member for kind in ours for member in (*vars(kind), *inspect.get_annotations(kind))}
        for member in sorted(each for each in members if not each.startswith("_")):
            found = getattr(value, member, None)
            method = inspect.isroutine(found) and not isinstance(found, cached_property)
            yield f"    {member}{signature(found) if method else ''}"


def public_api():
    names = [(module, sorted(import_module(module).__all__)) for module in MODULES] + [("attnlib.kernel", KERNEL)]
    each = (describe(f"{module}.{name}", getattr(import_module(module), name)) for module, own in names for name in own)
    return [line for lines in each for line in lines]


def test_the_public_names_and_signatures_are_those_that_are_pinned():
    assert public_api() == PINNED.read_text().splitlines(), "if this is meant, run: python -m tests.test_public_api"


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
