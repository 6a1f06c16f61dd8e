"""The options of `sferic.jit`, checked."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from sferic.executors.api import Executor, FusionExecutor, OperatorExecutor
from sferic.executors.registry import resolve_executors
from sferic.ir.autograd.quantization import ActivationQuantization
from sferic.ir.private import distributed_private
from sferic.ir.recording.recorder import Recorder
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.transforms.recorder import GraphRecorder

Transform = Callable[[Trace], Trace]

MOST_TRACES = 64  # of a function, or from one site
_MOST_MISSES = 8  # on one guard


@dataclasses.dataclass(frozen=True)
class Options:
    executors: tuple[Executor, ...]
    strict: bool
    transforms: tuple[Transform, ...]
    functionalize: bool
    activation_memory_budget: float
    quantization: ActivationQuantization | None
    verify: bool = False
    agree_on_recomputation: Any = False  # True, False or a process group
    dynamic: bool | None = None
    cuda_graphs: bool = False
    frozen: bool = False
    recompile_limit: int | None = None

    def misses_allowed(self) -> int:
        """`strict` would raise at the limit, and `dynamic=False` asks for a trace for each shape."""
        return self.recompile_limit or (MOST_TRACES if self.strict or self.dynamic is False else _MOST_MISSES)

    def allows_symbolic(self) -> bool:
        """`link` and `export` are called once the guards are final, too late to fix a size for them."""
        return all(
            executor.takes_symbolic_sizes
            or (type(executor).link is Executor.link and type(executor).export is Executor.export)
            for executor in self.executors
        )

    def recorder(self) -> Callable[..., Recorder]:
        if not self.transforms:
            return Recorder
        return functools.partial(GraphRecorder, transforms=self.transforms, shows_sizes=self.dynamic is True)

    def replaced_functions(self) -> dict[Any, list[OperatorExecutor]]:
        replacing = {e: e.replaced_functions() for e in self.executors if isinstance(e, OperatorExecutor)}
        return {fn: [e for e in replacing if fn in replacing[e]] for own in replacing.values() for fn in own}

    def is_replaced(self, call: BoundSymbol) -> bool:
        return any(isinstance(e, OperatorExecutor) and e.claim(call) is not None for e in self.executors)

    def is_fused(self, bound: BoundSymbol) -> bool:
        return any(isinstance(e, FusionExecutor) and e.can_fuse(bound) for e in self.executors)


def checked_options(
    executors: Any,
    strict: Any,
    dynamic: Any,
    transforms: Any,
    functionalize: Any,
    budget: Any,
    quantization: Any,
    verify: Any,
    agree: Any,
    cuda_graphs: Any,
    frozen: Any,
    limit: Any,
) -> Options:
    flags = {"strict": strict, "functionalize": functionalize, "verify": verify, "cuda_graphs": cuda_graphs}
    for name, value in (flags | {"frozen": frozen}).items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if cuda_graphs and verify:
        raise ValueError("cuda_graphs and verify exclude each other: a replay would verify nothing")
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be True, False or None, got {dynamic!r}")
    if callable(transforms) or not all(map(callable, transforms := tuple(transforms))):
        raise TypeError(f"transforms must be a list of functions from a trace to a trace, got {transforms!r}")
    is_number = isinstance(budget, (int, float)) and not isinstance(budget, bool)
    if not is_number or not 0 <= budget <= 1:
        error = ValueError if is_number else TypeError
        raise error(f"activation_memory_budget must be a number from 0 to 1, got {budget!r}")
    if isinstance(quantization, bool):
        quantization = ActivationQuantization() if quantization else None
    elif not isinstance(quantization, ActivationQuantization):
        raise TypeError(
            f"quantize_activations must be True, False or an ActivationQuantization, got {quantization!r}"
        )
    if not isinstance(agree, (bool, *distributed_private.PROCESS_GROUPS)):
        raise TypeError(f"agree_on_recomputation must be True, False or a process group, got {agree!r}")
    if limit is not None and (type(limit) is not int or limit < 1):
        error = ValueError if type(limit) is int else TypeError
        raise error(f"recompile_limit must be a positive integer or None, got {limit!r}")
    return Options(
        resolve_executors(executors),
        strict,
        transforms,
        functionalize,
        float(budget),
        quantization,
        verify,
        agree,
        dynamic,
        cuda_graphs,
        frozen,
        limit,
    )
