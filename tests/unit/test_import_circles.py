"""No module or package imports itself by way of others, not even for annotations, which import-linter skips."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("fedge", "fedge_agent", "fedge_coordinator", "fedge_admin", cache_dir=None)
    return [(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)]


def circle_in(imports):
    needs = defaultdict(set)
    for importer, imported in imports:
        needs[importer].add(imported)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return " <- ".join(error.args[1])
    return None


def as_siblings(importer, imported):
    """a.b.c -> a.d.e gives a.b -> a.d. Nothing, if one holds the other."""
    one, other = importer.split("."), imported.split(".")
    for depth in range(1, min(len(one), len(other)) + 1):
        if one[:depth] != other[:depth]:
            return [(".".join(one[:depth]), ".".join(other[:depth]))]
    return []


def test_modules_form_no_circle(imports):
    assert circle_in(imports) is None


def test_packages_form_no_circle(imports):
    assert circle_in(pair for each in imports for pair in as_siblings(*each)) is None
