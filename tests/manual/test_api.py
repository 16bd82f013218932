"""The page of public names agrees with the code, and the manual and the examples use no others."""

import ast
import importlib
from collections import defaultdict

from fedge.errors import BadInput, FedgeError
from fedge.link.obstacles import Obstacle
from fedge.link.refusals import Refusal
from support.installs import CHECKOUT
from support.manual import PAGES, blocks, code_spans, read, section, table

PAGE = "docs/api.md"


def listed():
    names = defaultdict(set)
    for module, row, _ in table(read(PAGE)):
        names[code_spans(module)[0]].update(code_spans(row))
    return dict(names)


def modules_with_all():
    for top in (CHECKOUT / name for name in ("core", "agent", "coordinator")):
        for path in top.rglob("*.py"):
            if "\n__all__" in path.read_text():
                yield ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__")


def test_the_page_lists_what_the_code_marks_as_public():
    assert listed() == {name: set(importlib.import_module(name).__all__) for name in modules_with_all()}


def test_every_public_name_exists():
    pairs = [(module, name) for module, names in listed().items() for name in names]
    assert [pair for pair in pairs if not hasattr(importlib.import_module(pair[0]), pair[1])] == []


def test_the_manual_and_the_examples_import_only_public_names():
    files = [*CHECKOUT.glob("examples/**/*.py"), *CHECKOUT.glob("coordinator/fedge_admin/templates/**/*.py")]
    sources = [*map(read, files), *(code for page in PAGES for code in blocks(read(page), "python"))]
    imported = {
        (node.module, alias.name)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("fedge")
        for alias in node.names
    }
    public = {(module, name) for module, names in listed().items() for name in names}
    assert imported and imported - public == set()


def test_the_page_lists_every_error_code():
    documented = {code_spans(code)[0] for code, _ in table(section(read(PAGE), "Errors"))}
    assert documented == {FedgeError.code, BadInput.code, *Obstacle, *Refusal}
