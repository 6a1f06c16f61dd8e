"""Record calls to the functions that operator executors replace as one operation, for them to claim."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.executors import module_calls
from sferic.executors.api import OperatorExecutor
from sferic.interpreter.lookasides.table import Lookasides
from sferic.ir.aten.operators import function_name
from sferic.ir.autograd.engine import backward_mode
from sferic.ir.errors import Refusal
from sferic.ir.printer import Constant
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.host import GradientRule
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import BoundSymbol, Symbol
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

Replaced = Mapping[Any, Sequence[OperatorExecutor]]  # for each function, in order of priority


def add_lookasides(table: Lookasides, replaced: Replaced) -> None:
    """For the functions that are not torch's. The recorder sees those as one call anyway."""
    for fn, executors in replaced.items():
        if not (kinds.is_torch_python_function(fn) or kinds.is_torch_operator(fn)):
            table(fn)(functools.partial(_call, fn, executors))


def gradient_rule(replaced: Replaced, fn: Any, args: Any, kwargs: Any) -> GradientRule | None:
    executors = replaced.get(fn) or replaced.get(getattr(fn, "overloadpacket", None), ())
    return next(filter(None, (executor.gradient_for(fn, args, kwargs) for executor in executors)), None)


def _call(fn: Any, executors: Sequence[OperatorExecutor], m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    recorder = m.recorder
    step_into = functools.partial(m.call, fn, args, kwargs, only_rules=True)
    if recorder.functorch.sees((args, kwargs)):
        return step_into()
    given, args = args, tuple(_spread(m, a) if isinstance(a, torch.nn.Module) else a for a in args)
    plain = [a for a, before in zip(args, given) if a is before]
    m.exposure.deeply((plain, kwargs))
    if not all(
        kinds.is_tensor(leaf) or kinds.is_value(leaf) or is_traced(leaf) for leaf in leaves((plain, kwargs))
    ):
        return step_into()
    symbol, meta = (
        Symbol(function_name(fn), fn if len(plain) == len(args) else module_calls.ModuleCall(fn)),
        None,
    )
    if not recorder.tensors.has_wrappers_in((args, kwargs)):
        proxies = recorder.tensors.proxies((args, kwargs))
        tensors = recorder.tensors.stand_ins(leaves((args, kwargs), torch.Tensor))
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with recorder.paused():
            has_gradient = (
                is_tracked and fn not in m.opaque_backwards and m.gradient_rule(symbol.fn, *proxies)
            )
            if has_gradient or not is_tracked:  # else only the inside of the function knows its gradient
                meta = next(filter(None, (executor.meta_for(fn, *proxies) for executor in executors)), None)
    if meta is None:
        return recorder.record(symbol, step_into, args, kwargs)
    recorder.keeps_autograd &= not is_tracked
    emit = functools.partial(_emit_whole, m, symbol, meta, args, kwargs)
    return recorder.node_sources.run_call(symbol, emit, proxies[0], proxies[1], tensors)


def _spread(m: Tracer, module: torch.nn.Module) -> Any:
    """The executor gets the module itself, so one that the call has made or changed is left as it is."""
    with m.recorder.paused():
        parts = [part for inner in module.modules() for part in (inner, vars(inner), *vars(inner).values())]
    own = {id(part) for part in parts if isinstance(part, (torch.nn.Module, dict, list))}
    is_changed = any(call.args and id(call.args[0]) in own for call in m.journal.calls)
    if is_changed or (outside := m.provenance.find(module)) is None:
        return module
    m.provenance.check("{} is {}", outside.source, Constant(module, type(module).__name__))
    return m.call(m.provenance.pin(module_calls.spread).value, (module,), {})


def _emit_whole(m: Tracer, symbol: Symbol, meta: Any, args: Any, kwargs: Any) -> Any:
    recorder = m.recorder
    with recorder.collecting(keep=False), backward_mode(create_graph=False, keep_autocast=True):
        described = m.call(m.provenance.pin(meta).value, module_calls.with_modules(args), kwargs)
    if not all(leaf is None or kinds.is_tensor(leaf) for leaf in leaves(described)) or described is None:
        problem = f"the meta function for {symbol.name} must return tensors, and returned {described!r:.60}"
        raise Refusal(TypeError(problem))
    # The memory is the operation's own, even if the meta function has returned an argument or a view.
    output = map_leaves(
        lambda p: TensorProxy(p.layout.packed()), recorder.tensors.proxies(described), TensorProxy
    )
    args, kwargs = recorder.tensors.proxies((args, kwargs))
    recorder.emit(BoundSymbol(symbol, args, kwargs, output))
    return map_leaves(stand_in_for, output, TensorProxy)
