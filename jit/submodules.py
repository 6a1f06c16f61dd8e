"""Compile the submodules that a jitted module's methods call, as `training_step` calls `self.net`.

The submodules are the original's, and stay eager for everyone else. So each is given a `_Detour` only while
such a method runs, and only the thread that runs the method takes it.
"""

from __future__ import annotations

import dataclasses
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from sferic.function import JittedFunction
from sferic.ir.private import module_private, torch_private
from sferic.ir.private.module_private import COMPILED_CALL
from sferic.options import Options
from sferic.tracing.tracer import Transparent

# A jitted module compiles itself. DataParallel copies its modules' attributes, and would copy a detour.
_LEFT_ALONE = (Transparent, torch.nn.DataParallel)


class _Thread(threading.local):
    running: tuple[tuple[Submodules, dict[int, _Detour]], ...] = ()  # for each method, the innermost first


_thread = _Thread()
_detours_lock = threading.RLock()


class Submodules:
    """The traces of one jitted module's submodules. Those of one class share theirs."""

    def __init__(self, options: Options) -> None:
        # Nobody has promised that these can be traced, or that all ranks call them.
        self._options = dataclasses.replace(options, strict=False, agree_on_recomputation=False)
        self.functions: dict[tuple[type, bool], JittedFunction] = {}
        self.last: JittedFunction | None = None

    def is_running(self) -> bool:
        """Whether this thread is in one of the module's methods."""
        return bool(_thread.running) and _thread.running[0][0] is self

    def compiled_during(
        self, root: torch.nn.Module, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if self.is_running():
            return method(*args, **kwargs)
        outer = _thread.running
        detours: dict[int, _Detour] = {}
        try:
            with _detours_lock:
                _open_detours(root, detours)
            _thread.running = ((self, detours), *outer)
            return method(*args, **kwargs)
        finally:
            _thread.running = outer
            with _detours_lock:
                for detour in detours.values():
                    detour.close()

    def call(self, module: torch.nn.Module, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_frozen = self._options.frozen and not torch.is_grad_enabled()
        if (function := self.functions.get(key := (type(module), is_frozen))) is None:
            options = dataclasses.replace(self._options, frozen=is_frozen)
            named = inspect.getattr_static(type(module), "forward")
            function = self.functions.setdefault(key, JittedFunction(named, options))
        self.last = function
        outer, _thread.running = _thread.running, ()  # what runs eagerly in there stays eager
        try:
            return function.call(fn, args, kwargs)
        finally:
            _thread.running = outer


class _Detour:
    """What torch calls in place of a module's hooks and `forward`."""

    __slots__ = ("module", "users")

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = module_private.plain_call(self.module)
        if not _must_stay_eager():
            for submodules, detours in _thread.running:
                if id(self.module) in detours:
                    return submodules.call(self.module, call, args, kwargs)
        return call(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module has none

    def close(self) -> None:
        self.users -= 1
        if not self.users and vars(self.module).get(COMPILED_CALL) is self:
            del vars(self.module)[COMPILED_CALL]


def is_watched() -> bool:
    """Whether a transform, torch.jit.trace or a dispatch mode, as in torch.export, sees each operator."""
    return torch_private.is_transformed() or torch_private.dispatch_mode_count() > 0


def _must_stay_eager() -> bool:
    """A checkpoint calls the module again once the method has returned, and both calls must save the same."""
    return torch.compiler.is_compiling() or is_watched() or module_private.has_saved_tensors_hooks()


def _open_detours(parent: torch.nn.Module, detours: dict[int, _Detour]) -> None:
    for module in module_private.children(parent):
        if module is None or id(module) in detours or issubclass(type(module), _LEFT_ALONE):
            continue
        if (detour := vars(module).get(COMPILED_CALL)) is None:
            detour = vars(module)[COMPILED_CALL] = _Detour(module)
        if type(detour) is _Detour:  # or else `Module.compile` has been there
            detour.users += 1
            detours[id(module)] = detour
            _open_detours(module, detours)
