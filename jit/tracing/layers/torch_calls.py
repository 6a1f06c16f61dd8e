"""Note the calls of torch's in a layer that is being watched, and choose those whose lines can be copied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten.operators import function_name
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy, with_inner
from sferic.ir.recording import function_kinds
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import BoundSymbol, Effect, TraceBase
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing import kinds
from sferic.tracing.layers.patterns import Computed, Found, Pattern, Unrepeatable, is_disguised
from sferic.tracing.layers.script import Facts, Situation, Step, TorchCall, tensor_facts

if TYPE_CHECKING:
    from sferic.tracing.layers.watching import Watch
    from sferic.tracing.tracer import Tracer

# Their answers do not follow from a tensor's facts.
_PERSONAL = {"__hash__", "requires_grad_", *function_kinds.PROPERTY_GUARDS, *function_kinds.VALUE_READS}
_PROXIES = (TensorProxy, SubclassTensorProxy)


class TorchCalls:
    def __init__(self, m: Tracer, watch: Watch) -> None:
        self._m, self._watch = m, watch
        self.is_inside = False  # of a call, whose subclasses may make more
        self.kept: dict[Computed, Any] = {}  # the stand-ins that no inner call can have reached
        self._known: set[Proxy] = set()  # those that get a counterpart
        self._operators: list[BoundSymbol] = []
        self.begin_stretch()

    def begin_stretch(self) -> None:
        self._start, self._lines = len(self._m.recorder.bound_symbols), list[BoundSymbol]()

    def end_stretch(self) -> None:
        if self._m.recorder.bound_symbols[self._start :] != self._lines:
            raise Unrepeatable("it records something other than calls")
        if any(vars(tensor) or is_disguised(tensor) for tensor in self.kept.values()):
            raise Unrepeatable("it gives a tensor an attribute or a class")

    def hand_over(self) -> None:
        """An inner call may do anything to its arguments, and through them to their other views."""
        given = {pattern.proxy.storage for pattern in self.kept if pattern.is_needed}
        self.kept = {pattern: t for pattern, t in self.kept.items() if pattern.proxy.storage not in given}

    def facts(self, tensor: Pattern, found: tuple[Any, bool]) -> Facts:
        if type(found[0]) not in _PROXIES:
            raise Unrepeatable("it uses a tensor that only torch can see into")
        self._known.update(with_inner([found[0]]))
        return Facts(*found, found[0].hint if tensor.is_late else None)

    def only_inside(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(*args) if self.is_inside else self._watch.spoil(fn, *args)

    def emit(self, emit: Callable[[BoundSymbol], None], bound: BoundSymbol) -> None:
        self._operators.append(bound)
        emit(bound)

    def call(self, handle: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
        watch = self._watch
        if function_name(fn) in _PERSONAL or getattr(fn, "__name__", None) == "__set__":
            watch.flaw = f"it calls {function_name(fn)}"
        if self.is_inside or watch.flaw is not None:
            return handle(fn, args, kwargs)
        self.is_inside, self._operators = True, []
        try:
            with self._m.recorder.collecting() as lines:
                result = handle(fn, args, kwargs)
        except BaseException:
            watch.flaw = "something raises"
            raise
        finally:
            self.is_inside = False
        self._lines += lines
        with watch.describing():
            self._note(fn, (args, kwargs), result, lines)
        return result

    def _note(self, fn: Any, arguments: Any, result: Any, lines: list[BoundSymbol]) -> None:
        m, described = self._m, self._watch.described
        operands, tensors = leaves(arguments, torch.Tensor), leaves(result, torch.Tensor)
        if any(described.get(tensor) is None for tensor in operands):
            raise Unrepeatable("it uses a tensor of unknown origin")
        if any(line.effects & (Effect.EXITS | Effect.NUMBERS) for line in lines):
            raise Unrepeatable("it reads a tensor's values")
        if Situation.of(m) != self._watch.situation and (lines or tensors):
            raise Unrepeatable("it changes a setting")
        arguments = map_leaves(self._argument, arguments)
        results = [*map(self._result, tensors)]
        name = function_name(fn)
        if not lines and not any(results):
            if name in function_kinds.QUERIES or (kinds.is_tensor(result) and not name.endswith("_")):
                return  # it answers from the facts, or returns its argument as it is
            raise Unrepeatable(f"it calls {name}")
        if any(leaf is not None and not kinds.is_tensor(leaf) for leaf in leaves(result)):
            raise Unrepeatable(f"{name} gives more than tensors")
        facts = [Facts(*tensor_facts(m, tensor)) for tensor in (*operands, *tensors)]
        mode = self._watch.situation.mode
        is_tracked = mode.grad and any(each.requires_grad for each in facts)
        with torch_private.no_torch_function():
            has_views = any(torch_private.view_base(tensor) is not None for tensor in tensors)
        storages = [each.proxy.storage for each in facts if type(each.proxy) is TensorProxy]
        has_views |= any(storages.count(result.proxy.storage) > 1 for result in results if result)
        is_in_place = not results or not all(results)
        is_copied = not (is_tracked or is_in_place or mode.autocast or mode.checkpoint) and self._can_copy(
            lines
        )
        afterwards = [*zip(map(described.get, (*operands, *tensors)), facts)]
        self._known.update(with_inner(each.proxy for each in facts))
        self._watch.steps.append(
            TorchCall(
                m.location(), fn, arguments, results, afterwards, lines, self._operators, has_views, is_copied
            )
        )

    def _argument(self, leaf: Any) -> Any:
        if kinds.is_tensor(leaf):
            return self._watch.described.get(leaf)
        if not (is_traced(leaf) or kinds.is_value(leaf) or kinds.is_pinned(leaf)):
            raise Unrepeatable(f"it passes a {type(leaf).__name__} to torch")
        return leaf

    def _result(self, tensor: Any) -> Computed | None:
        if self._watch.described.get(tensor) is not None:
            return None
        if type(tensor) is not StandIn or type(tensor.sferic_proxy) is not TensorProxy:
            raise Unrepeatable("it computes an instance of a subclass")
        pattern = self._watch.described.add(tensor, Computed(tensor.sferic_proxy))
        self.kept[pattern] = tensor
        return pattern

    def _can_copy(self, lines: list[BoundSymbol]) -> bool:
        """Whether they only compute tensors, from tensors with counterparts and from constants."""
        if any(line.writes or line.differentiable or line.effects & Effect.OPAQUE for line in lines):
            return False
        every = list(_with_parts([*lines, *self._operators]))
        known = self._known | {result for line in every for result in line.results}
        held = [p.attributes for p in known - self._known if type(p) is SubclassTensorProxy]
        for leaf in leaves([held, *((line.args, line.kwargs, line.output) for line in every)]):
            if isinstance(leaf, Proxy):
                if leaf not in known or type(leaf) not in _PROXIES:
                    return False
            elif isinstance(leaf, TraceBase) or type(self._watch.described.get(leaf)) is Found:
                return False
        return True

    def finish(self, steps: Sequence[Step]) -> None:
        """Only torch can make a stand-in that autograd takes for a view."""
        for step in reversed(steps):
            if type(step) is TorchCall:
                for result in filter(None, step.results):
                    result.hint = result.proxy.hint
                if step.has_views and any(result.is_needed for result in step.results if result):
                    step.is_copied = False
                for operand in () if step.is_copied else leaves(step.arguments, Computed):
                    operand.is_needed = True


def _with_parts(lines: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    for line in lines:
        yield line
        yield from _with_parts(line.subsymbols)
