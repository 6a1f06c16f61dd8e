"""Compare an executor with eager on the operations that it claims."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sferic.api import jit
from sferic.diagnostics.inspection import last_backward_traces, last_traces
from sferic.diagnostics.verification.comparison import first_difference
from sferic.executors.api import Executor, OperatorExecutor
from sferic.executors.registry import resolve_executors
from sferic.ir.aten.operators import function_name
from sferic.ir.errors import UnsupportedError
from sferic.ir.layout import Layout
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves
from sferic.testing import samples
from sferic.testing.samples import Sample


def check_executor(
    executor: Executor | str,
    *calls: Sample,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
    device: Any = "cpu",
    tolerance: float | None = None,
) -> dict[str, int]:
    """Raise AssertionError unless the executor gives eager's results, writes and gradients.

    calls: tuples of a function and its arguments. Without any, common operators and the functions that the
        executor replaces are tried in several layouts, in each of `dtypes`, on `device`.
    tolerance: the relative error that is allowed beyond rounding, for kernels that approximate.

    Returns how often each of the executor's operations was checked. It is an error if there are none, or,
    without `calls`, if a function that the executor replaces was never claimed.
    """
    subject = resolve_executors([executor])[0]
    for call in calls:
        if not isinstance(call, tuple) or not call or not callable(call[0]):
            raise TypeError(f"a call is a tuple of a function and its arguments, got {call!r:.80}")
    checked: collections.Counter[str] = collections.Counter()
    untried = set(subject.replaced_functions() if isinstance(subject, OperatorExecutor) and not calls else ())
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        for call in calls or _usual_calls(subject, dtypes, device):
            for needs_gradients in (False, True):
                check = _SampleCheck(subject, call, needs_gradients, tolerance)
                if not (claimed := check.run()):
                    break
                checked.update(bound.sym.name for bound in claimed)
                untried -= check.replaced_functions() if untried else set()
    if untried or not checked:
        what = f"no call to {', '.join(sorted(map(function_name, untried)))}" if untried else "nothing"
        raise AssertionError(
            f"the {subject.name} executor claimed {what}, so that was not checked; "
            "pass calls that it takes, as in check_executor(executor, (fn, x, y))"
        )
    return dict(checked)


def _usual_calls(executor: Executor, dtypes: Sequence[torch.dtype], device: Any) -> Iterator[Sample]:
    replaced = executor.replaced_functions() if isinstance(executor, OperatorExecutor) else []
    for dtype in dtypes:
        for make in samples.makers(dtype, device, torch.Generator().manual_seed(0)):
            guesses = (call for fn in replaced for call in samples.guessed_calls(fn, make))
            yield from filter(_is_valid, (*samples.common_calls(make), *guesses))


def _is_valid(call: Sample) -> bool:
    try:
        call[0](*map_leaves(_copy, call[1:], torch.Tensor))
    except Exception:
        return False
    return True


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset."""
    memory = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return Layout.of(tensor).over(memory.clone()).detach()


