"""What an executor is."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors import module_calls
from sferic.executors.gradients import bind_gradient
from sferic.executors.results import blame, describe_work, with_checked_results
from sferic.ir.aten.operators import canonical_function, function_name
from sferic.ir.errors import Abort, Refusal
from sferic.ir.mode import under_autocast
from sferic.ir.names import Names
from sferic.ir.passes.rewriting import moved_to, swap_proxies
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.host import GradientRule
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.sizes import Symbolic, fixed
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import RETURN, BoundSymbol, Symbol, composite, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves


class ExecutorUnavailableError(RuntimeError):
    """An executor cannot work on this machine. Raised while compiling, the others take its share."""

    def __init__(self, executor: Executor, reason: str) -> None:
        super().__init__(f"the {executor.name} executor cannot be used: {reason}")
        self.executor, self.reason = executor, reason


class ClaimAgain(Exception):
    """From `finish`: the executor has learned something, and would now claim the trace in another way."""


class Executor:
    """Runs some of the operations of a trace. Executors are asked in the order in which they are listed."""

    # Without this, it gets plain ints: a size that it looks at is fixed, and each value is compiled.
    takes_symbolic_sizes = False
    # Whether its operations only queue work on the current stream, so that a CUDA graph may replace them.
    is_capturable = False
    # Whether all that it says about a line follows from the line's outline: see ir/passes/outlines.py.
    _goes_by_outlines = False

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"an executor's name must be a non-empty string, got {name!r}")
        self.name = name

    def foresee(self, op: BoundSymbol) -> None:
        """Called with each operator as it is traced, so that slow work can start in the background."""

    def prepare(self, trace: Trace) -> Trace:
        """Called with the whole trace before anything in it is claimed. The result must compute the same."""
        return trace

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        """The bound symbol that takes the place of `bound`, or None to leave it to others."""
        return None

    def check_available(self) -> None:
        """Called when the user lists this executor. Raise ExecutorUnavailableError to refuse."""

    def _arrange(self, lines: list[BoundSymbol]) -> list[BoundSymbol]:
        """All the lines of a claimed trace, in which this executor may join its own across regions."""
        return lines

    def finish(self, claimed: Sequence[BoundSymbol]) -> None:
        """Called once a whole trace is claimed, with this executor's share, before any of it runs."""

    def link(self, bound_symbols: list[BoundSymbol]) -> list[BoundSymbol]:
        """The lines to run in place of a final trace's, such as one line that launches several kernels.

        They are not shown, and a debugger or a profiler gets the trace's own.
        """
        return bound_symbols

    def why_not(self, bound: BoundSymbol) -> str | None:
        """For `sferic.explain`: why this leaves an operation to others. None if that goes without saying."""
        return None

    def listing(self, bound: BoundSymbol) -> list[tuple[str, BoundSymbol | None]]:
        """The generated code of a claimed operation: each line, with the subsymbol that it belongs to."""
        return [(line, None) for line in getattr(bound.sym.fn, "source", "").splitlines()]

    def export(self, bound: BoundSymbol, name: str) -> dict[str, str]:
        """For `sferic.export`: the text of a claimed operation's files, of which `<name>.py` defines `run`.

        An executor that does not define this has no part in exports.
        """
        raise NotImplementedError

    def _hand_on(self, bound: BoundSymbol, jit: Callable[[Callable[..., Any]], Any]) -> None:
        """For a claimed operation that it may yet refuse: `jit` compiles with the executors after it."""

    def _with_stored_numbers(
        self, claimed: Sequence[BoundSymbol], is_wanted: Callable[[Symbolic], bool]
    ) -> tuple[BoundSymbol, dict[BoundSymbol, BoundSymbol]] | None:
        """For CUDA graphs: a line that stores numbers on the GPU, and replacements that load them."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclasses.dataclass(frozen=True)
class _Operator:
    symbol: Symbol
    checker: Callable[..., Any] | None
    meta: Callable[..., Any] | None = None
    grad: Callable[..., Any] | None = None


class OperatorExecutor(Executor):
    """Replaces single operations by functions of its own."""

    takes_symbolic_sizes = True  # its functions get real tensors, and a comparison in a checker is a guard

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._operators: dict[Any, list[_Operator]] = {}

    def register_operator(
        self,
        name: str,
        *,
        fn: Callable[..., Any],
        replaces: Any = None,
        checker: Callable[..., Any] | None = None,
        meta: Callable[..., Any] | None = None,
        grad: Callable[..., Any] | None = None,
    ) -> Symbol:
        """Call `fn` wherever the program calls `replaces` and `checker` accepts the arguments.

        replaces: a torch function or method, an ATen operator, a module's `forward` or any other function.
            By default, `fn`.
        checker: gets the call's arguments, with tensors that have a layout and no data.
        meta: gets the same, and returns empty tensors like the results. Then `replaces` is not traced.
        grad: gets the gradient of the result and then the call's arguments, all real. It returns the
            gradients of those arguments, in the order of its own parameters.
        """
        if not isinstance(name, str) or not name:
            raise TypeError(f"an operator's name must be a non-empty string, got {name!r}")
        optional = {"replaces": replaces, "checker": checker, "meta": meta, "grad": grad}
        for role, value in {"fn": fn, **{k: v for k, v in optional.items() if v is not None}}.items():
            if not callable(value):
                raise TypeError(f"{role} must be callable, got {value!r}")
        if inspect.ismethod(replaces) and isinstance(replaces.__self__, torch.nn.Module):
            return self._register_for_one_module(name, fn, **optional)
        symbol = Symbol(name, fn, executor=self)
        key = canonical_function(fn if replaces is None else replaces)
        self._operators.setdefault(key, []).append(_Operator(symbol, checker, meta, grad))
        return symbol

    def _register_for_one_module(
        self, name: str, fn: Any, replaces: Any, checker: Any, meta: Any, grad: Any
    ) -> Symbol:
        """Like the bound method that they replace, the functions do not take the module."""
        if grad is not None:
            raise TypeError("grad needs the module, so give the `forward` of its class as `replaces`")

        def accepts(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return module is replaces.__self__ and (checker is None or checker(*args, **kwargs))

        def unbound(function: Any) -> Any:
            return function and (lambda module, /, *args, **kwargs: function(*args, **kwargs))

        return self.register_operator(
            name, fn=unbound(fn), replaces=replaces.__func__, checker=accepts, meta=unbound(meta)
        )

    def replaced_functions(self) -> list[Any]:
        return list(self._operators)

    def _candidates(self, fn: Any) -> list[_Operator]:
        keys = (fn, getattr(fn, "overloadpacket", None))
        return [operator for key in keys for operator in self._operators.get(key, ())]

    def _accepting(self, fn: Any, args: Any, kwargs: Any) -> _Operator | None:
        for operator in self._candidates(fn):
            dataless_args, dataless_kwargs = map_leaves(
                _dataless, (module_calls.with_modules(args), kwargs), (TensorProxy, Symbolic)
            )
            try:
                if operator.checker is None or operator.checker(*dataless_args, **dataless_kwargs):
                    return operator
            except Exception as error:
                checker = f"the checker of {operator.symbol.name} of the {self.name} executor"
                blame(error, f"{checker}, asked about `{function_name(fn)}`,")
                raise
        return None

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        operator = self._accepting(bound.sym.fn, bound.args, bound.kwargs)
        if operator is None:
            return None
        source = f"{operator.symbol.name} of the {self.name} executor, for {describe_work(bound)},"
        fn = module_calls.like(bound.sym.fn, operator.symbol.fn)
        fn = under_autocast(fn, bound.mode.autocast if bound.mode else ())
        return with_checked_results(bound.replace(sym=dataclasses.replace(operator.symbol, fn=fn)), source)

    def why_not(self, bound: BoundSymbol) -> str | None:
        operators = (o for part in (bound, *bound.operators()) for o in self._candidates(part.sym.fn))
        names = dict.fromkeys(operator.symbol.name for operator in operators if operator.checker)
        return f"the checker of {' and '.join(names)} declined" if names else None

    # ----- For the tracer, since these two shape the trace itself

    def _while_tracing(self, role: str, fn: Any, args: Any, kwargs: Any) -> _Operator | None:
        if not any(getattr(operator, role) for operator in self._candidates(fn)):
            return None
        try:
            return self._accepting(fn, args, kwargs)
        except Exception as error:  # the program must not catch it, and running eagerly would hide it
            is_static = not leaves((args, kwargs), Symbolic) and all(
                tensor.layout.is_static for tensor in leaves((args, kwargs), TensorProxy)
            )
            raise (
                Refusal(error) if is_static else Abort(Reason.CHECKER_RAISED, error)
            ) from None  # which tries again on ints

    def meta_for(self, fn: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        operator = self._while_tracing("meta", fn, args, kwargs)
        return None if operator is None else operator.meta

    def gradient_for(self, fn: Any, args: Any, kwargs: Any) -> GradientRule | None:
        operator = self._while_tracing("grad", fn, args, kwargs)
        if operator is None or operator.grad is None:
            return None
        symbol = Symbol(
            f"{operator.symbol.name}_backward", module_calls.like(fn, operator.grad), executor=self
        )
        source = f"{symbol.name} of the {self.name} executor, for the gradient of `{function_name(fn)}`,"
        return functools.partial(bind_gradient, symbol, source, args, kwargs)


def _dataless(value: Any) -> Any:
    return stand_in_for(value) if isinstance(value, TensorProxy) else to_torch(value)


@dataclasses.dataclass(frozen=True)
class Region:
    """Connected operations which may run together, in this order.

    They write to no memory, unless their executor `fuses_writes`.
    """

    bound_symbols: tuple[BoundSymbol, ...]
    inputs: tuple[Proxy, ...]
    outputs: tuple[Proxy, ...]
    takes_variables: bool = True

    @property
    def arguments(self) -> tuple[Proxy, ...]:
        """The inputs, and then the variables of any symbolic numbers that the operations are given."""
        variables = variables_of(self.bound_symbols) if self.takes_variables else ()
        return tuple(dict.fromkeys((*self.inputs, *variables)))

    def with_plain_numbers(self) -> Region:
        """The region for a kernel that takes its inputs alone. The numbers among its arguments are fixed."""

        def plain(bound: BoundSymbol) -> BoundSymbol:
            if not leaves((bound.args, bound.kwargs), Symbolic):
                return bound
            args, kwargs = map_leaves(fixed, (bound.args, bound.kwargs), Symbolic)
            return bound.replace(args=args, kwargs=kwargs)

        return dataclasses.replace(
            self, bound_symbols=tuple(map(plain, self.bound_symbols)), takes_variables=False
        )

    def bind(self, symbol: Symbol) -> BoundSymbol:
        """A call of `symbol`, whose `fn` takes the arguments and returns a tuple of the outputs."""
        last = self.bound_symbols[-1]
        bound = composite(
            symbol,
            self.arguments,
            {},
            self.outputs,
            self.bound_symbols,
            mode=last.mode,
            location=last.location,
        )
        owner = f" of the {symbol.executor.name} executor" if symbol.executor else ""
        source = f"{symbol.name}{owner}, for {describe_work(*self.bound_symbols)},"
        return with_checked_results(bound, source)

    def as_trace(self) -> Trace:
        """The region as a function from its arguments to a tuple of its outputs."""
        proxies = [*self.arguments, *(result for bound in self.bound_symbols for result in bound.results)]
        # A value from inside a call has no name yet. One that it got here might be taken in the other trace.
        unnamed = (proxy for proxy in proxies if isinstance(proxy, TensorProxy) and not proxy.name)
        copies: dict[Proxy, Proxy] = {proxy: moved_to(proxy, proxy.storage) for proxy in unnamed}

        def renamed(bound: BoundSymbol) -> BoundSymbol:
            is_named = copies.keys().isdisjoint((*bound.operands, *bound.results))
            return bound if is_named else swap_proxies(bound, lambda proxy: copies.get(proxy, proxy))

        body = [*map(renamed, (*self.bound_symbols, RETURN.bind(self.outputs)))]
        names, args = Names(), tuple(copies.get(proxy, proxy) for proxy in self.arguments)
        names.taken.update(proxy.name for proxy in proxies)
        return Trace("region", args, body, "A region of another trace", self.bound_symbols[-1].mode, names)


class FusionExecutor(Executor):
    """Runs regions of operations at once. Subclass it, and define `can_fuse` and `fuse`."""

    # Whether a region may also hold operations that are connected only by reading the same tensor.
    joins_siblings = False
    # Whether it is also offered operations that write to a tensor, and the prims of scatters.
    fuses_writes = False

    def can_fuse(self, bound: BoundSymbol) -> bool:
        """Whether the operation may be part of a region.

        If a call is refused, its ATen operators are offered. `sferic.ir.decompose` gives their prims.
        """
        raise NotImplementedError(f"{type(self).__name__} must define can_fuse")

    def fuse(self, region: Region) -> Sequence[BoundSymbol] | None:
        """Bound symbols that compute the region's outputs from its inputs; see `Region.bind`.

        None refuses the region, whose operations then go to the next executors.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fuse")

    def leads_region(self, bound: BoundSymbol) -> bool:
        """Whether an operation needs its operands in memory, so that only what follows can fuse with it."""
        return False

    def rounds_alike(self, bound: BoundSymbol) -> bool:
        """Whether an operation that sums nothing gives the same bits in any region.

        If not, it is a region of its own wherever backward computes its result again and compares it.
        """
        return False

    def why_not(self, bound: BoundSymbol) -> str | None:
        refused = [op for op in bound.operators() if not op.is_view and not self.can_fuse(op)]
        return f"its can_fuse declined `{refused[0].sym.name}`" if refused else None
