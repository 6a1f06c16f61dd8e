"""Find room for a kernel's local arrays. A thread's stack may be small, so the large ones go on the heap."""

from __future__ import annotations

import math
from collections.abc import Callable

from sferic.ir.sizes import Size, is_static, simplified

NO_MEMORY = "Sferic's kernel found no memory for its buffers"  # what a negative result stands for

_MOST_STACK_BYTES = 2**16
_ALIGNMENT = 64
_ITEMSIZES = {"double": 8, "i64": 8, "float": 4, "i32": 4, "i16": 2, "u16": 2, "i8": 1, "u8": 1}
_FUNCTIONS = (
    "void *aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__) __attribute__((malloc));\nvoid free(void *);\n"
)


class LocalArrays:
    """Each thread allocates the heap's share once, when it starts on its part of the kernel."""

    def __init__(self, spell: Callable[[Size], str]) -> None:
        self._spell = spell
        self._stack_bytes = 0
        self._on_heap: dict[str, str] = {}  # the bytes of each block, by its name

    def declare(self, kind: str, name: str, *lengths: Size) -> str:
        nbytes = simplified(math.prod(lengths) * _ITEMSIZES[kind])
        first, *rest = (f"[{self._spell(length)}]" for length in lengths)
        if is_static(nbytes) and self._stack_bytes + nbytes <= _MOST_STACK_BYTES:
            self._stack_bytes += nbytes
            return f"{kind} {name}{first}{''.join(rest)} __attribute__((aligned({_ALIGNMENT})));"
        block = f"heap{len(self._on_heap)}"
        self._on_heap[block] = self._spell(nbytes)
        return f"{kind} (*restrict {name}){''.join(rest)} = {block};"

    def library(self) -> str:
        return _FUNCTIONS if self._on_heap else ""

    def allocating(self) -> list[str]:
        lines = [
            f"void *{block} = aligned_alloc({_ALIGNMENT}, ({nbytes} / {_ALIGNMENT} + 1) * {_ALIGNMENT});"
            for block, nbytes in self._on_heap.items()
        ]
        is_missing = " || ".join(f"!{block}" for block in self._on_heap)
        return lines and [*lines, f"if ({is_missing}) {{ {' '.join(self.freeing())} return -1; }}"]

    def freeing(self) -> list[str]:
        return [f"free({block});" for block in self._on_heap]
