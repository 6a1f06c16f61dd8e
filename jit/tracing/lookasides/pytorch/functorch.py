"""torch.func inside a call. Its Python is interpreted, and these lookasides let its parts in C run."""

from __future__ import annotations

import contextlib
import functools
import types
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.autograd.functorch_functions import apply_under_transforms
from sferic.ir.errors import Abort
from sferic.ir.private import functorch_private, torch_private
from sferic.ir.private.functorch_private import Switch
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import concrete
from sferic.ir.tree import leaves
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.pytorch import autograd, checkpoints  # noqa: F401  whose rows these precede
from sferic.tracing.second_runs import SecondRuns

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class _Switches(Tracker):
    """A transform must begin and end in one trace, which may stop anywhere between."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._originals: dict[Switch, Any] = {}
        m.recorder.functorch.is_used = True

    def before_change(self, switch: Switch) -> None:
        if switch not in self._originals:
            self._originals[switch] = original = self.m.recorder.functorch.callers_switches[switch]
            self.m.journal.on_undo(switch.restore, original)
            if switch is functorch_private.FORWARD_GRADIENTS:
                self.m.rely_on(switch.getter, original)

    def finish(self) -> None:
        if any(switch.getter() != original for switch, original in self._originals.items()):
            raise Abort(Reason.MODE_LEFT_OPEN)


def _set(switch: Switch, setter: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.ambient.tracker(SecondRuns).risked_by_line("a transform of torch.func")
    m.ambient.tracker(_Switches).before_change(switch)
    return setter(*args, **{name: concrete(value) for name, value in kwargs.items()})


def _get(switch: Switch, m: Tracer) -> Any:
    m.ambient.tracker(_Switches).before_change(switch)
    return switch.getter()


def _detour(target: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(target, args, kwargs)


for _switch in functorch_private.SWITCHES:
    lookaside(_switch.getter)(functools.partial(_get, _switch))
    lookaside(*_switch.setters, with_original=True)(functools.partial(_set, _switch))
for _source, _target in functorch_private.DETOURS.items():
    lookaside(_source)(functools.partial(_detour, _target))


@lookaside(functorch_private.begin_grad)
def _begin_grad(m: Tracer) -> Any:
    with m.recorder.paused():
        functorch_private.import_for_grad()
    if m.provenance.poll(functorch_private.has_saved_tensor_hooks, (), {}):
        raise RuntimeError("torch.func.grad supports no hooks on saved tensors")  # as the eager run will say
    return DECLINED


@lookaside(*functorch_private.COUNTING, with_original=True)
def _count(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Each change to the count is taken back before the trace ends, so the epilogue need make neither."""
    if fn is forward_ad.enter_dual_level and not functorch_private.is_inside_jvp():
        raise Abort(Reason.LIBRARY_FUNCTION, "torch.autograd.forward_ad.dual_level")
    with m.without_side_effects():
        return m.call_function(fn, args, kwargs)


@lookaside(*functorch_private.LAZY_LOADERS, with_original=True)
def _load(fn: Any, m: Tracer) -> None:
    with m.recorder.paused():
        fn()


@lookaside(of_class=types.FunctionType, when=functorch_private.stops_compiled_autograd)
def _without_compiled_autograd(fn: Any, m: Tracer) -> Any:
    return m.invoke(contextlib.nullcontext)


@lookaside(*functorch_private.WRAPPING, with_original=True)
def _wrap(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    with torch_private.no_torch_function():
        result = m.recorder.functorch.run(fn.__name__, fn, args, kwargs)
    # A custom function saves what it takes out of a batch, and autograd must get the stand-in.
    return m.recorder.tensors.stand_ins(result) if fn is functorch_private.unwrap_batched else result


@lookaside(*functorch_private.QUERIES, with_original=True)
def _ask(fn: Any, m: Tracer, *args: Any) -> Any:
    """The answer follows from what the call itself has done, unless there are transforms around it too."""
    if m.levels and not functorch_private.is_active():
        raise Abort(Reason.AROUND_FUNCTORCH, "asks about transforms")
    return fn(*m.recorder.tensors.stand_ins(args))


@lookaside(torch_private.unbound_apply)
def _apply(m: Tracer, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if not m.recorder.functorch.sees((args, kwargs)):
        return DECLINED
    return apply_under_transforms(m.recorder, cls, args, kwargs)


@lookaside(torch.autograd.grad, with_original=True)
def _grad(fn: Any, m: Tracer, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """A transform's own graph is not the trace's, so torch's engine can walk it."""
    if not any(map(m.recorder.functorch.is_own, leaves(outputs, torch.Tensor))):
        return DECLINED
    return m.call_torch(fn, (outputs, *args), kwargs)


@lookaside(torch.utils.checkpoint.checkpoint)
def _checkpoint(m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if m.levels or m.recorder.functorch.sees(()):
        raise Abort(Reason.INSIDE_FUNCTORCH, "checkpoint")
    return DECLINED
