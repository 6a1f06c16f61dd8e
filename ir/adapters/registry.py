"""The list of adapters, and the questions that go to all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sferic.ir.adapters.dtensor import DTensorAdapter
from sferic.ir.adapters.interface import Adapter, Handlers, RecorderView, Runner
from sferic.ir.adapters.jagged import JaggedAdapter
from sferic.ir.private.torch_private import OpOverload

ADAPTERS: tuple[Adapter, ...] = (DTensorAdapter(), JaggedAdapter())
META_KERNELS: dict[Any, Any] = {
    op: kernel for adapter in ADAPTERS for op, kernel in adapter.meta_kernels.items()
}

_ORDINARY = Adapter()
_R = TypeVar("_R", bound=Runner)


def adapter_of(cls: type) -> Adapter:
    """Any class has one. That of a plain tensor or of a user's subclass asks for nothing special."""
    for adapter in ADAPTERS:
        if adapter.owns(cls):
            return adapter
    return _ORDINARY


def adapter_of_size(values: Sequence[Any]) -> Adapter | None:
    """The adapter that has a size of its own among the values, if there is one."""
    return next((adapter for adapter in ADAPTERS if any(map(adapter.is_own_size, values))), None)


def payload_of(gradient: Any) -> Any:
    """What a backward trace takes of a gradient."""
    name = adapter_of(type(gradient)).payload
    return gradient if name is None else getattr(gradient, name)


class Runners:
    """One for each adapter, for one recording. `runners[SomeRunner]` gives a lookaside its own."""

    def __init__(self, recorder: RecorderView) -> None:
        self._by_adapter = {adapter: adapter.runner(recorder) for adapter in ADAPTERS}
        self._all = tuple(self._by_adapter.values())

    def __getitem__(self, kind: type[_R]) -> _R:
        return next(runner for runner in self._all if isinstance(runner, kind))

    def of_class(self, cls: type) -> Runner:
        return self._by_adapter[adapter_of(cls)]

    def taking(self, handlers: Handlers) -> Runner | None:
        return next((runner for runner in self._all if runner.takes(handlers)), None)

    def hide_real_inputs(self) -> bool:
        return any(runner.hides_real_inputs for runner in self._all)

    def bypass_function(self, fn: Any) -> Callable[..., Any] | None:
        return next(filter(None, [runner.bypass_function(fn) for runner in self._all]), None)

    def bypass_operator(self, op: OpOverload, args: Any) -> Callable[..., Any] | None:
        return next(filter(None, [runner.bypass_operator(op, args) for runner in self._all]), None)

    def substituted(self, tree: Any) -> Any:
        for runner in self._all:
            tree = runner.substituted(tree)
        return tree

    def check_at_end(self) -> None:
        for runner in self._all:
            runner.check_at_end()

    def clean_up(self) -> None:
        for runner in self._all:
            runner.clean_up()
