"""fedge uses only libraries' public names, and a device's work loads no SciPy, not even by way of another library."""

import ast
import subprocess
import sys

from support.installs import CHECKOUT

SOURCES = {
    path: ast.parse(path.read_text())
    for top in ("core", "agent", "coordinator")
    for path in (CHECKOUT / top).rglob("*.py")
    if "_pb2" not in path.name
}
# Public in spite of their names: those of a named tuple, and os._exit.
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_exit"}
WITHOUT_SCIPY = """
import importlib, io, pkgutil, sys

sys.modules |= dict.fromkeys(["scipy", "sklearn"])
import fedge, fedge_agent, torch

for package in (fedge, fedge_agent):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
fedge.pytorch.onnx_export.export_onnx(torch.nn.Linear(2, 2), torch.ones(2, 2), {}, {}, file := io.BytesIO())
print(len(file.getvalue()))
"""


def is_private(name):
    return (name.startswith("_") and not name.endswith("__")) or name.startswith("unsafe_")


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")


def test_every_private_name_in_use_is_fedges_own():
    own = {name for tree in SOURCES.values() for name in names_defined(tree)} | DOCUMENTED
    used = {(path.name, name) for path, tree in SOURCES.items() for name in names_used(tree) if is_private(name)}
    assert used and {(file, name) for file, name in used if name not in own} == set()


def test_a_device_imports_everything_and_exports_without_scipy():
    done = subprocess.run([sys.executable, "-c", WITHOUT_SCIPY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 0
