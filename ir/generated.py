"""Turn generated Python into a function whose lines tracebacks, debuggers and `inspect` can show."""

from __future__ import annotations

import itertools
import linecache
import weakref
from collections.abc import Callable
from typing import Any

_serial_numbers = itertools.count()


def define_function(source: str, title: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The one function that `source` defines, with `namespace` as its globals.

    `title` is part of its file's name. The source can be looked up for as long as the function lives.
    """
    filename = f"<sferic {title} {next(_serial_numbers)}>"
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace, defined)
    (function,) = defined.values()
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function
