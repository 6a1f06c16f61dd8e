"""Which lines of a claimed trace may change places."""

from __future__ import annotations

from typing import Any

from sferic.executors.triton.launcher import TritonLauncher
from sferic.ir import BoundSymbol, TensorProxy

FARTHEST = 48  # lines that a kernel is moved past


def is_kernel(line: BoundSymbol, executor: Any) -> bool:
    return line.sym.executor is executor and isinstance(line.sym.fn, TritonLauncher)


def are_in_one_mode(first: BoundSymbol, second: BoundSymbol) -> bool:
    """Of all that a mode holds, a kernel's launcher only minds inference."""
    return bool(first.mode and first.mode.inference) == bool(second.mode and second.mode.inference)


def may_swap(kernel: BoundSymbol, other: BoundSymbol, executor: Any) -> bool:
    if not is_kernel(other, executor):
        has_only_tensors = all(type(p) is TensorProxy for p in (*other.operands, *other.results))
        if not (other.is_pure and other.results and has_only_tensors):
            return False
    return not any(_holds_back(*pair, executor) for pair in ((kernel, other), (other, kernel)))


def _holds_back(line: Any, other: Any, executor: Any) -> bool:
    """The inputs that a kernel writes overlap no other, so storages tell all."""
    written = {tensor.storage for tensor in line.writes}
    if not set(line.results).isdisjoint(other.operands):
        return True
    if not other.is_view and any(tensor.storage in written for tensor in other.operands):
        return True
    # A bad index raises in the interpreter. After one on a GPU, nobody can see what has been written.
    may_raise = bool(other.effects) and executor.gpu_of(other.sym.fn.kernel) is None
    return may_raise and any(storage.is_input for storage in written)
