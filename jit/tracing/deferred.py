"""Values that a trace only hands on: the program holds a placeholder, and the epilogue has the real one.

A placeholder shows its class and nothing else. A few lookasides make new ones from it. Any other use raises
`Inspected`, and the call is traced again with a real value in its place, guarded or refused as usual.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

from sferic.ir.recording.numbers import TraceAgain
from sferic.ir.sizes import current_value
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class Inspected(TraceAgain):
    """Tracing begins again, without the placeholders that have these keys."""


def give_up(m: Tracer, keys: Collection[Hashable]) -> NoReturn:
    m.recorder.failure = m.recorder.failure or Inspected(*keys)
    raise m.recorder.failure


class Deferred:
    """The prologue finds the value at `source`, or else the epilogue calls `recipe[0]` with the rest.

    With neither, it is the result of an effect, or cannot leave the trace. `example` is exact for one with a
    source. For the others it only fails wherever the real value would. `keys` name it, and those that it is
    made from, in each attempt.
    """

    __slots__ = ("_m", "cls", "example", "keys", "recipe", "source")

    def __init__(
        self,
        m: Tracer,
        key: Hashable,
        example: Any,
        *recipe: Any,
        source: Source | None = None,
        made_from: Any = (),
    ) -> None:
        self._m, self.cls, self.example, self.recipe, self.source = m, type(example), example, recipe, source
        parts = leaves((recipe, made_from), Deferred)
        self.keys: frozenset[Hashable] = frozenset([key]).union(*(part.keys for part in parts))
        m.deferred_keys.add(key)

    def refuse(self, *_: Any) -> NoReturn:
        give_up(self._m, self.keys)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A lookaside that checks for a string goes on to use it. As a list, it would be walked."""
        return str if self.cls is str else Deferred

    def __repr__(self) -> str:
        """An error that holds it may be shown once tracing has ended."""
        return repr(self.example) if self._m.is_halted else self.refuse()

    def __str__(self) -> str:
        return str(self.example) if self._m.is_halted else self.refuse()

    __iter__ = __len__ = __bool__ = __eq__ = __ne__ = __hash__ = __reduce_ex__ = __format__ = refuse
    __getitem__ = __contains__ = __lt__ = __gt__ = __le__ = __ge__ = __add__ = __radd__ = __array__ = refuse


class UnknownKey:
    """Holds a key in a dict that the call has made. It equals no other until the epilogue builds that."""

    def __init__(self, key: Any) -> None:
        self.key = key


def place(m: Tracer) -> Hashable:
    """A key for what the program makes here. All iterations of a loop share it."""
    key, frame = [], m.frame
    while frame is not None:
        key.append((frame.code, frame.position))
        frame = frame.caller
    return tuple(key)


def is_unknown(value: Any) -> bool:
    return type(value) is Deferred or is_traced(value)


def examples(tree: Any) -> Any:
    """With plain values for its placeholders and symbolic numbers. This adds no guard."""

    def example(leaf: Any) -> Any:
        if type(leaf) is Deferred:
            return leaf.example
        return current_value(from_torch(leaf)) if is_traced(leaf) else leaf

    return map_leaves(example, tree)


def blame(m: Tracer, error: BaseException) -> None:
    """An error that names the placeholders' class is not the program's, which must not get to handle it."""
    if isinstance(error, TypeError | AttributeError) and any(
        type(text) is str and Deferred.__name__ in text for text in error.args
    ):
        give_up(m, m.deferred_keys)
