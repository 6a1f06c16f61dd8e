"""Imports point one way: each layer knows only those below it, and no modules import each other in a ring."""

import ast
import functools
from pathlib import Path

import networkx

ROOT = Path(__file__).parents[1]

# From the bottom up. A module belongs to the longest entry that its name starts with.
LAYERS = [
    "ir.private",
    "ir.*",  # the data model
    "ir.runtime ir.symbolic",
    "ir.aten",
    "ir.passes ir.decompositions ir.distributed",
    "ir.recording",
    "ir.autograd",
    "ir",
    "executors",
    "runtime",
    "interpreter",
    "tracing",
    "*",
]


def modules():
    for folder, package in {"jit": [], "ir": ["ir"], "executors": ["executors"]}.items():
        for path in (ROOT / folder).rglob("*.py"):
            parts = [*package, *path.relative_to(ROOT / folder).with_suffix("").parts]
            yield ".".join(["sferic", *(part for part in parts if part != "__init__")]), path


@functools.cache
def imports():
    """An edge is "for types" if it stands only under TYPE_CHECKING."""
    paths, graph = dict(modules()), networkx.DiGraph()
    for module, path in paths.items():
        tree = ast.parse(path.read_text())
        blocks = (
            node
            for node in tree.body
            if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
        )
        for_types = {node for block in blocks for node in ast.walk(block)}
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if (target := name if name in paths else node.module) in paths and target != module:
                    known = graph.get_edge_data(module, target, {}).get("for_types", True)
                    graph.add_edge(module, target, for_types=known and node in for_types)
    return graph
