"""A trace: a straight line of bound symbols, which prints as the Python function that runs."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from sferic.ir.dataflow import dataflow
from sferic.ir.generated import define_function
from sferic.ir.mode import Mode
from sferic.ir.names import Names
from sferic.ir.printer import Printer
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.symbols import BoundSymbol, TraceBase
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    import networkx

# Inside `detached_trace()`, this records a call of a function on proxies.
proxy_caller: contextvars.ContextVar[Callable[[Any, Any], Any]] = contextvars.ContextVar("proxy_caller")


@dataclasses.dataclass(eq=False, repr=False)
class Trace(TraceBase):
    """A function of `args`, whose last bound symbol returns. `origin` says which pass made it.

    A trace can be an argument of another trace's bound symbol, and then prints as a nested function.
    """

    name: str
    args: tuple[Proxy, ...]
    bound_symbols: list[BoundSymbol]
    origin: str
    mode: Mode | None = None  # the mode of the caller
    names: Names = dataclasses.field(default_factory=Names)
    # What arguments are, and what the returned values are in order, for the comments of a printed trace.
    roles: dict[Proxy, str] = dataclasses.field(default_factory=dict)
    result_roles: tuple[str, ...] = ()
    frozen: frozenset[Proxy] = frozenset()  # the arguments whose values stay from call to call
    ranges: dict[Proxy, tuple[int, int]] = dataclasses.field(default_factory=dict)  # of frozen four-bit codes
    preparation: Trace | None = None  # computes the last arguments from frozen ones, once
    apart: frozenset[Storage] = frozenset()  # written inputs that kernels may take to overlap no other
    is_repeated: bool = False  # as the body of a loop is

    def __post_init__(self) -> None:
        self.name_proxies()

    def derive(self, bound_symbols: Iterable[BoundSymbol], origin: str) -> Trace:
        """The trace that a pass makes from this one."""
        return dataclasses.replace(self, bound_symbols=list(bound_symbols), origin=origin)

    @property
    def output(self) -> Any:
        return self.bound_symbols[-1].args[0]

    @property
    def given_args(self) -> tuple[Proxy, ...]:
        """The arguments that the preparation does not make."""
        return self.args if self.preparation is None else self.args[: -len(self.preparation.output)]

    def written_storages(self) -> set[Storage]:
        return {tensor.storage for bound in self.bound_symbols for tensor in bound.writes}

    def returned_storages(self) -> set[Storage]:
        return {tensor.storage for tensor in leaves(self.output, TensorProxy)}

    def graph(self) -> networkx.DiGraph:
        """The dataflow, with a node for each bound symbol. Any topological order of it computes the same.

        An edge's "values" are the proxies that pass along it. It has none if it only keeps two lines in
        order, as around a write.
        """
        return dataflow(self.bound_symbols)

    def format(self, depth: int = 0) -> str:
        """The trace as Python, with `depth` levels of subsymbols as comments."""
        return "\n".join(line for line, _ in Printer(self.names).function(self, depth))

    def __repr__(self) -> str:
        return self.format()

    def compile(self, consumes_arguments: bool = False) -> Program:
        return Program(self, consumes_arguments)

    def python_callable(self) -> Callable[..., Any]:
        """The printed function. It takes real values, or proxies inside `detached_trace()`."""
        function = self.compile().function

        @functools.wraps(function)
        def run(*args: Any) -> Any:
            if not leaves(args, Proxy):
                return function(*args)
            if (call := proxy_caller.get(None)) is None:
                raise TypeError("a trace runs on proxies only inside `with sferic.detached_trace():`")
            return call(function, args)

        return run


class Program:
    """A trace as a Python function. Tracebacks and debuggers show its source.

    One that `consumes_arguments` is run with `consume`, and can free each argument at its last use.
    """

    def __init__(self, trace: Trace, consumes_arguments: bool = False) -> None:
        printer = Printer(trace.names)
        lines = printer.function(trace)
        self._bound_symbols = [bound for _, bound in lines]
        source = "".join(f"{line}\n" for line, _ in lines)
        if consumes_arguments:
            # Never reached. A generator, unlike a call, can hold the only reference to its arguments.
            source += "    yield\n"
        self.function = define_function(source, trace.name, printer.namespace)

    def consume(self, arguments: list[Any]) -> Any:
        """Run the function, and empty the list first."""
        running = self.function(*arguments)
        arguments.clear()
        try:
            next(running)
        except StopIteration as finished:
            return finished.value

    def culprit(self, traceback: TracebackType | None) -> BoundSymbol | None:
        """The bound symbol that was running when an exception passed through the function."""
        while traceback is not None:
            if traceback.tb_frame.f_code is self.function.__code__:
                return self._bound_symbols[traceback.tb_lineno - 1]
            traceback = traceback.tb_next
        return None
