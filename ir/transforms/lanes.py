"""Gradients of changed lines inside a subclass that only applies each operator to its inner tensors.

The gradient of such a subclass is another one, around the gradients of those tensors. So each inner tensor
is a lane of its own, through which autograd can follow a change. Any other subclass keeps its formulas.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir import subclasses
from sferic.ir.adapters.registry import adapter_of
from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Edge
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


class Lanes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._wrappers: dict[Proxy, Any] = {}  # by inner tensor
        self._made: set[Proxy] = set()

    def note(self, op: Any, operands: list[Any], result: Any, lines: Sequence[BoundSymbol]) -> None:
        """A handler has answered `op` with these lines."""
        if (
            not isinstance(result, torch.Tensor)
            or not is_wrapper(result)
            or adapter_of(type(result)).runs_natively
        ):
            return
        wrappers, inner = [t for t in operands if is_wrapper(t)], subclasses.members(result)
        with torch_private.no_torch_function():
            if any(type(t) is not type(result) and (is_wrapper(t) or t.requires_grad) for t in operands):
                return
        if not all(type(part) is StandIn for part in inner.values()):
            return
        proxies = [self._recorder.proxy(wrapper) for wrapper in wrappers]
        working = [line for bound in lines for line in bound.operators() if line.sym.fn is op]
        producers = {line.output: line for line in working if type(line.output) is TensorProxy}
        for name, part in inner.items():
            line = producers.get(part.sferic_proxy)
            if line is None or any(p.attributes or p.inner.get(name) not in line.operands for p in proxies):
                return
        self._made.update(part.sferic_proxy for part in inner.values())
        self._wrappers.update((part.sferic_proxy, result) for part in inner.values())
        for proxy, wrapper in zip(proxies, wrappers):
            self._wrappers.update(
                (part, wrapper) for part in proxy.inner.values() if part not in self._wrappers
            )

    def holds(self, proxy: Proxy) -> bool:
        """Whether it is inside a wrapper that has had one place in the graph all along."""
        with torch_private.no_torch_function():
            return proxy in self._wrappers and not torch_private.version(self._wrappers[proxy])

    def makes(self, proxy: Proxy) -> bool:
        """Whether it is inside the result of an operator that autograd has a node for."""
        with torch_private.no_torch_function():
            return proxy in self._made and self.holds(proxy) and self._wrappers[proxy].grad_fn is not None

    def siblings(self, proxy: Proxy) -> list[Any]:
        return list(self._recorder.proxy(self._wrappers[proxy]).inner.values())

    def edge(self, proxy: Proxy) -> Edge:
        return engine.edge_of(self._wrappers[proxy])

    def unpacked(self, proxy: Proxy) -> dict[Proxy, Any]:
        """Stand-ins for the inner tensors of the wrapper around `proxy`, whose gradients go to that."""
        recorder, wrapper = self._recorder, self._wrappers[proxy]
        like = recorder.proxy(wrapper)

        def pack(*gradients: Any) -> Any:
            first = gradients[0]
            geometry = first.shape, first.stride(), 0, first.dtype, first.device
            with recorder.paused():
                made = subclasses.tensor_subclass_ctor(like.cls, *geometry, dict(zip(like.inner, gradients)))
            return recorder.tensors.add_wrapper(made)

        parts = self._joint([wrapper], list(like.inner.values()), pack)
        return dict(zip(like.inner.values(), parts))

    def packed(self, proxy: Proxy, parts: list[Any]) -> Edge:
        """Where the gradient of the wrapper around `proxy` goes, if `parts` are its inner tensors."""
        like: SubclassTensorProxy = self._recorder.proxy(self._wrappers[proxy])

        def unpack(gradient: Any) -> Any:
            members = subclasses.members(gradient) if is_wrapper(gradient) else {}
            return tuple(
                self._recorder.tensors.stand_ins([members.get(name, gradient) for name in like.inner])
            )

        return engine.edge_of(self._joint(parts, [TensorProxy(like.layout)], unpack)[0])

    def _joint(self, operands: list[Any], results: list[Any], backward: Callable[..., Any]) -> Any:
        members = {
            "forward": staticmethod(lambda ctx, *_: tuple(map(stand_in_for, leaves(results)))),
            "backward": staticmethod(lambda ctx, *gradients: backward(*gradients)),
        }
        function: Any = type("Lanes", (torch.autograd.Function,), members | {"__module__": __name__})
        with self._recorder.paused(), torch.enable_grad():
            return function.apply(*operands)
