"""Decide whether a call of a module is interpreted, watched or repeated."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.frame import MISSING
from sferic.interpreter.suspension import passes_result_on
from sferic.ir.errors import Abort, Crash, DeferredError
from sferic.tracing.cuts import CutsChanged
from sferic.tracing.layers.script import Repetition, Script, Situation
from sferic.tracing.layers.watching import Watch

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

MOST_WATCHES = 16  # for one class
_MOST_IN_VAIN = 2  # then its submodules get their turn, which they do not while it is watched


@dataclasses.dataclass
class _History:
    """Of one class."""

    scripts: list[Script] = dataclasses.field(default_factory=list)
    watches: int = 0


class Layers:
    def __init__(self, m: Tracer) -> None:
        self._m = m
        self.current: Repetition | None = None
        self.repeated: collections.Counter[type] = collections.Counter()
        self.irregular: set[type] = set()  # classes that an earlier attempt at this trace failed to repeat
        self._histories: dict[type, _History] = collections.defaultdict(_History)
        self._latest: dict[type, Any] = {}  # the module of each class that has returned last
        self._is_watching = False

    @passes_result_on
    def call(self, interpret: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        cls = type(module)
        if self._may_repeat(cls) and (now := Situation.of(self._m)).is_plain:
            history = self._histories[cls]
            for script in (s for s in history.scripts if s.situation == now and s.keywords == [*kwargs]):
                if (result := self._repeat(script, module, [module, *args, *kwargs.values()])) is not MISSING:
                    return result
            if history.watches < min(MOST_WATCHES, _MOST_IN_VAIN + self.repeated[cls]):
                return self._watch(history, interpret, module, args, kwargs)
        result = interpret(module, args, kwargs)
        self._latest[cls] = module
        return result

    def _may_repeat(self, cls: type) -> bool:
        """A class's first call also guards what all its modules share, and most classes have no second."""
        if self._is_watching or self.current is not None or cls not in self._latest or cls in self.irregular:
            return False
        return self._m.recorder.can_repeat and self._m.handled_exception() is None

    @passes_result_on
    def _watch(self, history: _History, interpret: Any, module: Any, args: Any, kwargs: Any) -> Any:
        history.watches += 1
        self._is_watching = True
        try:
            result, script = Watch(self._m, dict(self._latest)).run(interpret, module, args, kwargs)
        finally:
            self._is_watching = False
        history.scripts += [script] if script else []
        return result

    def _repeat(self, script: Script, module: torch.nn.Module, arguments: list[Any]) -> Any:
        """MISSING if the call differs in what can be asked up front."""
        self.current = call = Repetition(self._m, script, module)
        try:
            if not script.fits(call, arguments):
                return MISSING
            if script.finish(call):
                self.repeated[type(module)] += 1
                return script.result.build(call)
        except (Exception, Abort, Crash, DeferredError):
            pass  # the next attempt meets it again, in the layer's own frames
        finally:
            self.current = None
        self.irregular.add(type(module))
        self._m.stop(restart := CutsChanged())  # C++ may swallow the exception
        raise restart
