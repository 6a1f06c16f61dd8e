"""Choose the results that a nest writes past the cache.

An ordinary store first reads its line from memory. That pays only if the line is still in the cache when the
next kernel wants it, and it is not if this kernel alone passes over more memory than the cache holds.
"""

from __future__ import annotations

import functools
from pathlib import Path

from sferic.executors.kernels.form import Expr, Kernel, Store
from sferic.executors.kernels.index import Var
from sferic.ir.sizes import hint, is_one

CACHE_LINE = 64
_SHARE_OF_CACHE = 7 / 8  # measured on a kernel with its reader, and a last-level cache of 32 MB
_USUAL_CACHE_BYTES = 32 * 2**20  # where the system does not say
_PROCESSORS = Path("/sys/devices/system/cpu")


@functools.cache
def last_level_cache_bytes(processors: Path = _PROCESSORS) -> int:
    """Of all the caches of that level together, since each thread works on its own part of a tensor."""
    caches = {}
    for size in processors.glob("cpu*/cache/index*/size"):
        level, users = (size.with_name(name).read_text() for name in ("level", "shared_cpu_list"))
        caches[int(level), users] = int(size.read_text().strip().removesuffix("K")) * 1024
    last = max((level for level, _ in caches), default=None)
    return sum(nbytes for (level, _), nbytes in caches.items() if level == last) or _USUAL_CACHE_BYTES


def is_streamed(statement: Expr | Store, fast: Var, kernel: Kernel) -> bool:
    if not isinstance(statement, Store) or statement.accumulates or statement.tensor not in kernel.outputs:
        return False
    index, itemsize = statement.index, statement.tensor.dtype.itemsize
    if not index.is_plain or not is_one(index.stride(fast)):
        return False
    # Only whole lines can be streamed, so each row must start at one.
    starts = [index.offset, *(stride for var, stride in index.terms if var is not fast)]
    return (
        itemsize > 1
        and all(hint(start) * itemsize % CACHE_LINE == 0 for start in starts)
        and _bytes_passed_over(kernel) >= _SHARE_OF_CACHE * last_level_cache_bytes()
    )


def _bytes_passed_over(kernel: Kernel) -> int:
    """An input that is larger than every result may be a table, of which little is read."""
    largest = max(hint(tensor.numel()) for tensor in kernel.outputs)
    tensors = (*kernel.inputs, *kernel.outputs)
    return sum(min(largest, hint(tensor.layout.span)) * tensor.dtype.itemsize for tensor in tensors)
