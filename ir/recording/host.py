"""What the recorder needs from whoever runs the program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch

from sferic.ir.adapters.seen_gradients import SeenGradients
from sferic.ir.errors import Abort
from sferic.ir.layout import Layout
from sferic.ir.location import Location
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.symbols import BoundSymbol

# From the gradient of a call's result, and which of its tensors need one, to what computes theirs.
GradientRule = Callable[[Any, Sequence[bool]], BoundSymbol]


class Host:
    """This one runs the user's Python natively and guards nothing. The tracer is a host that does both."""

    opaque_backwards: Collection[type] = ()  # custom functions whose backward must run as it is
    reads_symbolically = False  # a number in a tensor becomes a variable, and not a guard on its value
    leaves_calls_whole = False  # where a torch function would otherwise fix a size
    has_gradient_rules = False

    def takes_opaque_tensors(self) -> bool:
        """Whether it can guard an input that is sparse, quantized or nested."""
        return False

    def has_changed(self, key: Hashable, value: Any) -> bool:
        """Whether an earlier trace has seen another value under this key."""
        return False

    def is_replaced(self, fn: Any) -> bool:
        """Whether an executor may want calls of the function whole."""
        return False

    def gradient_rule(self, fn: Any, args: Any, kwargs: Any) -> GradientRule | None:
        """An executor's gradient for a call on proxies."""
        return None

    def location(self) -> Location | None:
        return None

    def must_be_fixed(self, key: Hashable) -> bool:
        """Whether the variable with this key has to stand for one value."""
        return True

    def is_known_to_vary(self, key: Hashable) -> bool:
        """Whether the variable with this key is symbolic for a better reason than that all sizes are."""
        return False

    def input_layout(self, tensor: torch.Tensor, holders: Sequence[torch.Tensor] = ()) -> Layout:
        """How the trace sees a real tensor, before `declare_input`."""
        return Layout.of(tensor)

    def declare_input(self, tensor: torch.Tensor, proxy: Proxy) -> None:
        """The program uses a real tensor, which becomes an argument of the trace."""

    def load_through(self, proxy: Proxy, convert: Callable[[Any], Any]) -> None:
        """On each call, the trace is to be given what `convert` makes of this input."""
        raise Abort(Reason.NEEDS_INTERPRETER, "an input that has a `__torch_function__`")

    def access_state(self, name: str, tensor: torch.Tensor, *args: Any) -> Any:
        """Read a stand-in's version, or change its history, its data or whether it needs gradients."""
        raise Abort(Reason.NEEDS_INTERPRETER, f"`{name}`")

    def depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        """The trace holds only while an input's property or method gives the same answer."""

    def number_before_call(self, counter: TensorProxy, value: float) -> Any:
        """What an input of one element holds when a call begins, or None if the trace has to read it.

        In this call that is `value`. The trace holds only while the input shares no memory with another.
        """
        return None

    def rely_on(self, query: Callable[[], Any], answer: Any) -> None:
        """The trace holds only for calls that begin with the query giving this answer."""

    def reshape_input(self, tensor: torch.Tensor, like: torch.Tensor, had_no_memory: bool) -> None:
        """After the trace has run, a real tensor is to take on the memory and layout of a traced one."""
        raise Abort(Reason.INPUT_RESHAPED)

    def seen_gradients(self) -> SeenGradients:
        """The trace holds only until a backward pass adds to these."""
        return SeenGradients()

    def keep_apart(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """The trace holds only while these inputs are two objects."""

    def memory_apart(self, lines: Sequence[BoundSymbol]) -> frozenset[Storage]:
        """Of the inputs that the lines write, those that overlap no other while the trace holds."""
        return frozenset()

    def is_fresh(self, wrapper: torch.Tensor) -> bool:
        """Whether a wrapper that the recorder has not been told of was made by the program."""
        return False

    def foresee(self, op: BoundSymbol) -> None:
        """An operation has been recorded, which executors may want to get ready for."""

    def operator_may_raise(self) -> None:
        pass

    def operator_returned(self, op: Any, result: Any, caller: FrameType) -> None:
        """For an operator outside ATen. `caller` is the frame that has dispatched it."""

    def invoke(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of the user's."""
        return fn(*args, **kwargs)

    def outside(self, fn: Any) -> Any:
        """A function that the program did not reach by itself, made fit for `invoke`."""
        return fn

    def attribute(self, value: Any, name: str) -> Any:
        return getattr(value, name)

    def freeze(self, value: Any) -> Any:
        """A copy of some metadata that a trace can keep as a constant."""
        return value

    def trusted(self, fn: Any) -> Any:
        """Let the program call a function of Sferic's own."""
        return fn

    def class_created(self, cls: Any) -> None:
        """The class exists only for this trace, so nothing about it needs a guard."""

    def side_effect_count(self) -> int:
        """How often the program's Python has changed something outside the call so far."""
        return 0

    def without_side_effects(self) -> AbstractContextManager[Any]:
        """The block's side effects in Python are not the program's, and do not happen when it runs."""
        return nullcontext()
