"""Print a kernel as a C function, which shares its nests out among threads, or calls a product's template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sferic.executors.c.arrays import LocalArrays
from sferic.executors.c.columns import ByColumns, ByFoldedColumns, can_fold
from sferic.executors.c.compiler import header
from sferic.executors.c.computed_weights import ByTiles, InRegisters, fits_registers, library
from sferic.executors.c.epilogues import EpilogueEmitter
from sferic.executors.c.expressions import TYPES
from sferic.executors.c.lanes import runs_by_columns
from sferic.executors.c.nests import Body, ByBands, ByRows, has_long_chains, summed
from sferic.executors.c.owners import ByOwners, meeting_rows
from sferic.executors.c.scans import ByScannedRows
from sferic.executors.c.sharing import WORK_PER_THREAD, work_of
from sferic.executors.c.templates import problem, template_for
from sferic.executors.c.transposing import ByTransposedRows, crossing_loads
from sferic.executors.kernels.form import Kernel, Nest
from sferic.executors.kernels.text import KernelText, Lines
from sferic.ir.sizes import is_static


def emit(kernel: Kernel) -> str:
    """The source of `int kernel(tensors..., numbers..., int threads)`.

    It gives 0, an error's number, or -1 if it is out of memory. `step` is the same, with its arguments in an
    array of words.
    """
    product, room = kernel.product, LocalArrays(kernel.spell)
    has_template = product is not None and bool(product.weights)
    epilogue = Body(depth=1)
    if product:
        EpilogueEmitter(kernel, product, epilogue, room).emit()
    body = None if has_template else _body(kernel, room)
    launch = _calling_template(kernel) if has_template else _calling_compute(kernel)

    # Only now are all the numbers known.
    parameters = _Parameters(kernel)
    parts = []
    if product:
        parts += [header("template.h"), f"\nNOT_INLINE void store({parameters.declared}"]
        parts += ["const void *restrict given_sums, const Block *given) {\n", str(epilogue), "}\n\n"]
        parts.append("static void store_block(void *const *t, const Block *block) {\n")
        parts.append(f"    store({parameters.unpacked}block->sums, block);\n}}\n\n")
    if body is not None:
        parts += [library(kernel.nests[0]) if product else "", room.library()]
        is_scheduled = any(has_long_chains(list(nest.statements())) for nest in kernel.nests)
        opening = "NOT_INLINE SCHEDULED" if is_scheduled else "NOT_INLINE"
        parts.append(f"{opening} int compute({parameters.declared}void *const *t, i64 part, i64 parts) {{\n")
        parts += [f"    {line}\n" for line in room.allocating() + ["INTERLEAVING;"] * body.is_interleaved]
        parts += [str(body), "}\n\nstatic int compute_part(void *const *t, i64 part, i64 parts) {\n"]
        parts.append(f"    return compute({parameters.unpacked}t, part, parts);\n}}\n\n")
    elif product:
        parts.append(f"Template *template; /* {template_for(product).name}, which the loader sets */\n\n")
    return KernelText.joined([*parts, parameters.entry_points(launch)], "")


class _Parameters:
    """Threads get them all through one array of addresses, `t`."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        read = set(kernel.inputs).difference(kernel.written)
        self._tensors = {
            name: f"{'const ' if t in read else ''}{TYPES[t.dtype][1]} *restrict"
            for t, name in kernel.names.items()
        }
        self._shared = {"queues": "Queue *"} if any(map(summed, kernel.nests)) else {}
        self._numbers = {name: "double" if n.is_float else "i64" for n, name in kernel.numbers.items()}
        pointers = self._tensors | self._shared
        self.declared = _declare(pointers | self._numbers)
        self.unpacked = "".join(f"t[{i}], " for i in range(len(pointers)))
        self.unpacked += "".join(
            f"*({kind} *)t[{i}], " for i, kind in enumerate(self._numbers.values(), len(pointers))
        )

    def entry_points(self, launch: Sequence[str]) -> str:
        tensors, numbers, lines = self._tensors, self._numbers, Lines()
        addresses = [*tensors, *self._shared, *(f"&{name}" for name in numbers)]
        declared = _declare(dict.fromkeys(tensors, "void *") | numbers)
        with lines.indented(f"int kernel({declared}int threads) {{", "}"):
            if self._shared:
                lines.add(f"Queue queues[{len(self._kernel.nests)}] = {{0}};")
            lines.add(f"void *const arguments[] = {{{', '.join(addresses)}}};", *launch)
        words = [f"(void *)words[{i}]" for i in range(len(tensors))]
        words += [f"(({kind} *)words)[{i}]" for i, kind in enumerate(numbers.values(), len(tensors))]
        lines.add(
            "", f"int step(const i64 *words, int threads) {{ return kernel({', '.join(words)}, threads); }}"
        )
        return str(lines)


def _calling_template(kernel: Kernel) -> list[str]:
    assert kernel.product is not None
    fields = [".store = store_block,", ".arguments = arguments,", *problem(kernel, kernel.product)]
    return [
        "Problem problem = {",
        *(f"    {field}" for field in fields),
        "};",
        "return template(&problem, threads);",
    ]


def _calling_compute(kernel: Kernel) -> list[str]:
    work = sum(map(work_of, kernel.nests)) * (kernel.product.rows if kernel.product else 1)
    threads = (
        min(1024, max(1, work // WORK_PER_THREAD))
        if is_static(work)
        else f"between(1, {kernel.spell(work)} / {WORK_PER_THREAD}, 1024)"
    )
    return [f"return run(compute_part, arguments, threads, {threads});"]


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
    if meeting_rows(nest):
        return ByOwners
    if any(loop.scans for loop in nest.loops):
        return ByColumns if runs_by_columns(nest) else ByScannedRows
    if crossing_loads(nest):
        return ByTransposedRows
    if can_fold(nest):
        return ByFoldedColumns
    return ByColumns if runs_by_columns(nest) else ByRows
