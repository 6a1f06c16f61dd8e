"""The class of a jitted module: a subclass of the original's, with its name."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any

# Python looks these up in the class, without asking `__getattribute__`.
_SPECIAL_METHODS = (
    "__bool__", "__len__", "__iter__", "__contains__", "__getitem__", "__setitem__", "__delitem__",
)  # fmt: skip

_made: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def class_like(original: type, wrapper: type) -> type:
    """A subclass of both, where `wrapper` has the original module in `__wrapped__`."""
    if (made := _made.get(original)) is None:
        entries: dict[str, Any] = {
            name: _forwarded(name) for name in _SPECIAL_METHODS if hasattr(original, name)
        }
        entries |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
        entries |= {"__slots__": (), "sferic_original": original}
        if hasattr(original, "__del__"):
            entries["__del__"] = lambda self: None  # the original may live on
        # This passes by any metaclass of the user's, which might register the class or refuse it.
        build: Any = abc.ABCMeta.__new__ if isinstance(original, abc.ABCMeta) else type.__new__
        build = functools.partial(build, _metaclass(type(original)), original.__name__)
        try:
            made = build((wrapper, original), entries)
        except TypeError:  # its slots conflict with the wrapper's. `isinstance` still believes `__class__`.
            made = build((wrapper,), entries)
        _made[original] = made
    return made


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.__wrapped__, name)(*args)


class _StandsForOriginal(type):
    """A method that calls `type(self)`, or assigns to one of its attributes, means the original's class."""

    sferic_original: type

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls.sferic_original(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        if name in ("__abstractmethods__", "_abc_impl"):  # `abc` keeps its own for each class
            type.__setattr__(cls, name, value)
        else:
            setattr(cls.sferic_original, name, value)


@functools.cache
def _metaclass(original: type) -> type:
    return (
        _StandsForOriginal
        if original is type
        else type(original.__name__, (_StandsForOriginal, original), {})
    )
