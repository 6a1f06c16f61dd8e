"""Gradients of changed lines inside a subclass that only applies each operator to its data.

The gradient of such a subclass is another one, around the gradients of its inner tensors. So each of those
is a lane, through which autograd can follow a change. Any other subclass keeps its formulas.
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
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


def _lanes_of(wrapper: SubclassTensorProxy, op: Any = None) -> dict[str, Any]:
    """By name. There are none if other attributes may give the data a meaning, as a scale does."""
    adapter = adapter_of(wrapper.cls)
    if adapter.payload is not None:  # whose frame is the same before and after a pointwise operator
        is_framed = op is None or torch.Tag.pointwise in op.tags
        return {adapter.payload: wrapper.inner[adapter.payload]} if is_framed else {}
    is_plain = all(type(part) is TensorProxy for part in wrapper.inner.values())
    return wrapper.inner if is_plain and not (adapter.runs_natively or wrapper.attributes) else {}


class Lanes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._wrappers: dict[Proxy, Any] = {}  # by inner tensor
        self._made: set[Proxy] = set()

    def note(self, op: Any, operands: list[Any], result: Any, lines: Sequence[BoundSymbol]) -> None:
        """A handler has answered `op` with these lines."""
        if not isinstance(result, torch.Tensor) or not is_wrapper(result):
            return
        with torch_private.no_torch_function():
            if any(type(t) is not type(result) and (is_wrapper(t) or t.requires_grad) for t in operands):
                return
        made = _lanes_of(self._recorder.proxy(result), op)
        given = [(t, _lanes_of(self._recorder.proxy(t), op)) for t in operands if is_wrapper(t)]
        producers = {p: b for line in lines for b in line.operators() if b.sym.fn is op for p in b.results}
        for name, part in made.items():
            if part not in producers or any(
                own.get(name) not in producers[part].operands for _, own in given
            ):
                return
        self._made.update(made.values())
        for wrapper, lanes in (*given, (result, made)):
            for part in lanes.values():
                self._wrappers.setdefault(part, wrapper)

    def holds(self, proxy: Proxy) -> bool:
        """Whether it is inside a wrapper that has had one place in the graph all along."""
        with torch_private.no_torch_function():
            return proxy in self._wrappers and not torch_private.version(self._wrappers[proxy])

    def makes(self, proxy: Proxy) -> bool:
        """Whether it is inside the result of an operator that autograd has a node for."""
        with torch_private.no_torch_function():
            return proxy in self._made and self.holds(proxy) and self._wrappers[proxy].grad_fn is not None

    def siblings(self, proxy: Proxy) -> dict[str, Any]:
        return _lanes_of(self._recorder.proxy(self._wrappers[proxy]))

    def edge(self, proxy: Proxy) -> Edge:
        return engine.edge_of(self._wrappers[proxy])

    def unpacked(self, proxy: Proxy) -> dict[Proxy, Any]:
        """Stand-ins for the lanes of the wrapper around `proxy`, whose gradients go to that."""
        wrapper, lanes = self._wrappers[proxy], list(self.siblings(proxy).values())

        def pack(*gradients: Any) -> Any:
            return self._recorder.tensors.add_wrapper(self._around(proxy, gradients))

        return dict(zip(lanes, self._joint([wrapper], lambda: tuple(map(stand_in_for, lanes)), pack)))

    def packed(self, proxy: Proxy, parts: list[Any]) -> Edge:
        """Where the gradient of the wrapper around `proxy` goes, if `parts` are its lanes."""
        lanes = self.siblings(proxy)

        def unpack(gradient: Any) -> Any:
            members = subclasses.members(gradient) if is_wrapper(gradient) else {}
            return tuple(self._recorder.tensors.stand_ins([members.get(name, gradient) for name in lanes]))

        joined = self._joint(parts, lambda: self._around(proxy, [*map(stand_in_for, lanes.values())]), unpack)
        return engine.edge_of(joined)

    def _around(self, proxy: Proxy, parts: Sequence[Any]) -> Any:
        """A wrapper like the one around `proxy`, with other lanes."""
        wrapper, first = self._wrappers[proxy], parts[0]
        if adapter_of(type(wrapper)).payload is not None:
            return self._recorder.tensors.with_payload(wrapper, first)
        like, members = self._recorder.proxy(wrapper), dict(zip(self.siblings(proxy), parts))
        layout = first.sferic_proxy.layout if like.shape == first.sferic_proxy.shape else like.layout.packed()
        shape, strides = map_leaves(to_torch, (layout.shape, layout.strides))
        with self._recorder.paused():
            return subclasses.tensor_subclass_ctor(
                like.cls, shape, strides, 0, like.dtype, like.device, members
            )

    def _joint(self, operands: list[Any], forward: Callable[[], Any], backward: Callable[..., Any]) -> Any:
        members = {
            "__module__": __name__,
            "forward": staticmethod(lambda ctx, *_: forward()),
            "backward": staticmethod(lambda ctx, *gradients: backward(*gradients)),
        }
        function: Any = type("Lanes", (torch.autograd.Function,), members)
        with self._recorder.paused(), torch.enable_grad():
            return function.apply(*operands)
