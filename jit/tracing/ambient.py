"""Torch's thread-local and global settings: guarding them, and following the program as it changes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.mode import AUTOCAST_DEVICES, Mode, current_autocast
from sferic.ir.private import cuda_private, modes_private, torch_private
from sferic.ir.reasons import Reason
from sferic.tracing.function_modes import callers_modes, is_default_device

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def default_device() -> Any:
    """None without torch function modes. Else the default device, if any, and the number of other modes."""
    if not torch_private.torch_function_mode_count():
        return None
    devices = [mode.device for mode in modes_private.function_modes() if is_default_device(mode)]
    return (devices[-1] if devices else None), len(callers_modes())


def current_gpu() -> int:
    """What `device="cuda"` means. Asking must not start CUDA, which a forked process could then not use."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


# What every trace depends on.
QUERIES: tuple[Any, ...] = (
    torch_private.dispatch_mode_count,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
)


class Setting(NamedTuple):
    getter: Any
    setter: Any  # takes the getter's arguments and then the value


ATTENTION = tuple(Setting(*pair) for pair in modes_private.ATTENTION_SETTINGS)
ATTENTION_ORDER = ATTENTION[-1]
GRAD = Setting(torch.is_grad_enabled, torch_private.set_grad_enabled)
AUTOCAST = Setting(torch.is_autocast_enabled, torch.set_autocast_enabled)
SETTINGS = (
    GRAD,
    AUTOCAST,
    Setting(torch.get_autocast_dtype, torch.set_autocast_dtype),
    Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *ATTENTION,
)


class Tracker:
    """What a group of lookasides remembers during one trace. It is made when they first ask for it."""

    def __init__(self, m: Tracer) -> None:
        self.m = m

    def finish(self) -> None:
        """The call has returned."""


_Tracker = TypeVar("_Tracker", bound=Tracker)


