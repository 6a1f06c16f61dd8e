"""A backward pass inside the call is one line to a transform, and is traced again if its graph changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir import subclasses
from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Edge, Node
from sferic.ir.passes.flatten_subclasses import flattened
from sferic.ir.passes.scopes import made_inside
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, Storage, SubclassTensorProxy, TensorProxy, with_inner
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import is_zero, surely
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.transforms.recorder import GraphRecorder

# From outputs, their gradients and the edges that are wanted, or None for all ends, to gradients by edge.
Walk = Callable[[list[Any], list[Any], list[Edge] | None], dict[Edge, Any]]


def _cannot_run(*args: Any) -> None:
    raise RuntimeError("this backward pass is only traced once the transforms have run")


class BackwardPass:
    def __init__(self, recorder: GraphRecorder, walk: Walk, outputs: Any, seeds: Any, wanted: Any) -> None:
        self._recorder, self._walk, self._wanted = recorder, walk, wanted
        self.arguments, proxies = (outputs, seeds), recorder.tensors.proxies((outputs, seeds))
        mode = recorder.mode()
        self._tensors = [t for t in recorder.stand_ins.values() if not t.is_inference()]
        with torch_private.no_torch_function():
            self._versions = torch_private.versions(self._tensors)
        with recorder.collecting() as self.parts:
            self.gradients = self._run(outputs, seeds)
            self._outline = _outline(self.parts)
            self._separate()
            self._proxies = with_inner(recorder.tensors.proxies(list(self.gradients.values())))
        self.nodes = set(engine.nodes_behind(map(engine.edge_of, outputs), lambda node: False))
        whole = composite(Symbol("backward", _cannot_run), proxies, {}, None, self.parts)
        self._made, self._effects = made_inside(whole), whole.effects
        results = [p for p in dict.fromkeys(self._proxies) if type(p) is TensorProxy and p in self._made]
        self.line = whole.sym.bind(*proxies, output=results).replace(
            effects=Effect.OPAQUE, mode=mode, location=recorder.node_sources.locate()
        )
        self._wrappers = [p for p in self._proxies[::-1] if isinstance(p, SubclassTensorProxy)]

    def _run(self, outputs: Any, seeds: Any) -> dict[Edge, Any]:
        wanted = self._wanted and [*map(engine.redirected, self._wanted)]
        found = self._walk(outputs, seeds, wanted)
        return {edge: gradient for edge, gradient in found.items() if wanted is None or edge in wanted}

    def _separate(self) -> None:
        """Gradients that share memory now may differ after a transform, so each gets its own."""
        operators = [op for part in self.parts for op in part.operators()]
        free = {p.storage for op in operators if not op.is_view for p in leaves(op.results, TensorProxy)}
        for edge, gradient in self.gradients.items():
            if type(gradient) is StandIn and _fills_one_of(free, gradient.sferic_proxy):
                free.remove(gradient.sferic_proxy.storage)
            else:
                self.gradients[edge] = gradient.clone()

    def collapsed(self, lines: list[BoundSymbol], output: Any) -> list[BoundSymbol]:
        """The lines, with one in place of this pass's, unless those give more than gradients."""
        start = lines.index(self.parts[0]) if self.parts and self.parts[0] in lines else None
        if start is None or self._effects & (Effect.EXITS | Effect.NUMBERS):
            return lines
        later = lines[start + len(self.parts) :]
        used = [p for line in later for op in (line, *line.operators()) for p in op.operands]
        if not self._made.intersection(with_inner([*used, *leaves(output, Proxy)])) <= set(self._proxies):
            return lines
        return [*lines[:start], self.line, *map(subclasses.bind_ctor, self._wrappers), *later]

    def expanded(self) -> list[BoundSymbol]:
        """What `line` stands for."""
        return [part for part in flattened(self.parts) if set(part.results).isdisjoint(self._wrappers)]

    def is_repeatable(self, spent: set[Node]) -> bool:
        """A backward in Python may read something that the program has changed since."""
        with engine.redirecting({}), self._recorder.collecting(keep=False) as parts:
            self.run_again(*self.arguments, spent)
        return _outline(parts) == self._outline

    def run_again(self, outputs: Any, seeds: Any, spent: set[Node]) -> dict[Edge, Any]:
        """`spent` is the set in which the walk notes the nodes that cannot be used again."""
        before = set(spent)
        spent.clear()
        with self._as_versions_were(), self._recorder.host.without_side_effects():
            gradients = self._run(outputs, seeds)
        spent |= before
        return gradients

    @contextmanager
    def _as_versions_were(self) -> Iterator[None]:
        """An optimizer's step may have followed, and the nodes would refuse what it has written to."""
        with torch_private.no_torch_function():
            present = torch_private.versions(self._tensors)
        torch_private.set_versions(self._tensors, self._versions)
        try:
            yield
        finally:
            torch_private.set_versions(self._tensors, present)


def plain_parts(tensor: torch.Tensor) -> list[Any]:
    if type(tensor) is StandIn:
        return [tensor]
    return [part for inner in leaves(subclasses.members(tensor), torch.Tensor) for part in plain_parts(inner)]


def _fills_one_of(storages: set[Storage], tensor: TensorProxy) -> bool:
    is_whole = surely(tensor.numel() * tensor.dtype.itemsize, "==", tensor.storage.nbytes)
    return (
        tensor.storage in storages and tensor.layout.is_dense and is_zero(tensor.layout.offset) and is_whole
    )


def _outline(lines: Sequence[BoundSymbol]) -> list[Any]:
    """The work that the lines do, with its constants and the inputs that it reads."""

    def constant(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return repr(leaf)
        return isinstance(leaf, TensorProxy) and leaf.storage.is_input and leaf.storage

    working = (op for line in lines for op in line.operators() if not op.is_view)
    return [
        (op.sym.name, *map(constant, leaves((op.args, op.kwargs))))
        for op in working
        if op.sym is not subclasses.CTOR
    ]
