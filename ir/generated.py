"""Turn generated Python into a function whose lines tracebacks, debuggers and `inspect` can show."""

from __future__ import annotations

import builtins
import functools
import itertools
import linecache
import types
import weakref
from collections.abc import Callable
from typing import Any

_LONGEST_SHARED = 10_000  # characters. Each layer of a model has launchers with the same text.
_serial_numbers = itertools.count()
_sources: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def define_function(source: str, title: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The one function that `source` defines, with `namespace` as its globals.

    `title` is part of its file's name. The source can be looked up for as long as the function lives.
    """
    filename = f"<sferic {title} {next(_serial_numbers)}>"
    defined: dict[str, Callable[..., Any]] = {}
    is_short = len(source) <= _LONGEST_SHARED
    exec(_moved(_shared_code(source), filename) if is_short else _code(source, filename), namespace, defined)
    (function,) = defined.values()
    return _registered(function, source)


def _code(source: str, filename: str = "") -> types.CodeType:
    return compile(source, filename, "exec", dont_inherit=True)


_shared_code = functools.lru_cache(maxsize=256)(_code)


def source_of(function: types.FunctionType) -> str | None:
    """None unless the function is a generated one."""
    return _sources.get(function)


def restore_function(code: types.CodeType, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """A function that another process has defined. Its file gets a number of this process's."""
    filename = f"{code.co_filename.rpartition(' ')[0]} {next(_serial_numbers)}>"
    namespace["__builtins__"] = builtins
    return _registered(types.FunctionType(_moved(code, filename), namespace), source)


def _moved(code: types.CodeType, filename: str) -> types.CodeType:
    constants = tuple(_moved(c, filename) if type(c) is types.CodeType else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


def _registered(function: Callable[..., Any], source: str) -> Callable[..., Any]:
    filename, _sources[function] = function.__code__.co_filename, source
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function
