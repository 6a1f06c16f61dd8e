"""What a loop's round hands to the next, and the guards for those of its tensors that grow in place."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

from sferic.interpreter.attributes import set_field
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.runtime.spare_room import is_unsettled
from sferic.ir.trace import Trace
from sferic.tracing.guard_list import HAS_STRIDES
from sferic.tracing.prologue import Guards
from sferic.tracing.sources import Source

_STORING = (dict.__setitem__, collections.OrderedDict.__setitem__, list.__setitem__, list.append, set_field)


def only_stored(epilogue: Trace) -> frozenset[Proxy]:
    """The tensors that an epilogue puts into other objects, and does nothing else with."""
    others = (bound for bound in epilogue.bound_symbols if not any(bound.sym.fn is fn for fn in _STORING))
    used = {id(arg) for bound in others for arg in (*bound.args, *bound.kwargs.values())}
    return frozenset(arg for arg in epilogue.args if type(arg) is TensorProxy and id(arg) not in used)


def admitting_unsettled(guards: Guards, places: Collection[int]) -> Guards:
    """The same guards, except that these inputs may also stand for contiguous tensors."""
    sources = {guards.results[place] for place in places}
    strict = dict.fromkeys(
        g for g in guards.conditions if g.template == HAS_STRIDES and g.operands[0] in sources
    )
    template, label = f"{{}}({{}}) or {HAS_STRIDES}", "{2}.stride() == {3}"
    lenient = [
        Source(template, is_unsettled, g.operands[0], *g.operands, label=label, location=g.location)
        for g in strict
    ]
    # They come last, since the other guards on a layout are quicker while they follow each other.
    return dataclasses.replace(
        guards, conditions=[*(g for g in guards.conditions if g not in strict), *lenient]
    )
