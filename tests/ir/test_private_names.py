"""Torch may rename a private name. One in a string would go stale in silence, and another stop the import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sferic.ir.private import distributed_private, jagged_private, torch_private
from sferic.ir.recording import updates

FUNCTIONS = torch_private.QUERIES | torch_private.MEMORY_ACCESSORS | torch_private.GRAPH_ACCESSORS
FUNCTIONS |= set(updates.FORMULAS)


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_torch_has_the_function(name):
    assert any(hasattr(owner, name) for owner in (torch, torch.Tensor, torch._C, torch._C._nn))


@pytest.mark.parametrize("name", [jagged_private.PAD_ROWS, jagged_private.JOIN_ROWS])
def test_torch_has_the_operator(name):
    assert hasattr(torch.ops.aten, name)


@pytest.mark.skipif(not distributed_private.IS_AVAILABLE, reason="torch was built without torch.distributed")
def test_torch_has_the_collectives():
    assert hasattr(torch.ops.c10d, distributed_private.ALL_GATHER_INTO_TENSOR)
    assert hasattr(torch.ops.c10d, distributed_private.REDUCE_SCATTER_TENSOR)
    for namespace in distributed_private.FUNCTIONAL_NAMESPACES:
        assert hasattr(getattr(torch.ops, namespace), "all_to_all_single")


def evaluated_at_import(node):
    yield node
    if isinstance(node, ast.FunctionDef):
        children = [*node.decorator_list, *node.args.defaults]
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        children = node.orelse
    else:
        children = [] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    for child in children:
        yield from evaluated_at_import(child)


def dotted_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []


def is_private_to_torch(name):
    first, *rest = name.split(".")
    has_private_part = any(part.startswith("_") and not part.startswith("__") for part in rest)
    return first == "_C" or (first in ("torch", "aten") and has_private_part and name != "torch._C")


def test_every_private_name_that_the_import_needs_is_bound_with_care():
    root = Path(__file__).parents[2]
    unguarded = [
        f"{path.relative_to(root)}: {name}"
        for folder in ("jit", "ir", "executors")
        for path in (root / folder).rglob("*.py")
        for node in evaluated_at_import(ast.parse(path.read_text()))
        for name in dotted_names(node)
        if is_private_to_torch(name)
    ]
    assert not unguarded


WITHOUT_NAMES = """
import pkgutil, sys, warnings, torch

def resolve_name(path, resolve=pkgutil.resolve_name):
    if sys._getframe(2).f_code.co_name == sys.argv[1]:
        raise AttributeError(path)
    return resolve(path)

pkgutil.resolve_name = resolve_name
warnings.simplefilter("always")
import sferic

model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(1)), torch.randn(3, 4)
jitted = sferic.jit(model, executors=["torch"])
for _ in range(3):
    results = [(y := fn(x), *torch.autograd.grad(y[0, 0], model[0].weight)) for fn in (jitted, model)]
    torch.testing.assert_close(*results)
print(sferic.stats(jitted).hits)
"""


@pytest.mark.parametrize(
    ("kind", "hits", "warning"),
    [
        ("optional", 2, "Sferic finds no `torch._C._FunctionBase` in torch"),
        ("required", 0, "Sferic needs `torch._C._are_functorch_transforms_active`, which torch"),
    ],
)
def test_a_torch_that_lacks_private_names_costs_a_warning(kind, hits, warning):
    done = subprocess.run([sys.executable, "-c", WITHOUT_NAMES, kind], capture_output=True, text=True)
    assert done.stdout.split() == [str(hits)] and warning in done.stderr, done.stderr
