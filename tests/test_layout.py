"""The shape of the source: no import cycle, and folders small enough to take in at a glance."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def graph():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    return grimp.build_graph("attnlib", cache_dir=None)


def test_no_modules_import_each_other_in_a_cycle(graph):
    assert "attnlib.reference_engine.llm" in graph.modules  # the linked folders are followed
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the modules


def test_no_folder_has_more_than_18_modules(graph):
    sizes = Counter({module: 1 for module in graph.modules if graph.find_children(module)})  # each __init__.py
    sizes.update(module.rpartition(".")[0] for module in graph.modules - sizes.keys())
    assert {folder: size for folder, size in sizes.items() if size > 18} == {}
