"""The files of a linked run in an export."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from sferic.executors.c.arrays import NO_MEMORY
from sferic.executors.c.compiler import header
from sferic.executors.c.libraries import Address
from sferic.ir import BoundSymbol

_OPENING = f"""import ctypes
import struct

import torch

driver = load_c("prelude.h", "driver.h").step
driver.restype = ctypes.c_int64
device, empty, threads = torch.device("cpu"), torch.empty_strided, torch.get_num_threads


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def addresses_of(*tensors):
    return struct.pack(f"{{len(tensors)}}q", *map(torch.Tensor.data_ptr, tensors)), tensors


def fail(errors, code):
    if code < 0:
        raise MemoryError({NO_MEMORY!r})
    own = errors[code >> 8]
    raise own[min(code & 255, len(own)) - 1]("index out of range")

"""


def export_run(run: BoundSymbol, name: str, members: Sequence[str]) -> dict[str, str]:
    """`members` has the exported name of each of its kernels."""
    launcher = run.sym.fn
    # The table holds addresses of this process's functions, and the loading process looks up its own.
    functions = {
        address: f'address(load_python("{member}.py"){lookup})'
        for kernel, member in zip(run.subsymbols, members, strict=True)
        for address, lookup in kernel.sym.fn.exported_functions().items()
    }
    variables = {address: f"f{number}" for number, address in enumerate(functions)}
    words = [
        variables[word] if isinstance(word, Address) else str(word)
        for word in launcher.namespace["table"].words
    ]
    errors = (f"[{', '.join(error.__name__ for error in own)}]" for own, _ in launcher.namespace["errors"])
    lines = [
        _OPENING,
        *(f"{variables[address]} = {lookup}" for address, lookup in functions.items()),
        textwrap.fill(
            f'table = struct.pack("{len(words)}q", {", ".join(words)})', 110, subsequent_indent="    "
        ),
        f"pack = struct.Struct({launcher.namespace['pack'].__self__.format!r}).pack",
        f"errors = [{', '.join(errors)}]\n\n",
        launcher.exported_definition(),
        f"\nrun = {launcher.function_name}\n",
    ]
    return {f"{name}.py": "\n".join(lines), "driver.h": header("driver.h"), "prelude.h": header("prelude.h")}
