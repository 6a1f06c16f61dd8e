"""Iterators that keep their state in attributes, so that it can be guarded, rebuilt and symbolic.

They take the place of CPython's own in a suspended call. The tracer interprets them like any other class.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.nn import Module

from sferic.interpreter.operations import iterator_behind


class _Iterator:
    __slots__ = ()

    def __iter__(self) -> Any:
        return self


class Counting(_Iterator):
    """`iter(range(count, stop, step))`"""

    __slots__ = ("count", "step", "stop")

    def __init__(self, count: Any, stop: Any, step: int) -> None:
        self.count, self.stop, self.step = count, stop, step

    def __next__(self) -> Any:
        count = self.count
        if count >= self.stop if self.step > 0 else count <= self.stop:
            raise StopIteration
        self.count = count + self.step
        return count

    def remaining(self) -> Any:
        """Negative once it has passed its end."""
        distance = self.stop - self.count if self.step > 0 else self.count - self.stop
        return (distance + abs(self.step) - 1) // abs(self.step)


class Rows(_Iterator):
    """`iter(tensor.unbind(dim))`, for a `count` of rows that may be symbolic."""

    __slots__ = ("count", "dim", "index", "tensor")

    def __init__(self, tensor: Any, dim: int, count: Any) -> None:
        self.tensor, self.dim, self.count, self.index = tensor, dim, count, 0

    def __next__(self) -> Any:
        index = self.index
        if index >= self.count:
            raise StopIteration
        self.index = index + 1
        return self.tensor.select(self.dim, index)

    def remaining(self) -> Any:
        return self.count - self.index


class Indexing(_Iterator):
    """`iter(items)` or `reversed(items)` for a list or a tuple. It sees what is appended meanwhile."""

    __slots__ = ("index", "items", "step")

    def __init__(self, items: Sequence[Any], index: int, step: int) -> None:
        self.items, self.index, self.step = items, index, step

    def __next__(self) -> Any:
        index = self.index
        if not 0 <= index < len(self.items):
            raise StopIteration
        self.index = index + self.step
        return self.items[index]


class Enumerating(_Iterator):
    __slots__ = ("count", "inner")

    def __init__(self, inner: Iterator[Any], count: int) -> None:
        self.inner, self.count = inner, count

    def __next__(self) -> Any:
        pair = self.count, next(self.inner)
        self.count += 1
        return pair

    def remaining(self) -> Any:
        return self.inner.remaining()  # type: ignore[attr-defined]


class Zipping(_Iterator):
    __slots__ = ("inners",)

    def __init__(self, inners: tuple[Iterator[Any], ...]) -> None:
        self.inners = inners

    def __next__(self) -> Any:
        return tuple([next(inner) for inner in self.inners])

    def remaining(self) -> Any:
        return min(inner.remaining() for inner in self.inners)  # type: ignore[attr-defined]


Convert = Callable[[Any], Any]


def _of_range(convert: Convert, arguments: Any, index: int | None = None) -> Any:
    rest = arguments[0][index:]
    return Counting(rest.start, rest.stop, rest.step)


def _of_sequence(step: int) -> Callable[..., Any]:
    return lambda convert, arguments, index=0: Indexing(arguments[0], index, step)


def _of_zip(convert: Convert, inners: Any, is_strict: bool = False) -> Any:
    return None if is_strict else Zipping(tuple(map(convert, inners)))


def _of_modules(convert: Convert, arguments: Any) -> Any:
    """The rest of a dict is copied, so this is only for a container's layers, which stay as they are."""
    modules = (item[-1] if type(item) is tuple and item else item for item in arguments[0])
    return Indexing(arguments[0], 0, 1) if all(issubclass(type(m), Module) for m in modules) else None


RANGE_ITERATOR = type(iter(range(0)))
# Each takes what `__reduce__` gives after the function.
_EQUIVALENTS: dict[type, Callable[..., Any]] = {
    RANGE_ITERATOR: _of_range,
    type(iter([])): _of_sequence(1),
    type(iter(())): _of_sequence(1),
    type(reversed([])): _of_sequence(-1),
    type(iter({}.values())): _of_modules,
    type(iter({}.items())): _of_modules,
    type(iter(OrderedDict())): _of_modules,
    enumerate: lambda convert, arguments: Enumerating(convert(arguments[0]), arguments[1]),
    zip: _of_zip,
}


def equivalent(iterator: Any, convert: Convert) -> Any:
    """One of these classes that goes on as the iterator would, or None. `convert` is for those inside it."""
    if (inner := iterator_behind(iterator)) is not None:
        return convert(inner)
    make = _EQUIVALENTS.get(type(iterator))
    return None if make is None else make(convert, *iterator.__reduce__()[1:])


def counted(iterator: Any) -> Any:
    """An equivalent that knows how many items are `remaining`, or None."""
    if type(iterator) in (Counting, RANGE_ITERATOR):
        return equivalent(iterator, counted) or iterator
    return _over_rows(iterator)


def _over_rows(iterator: Any) -> Any:
    """Any other iterator inside it could be known elsewhere."""
    found = equivalent(iterator, _over_rows) or iterator
    inners = [found.inner] if type(found) is Enumerating else found.inners if type(found) is Zipping else []
    return found if type(found) is Rows or (inners and None not in inners) else None
