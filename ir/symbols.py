"""Symbols are operations; bound symbols apply them to values, and are the lines of a trace."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from sferic.ir.caching import cached_property
from sferic.ir.location import Location
from sferic.ir.mode import Mode
from sferic.ir.names import Names
from sferic.ir.proxies import NumberProxy, Proxy, TensorProxy
from sferic.ir.sizes import Symbolic
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.printer import Printer


class Level(enum.Enum):
    CALL = "a call as the user wrote it"
    ATEN = "an operator of torch's dispatcher"
    PRIM = "a primitive"


class Effect(enum.Flag):
    """Reasons, other than writing to a tensor, to keep an operation whose result is unused."""

    NONE = 0
    RANDOM = enum.auto()  # advances a random number generator
    RAISES = enum.auto()  # may raise, depending on the values in its tensors
    EXITS = enum.auto()  # may leave the trace
    OPAQUE = enum.auto()  # may do anything
    NUMBERS = enum.auto()  # defines number variables, for which a later pass may yet find a use


class Named(Protocol):
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Symbol:
    """An operation. `fn` performs it on real values.

    It prints as a call of `path` if it has one (`torch.add`), else as a call of `name`, unless
    `syntax` spells it in another way. `executor` is set once an executor has claimed it.
    A symbol that `runs_users_code` stands only in the first trace; later ones have its subsymbols.
    """

    name: str
    fn: Any = None
    level: Level = Level.CALL
    path: str | None = None
    syntax: Callable[[Printer, BoundSymbol], str] | None = None
    executor: Named | None = None
    runs_users_code: bool = False
    has_bodies: bool = False  # it calls its nested traces on their own layouts, so passes may rewrite them
    has_exact_layouts: bool = False  # of its results, so that a kernel need not check them

    def bind(self, *args: Any, output: Any = None, **kwargs: Any) -> BoundSymbol:
        return BoundSymbol(self, args, kwargs, output)

    def __repr__(self) -> str:
        return f"Symbol({self.path or self.name})"


RETURN = Symbol("return", syntax=lambda printer, bound: f"return {printer.value(bound.args[0])}")
DELETE = Symbol("del", syntax=lambda printer, bound: f"del {printer.arguments(bound.args)}")


@dataclasses.dataclass(eq=False)
class BoundSymbol:
    """`output = sym(*args, **kwargs)`. Its `subsymbols` compute the same thing at a lower level.

    An argument is a proxy, a Symbolic number, a constant or a nested Trace, or a container of those.
    Passes leave a bound symbol as it is, and make another with `replace`.
    """

    sym: Symbol
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    subsymbols: tuple[BoundSymbol, ...] = ()
    writes: tuple[TensorProxy, ...] = ()  # tensors that existed before, and whose memory this changes
    effects: Effect = Effect.NONE
    differentiable: bool = False  # torch's autograd must see this operation run
    mode: Mode | None = None  # None if any mode will do
    location: Location | None = None
    note: str | None = None  # for `explain`: why a kernel is not fused with those that read its results
    # The prims that `decompose` has found, so that it need not look again. `replace` forgets them.
    decomposition: tuple[BoundSymbol, ...] = dataclasses.field(default=(), init=False)

    def replace(self, **changes: Any) -> BoundSymbol:
        return BoundSymbol(**dict(zip(_FIELDS, _values_of(self)), **changes))

    @property
    def parts(self) -> tuple[BoundSymbol, ...]:
        """What is known one level down, for showing and checking. Passes go by `subsymbols` alone."""
        return self.subsymbols or self.decomposition

    @cached_property
    def operands(self) -> list[Proxy]:
        """The proxies among the arguments."""
        return leaves((self.args, self.kwargs), Proxy)

    @property
    def nested_traces(self) -> list[Any]:
        return leaves((self.args, self.kwargs), TraceBase)

    @property
    def variables(self) -> list[NumberProxy]:
        """The number variables that this needs: in its arguments, and in its tensors' layouts."""
        return [variable for variable in variables_of([self]) if variable not in self.results]

    @cached_property
    def results(self) -> list[Proxy]:
        """The proxies that this defines. An in-place operation outputs an operand, and defines none."""
        return [p for p in dict.fromkeys(leaves(self.output, Proxy)) if p not in self.operands]

    @property
    def is_pure(self) -> bool:
        return not self.writes and not self.effects

    @cached_property
    def is_view(self) -> bool:
        """Whether every result is another look at the elements of the only operand."""
        if not self.is_pure or not self.results or len(self.operands) != 1:
            return False
        (base,) = self.operands
        only_looks = isinstance(base, TensorProxy) and all(_is_view_of(view, base) for view in self.results)
        return (
            only_looks and not self.nested_traces
        )  # which must be called, and cannot be folded into a kernel

    def operators(self) -> Iterator[BoundSymbol]:
        """The ATen operators and prims that the calls in this tree come down to."""
        if self.sym.level is Level.CALL and self.subsymbols:
            for subsymbol in self.subsymbols:
                yield from subsymbol.operators()
        else:
            yield self

    def source_of(self, result: Proxy) -> BoundSymbol:
        """The subsymbol that makes a result of a fused kernel, and so knows the user's line for it."""
        if result not in self.results:
            raise ValueError(f"{result!r} is not a result of `{self}`")
        return next((part for part in self.subsymbols if result in part.results), self)

    def __repr__(self) -> str:
        from sferic.ir.printer import format_bound_symbol

        return format_bound_symbol(self)


