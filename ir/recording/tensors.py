"""The three faces of a tensor while tracing.

The program holds its inputs as the real objects. Torch must not touch those, so it gets a stand-in for
each, and the trace gets a proxy. A wrapper subclass has no data of its own, so its stand-in is a real
instance of its class, whose inner tensors are inputs or stand-ins.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir import subclasses
from sferic.ir.adapters.registry import adapter_of
from sferic.ir.errors import BrokenSubclassError, Refusal
from sferic.ir.layout import Layout
from sferic.ir.private import functorch_private, torch_private
from sferic.ir.proxies import (
    OpaqueTensorProxy,
    Proxy,
    Storage,
    SubclassTensorProxy,
    TensorProxy,
    opaque_kind,
    with_inner,
)
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn, like_input, stand_in_for
from sferic.ir.sizes import Symbolic, current_value, fixed
from sferic.ir.symbolic.nodes import SYMBOLIC_TYPES, from_torch, to_torch
from sferic.ir.symbolic.traced import concrete, traced
from sferic.ir.symbols import BoundSymbol, Symbol
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

_LEAVES = (torch.Tensor, *SYMBOLIC_TYPES)


@dataclasses.dataclass(eq=False)
class _Wrapper:
    tensor: Any
    proxy: SubclassTensorProxy | None = None
    state: Any = None  # what its attributes were when `proxy` was made
    is_input: bool = False
    constructor_has_side_effects: bool = False


def is_wrapper(tensor: Any) -> bool:
    return type(tensor) is not StandIn and torch_private.has_dispatch_handler(type(tensor))


def lift(proxy: Any) -> Any:
    """A stand-in for any tensor proxy."""
    if isinstance(proxy, SubclassTensorProxy):
        arguments = map_leaves(to_torch, subclasses.bind_ctor(proxy).args, Symbolic)
        return subclasses.tensor_subclass_ctor(*map_leaves(lift, arguments, Proxy))
    return stand_in_for(proxy)


class Tensors:
    def __init__(self, recorder: Recorder) -> None:
        self.inputs: dict[Proxy, torch.Tensor] = {}  # the real tensors
        self.generators: dict[int, tuple[torch.Generator, Proxy]] = {}  # those that the call has made
        self.has_opaque = False
        self._recorder, self._host = recorder, recorder.host
        self._stand_ins: dict[int, torch.Tensor] = {}  # by the id of a real input
        self._real: dict[int, torch.Tensor] = {}  # by the id of an input's stand-in
        self._wrappers: dict[int, _Wrapper] = {}  # by the id of a stand-in
        self._histories: dict[int, Any] = {}  # the first grad_fn, by the id of an input's stand-in
        self._cut: set[int] = set()  # the ids of those that `detach_` has taken it from
        self._tracked: dict[int, Proxy] = {}  # the argument that gets its gradient, by the same ids
        self._checked: set[Any] = set()
        self._unrelated: list[tuple[Any, Any, Any]] = []  # symbolic wrappers, each with what it flattens to
        self._holders: list[torch.Tensor] = []  # the wrappers whose inner tensors are being added
        self._sealed: list[range] = []  # numbers of autograd's nodes
        self._detached: dict[int, tuple[Any, Any]] = {}  # by the id of the first, which is sealed

    @property
    def has_wrappers(self) -> bool:
        return bool(self._wrappers)

    @property
    def has_subclasses(self) -> bool:
        """Whether there is a wrapper, or an input with a `__torch_function__`."""
        return self.has_wrappers or any(subclasses.has_function_handler(type(t)) for t in self._real.values())

    @property
    def has_seals(self) -> bool:
        return bool(self._sealed)

    def has_wrappers_in(self, tree: Any) -> bool:
        return any(map(is_wrapper, leaves(tree, torch.Tensor)))

    def is_input(self, stand_in: torch.Tensor) -> bool:
        return id(stand_in) in self._real

    def tracked_inputs(self) -> list[Any]:
        """The stand-ins of the inputs that need gradients, or did at some time in the call."""
        return [self._stand_ins[id(self._real[key])] for key in self._tracked]

    def tracked_argument(self, stand_in: torch.Tensor) -> Any:
        """The argument of the trace that gets the gradient of such an input, and None for any other."""
        return self._tracked.get(id(stand_in))

    def add_tracked_argument(self, stand_in: StandIn, came: TensorProxy) -> TensorProxy:
        """A second argument for an input that comes to need gradients. Earlier lines keep the first."""
        proxy = self._tracked[id(stand_in)] = TensorProxy(came.layout, came.storage, came.hint)
        self.inputs[proxy] = self._real[id(stand_in)]
        self._recorder.evaluation.add_input(proxy, self.inputs[proxy])
        return proxy

    def cut_history(self, stand_in: torch.Tensor) -> None:
        self._cut.add(id(stand_in))

    def rewritten_inputs(self) -> list[Any]:
        """The stand-ins of the inputs to which autograd has recorded a write."""
        with torch_private.no_torch_function():
            return [
                t
                for t in self._stand_ins.values()
                if t.grad_fn is not (None if id(t) in self._cut else self.first_node(t))
            ]

    def first_node(self, stand_in: torch.Tensor) -> Any:
        """The `grad_fn` with which an input came."""
        return self._histories[id(stand_in)]

    def is_made_here(self, tensor: torch.Tensor) -> bool:
        is_traced = self.is_stand_in(tensor) or self._recorder.functorch.is_own(tensor)
        return is_traced and id(tensor) not in self._real

    def is_stand_in(self, tensor: torch.Tensor) -> bool:
        return type(tensor) is StandIn or id(tensor) in self._wrappers

    def stand_in(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is StandIn or id(tensor) in self._wrappers:
            return self._unless_sealed(tensor) if self._sealed else tensor
        if id(tensor) not in self._stand_ins:
            if self._recorder.functorch.is_own(tensor):
                return tensor
            if is_wrapper(tensor) and self._host.is_fresh(tensor):
                return self.add_wrapper(tensor)
            if not is_wrapper(tensor):
                self._add_input(tensor)
            elif adapter_of(type(tensor)).keeps_own_sizes:
                self._add_input_from_members(tensor)
            else:
                self._add_wrapper_input(tensor)
        return self._stand_ins[id(tensor)]

    def proxy(self, tensor: torch.Tensor) -> Any:
        tensor = self.stand_in(tensor)
        if type(tensor) is StandIn:
            return tensor.sferic_proxy
        if self._recorder.functorch.is_own(tensor):
            self._recorder.abort(Reason.LEAVES_FUNCTORCH)
        return self._wrapper_proxy(self._wrappers[id(tensor)])

    def stand_ins(self, tree: Any) -> Any:
        return map_leaves(self.stand_in, tree, torch.Tensor)

    def proxies(self, tree: Any) -> Any:
        """Also turns torch's symbolic numbers into the trace's."""
        return map_leaves(
            lambda leaf: self.proxy(leaf) if isinstance(leaf, torch.Tensor) else from_torch(leaf),
            tree,
            _LEAVES,
        )

    def generator(self, generator: torch.Generator) -> Any:
        """Its proxy, if the call has made it. An operator is handed another object for the same generator."""
        return self.generators.get(torch_private.generator_identity(generator), [generator])[-1]

    def visible(self, tree: Any) -> Any:
        """What the program gets to hold."""
        if self._recorder.runners.hide_real_inputs():
            return map_leaves(traced, tree, SYMBOLIC_TYPES)
        return map_leaves(
            lambda leaf: self._real.get(id(leaf), leaf) if isinstance(leaf, torch.Tensor) else traced(leaf),
            tree,
            _LEAVES,
        )

    def with_fixed_sizes(self, tree: Any) -> Any:
        """Stand-ins and numbers for code that cannot take symbolic ones."""
        tree = map_leaves(concrete, self.stand_ins(tree))
        for tensor in leaves(tree, StandIn):
            tensor.sferic_proxy.layout.evaluated(fixed)
        return tree

    # ----- Values from inside a reentrant checkpoint

    def seal(self, nodes: range) -> None:
        """From here on the program sees what these nodes have made as if it was made without gradients."""
        self._sealed.append(nodes)

    @contextmanager
    def unsealed(self) -> Iterator[None]:
        """For a backward pass, whose formulas read what those nodes have saved."""
        sealed, self._sealed = self._sealed, []
        try:
            yield
        finally:
            self._sealed = sealed

    def _unless_sealed(self, tensor: Any) -> Any:
        if self._recorder.call_mode is not None or self.is_input(tensor):  # the former holds autocast's casts
            return tensor
        with torch_private.no_torch_function():
            if id(tensor) not in self._detached and (node := tensor.grad_fn) is not None:
                number = torch_private.sequence_number(node)
                if any(number in nodes for nodes in self._sealed):
                    with self.unsealed():
                        self._detached[id(tensor)] = tensor, tensor.detach()
        return self._detached.get(id(tensor), (tensor,))[-1]

    # ----- Inputs

    def _add_input(self, tensor: torch.Tensor) -> None:
        with self._recorder.paused():
            if opaque_kind(tensor) and self._host.takes_opaque_tensors() and not self._holders:
                proxy: TensorProxy = OpaqueTensorProxy(tensor, is_input=True)
                self.has_opaque = True
            else:
                layout = self._input_layout(tensor)
                nbytes = functorch_private.innermost(tensor).untyped_storage().nbytes()
                proxy = TensorProxy(layout, Storage(nbytes, is_input=True))
            self._declare(tensor, proxy, stand_in := like_input(stand_in_for, proxy, tensor))
            stand_in.sferic_class = type(tensor)
            if subclasses.has_function_handler(type(tensor)):
                self._host.load_through(proxy, subclasses.as_plain_tensor)
        self._recorder.evaluation.add_input(proxy, tensor)

    def _input_layout(self, tensor: torch.Tensor) -> Layout:
        if opaque_kind(tensor):
            self._recorder.abort(Reason.ODD_INPUT)
        return self._host.input_layout(tensor, self._holders)

    def _declare(self, tensor: torch.Tensor, proxy: Proxy, stand_in: torch.Tensor) -> None:
        self._host.declare_input(tensor, proxy)
        self.inputs[proxy] = tensor
        self._stand_ins[id(tensor)], self._real[id(stand_in)] = stand_in, tensor
        self._histories[id(stand_in)] = stand_in.grad_fn
        if tensor.requires_grad:
            self._tracked[id(stand_in)] = proxy

    def _add_wrapper_input(self, tensor: Any) -> None:
        cls = self.traceable(type(tensor))
        with self._recorder.paused():
            proxy = SubclassTensorProxy(cls, self._input_layout(tensor), {}, {})
            twin = like_input(lift, proxy, tensor)
            twin.__dict__ = tensor.__dict__
            subclasses.set_members(twin, subclasses.members(tensor))
            self._declare(tensor, proxy, twin)
        self._wrappers[id(twin)] = _Wrapper(twin, proxy, is_input=True)
        if (kind := (cls, proxy.layout.evaluated(current_value))) not in self._checked:
            self._checked.add(kind)
            with self._recorder.paused():
                self._refusing_broken(subclasses.check_round_trip, tensor)
        names, context = self._host.invoke(self._host.attribute(tensor, "__tensor_flatten__"))
        self._host.freeze(context)
        parts = {name: self._host.attribute(tensor, name) for name in self._host.freeze(names)}
        self._inner_stand_ins(tensor, parts)
        for name, value in subclasses.members(tensor).items():
            if not isinstance(value, torch.Tensor):
                proxy.attributes[name] = value
            elif id(value) in self._stand_ins:
                proxy.inner[name] = self.proxy(value)
        if any(p.layout.symbolic_parts() for p in with_inner([proxy])):  # type: ignore[attr-defined]
            self._unrelated.append((twin, parts, context))

    def relate_inner_sizes(self) -> None:
        """Unflatten the inputs that have symbolic sizes. Comparing the results with them adds the guards."""
        while self._unrelated:
            self._rebuilt(*self._unrelated.pop())

    def _inner_stand_ins(self, holder: torch.Tensor, parts: dict[str, Any]) -> dict[str, Any]:
        self._holders.append(holder)
        try:
            return self.stand_ins(parts)
        finally:
            self._holders.pop()

    def _add_input_from_members(self, tensor: Any) -> None:
        """For a class that keeps its own sizes."""
        adapter, runner = adapter_of(type(tensor)), self._recorder.runners.of_class(type(tensor))
        real = {name: concrete(self._host.attribute(tensor, name)) for name in adapter.members(tensor)}
        parts = self._inner_stand_ins(tensor, real)
        runner.guard_input(real)
        inner = {name: self.proxy(part) for name, part in parts.items() if isinstance(part, torch.Tensor)}
        others = {name: part for name, part in parts.items() if name not in inner}
        with self._recorder.paused():
            twin = like_input(runner.construct, parts, tensor)
            proxy = SubclassTensorProxy(type(tensor), adapter.layout(twin), inner, others)
            self._declare(tensor, proxy, twin)
        self._wrappers[id(twin)] = _Wrapper(twin, proxy, is_input=True)

    def traceable(self, cls: type) -> type:
        if missing := subclasses.missing_methods(cls):
            self._recorder.abort(Reason.SUBCLASS_PROTOCOL, cls.__name__, " and ".join(missing))
        return cls

    def _refusing_broken(self, check: Any, *args: Any) -> Any:
        try:
            return check(*args)
        except BrokenSubclassError as error:
            self._recorder.failure = Refusal(error)
            raise self._recorder.failure from None

    # ----- Wrappers that the program makes

    def add_wrapper(self, tensor: Any, proxy: SubclassTensorProxy | None = None) -> Any:
        """This records nothing yet: a wrapper is complete only once its attributes are set."""
        self._wrappers[id(tensor)] = wrapper = _Wrapper(tensor, proxy)
        if proxy is not None:
            for name, inner in proxy.inner.items():
                if isinstance(inner, SubclassTensorProxy):
                    self.add_wrapper(subclasses.members(tensor)[name], inner)
            wrapper.state = self._state(tensor)
        return tensor

    def with_payload(self, like: Any, payload: torch.Tensor) -> Any:
        """A wrapper around other data, in the frame of `like`."""
        adapter, runner = adapter_of(type(like)), self._recorder.runners.of_class(type(like))
        assert adapter.payload is not None
        with self._recorder.paused():
            return runner.construct(adapter.members(like) | {adapter.payload: payload})

    def _state(self, tensor: Any) -> list[Any]:
        members = subclasses.members(tensor).items()
        return [
            part
            for name, v in members
            for part in (name, self.proxy(v) if isinstance(v, torch.Tensor) else v)
        ]

    def _wrapper_proxy(self, wrapper: _Wrapper) -> Any:
        """A wrapper whose attributes have changed is from here on another value."""
        if wrapper.is_input:
            return wrapper.proxy
        with self._recorder.paused():
            layout = adapter_of(type(wrapper.tensor)).layout(wrapper.tensor)
        state = self._state(wrapper.tensor)
        is_same = wrapper.proxy is not None and list(map(id, state)) == list(map(id, wrapper.state))
        if not is_same or not wrapper.proxy.layout.is_same(layout):  # type: ignore[union-attr]
            members = dict(zip(state[::2], state[1::2]))
            inner = {name: value for name, value in members.items() if isinstance(value, Proxy)}
            others = {name: self._host.freeze(value) for name, value in members.items() if name not in inner}
            wrapper.proxy = SubclassTensorProxy(type(wrapper.tensor), layout, inner, self.proxies(others))
            wrapper.state = state
            self._recorder.add(subclasses.bind_ctor(wrapper.proxy))
        return wrapper.proxy

    def construct(self, cls: type, run: Any, args: Any, kwargs: Any) -> Any:
        """Run `cls(*args, **kwargs)`, and note whether the same call could make the instance again."""
        before = self._host.side_effect_count()
        with self._recorder.collecting() as parts:
            tensor = run()
        if id(tensor) not in self._wrappers or id(tensor) in self._real:
            return tensor
        proxy = self.proxy(tensor)
        if self._host.side_effect_count() != before:
            self._wrappers[id(tensor)].constructor_has_side_effects = True
        elif all(part.sym is subclasses.CTOR for part in parts):
            args, kwargs = self.proxies(self._host.freeze((args, kwargs)))
            proxy.construction = BoundSymbol(Symbol(cls.__name__, cls), args, kwargs, proxy)
        return tensor

    def prepare_to_leave(self, tensor: Any) -> None:
        """Check a wrapper that the trace returns, and choose how to build it."""
        if tensor is None or not is_wrapper(tensor) or not self.is_made_here(tensor):
            return
        tensor = self.stand_in(tensor)
        wrapper, proxy = self._wrappers[id(tensor)], self.proxy(tensor)
        for inner in leaves(list(subclasses.members(tensor).values()), torch.Tensor):
            self.prepare_to_leave(inner)
        if adapter_of(type(tensor)).runs_natively:
            return  # `tensor_subclass_ctor` is known to rebuild these
        flattened = self._host.invoke(self._host.attribute(tensor, "__tensor_flatten__"))
        inner, context = self._refusing_broken(subclasses.checked_parts, tensor, self._host.freeze(flattened))
        if wrapper.constructor_has_side_effects:
            return
        other, arguments = self._rebuilt(tensor, inner, context)
        if (
            proxy.construction is None
            and other.inner == proxy.inner
            and _alike(other.attributes, proxy.attributes)
        ):
            proxy.construction = subclasses.UNFLATTEN.bind(proxy.cls, *arguments, output=proxy)

    def _rebuilt(self, tensor: Any, inner: dict[str, Any], context: Any) -> tuple[Any, Any]:
        """What `__tensor_unflatten__` gives, checked, and its arguments. Both are proxies."""
        layout = self.proxy(tensor).layout.evaluated(traced)
        size, stride = torch.Size(layout.shape), layout.strides
        arguments = self.proxies((inner, self._host.freeze(context), size, stride))
        with self._recorder.collecting(keep=False), self._host.without_side_effects():
            unflatten = self._host.attribute(type(tensor), "__tensor_unflatten__")
            rebuilt = self._host.invoke(unflatten, dict(inner), context, size, stride)
            self._refusing_broken(subclasses.check_rebuilt, tensor, rebuilt, inner)
            return self.proxy(rebuilt), arguments

    def changed_input_wrappers(self) -> list[Any]:
        with self._recorder.paused():
            twins = [
                w.tensor for w in self._wrappers.values() if w.is_input and torch_private.version(w.tensor)
            ]
        return self.visible(twins)


def _alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all((first[name] == second[name]) is True for name in first)
