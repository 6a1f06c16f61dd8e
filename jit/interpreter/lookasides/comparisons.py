"""Stand-ins for built-in functions that compare elements, which may have comparisons written in Python.

They run natively, on wrappers whose comparisons lead back into the interpreter.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import TWO, lookaside
from sferic.interpreter.operations import Compared, compares_in_python, each, truth

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine


def _ranked(m: Machine, items: Any, key: Any) -> Any:
    return (Compared(m, item if key is None else m.invoke(key, item), item) for item in each(m, items))


@lookaside(sorted)
def _sorted(m: Machine, items: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    return [entry.item for entry in sorted(_ranked(m, m.invoke(list, items), key), reverse=truth(m, reverse))]


@lookaside(list.sort)
def _sort(m: Machine, items: list[Any], /, **options: Any) -> None:
    ordered = _sorted(m, m.call_native(list.copy, (items,), {}), **options)
    m.call_native(list.__setitem__, (items, slice(None), ordered), {})


@lookaside(min, max, with_original=True)
def _extreme(fn: Any, m: Machine, /, *args: Any, key: Any = None, **options: Any) -> Any:
    if not args or options.keys() - {"default"} or (options and len(args) > 1):
        return fn(*args, **options)  # raises
    best = fn(_ranked(m, args[0] if len(args) == 1 else args, key), default=MISSING)
    return fn((), **options) if best is MISSING else best.item


def _searches(cls: Any, name: str) -> None:
    method = getattr(cls, name)

    @lookaside(method, arity=range(2, 5) if name == "index" else TWO)
    def search(m: Machine, items: Any, wanted: Any, *bounds: Any) -> Any:
        if not isinstance(items, cls) or not compares_in_python(
            m, (wanted, *m.call_native(cls.__iter__, (items,), {}))
        ):
            return m.call_native(method, (items, wanted, *bounds), {})
        wrapped = cls(Compared(m, item) for item in cls.__iter__(items))
        if name != "remove":
            return method(wrapped, Compared(m, wanted), *bounds)
        return m.call_native(cls.__delitem__, (items, wrapped.index(Compared(m, wanted))), {})


for _cls in (list, tuple, collections.deque):
    for _name in ("__contains__", "index", "count", "remove"):
        if hasattr(_cls, _name):
            _searches(_cls, _name)
