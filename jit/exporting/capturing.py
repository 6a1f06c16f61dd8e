"""Trace and compile one call without making it, and find out what it takes, returns and changes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from sferic.entry import Guarded, Miss
from sferic.exporting import holders
from sferic.exporting.calls import ExampleCall, Forced
from sferic.exporting.folder import ExportError
from sferic.interpreter.attributes import is_empty, set_field
from sferic.interpreter.frame import MISSING
from sferic.ir.errors import UnsupportedError
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.sizes import SymbolicShape, current_value
from sferic.ir.symbols import BoundSymbol, Symbol
from sferic.ir.tree import leaves, map_leaves, rebuild_tuple
from sferic.options import Options
from sferic.pipeline import compile_traces
from sferic.tracing import kinds
from sferic.tracing.journal import refill, restore_contents
from sferic.tracing.kinds import contents
from sferic.tracing.session import Raised, Untraceable, trace_call
from sferic.tracing.sources import Source
from sferic.turns import tracing_lock


class ProgramRaises(ExportError):
    """Eager would raise too. If that `is_from_values`, it might not with other values in the tensors."""

    is_from_values = False


class Capture:
    """`inputs` has the real value of each argument of `trace`, and `sources` says where each was found."""

    def __init__(self, name: str, fn: Any, call: ExampleCall, options: Options) -> None:
        self._name, self._fn, self.call = name, fn, call
        self._untouched = call.map_tensors(lambda tensor: tensor)  # which no rehearsal writes to
        forced = call.forced or Forced((), {})
        with tracing_lock:
            traced = trace_call(
                fn,
                call.args,
                call.kwargs,
                forced.outcomes,
                options.replaced_functions(),
                past=call.past(options.allows_symbolic()),
                known_numbers=forced.numbers,
                frozen=True,
                new_recorder=options.recorder(),
                executors=options.executors,
            )
        if isinstance(traced, Raised):
            cause = "an operator raised" if traced.error is None else f"it raised {traced.error!r}"
            error = ProgramRaises(f"{name} fails on the example: {cause}")
            error.is_from_values = traced.error is None
            raise error from traced.error
        if isinstance(traced, Untraceable):
            raise UnsupportedError(
                f"Sferic cannot export {name}: {traced.location}: {traced.cause.with_hint()}"
            )
        self._epilogue = traced.epilogue
        recorded = dataclasses.replace(traced.recorded, backward=None, needs_autograd=None)
        if recorded.frozen is not None:  # an export cannot trace again for weights with other ranges
            recorded.frozen.values.clear()
        self.trace = compile_traces(recorded, options).traces[-1]
        variables = recorded.solver.variables if recorded.solver else {}
        self.values = {str(variable.hint): atom.value for variable, atom in variables.items()}
        self.guards, self._guarded = traced.guards.conditions, Guarded(traced.guards)
        self.inputs = self.load()
        self._for_epilogue = self._guarded.walk(fn, call.args, call.kwargs)[len(recorded.loaded) :]
        self.sources: dict[Proxy, Source] = dict(zip(self.trace.given_args, traced.guards.results))
        for proxy, source in self.sources.items():
            if not isinstance(proxy, TensorProxy | SubclassTensorProxy) and str(source) not in call.state:
                raise ExportError(f"{name} depends on {source}, which differs from call to call")

    def load(self) -> dict[Any, Any]:
        """The inputs, as a call with the example's arguments would find them now."""
        found = self._guarded.examine(self._fn, self._untouched.args, self._untouched.kwargs)
        if isinstance(found, Miss):
            raise ExportError(
                f"{self._name} changes Python state that its next call depends on, and an export cannot: "
                f"{found}. Keep such state in an argument, or in a tensor of a fixed shape. If it changes "
                "only once, call the model before you export it."
            )
        return dict(zip(self.trace.given_args, found))

    def check_apart_from(self, given: ExampleCall) -> None:
        """The trace was made on copies of the user's objects, which shows if it reaches those too."""
        own = {id(x) for x in given.places().values() if holders.kind_of(x) == "object"}
        met = [guard.operands[0] for guard in self.guards if own and guard.template == "type({}) is {}"]
        finder = Guarded(dataclasses.replace(self._guarded.guards, conditions=[], results=met))
        for source, value in zip(met, finder.walk(self._fn, self.call.args, self.call.kwargs)):
            if id(value) in own:
                raise ExportError(
                    f"{self._name} also reaches one of its arguments as {source}. An export's arguments "
                    "are the caller's alone, so give it an example that the model does not know."
                )

    def notices(self, replacements: dict[int, torch.Tensor]) -> bool:
        """Whether the trace would not hold with some tensors among the arguments replaced, by their ids."""
        changed = self.call.map_tensors(lambda tensor: replacements.get(id(tensor), tensor))
        return self._guarded.failed_guard(self._fn, changed.args, changed.kwargs) is not None

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[tuple[Any, dict[int, Proxy]]]:
        """The call's result with empty tensors in it, and the proxy that each stands for, by its id.

        Inside the block, the call's writes to Python objects have been made. Its other effects never are.
        """
        returned = leaves(self.trace.output, Proxy)
        stand_ins = {p: self.inputs[p] if p in self.inputs else _empty_like(p) for p in returned}
        proxies = {id(tensor): proxy for proxy, tensor in stand_ins.items()}
        output = map_leaves(stand_ins.__getitem__, self.trace.output, Proxy)
        if (epilogue := self._epilogue) is None:
            yield output, proxies
            return
        with tracing_lock, contextlib.ExitStack() as undo:
            body = [_rehearsed(bound, undo) for bound in epilogue.bound_symbols]
            run = epilogue.derive(body, epilogue.origin).compile().function
            yield run(*output, *self._for_epilogue), proxies


def _empty_like(proxy: Any) -> torch.Tensor:
    if isinstance(proxy, SubclassTensorProxy):
        raise ExportError(f"an export cannot return or keep a {proxy.cls.__name__}: use plain tensors")
    layout = proxy.layout.evaluated(current_value)
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)


def _rehearsed(bound: BoundSymbol, undo: contextlib.ExitStack) -> BoundSymbol:
    if bound.effects:
        return bound.replace(sym=Symbol("effect", functools.partial(_write, undo, bound.sym.fn)))
    return bound.replace(sym=Symbol("rebuild", _rebuild_tuple)) if bound.sym.fn is rebuild_tuple else bound


def _rebuild_tuple(cls: type, items: Any) -> Any:
    """A torch.Size would read the present values of symbolic sizes."""
    return rebuild_tuple(SymbolicShape if cls is torch.Size else cls, items)


def _write(undo: contextlib.ExitStack, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    """Make the call if it writes to a Python object, and note how to take it back."""
    target = args[0] if args else None
    if fn is set_field:
        before = MISSING if is_empty(target, args[1]) else args[1].__get__(target)
        undo.callback(set_field, target, args[1], before)
    elif fn is type.__setattr__ or fn is type.__delattr__:
        before = [vars(target)[args[1]]] if args[1] in vars(target) else []
        undo.callback(type.__setattr__ if before else type.__delattr__, target, args[1], *before)
    elif kinds.container_base(target) and (fn is refill or hasattr(fn, "__objclass__")):
        undo.callback(restore_contents, target, contents(target))
    else:
        return
    fn(*args, **kwargs)
