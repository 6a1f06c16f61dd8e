"""Show the sanitizer where the tensors in a run's buffer begin and end. To it, they are one allocation."""

from __future__ import annotations

from sferic.executors.c import sanitizer
from sferic.executors.c.compiler import find_compiler
from sferic.executors.c.steps import NativeStep
from sferic.executors.kernels.cache import cache_folder
from sferic.ir import TensorProxy
from sferic.ir.sizes import is_zero

_GAP = 64  # bytes

_SOURCE = """
void __asan_poison_memory_region(const volatile void *, __SIZE_TYPE__);
void __asan_unpoison_memory_region(const volatile void *, __SIZE_TYPE__);

int step(const i64 *words, int threads) {
    __asan_poison_memory_region((void *)words[0], words[1]);
    __asan_unpoison_memory_region((void *)words[0], words[2]);
    return 0;
}
"""


def gap() -> int:
    """The bytes that follow each tensor in a buffer and belong to none."""
    return _GAP if sanitizer.is_on() else 0


def fence(tensor: TensorProxy, place_size: int, is_alive: bool) -> list[NativeStep]:
    """The steps that put a tensor's place out of bounds, except for the tensor itself while it lives."""
    if not sanitizer.is_on():
        return []
    used = tensor.layout.span * tensor.dtype.itemsize if is_alive and not is_zero(tensor.numel()) else 0
    return [NativeStep(find_compiler().load(_SOURCE, cache_folder("c")).step, [tensor, place_size, used])]
