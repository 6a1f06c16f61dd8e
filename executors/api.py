"""What an executor is. The built-in ones use nothing that is not here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir import torch_private
from sferic.ir.layout import Layout
from sferic.ir.operators import canonical_function
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.symbols import BoundSymbol, Symbol, composite
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves


class ExecutorUnavailableError(RuntimeError):
    """An executor cannot work on this machine. Raised while compiling, the others take its share."""

    def __init__(self, executor: Executor, reason: str) -> None:
        super().__init__(f"the {executor.name} executor cannot be used: {reason}")
        self.executor = executor


class Executor:
    """Runs some of the operations of a trace. Executors are asked in the order in which they are listed."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"an executor's name must be a non-empty string, got {name!r}")
        self.name = name

    def prepare(self, trace: Trace) -> Trace:
        """Called with the whole trace before anything in it is claimed. The result must compute the same."""
        return trace

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        """The bound symbol that takes the place of `bound`, or None to leave it to others."""
        return None

    def check_available(self) -> None:
        """Called when the user lists this executor. Raise ExecutorUnavailableError to refuse."""

    def finish(self, claimed: Sequence[BoundSymbol]) -> None:
        """Called once a whole trace is claimed, with this executor's share, before any of it runs."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclasses.dataclass(frozen=True)
class _Operator:
    symbol: Symbol
    checker: Callable[..., Any] | None


class OperatorExecutor(Executor):
    """Replaces single operations by functions of its own."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._operators: dict[Any, list[_Operator]] = {}

    def register_operator(
        self, name: str, *, fn: Callable[..., Any], replaces: Any, checker: Callable[..., Any] | None = None
    ) -> Symbol:
        """Call `fn` wherever the program calls `replaces` and `checker` accepts the arguments.

        `replaces` is a torch function or method, an ATen operator or a Python function. The checker gets
        the call's arguments, with tensors that have a shape, strides, dtype and device but no data.
        """
        for role, value in (("fn", fn), ("replaces", replaces), ("checker", checker or fn)):
            if not callable(value):
                raise TypeError(f"{role} must be callable, got {value!r}")
        symbol = Symbol(name, fn, executor=self)
        self._operators.setdefault(canonical_function(replaces), []).append(_Operator(symbol, checker))
        return symbol

    def replaced_functions(self) -> list[Any]:
        return list(self._operators)

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        keys = (bound.sym.fn, getattr(bound.sym.fn, "overloadpacket", None))
        for operator in (operator for key in keys for operator in self._operators.get(key, ())):
            if operator.checker is not None:
                args, kwargs = map_leaves(stand_in_for, (bound.args, bound.kwargs), TensorProxy)
                if not operator.checker(*args, **kwargs):
                    continue
            checked = _with_checked_results(operator.symbol, bound)
            return bound.replace(sym=dataclasses.replace(operator.symbol, fn=checked))
        return None


def _with_checked_results(symbol: Symbol, bound: BoundSymbol) -> Callable[..., Any]:
    """The rest of the trace relies on the layouts that eager gives."""
    assert symbol.executor is not None
    source = f"{symbol.name} of the {symbol.executor.name} executor"
    fn, expected = symbol.fn, leaves(bound.output)
    layouts = [p.layout if isinstance(p, TensorProxy) and p in bound.results else None for p in expected]

    @functools.wraps(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        output = fn(*args, **kwargs)
        if not any(layouts):
            return output
        if len(leaves(output)) != len(layouts):
            raise RuntimeError(
                f"{source} returned {len(leaves(output))} values, and eager gives {len(layouts)}"
            )
        remaining = iter(layouts)
        return map_leaves(
            lambda leaf: conform(leaf, lay, source) if (lay := next(remaining)) else leaf, output
        )

    return checked


def conform(tensor: Any, layout: Layout, source: str) -> torch.Tensor:
    """The tensor with the layout's strides, copied if need be. Any other difference is an error."""
    found = Layout.of(tensor) if isinstance(tensor, torch.Tensor) else None
    if found is None or (found.shape, found.dtype, found.device) != (
        layout.shape,
        layout.dtype,
        layout.device,
    ):
        raise RuntimeError(
            f"{source} gave {found or type(tensor).__name__}, where the trace expects {layout}"
        )
    if all(size == 1 or a == b for size, a, b in zip(layout.shape, found.strides, layout.strides)):
        return tensor
    result = tensor.new_empty_strided(layout.shape, layout.strides)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
    with torch_private.no_torch_function():
        result[distinct] = tensor[distinct]
    return result


@dataclasses.dataclass(frozen=True)
class Region:
    """Connected operations without effects on memory, which may run together, in this order."""

    bound_symbols: tuple[BoundSymbol, ...]
    inputs: tuple[Proxy, ...]
    outputs: tuple[Proxy, ...]

    def bind(self, symbol: Symbol) -> BoundSymbol:
        """A call of `symbol`, whose `fn` takes the inputs and returns a tuple of the outputs."""
        last = self.bound_symbols[-1]
        return composite(
            symbol, self.inputs, {}, self.outputs, self.bound_symbols, mode=last.mode, location=last.location
        )


class FusionExecutor(Executor):
    """Runs regions of operations at once. Subclass it, and define `can_fuse` and `fuse`."""

    def can_fuse(self, bound: BoundSymbol) -> bool:
        """Whether the operation may be part of a region.

        If a call is refused, its ATen operators are offered. `sferic.ir.decompose` gives their prims.
        """
        raise NotImplementedError(f"{type(self).__name__} must define can_fuse")

    def fuse(self, region: Region) -> Sequence[BoundSymbol]:
        """Bound symbols that compute the region's outputs from its inputs; see `Region.bind`."""
        raise NotImplementedError(f"{type(self).__name__} must define fuse")
