"""The two modes through which torch shows the recorder each call, and each operator under it."""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING, Any

from torch.overrides import TorchFunctionMode

from sferic.ir.errors import Crash
from sferic.ir.private import torch_private

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

_SLIPS = (AssertionError, AttributeError, KeyError, NameError)  # which torch's C++ does not raise


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.recorder.handle_function(func, args, kwargs or {})
        except _SLIPS as error:
            _check_for_crash(self.recorder, error)
            raise


class OperatorMode(torch_private.DispatchMode):
    def __init__(self, recorder: Recorder, passes_first: bool = False) -> None:
        super().__init__()
        self.recorder, self.passes = recorder, passes_first

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.passes:
            self.passes = False
            return NotImplemented  # torch goes on to the subclass, with this mode still on
        try:
            result = self.recorder.handle_operator(func, args, kwargs or {})
        except _SLIPS as error:
            _check_for_crash(self.recorder, error)
            raise
        if func.namespace != "aten":
            self.recorder.host.operator_returned(func, result, sys._getframe(1))
        return result


def is_function_mode_on() -> bool:
    modes = map(torch_private.torch_function_mode_at, range(torch_private.torch_function_mode_count()))
    return any(type(mode) is FunctionMode for mode in modes)


def _check_for_crash(recorder: Recorder, error: Exception) -> None:
    """The program's handlers must not take a bug of the recorder's for an error of torch's."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").startswith("sferic.ir."):
        recorder.failure = recorder.failure or Crash(error)
        raise recorder.failure
