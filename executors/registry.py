"""Executors by name, and the default list."""

from __future__ import annotations

from collections.abc import Iterable

from sferic.executors.api import Executor
from sferic.executors.c import CExecutor
from sferic.executors.torch_executor import torch_executor
from sferic.executors.triton import TritonExecutor

_c = CExecutor()
_registered: dict[str, Executor] = {e.name: e for e in (TritonExecutor(on_cpu=True), _c, torch_executor)}
_DEFAULTS = (TritonExecutor(on_cpu=False), _c, torch_executor)
_BUILT_IN = frozenset(_registered)


def default_executors() -> list[Executor]:
    """Triton for CUDA tensors if it is installed, C for CPU tensors, and torch for the rest."""
    return list(_DEFAULTS)


def register_executor(executor: Executor) -> Executor:
    """Make an executor known by its name, for `sferic.jit(fn, executors=[name])`."""
    if not isinstance(executor, Executor):
        raise TypeError(f"expected an OperatorExecutor or a FusionExecutor, got {executor!r}")
    if executor.name in _BUILT_IN and executor is not _registered[executor.name]:
        raise ValueError(f"{executor.name!r} is the name of a built-in executor")
    _registered[executor.name] = executor
    return executor


def resolve_executors(wanted: Iterable[Executor | str] | None) -> tuple[Executor, ...]:
    """The executors in order of priority, with torch last."""
    if wanted is None:
        return _DEFAULTS
    if isinstance(wanted, (str, Executor)):
        raise TypeError(f"executors must be a list, such as [{wanted!r}]")
    executors = dict.fromkeys(map(_resolve, wanted))
    for executor in executors:
        executor.check_available()
    return (*(executor for executor in executors if executor is not torch_executor), torch_executor)


def _resolve(executor: Executor | str) -> Executor:
    if isinstance(executor, Executor):
        return executor
    if not isinstance(executor, str):
        raise TypeError(f"an executor must be a name or an executor object, got {executor!r}")
    if executor not in _registered:
        raise ValueError(
            f"unknown executor {executor!r}; the known ones are {', '.join(sorted(_registered))}"
        )
    return _registered[executor]
