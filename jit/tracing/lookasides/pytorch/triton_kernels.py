"""Record the launch of a user's own Triton kernel as one operation, which writes to some of its tensors."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import Lookasides
from sferic.ir.errors import Abort
from sferic.ir.printer import Constant, Printer
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import BoundSymbol, Effect, Symbol
from sferic.ir.tree import leaves
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

Settings = tuple[tuple[str, Any], ...]  # of one of an autotuner's configurations


def add_lookasides(table: Lookasides) -> None:
    """None unless the user has imported Triton. `kernel[grid](...)` comes down to the kernel's `run`."""
    if (runtime := sys.modules.get("triton.runtime")) is not None:
        table(*(cls.run for cls in runtime.KernelInterface.__subclasses__()))(_launch)


class _NotCompiledYet:
    """What a launch returns while tracing."""

    def __getattr__(self, name: str) -> Any:
        raise Abort(Reason.COMPILED_TRITON_KERNEL, name)


def _launch(m: Tracer, kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    layers = list(_layers(kernel))
    name = layers[-1].fn.__name__
    if warmup:
        raise Abort(Reason.TRITON_WARMUP, name)
    _pin(m, kernel)
    args, kwargs = (
        _checked_argument(m, args, name),
        {k: _checked_argument(m, v, name) for k, v in kwargs.items()},
    )
    named = {**dict(zip(kernel.arg_names, args)), **kwargs}
    if callable(grid):
        defaults = inspect.signature(layers[-1].fn).parameters.values()
        known = {p.name: p.default for p in defaults if p.default is not p.empty} | named
        grids = {
            settings: m.invoke(tuple, m.invoke(grid, meta)) for settings, meta in _choices(m, layers, known)
        }
        grid = grids.get((), grids)
    else:
        grid = m.invoke(tuple, grid)
    if any(map(kinds.is_tensor, leaves(grid))):
        raise Abort(Reason.TRITON_GRID, name)
    has_hooks = any(map(_has_hooks, layers))
    read_only = frozenset() if has_hooks else _read_only_parameters(layers[-1].fn)
    written = m.recorder.tensors.proxies([value for key, value in named.items() if key not in read_only])
    symbol = Symbol(name, functools.partial(_run, kernel), syntax=functools.partial(_syntax, kernel))
    args, kwargs = m.recorder.tensors.proxies(((grid, *args), kwargs))
    bound = BoundSymbol(symbol, args, kwargs, None)
    m.recorder.emit(bound.replace(writes=tuple(leaves(written, TensorProxy)), effects=Effect.OPAQUE))
    return _NotCompiledYet() if isinstance(layers[-1], sys.modules["triton"].JITFunction) else None


def _layers(kernel: Any) -> Iterator[Any]:
    """Autotuners and heuristics from the outside in, and then the kernel that they wrap."""
    while not inspect.isfunction(kernel):
        yield kernel
        kernel = kernel.fn


def _has_hooks(layer: Any) -> bool:
    """Whether more than the kernel itself gets the tensors."""
    names = ("user_defined_pre_hook", "user_defined_post_hook", "reset_to_zero", "pre_run_hooks")
    return any(getattr(layer, name, None) for name in names) or any(
        config.pre_hook for config in getattr(layer, "configs", ())
    )


def _pin(m: Tracer, value: Any) -> None:
    if (outside := m.provenance.find(value)) is not None:
        m.provenance.check("{} is {}", outside.source, Constant(value, type(value).__name__))


def _checked_argument(m: Tracer, value: Any, kernel_name: str) -> Any:
    triton = sys.modules["triton"]
    if isinstance(value, tuple):
        return tuple(_checked_argument(m, item, kernel_name) for item in m.invoke(tuple, value))
    if isinstance(value, (triton.language.dtype, triton.language.constexpr, triton.KernelInterface)):
        _pin(m, value)
    elif m.recorder.tensors.has_wrappers_in(value) or not (
        kinds.is_tensor(value) or kinds.is_value(value) or is_traced(value)
    ):
        raise Abort(Reason.TRITON_ARGUMENT, kernel_name, type(value).__name__)
    return value


def _choices(m: Tracer, layers: list[Any], meta: dict[str, Any]) -> Iterator[tuple[Settings, dict[str, Any]]]:
    """What a grid function would be given, for each configuration that an autotuner may choose."""
    layer, *inner = layers
    if not inner:
        yield (), meta
    elif isinstance(layer, sys.modules["triton.runtime"].Autotuner):
        for config in layer.configs:
            for settings, full in _choices(m, inner, meta | config.kwargs):
                yield (*config.kwargs.items(), *settings), full
    else:
        for name, heuristic in layer.values.items():
            meta = meta | {name: m.invoke(m.provenance.pin(heuristic).value, dict(meta))}
        yield from _choices(m, inner, meta)


def grid_for(grids: dict[Settings, Any]) -> Callable[[dict[str, Any]], Any]:
    def grid(meta: dict[str, Any]) -> Any:
        return grids[max((s for s in grids if all(meta[name] == value for name, value in s)), key=len)]

    return grid


def _run(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    kernel[grid_for(grid) if isinstance(grid, dict) else grid](*args, **kwargs)


def _syntax(kernel: Any, printer: Printer, bound: BoundSymbol) -> str:
    grid, *args = bound.args
    spelled = printer.value(grid)
    if isinstance(grid, dict):
        spelled = f"{printer.constant(grid_for, 'grid_for')}({spelled})"
    return f"{printer.constant(kernel, bound.sym.name)}[{spelled}]({printer.arguments(args, bound.kwargs)})"


# ----- Which tensors a kernel writes to

# These give a pointer into the same tensor as their operands, if they give a pointer at all.
_POINTER_ARITHMETIC = {
    "make_block_ptr",
    "advance",
    "multiple_of",
    "max_contiguous",
    "where",
    "to",
    "cast",
    "reshape",
    "expand_dims",
    "broadcast_to",
    "make_tensor_descriptor",
}


@functools.cache
def _read_only_parameters(fn: Any) -> frozenset[str]:
    """Those that reach no call but loads. To take a read for a write would only cost time."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(fn)))
    except (OSError, SyntaxError):
        return frozenset()
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    others = [call for call in calls if _called(call) not in (*_POINTER_ARITHMETIC, "load")]
    escaping = {name for call in others for name in _pointers_in(call)}
    flows = [
        (_pointers_in(node), {n.id for n in ast.walk(target) if isinstance(n, ast.Name)})
        for statement in ast.walk(tree)
        for node, target in _assignments(statement)
    ]
    # What flows into an escaping name escapes too.
    while more := {name for sources, targets in flows if targets & escaping for name in sources} - escaping:
        escaping |= more
    return frozenset(inspect.signature(fn).parameters) - escaping


def _called(call: ast.Call) -> str | None:
    """The name of a method, or of a function in a module. A bare name may be any kernel of the user's."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else None


def _assignments(node: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.Assign):
        return [(node.value, target) for target in node.targets]
    if isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value is not None:
        return [(node.value, node.target)]
    return [(node.iter, node.target)] if isinstance(node, (ast.For, ast.comprehension)) else []


def _pointers_in(node: ast.AST) -> set[str]:
    """The names whose addresses the expression's value may hold."""
    is_load = isinstance(node, ast.Call) and _called(node) == "load"
    if is_load or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        return set()
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _pointers_in(child)}
