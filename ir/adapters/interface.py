"""What Sferic asks about a wrapper subclass, beyond the flatten protocol.

The interpreter steps through a user's handlers, and guards whatever they read. Those of some of torch's own
classes are written in C++, or keep tables that no trace should change. Such a class gets an `Adapter`, and
its code runs as it is, on stand-ins. That is sound only if the code depends on nothing but its operands and
on what the adapter's `Runner` guards.

To add one, override what differs from an ordinary wrapper, and list the adapter in `registry.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NoReturn, Protocol

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.proxies import SubclassTensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.nodes import layout_of
from sferic.ir.tree import slots

Members = dict[str, Any]  # an instance's own attributes, inner tensors included
Handlers = dict[type, Any]  # the bound `__torch_function__` or `__torch_dispatch__` of each class in a call


class Adapter:
    """Facts about a class, which hold in every trace. This base has those of an ordinary wrapper."""

    noun, size_noun = "tensor subclass", "size"  # what messages call an instance, and a size of its own
    runs_natively = False
    takes_symbolic_sizes = True
    # Its layout follows from its members, so only they are guarded, and only its constructor can make one.
    keeps_own_sizes = False
    # For operators that only this class calls, and for which torch has no meta kernel.
    meta_kernels: Mapping[Any, Callable[..., Any]] = MappingProxyType({})

    def owns(self, cls: type) -> bool:
        """By name, where importing the class would be slow."""
        return False

    def runner(self, recorder: RecorderView) -> Runner:
        return Runner(recorder)

    # ----- Instances

    def members(self, wrapper: Any) -> Members:
        in_slots = {name: getattr(wrapper, name) for name in slots(type(wrapper)) if hasattr(wrapper, name)}
        own = vars(wrapper).items()
        return {
            name: value for name, value in own if not name.endswith(torch_private.CACHED_SIZES)
        } | in_slots

    def layout(self, wrapper: Any) -> Layout:
        """Of an instance around stand-ins."""
        return layout_of(wrapper)

    def construct(self, members: Members) -> Any:
        """The inverse of `members`, for a class that keeps its own sizes."""
        raise NotImplementedError

    # ----- Sizes

    def is_own_size(self, value: Any) -> bool:
        """Whether this is a `SymInt` that only the class understands, and that another call cannot use."""
        return False

    def varying_dims(
        self, holder: Any, inner: torch.Tensor, marked: frozenset[int], by_nature: bool
    ) -> set[int] | None:
        """The inner tensor's dimensions that are symbolic from the start. None if it has the holder's own.

        They follow from the holder's `marked` ones and, with `by_nature`, from what the class exists to vary.
        """
        return None

    def carries_a_number(self, holder: Any, inner: torch.Tensor) -> bool:
        """Whether the inner tensor is empty, and only its first size counts. That may well be 0 or 1."""
        return False

    # ----- Gradients

    # Autograd may accept a gradient only if it shares its `frame` with the result. Then this names the inner
    # tensor with the gradient's own data, and that tensor alone enters a backward trace.
    payload: str | None = None

    def frame(self, inner: Members) -> Members:
        return {}

    def guess_gradient(self, result: SubclassTensorProxy) -> SubclassTensorProxy | None:
        """What a result's gradient is likely to be, if gradients of the class come in several forms."""
        return None

    def form_of_gradient(self, gradient: Any) -> SubclassTensorProxy | None:
        """What the next trace should expect after this gradient has proved the guess wrong, if anything."""
        return None


class Runner:
    """Runs the class's code during one recording. The defaults leave every call to the recorder."""

    # The handler is reached by calling the operator again, so the recorder must let that one call pass.
    dispatches_in_cpp = False
    hides_real_inputs = False  # true while code runs that must get stand-ins where the program gets inputs

    def __init__(self, recorder: RecorderView) -> None:
        self.recorder = recorder

    def bypass_function(self, fn: Any) -> Callable[..., Any] | None:
        """What answers a call that is the class's own business, and is not recorded."""
        return None

    def bypass_operator(self, op: torch_private.OpOverload, args: Any) -> Callable[..., Any] | None:
        return None

    def substituted(self, tree: Any) -> Any:
        """With traced tensors in place of any that torch keeps for the class."""
        return tree

    def takes(self, handlers: Handlers) -> bool:
        """Whether `handle` gets a call with these handlers. Otherwise the host invokes each in turn."""
        return False

    def handle(
        self, handlers: Handlers, mode: AbstractContextManager[Any], fn: Any, args: Any, kwargs: Any
    ) -> Any:
        """Run the class's handler inside `mode`, which records what it does."""
        raise NotImplementedError

    def construct(self, members: Members) -> Any:
        """`Adapter.construct`, around stand-ins."""
        raise NotImplementedError

    def guard_input(self, members: Members) -> None:
        """For an input that keeps its own sizes: rely on whatever its members' guards leave open."""

    def check_at_end(self) -> None:
        """The call has returned. Abort if it leaves the class in a state that a cached call would not."""

    def clean_up(self) -> None:
        """Take stand-ins out of whatever outlives the recording, however that has ended."""


# ----- What a runner may use of the recorder. `ir/recording` describes each.


class _Host(Protocol):
    def rely_on(self, query: Callable[[], Any], answer: Any) -> None: ...
    def keep_apart(self, first: torch.Tensor, second: torch.Tensor) -> None: ...


class _Tensors(Protocol):
    def stand_ins(self, tree: Any) -> Any: ...
    def visible(self, tree: Any) -> Any: ...
    def with_fixed_sizes(self, tree: Any) -> Any: ...
    def is_input(self, stand_in: torch.Tensor) -> bool: ...
    def is_made_here(self, tensor: torch.Tensor) -> bool: ...


class RecorderView(Protocol):
    keeps_autograd: bool

    @property
    def host(self) -> _Host: ...
    @property
    def tensors(self) -> _Tensors: ...
    def abort(self, reason: Reason, *details: object) -> NoReturn: ...
    def paused(self) -> AbstractContextManager[None]: ...
    def handle_operator(self, op: torch_private.OpOverload, args: Any, kwargs: Any) -> Any: ...