class Ambient:
    def __init__(self, tracer: Tracer) -> None:
        self._provenance, self._journal = tracer.provenance, tracer.journal
        self._originals: dict[tuple[Setting, tuple[Any, ...]], Any] = {}
        self._tracer = tracer
        self._trackers: dict[type, Any] = {}
        self._entered: dict[Any, bool] = {}  # whether each may still be open when the trace ends
        self._autocast_nesting = 0
        self.mode = Mode.current()
        self.had_handlers_on = torch_private.is_subclass_function_enabled()

    def guard(self) -> None:
        if default_device() is None:  # the usual answers are checked without a frame of Python's
            count = torch_private.torch_function_mode_count
            self._provenance.check("not {}()", count, label="default_device() is None")
        else:
            self._provenance.poll(default_device, (), {})
        for query in (*QUERIES, current_gpu) if torch.cuda.device_count() > 1 else QUERIES:
            self._provenance.poll(query, (), {})
        if levels := self._tracer.levels:
            self._provenance.check("{}() == {}", torch_private.liftable_levels, levels)
        else:
            self._provenance.poll(torch_private.is_transformed, (), {})
        if torch_private.is_any_autocast_enabled():
            self._provenance.check("{}() == {}", current_autocast, current_autocast())
        else:
            is_on = torch_private.is_any_autocast_enabled
            self._provenance.check("not {}()", is_on, label="current_autocast() == ()")
        if callers_modes():
            self._tracer.function_modes.take_over()
        if torch_private.dispatch_mode_count():
            raise Abort(Reason.DISPATCH_MODE)
        if torch_private.is_transformed():
            self._provenance.poll(torch_private.liftable_levels, (), {})
            raise Abort(Reason.UNDER_TRANSFORM)
        self._journal.on_undo(self._undo)
        # Torch itself changes these around a custom function or a backward pass, so they are noted up front.
        self._originals[GRAD, ()] = self.mode.grad
        self._originals |= {
            (AUTOCAST, (device,)): torch.is_autocast_enabled(device) for device in AUTOCAST_DEVICES
        }

    def tracker(self, cls: type[_Tracker]) -> _Tracker:
        if cls not in self._trackers:
            self._trackers[cls] = cls(self._tracer)
        return self._trackers[cls]

    def is_changed(self, setting: Setting) -> bool:
        """Whether the program has changed a setting. The trace depends on what the caller has."""
        if (setting, ()) not in self._originals:
            if setting is ATTENTION_ORDER and torch.cuda.is_initialized():
                with self._tracer.recorder.unrecorded():
                    cuda_private.settle_attention_order()
            self._originals[setting, ()] = setting.getter()
            self._tracer.rely_on(setting.getter, setting.getter())
        return setting.getter() != self._originals[setting, ()]

    def changes(self) -> Any:
        """How the settings differ from the caller's, and the guards that the program has entered."""
        now = {(setting, args): setting.getter(*args) for setting, args in self._originals}
        return {key: value for key, value in now.items() if value != self._originals[key]}, [*self._entered]

    def read(self, setting: Setting, *args: Any, **kwargs: Any) -> Any:
        args = (*args, *kwargs.values())
        if setting in ATTENTION:
            self.is_changed(setting)
        is_covered = setting.getter in (torch.is_grad_enabled, torch.is_autocast_enabled)
        if is_covered or (setting, args) in self._originals:
            return setting.getter(*args)
        return self._provenance.poll(setting.getter, args, {})

    def write(self, setting: Setting, *args: Any) -> None:
        self._originals.setdefault((setting, args[:-1]), self.read(setting, *args[:-1]))
        with torch_private.no_torch_function():
            setting.setter(*args)

    def nest_autocast(self, step: int) -> int:
        self._autocast_nesting += step
        return (torch.autocast_increment_nesting if step > 0 else torch.autocast_decrement_nesting)()

    def enter(self, guard: Any, may_stay: bool = False) -> None:
        """Enter a context manager written in C, which must be left however tracing ends."""
        guard.__enter__()
        self._entered[guard] = may_stay

    def leave(self, guard: Any) -> None:
        del self._entered[guard]
        guard.__exit__(None, None, None)

    def finish(self, is_piece: bool) -> None:
        """A setting that the program leaves changed is an effect like any other.

        One piece of a call may enter autocast, and another leave it.
        """
        self._tracer.function_modes.finish()
        for tracker in list(self._trackers.values()):
            tracker.finish()
        if not all(self._entered.values()) or (self._autocast_nesting and not is_piece):
            raise Abort(Reason.MODE_LEFT_OPEN)
        if self._autocast_nesting:
            self._journal.record(nest_autocast, self._autocast_nesting)
        for (setting, args), original in self._originals.items():
            if (value := setting.getter(*args)) != original:
                self._journal.record(setting.setter, *args, value)

    def _undo(self) -> None:
        while self._entered:
            self._entered.popitem()[0].__exit__(None, None, None)
        nest_autocast(-self._autocast_nesting)
        torch.clear_autocast_cache()  # it may hold casts of stand-ins
        for (setting, args), original in self._originals.items():
            setting.setter(*args, original)


def nest_autocast(steps: int) -> None:
    for _ in range(steps):
        torch.autocast_increment_nesting()
    for _ in range(-steps):
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()


def _follow(setting: Setting) -> None:
    lookaside(setting.getter)(lambda m, /, *args, **kwargs: m.ambient.read(setting, *args, **kwargs))
    lookaside(setting.setter)(lambda m, *args: m.ambient.write(setting, *args))


for _setting in SETTINGS:
    _follow(_setting)

lookaside(torch_private.is_any_autocast_enabled)(lambda m: torch_private.is_any_autocast_enabled())
lookaside(torch.autocast_increment_nesting)(lambda m: m.ambient.nest_autocast(1))
lookaside(torch.autocast_decrement_nesting)(lambda m: m.ambient.nest_autocast(-1))
lookaside(torch.clear_autocast_cache)(lambda m: torch.clear_autocast_cache())
