"""Check that a trace keeps the rules of the IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from sferic.ir import prims
from sferic.ir.control import CALL, reads_a_size
from sferic.ir.errors import InvalidTraceError
from sferic.ir.proxies import Proxy, TensorProxy, with_inner
from sferic.ir.sizes import current_value
from sferic.ir.symbols import DELETE, RETURN, BoundSymbol, variables_of
from sferic.ir.trace import Trace


def verify(trace: Trace) -> None:
    """Raise InvalidTraceError, naming the pass and the line, if the trace breaks a rule."""
    try:
        returns = [bound for bound in trace.bound_symbols if bound.sym is RETURN]
        if not returns or returns != trace.bound_symbols[-1:]:
            raise InvalidTraceError("a trace has one return, at its end")
        proxies = [*trace.args, *(proxy for bound in trace.bound_symbols for proxy in bound.results)]
        _verify_block(trace.bound_symbols, set(trace.args))
        if len({proxy.name for proxy in proxies}) != len(proxies):
            raise InvalidTraceError("two values have the same name")
    except InvalidTraceError as error:
        raise InvalidTraceError(f"invalid trace ({trace.origin}): {error}") from None


def _verify_block(bound_symbols: Sequence[BoundSymbol], defined: set[Proxy], is_nested: bool = False) -> None:
    """Among subsymbols, a subclass's inner tensors are at hand without being fetched."""
    deleted: set[Proxy] = set()
    for bound in bound_symbols:
        for proxy in bound.operands:
            _require(proxy not in deleted, bound, f"uses {proxy!r} after its deletion")
            _require(proxy in defined, bound, f"uses {proxy!r}, which is not defined")
        for proxy in bound.results:
            _require(proxy not in defined, bound, f"defines {proxy!r} again")
            if isinstance(proxy, TensorProxy) and current_value(proxy.numel()):
                end = (proxy.layout.offset + proxy.layout.span) * proxy.dtype.itemsize
                fits = current_value(end) <= current_value(proxy.storage.nbytes)
                _require(fits, bound, f"makes {proxy!r} reach past its storage")
        _require(set(bound.writes) <= set(bound.operands), bound, "writes to a tensor that it is not given")
        if isinstance(bound.sym.fn, prims.Prim):
            _verify_prim(bound, bound.sym.fn)
        for nested in bound.nested_traces:
            _verify_nested(bound, nested)
        if bound.parts:
            inside = set(with_inner(bound.operands))
            _verify_block(bound.parts, inside, is_nested=True)
            _require(inside.issuperset(bound.results), bound, "has a result that its subsymbols do not make")
        defined.update(with_inner(bound.results) if is_nested else bound.results)
        if bound.sym is DELETE:
            deleted.update(bound.operands)


def _verify_nested(bound: BoundSymbol, nested: Trace) -> None:
    if bound.sym.has_bodies and bound.sym.fn is not CALL.fn:  # it may use the numbers of the trace around it
        return verify(dataclasses.replace(nested, args=(*nested.args, *nested.free_variables())))
    verify(nested)
    defined = {*nested.args, *(proxy for line in nested.bound_symbols for proxy in line.results)}
    for variable in variables_of(line for line in nested.bound_symbols if not reads_a_size(line)):
        _require(variable in defined, bound, f"has a trace that uses {variable!r}, and does not take it")
    if bound.sym.fn is CALL.fn:
        _require(len(bound.args) == 1 + len(nested.args), bound, "gives a wrong number of arguments")
        for given, taken in zip(bound.args[1:], nested.args):
            fits = not isinstance(taken, TensorProxy) or given.layout.is_same(taken.layout)
            _require(fits, bound, f"gives {given!r} for {taken!r}")


def _verify_prim(bound: BoundSymbol, prim: prims.Prim) -> None:
    try:
        expected = prim.meta(*bound.args).layout
    except (TypeError, ValueError) as error:
        raise InvalidTraceError(f"`{bound}`: {error}") from None
    _require(
        expected.is_same(bound.output.layout),
        bound,
        f"should give {expected} with strides {expected.strides}",
    )


def _require(condition: bool, bound: BoundSymbol, complaint: str) -> None:
    if not condition:
        raise InvalidTraceError(f"`{bound}` {complaint}")