class _SampleCheck:
    def __init__(
        self, executor: Executor, call: Sample, needs_gradients: bool, tolerance: float | None
    ) -> None:
        self._executor, self._needs_gradients, self._tolerance = executor, needs_gradients, tolerance
        self._fn, self._args = call[0], call[1:]
        self._jitted = jit(self._fn, executors=[executor], strict=True)

    def run(self) -> list[Any]:
        """The bound symbols that the executor ran."""
        reference = functools.cache(lambda: self._observe(self._fn))
        try:
            reference()
        except RuntimeError:
            if not self._needs_gradients:
                raise
            # Eager cannot differentiate this, so finite differences must judge the executor's gradient.
            return self._check_numerically()
        for _ in ("the call that compiles", "a cached call"):
            got = self._guarded(lambda: self._observe(self._jitted))
            if list(got) != list(reference()):
                if len(got) > len(reference()) and self._needs_gradients:
                    return self._check_numerically()
                raise self._failure(f"gives {list(got)}, where eager gives {list(reference())}")
            if not (claimed := self._claimed()):
                return []
            difference = first_difference(
                list(got.values()), lambda: list(self._observe(self._fn).values()), self._tolerance
            )
            if difference is not None:
                raise self._failure(f"is wrong in {list(got)[difference.position]}: {difference.description}")
        return claimed

    def replaced_functions(self) -> set[Any]:
        lines = last_traces(self._jitted)[0].bound_symbols
        taken = [op.sym.fn for line in lines for op in _tree(line) if self._executor.claim(op)]
        return {*taken, *(getattr(fn, "overloadpacket", None) for fn in taken)}

    def _arguments(self) -> tuple[Any, list[torch.Tensor]]:
        args = map_leaves(_copy, self._args, torch.Tensor)
        tracked = [t for t in leaves(args, torch.Tensor) if self._needs_gradients and t.is_floating_point()]
        for tensor in tracked:
            tensor.requires_grad_()
        return args, tracked

    def _observe(self, fn: Any) -> dict[str, Any]:
        """All that a caller could see, by name."""
        args, tracked = self._arguments()
        torch.manual_seed(0)
        with torch.enable_grad():
            results = leaves(fn(*args))
        seen = {f"result {i}": result for i, result in enumerate(results)}
        seen |= {f"tensor argument {i}, afterwards": t for i, t in enumerate(leaves(args, torch.Tensor))}
        if outputs := [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]:
            gradients = torch.autograd.grad(outputs, tracked, _seeds(outputs), materialize_grads=True)
            seen |= {f"the gradient of float argument {i}": g for i, g in enumerate(gradients)}
        return seen

    def _check_numerically(self) -> list[Any]:
        """Along one random direction, against a central difference of eager's results."""
        args, tracked = self._arguments()
        if any(bound.writes for bound in self._trace_without_gradients().bound_symbols):
            return []
        try:
            with torch.enable_grad():
                results = leaves(self._jitted(*args), torch.Tensor)
        except (UnsupportedError, RuntimeError):
            return []  # the executor has no gradient either
        positions = [i for i, result in enumerate(results) if result.requires_grad]
        if not positions:
            return []
        outputs = [results[i] for i in positions]
        seeds, directions = _seeds(outputs), _seeds(tracked, seed=2)
        gradients = self._guarded(
            lambda: torch.autograd.grad(outputs, tracked, seeds, materialize_grads=True)
        )
        step = max(torch.finfo(tensor.dtype).eps for tensor in tracked) ** (1 / 3)

        def moved(distance: float) -> list[torch.Tensor]:
            moved_args, floats = self._arguments()
            with torch.no_grad():
                for tensor, direction in zip(floats, directions):
                    tensor.requires_grad_(False).add_(direction, alpha=distance)
                return leaves(self._fn(*moved_args), torch.Tensor)

        ahead, behind = moved(step), moved(-step)
        terms = [
            (ahead[i].double() - behind[i].double()) * seed / (2 * step) for i, seed in zip(positions, seeds)
        ]
        expected = sum(term.sum() for term in terms)
        got = sum((gradient.double() * direction).sum() for gradient, direction in zip(gradients, directions))
        if abs(got - expected) > max(self._tolerance or 0, 4 * step) * sum(term.norm() for term in terms):
            raise self._failure(
                f"has a gradient of {got:.6g} along a direction in which the slope is {expected:.6g}"
            )
        return self._claimed()

    def _trace_without_gradients(self) -> Any:
        self._jitted(*map_leaves(_copy, self._args, torch.Tensor))
        return last_traces(self._jitted)[0]

    def _guarded(self, run: Any) -> Any:
        try:
            return run()
        except Exception as error:
            raise self._failure(f"fails with {type(error).__name__}: {error}") from error

    def _claimed(self) -> list[Any]:
        traces = [*last_traces(self._jitted), *last_backward_traces(self._jitted)]
        claimed = (b for trace in traces for b in trace.bound_symbols if b.sym.executor is self._executor)
        return list(dict.fromkeys(claimed))

    def _failure(self, complaint: str) -> AssertionError:
        try:
            names = ", ".join(dict.fromkeys(bound.sym.name for bound in self._claimed()))
        except ValueError:  # it failed before there was a trace
            names = ""
        described = map_leaves(
            lambda t: f"{Layout.of(t)} with strides {t.stride()}", self._args, torch.Tensor
        )
        call = f"{function_name(self._fn)}({', '.join(map(str, described))})"
        return AssertionError(
            f"the {self._executor.name} executor{names and f' ({names})'} {complaint}\nin {call}"
        )


def _tree(bound: BoundSymbol) -> Iterator[BoundSymbol]:
    yield bound
    for part in bound.subsymbols:
        yield from _tree(part)


def _seeds(tensors: Sequence[torch.Tensor], seed: int = 1) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(t.shape, generator=generator, device="cpu").to(t.device, t.dtype) for t in tensors]
