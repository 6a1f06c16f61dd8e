"""Torch function modes of the user's, entered by the program or by its caller.

They are kept on a list instead of torch's stack, and their handlers are interpreted. What those do is in the
trace, which therefore runs with no mode on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from sferic.interpreter import attributes, operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import DECLINED, Lookasides
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.private import modes_private, torch_private
from sferic.ir.reasons import Reason
from sferic.ir.recording import handlers

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def is_default_device(mode: Any) -> bool:
    return type(mode).__name__ == torch_private.DEFAULT_DEVICE_MODE


def callers_modes() -> tuple[Any, ...]:
    """A default device is a mode too. It stays where it is, at the bottom."""
    return tuple(mode for mode in modes_private.function_modes() if not is_default_device(mode))


@contextlib.contextmanager
def without_callers_modes() -> Iterator[None]:
    modes = [modes_private.pop_function_mode() for _ in callers_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            modes_private.push_function_mode(mode)


class _Relay(TorchFunctionMode):
    """Is on for one call of the program's, so that torch decides whether a mode sees it, and as what."""

    def __init__(self, modes: FunctionModes) -> None:
        self._modes = modes

    def __torch_function__(self, func: Any, /, *rest: Any, **more: Any) -> Any:  # type: ignore[override]
        return self._modes.handle(func, *rest, **more)


class FunctionModes:
    def __init__(self, m: Tracer) -> None:
        self.stack: list[Any] = []
        self.of_caller: tuple[Any, ...] = ()
        self._m = m

    def take_over(self) -> None:
        """Move the caller's modes to the list."""
        if not torch_private.is_torch_function_mode_enabled():
            self._m.rely_on(torch_private.is_torch_function_mode_enabled, False)
            raise Abort(Reason.FUNCTION_MODE_OFF)
        self.of_caller = self._m.provenance.poll(callers_modes, (), {})
        self.stack += self.of_caller
        (block := without_callers_modes()).__enter__()
        self._m.journal.on_undo(block.__exit__, None, None, None)

    def relaying(self, is_wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
        return _Relay(self) if self.stack and is_wanted else contextlib.nullcontext()

    def handle(self, fn: Any, /, *rest: Any, **more: Any) -> Any:
        m, mode = self._m, self.stack.pop()
        try:
            return m.invoke(
                attributes.get(m, mode, "__torch_function__"), m.provenance.pin(fn).value, *rest, **more
            )
        finally:
            self.stack.append(mode)

    def finish(self) -> None:
        if list(map(id, self.stack)) != list(map(id, self.of_caller)):
            raise Abort(Reason.FUNCTION_MODE_UNPAIRED)
        self.stack.clear()  # eager's backward pass runs inside a handler, with the mode off


# Modes see these, and their lookasides do not pass them on to torch.
_SEEN_BY_MODES = (
    torch.autograd.backward,
    torch.autograd.grad,
    torch.Tensor.backward,
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
    torch.Tensor.__deepcopy__,
    torch.Tensor.addcdiv_,
    torch_private.set_grad_enabled,
)


def add_lookasides(table: Lookasides) -> None:
    """These go in front of the rows that the table already has."""

    @table(*_SEEN_BY_MODES, with_original=True)
    def show_to_modes(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        if m.function_modes.stack:
            return m.function_modes.handle(fn, (), args, kwargs)
        return _show_to_subclasses(fn, m, args, kwargs)


def _show_to_subclasses(fn: Any, m: Tracer, args: Any, kwargs: Any) -> Any:
    """For those with data of their own. The default handler gives gradients their class."""
    if not torch_private.is_subclass_function_enabled() or m.recorder.tensors.has_wrappers_in((args, kwargs)):
        return DECLINED
    with torch_private.no_torch_function():
        found = handlers.find(m.recorder, "__torch_function__", args, kwargs)
    if not found:
        return DECLINED
    return handlers.invoke_in_turn(m.recorder, found, contextlib.nullcontext(), fn, args, kwargs)


lookaside(modes_private.push_function_mode)(lambda m, mode: m.function_modes.stack.append(mode))
lookaside(torch_private.torch_function_mode_count)(lambda m: len(_whole_stack(m)))
lookaside(torch_private.torch_function_mode_at)(lambda m, position: _whole_stack(m)[position])
lookaside(torch_private.is_torch_function_mode_enabled)(lambda m: bool(m.function_modes.stack))


def _whole_stack(m: Tracer) -> list[Any]:
    if any(map(is_default_device, modes_private.function_modes())):
        raise Abort(Reason.MODE_STACK_READ)
    return m.function_modes.stack


@lookaside(torch_private.is_subclass_function_enabled, with_original=True)
def _is_enabled(fn: Any, m: Tracer) -> bool:
    if m.function_modes.of_caller:
        return fn()  # the prologue runs with handlers off, so it cannot ask
    return m.provenance.poll(fn, (), {})


@lookaside(modes_private.pop_function_mode)
def _pop(m: Tracer) -> Any:
    if not m.function_modes.stack:
        raise Abort(Reason.FUNCTION_MODE_UNSEEN)
    return m.function_modes.stack.pop()


@lookaside(*torch_private.HAS_TORCH_FUNCTION, with_original=True)
def _has_torch_function(fn: Any, m: Tracer, *args: Any) -> bool:
    """The recorder's own mode must not show."""
    values = list(operations.each(m, args[0])) if fn is torch.overrides.has_torch_function else args
    hooks = [m.lookup(m.type_of(v), "__torch_function__") for v in values if m.type_of(v) is not torch.Tensor]
    has_hook = any(
        hook is not MISSING and hook is not torch_private.disabled_torch_function for hook in hooks
    )
    return has_hook or bool(values and m.function_modes.stack)


@lookaside(torch_private.no_torch_function)
def _without_handlers(m: Tracer) -> Any:
    """The recorder's own mode must stay on, so this turns off subclasses' handlers alone."""
    if m.function_modes.stack:
        raise Abort(Reason.TORCH_FUNCTION_OFF)
    return torch_private.no_subclass_function()
