"""Imports point one way: each layer knows only those below it, and no modules import each other in a ring."""

import ast
import functools
from pathlib import Path

import networkx

ROOT = Path(__file__).parents[1]

# From the bottom up. A module belongs to the longest entry that its name starts with.
LAYERS = [
    "ir.private",
    "ir ir.runtime.exits",  # the data model
    "ir.symbolic ir.runtime",
    "ir.aten ir.distributed ir.runtime.operator_log",
    "ir.adapters ir.subclasses ir.prims",
    "ir.passes",
    "ir.decompositions",
    "ir.recording",
    "ir.patterns ir.chunking",
    "ir.autograd",
    "ir.transforms",
    "ir.recorded ir.recording.native",
    "ir.__init__",
    "executors",
    "executors.kernels",
    "executors.c executors.triton executors.nvfuser",
    "executors.registry executors.__init__",
    "options unwrapping runtime",
    "diagnostics.progress diagnostics.internal_errors diagnostics.verification",
    "pipeline standalone",  # so far, nothing needs the interpreter
    "interpreter",
    "tracing",
    "checking turns",
    "entry",
    "storing lifted_entry",
    "fallbacks misses pieces function submodules module_classes module api",
    "backend diagnostics exporting testing",
    "__init__ __main__",
]
LEVELS = {entry: level for level, layer in enumerate(LAYERS) for entry in layer.split()}


def level_of(module):
    parts = module.split(".")
    return next(LEVELS[name] for end in range(len(parts), 0, -1) if (name := ".".join(parts[:end])) in LEVELS)


@functools.cache
def modules():
    """By names such as "ir.trace" and "ir.__init__"."""
    found = {}
    for folder, package in {"jit": [], "ir": ["ir"], "executors": ["executors"]}.items():
        for path in (ROOT / folder).rglob("*.py"):
            found[".".join([*package, *path.relative_to(ROOT / folder).with_suffix("").parts])] = path
    return found


def module_named(dotted):
    """The module that holds "sferic.ir.Trace", or None for a name from another package."""
    package, *parts = dotted.split(".")
    for end in range(len(parts), -1, -1):
        for candidate in (parts[:end], [*parts[:end], "__init__"]):
            if package == "sferic" and ".".join(candidate) in modules():
                return ".".join(candidate)
    return None


def imported_by(source):
    """Each module, and whether it is imported only for types. Imports inside functions count."""
    tree = ast.parse(source)
    blocks = [n for n in tree.body if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.unparse(n.test)]
    for_types = {node for block in blocks for node in ast.walk(block)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would go unseen"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for target in filter(None, (module_named(prefix + alias.name) for alias in node.names)):
                yield target, node in for_types


@functools.cache
def imports():
    return {
        (module, target, for_types)
        for module, path in modules().items()
        for target, for_types in imported_by(path.read_text())
        if target != module
    }


def rings(edges):
    components = networkx.strongly_connected_components(networkx.DiGraph(edges))
    return [component for component in components if len(component) > 1]


def test_every_form_of_import_is_seen():
    source = """
import os, sferic.api
from sferic.ir import Trace, prims
if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer
def later():
    from sferic import jit
"""
    assert dict(imported_by(source)) == {
        "api": False,
        "ir.__init__": False,
        "ir.prims": False,
        "tracing.tracer": True,
        "__init__": False,
    }


def test_each_entry_of_the_layers_names_a_module():
    assert [
        entry for entry in LEVELS if entry not in modules() and f"{entry}.__init__" not in modules()
    ] == []


def test_no_module_imports_from_a_layer_above_its_own():
    assert sorted((a, b) for a, b, _ in imports() if level_of(b) > level_of(a)) == []


def test_no_modules_need_each_other_to_run():
    """But for one pair: a bound symbol's `repr` is its printed line."""
    assert rings([(a, b) for a, b, for_types in imports() if not for_types]) == [{"ir.symbols", "ir.printer"}]
