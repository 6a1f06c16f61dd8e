"""Print a kernel as a C function, which shares its nests out among threads."""

from __future__ import annotations

from typing import Any

from sferic.executors.c.arrays import LocalArrays
from sferic.executors.c.expressions import TYPES
from sferic.executors.c.nests import Body, ByBands, ByColumns, ByRows, summed
from sferic.executors.c.products import ByTiles, InRegisters, fits_registers, library
from sferic.executors.c.sharing import WORK_PER_THREAD, work_of
from sferic.executors.c.transposing import ByTransposedRows, crossing_loads
from sferic.executors.kernels.form import Kernel, Nest
from sferic.executors.kernels.text import KernelText, Lines
from sferic.ir.sizes import is_one, is_static, is_zero


def emit(kernel: Kernel) -> str:
    """The source of `int kernel(tensors..., numbers..., int threads)`.

    It gives 0, an error's number, or -1 if it is out of memory. `step` is the same, with its arguments in an
    array of words.
    """
    room = LocalArrays(kernel.spell)
    body = _body(kernel, room)
    work = sum(map(work_of, kernel.nests)) * (kernel.product.rows if kernel.product else 1)
    threads = (
        min(1024, max(1, work // WORK_PER_THREAD))
        if is_static(work)
        else f"between(1, {kernel.spell(work)} / {WORK_PER_THREAD}, 1024)"
    )
    pointers = {
        name: f"{'const ' if t in kernel.inputs else ''}{TYPES[t.dtype][1]} *restrict"
        for t, name in kernel.names.items()
    }
    shared = {"queues": "Queue *"} if any(map(summed, kernel.nests)) else {}
    numbers = {name: "double" if number.is_float else "i64" for number, name in kernel.numbers.items()}
    unpacked = [f"t[{i}]" for i in range(len(pointers | shared))]
    unpacked += [f"*({kind} *)t[{i}]" for i, kind in enumerate(numbers.values(), len(unpacked))]
    addresses = [*pointers, *shared, *(f"&{name}" for name in numbers)]
    lines = Lines()
    lines.add("}", "")
    with lines.indented("static int compute_part(void *const *t, i64 part, i64 parts) {", "}"):
        lines.add(f"return compute({', '.join(unpacked)}, part, parts);")
    lines.add("")
    with lines.indented(
        f"int kernel({_declare(dict.fromkeys(pointers, 'void *') | numbers)}int threads) {{", "}"
    ):
        if shared:
            lines.add(f"Queue queues[{len(kernel.nests)}] = {{0}};")
        lines.add(
            f"void *const arguments[] = {{{', '.join(addresses)}}};",
            f"return run(compute_part, arguments, threads, {threads});",
        )
    words = [f"(void *)words[{i}]" for i in range(len(pointers))]
    words += [f"(({kind} *)words)[{i}]" for i, kind in enumerate(numbers.values(), len(pointers))]
    lines.add(
        "", f"int step(const i64 *words, int threads) {{ return kernel({', '.join(words)}, threads); }}"
    )
    opening = f"NOT_INLINE int compute({_declare(pointers | shared | numbers)}i64 part, i64 parts) {{\n"
    opening += "".join(f"    {line}\n" for line in room.allocating())
    if body.is_interleaved:
        opening += "    INTERLEAVING;\n"
    before = library(kernel.nests[0]) if kernel.product else ""
    return KernelText.joined([before, room.library(), opening, str(body), str(lines)], "")


def _body(kernel: Kernel, room: LocalArrays) -> Body:
    body = Body(depth=1)
    body.add("int error = 0;")
    if kernel.errors:
        body.add("i64 zero = unknown_zero;")
    for nest in kernel.nests:
        _emitter_for(kernel, nest)(kernel, nest, body, room).emit()
    if body.is_interleaved:
        body.add("END_INTERLEAVING;")
    if body.is_streaming:
        body.add("END_STREAMS;")
    body.add(*room.freeing(), "return error;")
    return body


def _declare(parameters: dict[str, str]) -> str:
    return "".join(f"{kind} {name}, " for name, kind in parameters.items())


def _emitter_for(kernel: Kernel, nest: Nest) -> Any:
    if kernel.product:
        return InRegisters if fits_registers(nest) else ByTiles
    if summed(nest):
        return ByBands
    if crossing_loads(nest):
        return ByTransposedRows
    return ByColumns if _runs_by_columns(nest) else ByRows


def _runs_by_columns(nest: Nest) -> bool:
    if not nest.outer or not nest.loops:
        return bool(nest.outer)
    if not any(loop.reductions for loop in nest.loops):
        return False
    along_rows = along_columns = 0
    for loop in nest.loops:
        for index in (
            s.index
            for s in loop.body
            if s.index is not None and not is_zero(s.index.stride(loop.variables[-1]))
        ):
            along_rows += is_one(abs(index.stride(loop.variables[-1])))
            along_columns += is_one(abs(index.stride(nest.outer[-1])))
    return along_columns > along_rows