# For `replace`, which passes call so often that `dataclasses.replace` would be a good part of their time.
_FIELDS = [field.name for field in dataclasses.fields(BoundSymbol) if field.init]
_values_of = operator.attrgetter(*_FIELDS)


class TraceBase:
    """What a bound symbol and the printer know of a trace, which may be an argument. `Trace` is the rest."""

    name: str
    args: tuple[Proxy, ...]
    bound_symbols: list[BoundSymbol]
    origin: str
    mode: Mode | None
    names: Names
    roles: dict[Proxy, str]
    result_roles: tuple[str, ...]

    def free_variables(self) -> list[NumberProxy]:
        """The numbers that a loop's body takes from the trace around it, as a closure does."""
        own = {*self.args, *(proxy for bound in self.bound_symbols for proxy in bound.results)}
        return [variable for variable in variables_of(self.bound_symbols) if variable not in own]

    def name_proxies(self) -> None:
        for proxy in self.args:
            self.names.assign(proxy)
        for bound in self.bound_symbols:
            for proxy in bound.results:
                if not proxy.name:  # most have theirs from an earlier trace
                    self.names.assign(proxy)


def numbers_in(tree: object) -> list[Symbolic]:
    """The symbolic numbers among the leaves, and the symbolic parts of the tensors' layouts."""
    found: list[Symbolic] = []
    for leaf in leaves(tree, (Symbolic, TensorProxy)):
        found += [leaf] if type(leaf) is Symbolic else leaf.layout.symbolic_parts()
    return found


def variables_of(bound_symbols: Iterable[BoundSymbol]) -> list[NumberProxy]:
    """The number variables that the lines mention, also where an executor goes by the layouts."""
    numbers: dict[Symbolic, None] = {}
    found: dict[NumberProxy, None] = {}
    for bound in bound_symbols:
        numbers.update(dict.fromkeys(numbers_in((bound.args, bound.kwargs, bound.output))))
        for leaf in leaves((bound.args, bound.kwargs), (NumberProxy, TraceBase)):
            found.update(dict.fromkeys(leaf.free_variables() if isinstance(leaf, TraceBase) else [leaf]))
    return list(found | {variable: None for number in numbers for variable in number.spelling().variables})


def _is_view_of(view: Proxy, base: TensorProxy) -> bool:
    if not isinstance(view, TensorProxy) or view.storage is not base.storage:
        return False
    a, b = view.layout, base.layout
    return (a.dtype, a.conj, a.neg) == (b.dtype, b.conj, b.neg)


def composite(
    sym: Symbol,
    args: Iterable[Any],
    kwargs: dict[str, Any],
    output: Any,
    parts: Sequence[BoundSymbol],
    **fields: Any,
) -> BoundSymbol:
    """A bound symbol that has the effects of its `parts`, as far as they show from outside."""
    effects, writes = Effect.NONE, list[TensorProxy]()
    for part in parts:
        effects |= part.effects
        writes += part.writes
    bound = BoundSymbol(sym, tuple(args), kwargs, output, tuple(parts), effects=effects, **fields)
    if writes:
        written = {tensor.storage for tensor in writes}
        tensors = (p for p in dict.fromkeys(bound.operands) if isinstance(p, TensorProxy))
        bound.writes = tuple(p for p in tensors if p.storage in written)
    return bound
