"""Weak references that a program makes and follows."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import ONE
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class _Callback:
    """Stands in for a reference's callback, which must not run while tracing."""

    def __init__(self, m: Tracer, original: Any) -> None:
        self._tracer, self.original = weakref.ref(m), original

    def __call__(self, reference: Any) -> None:
        if (m := self._tracer()) is not None and not m.is_halted:
            m.recorder.failure = m.recorder.failure or Abort(Reason.WEAK_CALLBACK)


class _Gone:
    pass


def remade(cls: type, target: Any, callback: Any) -> Any:
    return weakref.ref.__new__(cls, _Gone() if target is None else target, callback)


def parts(reference: Any) -> tuple[Any, ...]:
    """The arguments of `remade`."""
    callback = reference.__callback__
    return type(reference), weakref.ref.__call__(reference), getattr(callback, "original", callback)


@lookaside(weakref.ref.__new__)
def _new(m: Tracer, cls: type, target: Any, callback: Any = None, /, **_: Any) -> Any:
    m.provenance.distinguish(target)
    return weakref.ref.__new__(cls, target, None if callback is None else _Callback(m, callback))


lookaside(weakref.ref)(lambda m, /, *args: _new(m, weakref.ref, *args))
lookaside(weakref.ref.__init__)(lambda m, /, *args: None)
# A reference from outside has had its target guarded already.
lookaside(weakref.ref.__call__, arity=ONE)(lambda m, reference: weakref.ref.__call__(reference))
