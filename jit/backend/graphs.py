"""Jit one of Dynamo's graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from sferic.api import jit
from sferic.backend.operators import in_plain_torch
from sferic.function import JittedFunction
from sferic.ir.private.dynamo_private import example_of, is_boxed_float

_USES_CUDA_GRAPHS = {
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> CompiledGraph:
    """`options` are those of `sferic.jit`."""
    if mode not in _USES_CUDA_GRAPHS:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _USES_CUDA_GRAPHS))}, got {mode!r}")
    is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs)
    return CompiledGraph(module, {"cuda_graphs": is_on_gpu and _USES_CUDA_GRAPHS[mode], **(options or {})})


class CompiledGraph:
    """Dynamo passes sizes beside their tensors, and floats inside tensors. `function` takes neither."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        module = in_plain_torch(module)
        given = list(module.graph.find_nodes(op="placeholder"))
        _read_sizes_from_tensors(given)
        self._taken = [(i, _unbox(node)) for i, node in enumerate(given) if node.users]
        for node in given:
            if not node.users:
                module.graph.erase_node(node)
        module.recompile()
        self.function: JittedFunction = jit(module.forward, **options)
        for position, (i, _) in enumerate(self._taken):
            if isinstance(example := example_of(given[i]), torch.Tensor):
                dims = [dim for dim, size in enumerate(example.shape) if _symbol(size)]
                self.function.expect_sizes(f"args[{position}]", example.ndim, dims)

    def __call__(self, *args: Any) -> Any:
        return self.function(*[args[i].item() if is_boxed else args[i] for i, is_boxed in self._taken])


def _symbol(size: Any) -> str | None:
    """Its name. A size that Dynamo has come to fix prints as its value."""
    return name if isinstance(size, torch.SymInt) and not (name := str(size)).isdigit() else None


def _read_sizes_from_tensors(placeholders: list[Node]) -> None:
    """The trace then knows that they are the same number."""
    places = {
        _symbol(size): (node, dim)
        for node in placeholders
        if isinstance(example_of(node), torch.Tensor) and not example_of(node).is_nested
        for dim, size in enumerate(example_of(node).shape)
        if _symbol(size)
    }
    for node in placeholders:
        if node.users and (place := places.get(_symbol(example_of(node)))):
            with node.graph.inserting_after(placeholders[-1]):
                node.replace_all_uses_with(node.graph.call_method("size", place))


def _unbox(placeholder: Node) -> bool:
    """Whether the graph now takes a float in place of this tensor."""
    reads = list(placeholder.users)
    if not is_boxed_float(placeholder) or any(read.target != "item" for read in reads):
        return False
    for read in reads:
        read.replace_all_uses_with(placeholder)
        read.graph.erase_node(read)
    return True
