"""Build `native.c`, once for a machine, and make prologues that run in it."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sferic.checking.steps import Operation, Steps
from sferic.executors.c.compiler import CompilerError, find_compiler
from sferic.executors.kernels.cache import cache_folder
from sferic.ir.private.layout_private import LayoutPlaces, layout_places
from sferic.tracing.prologue import Guards

_MAKE_PROLOGUE = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.py_object] * 3, ctypes.c_int, ctypes.c_int)


def native_prologue(guards: Guards) -> Callable[..., Any] | None:
    """None without a C compiler or Python's headers."""
    if (make := _builder()) is None:
        return None
    steps = Steps(guards)
    counts = steps.value_count, len(steps.layouts)
    return make(steps.packed, bytearray(steps.lists), steps.constants(), *counts)


@functools.cache
def _builder() -> Callable[..., Any] | None:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # the steps' memory relies on the lock
        return None
    operations = ", ".join(f"{operation.name} = {operation.value}" for operation in Operation)
    source = "".join(Path(__file__).with_name(name).read_text() for name in ("native.c", "shortcut.c"))
    # The cache goes by the text and the command, so they name the Python that the library is for.
    text = f"/* {sys.version} {sys.abiflags} */\nenum {{ {operations} }};\n{source}"
    try:
        compiler = find_compiler()
        command = (*compiler.command, "-DNDEBUG", "-I", sysconfig.get_path("include"))
        library = dataclasses.replace(compiler, command=command).load(text, cache_folder("c"))
    except CompilerError:
        return None
    if (places := layout_places()) is not None:
        library.set_places((ctypes.c_uint64 * len(LayoutPlaces._fields))(*places))
    return _MAKE_PROLOGUE(("make_prologue", library))
