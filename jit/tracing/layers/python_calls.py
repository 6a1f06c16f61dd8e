"""Note the calls in a watched layer that are not torch's and yet matter to its script."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.frame import Frame
from sferic.interpreter.suspension import passes_result_on
from sferic.tracing import places
from sferic.tracing.layers.passed_on import PassedOn, passed_on
from sferic.tracing.layers.patterns import Anything, Listed, Pattern, Unrepeatable
from sferic.tracing.layers.script import Caller, InnerCall
from sferic.tracing.lookasides.stdlib.library import address_as_key, new_dict_keyed

if TYPE_CHECKING:
    from sferic.tracing.layers.watching import Watch
    from sferic.tracing.tracer import Tracer


class PythonCalls:
    def __init__(self, m: Tracer, watch: Watch, siblings: dict[type, Any]) -> None:
        self._m, self._watch, self._siblings, self._outer_frame = m, watch, siblings, m.frame
        self._passed: tuple[PassedOn, Any] | None = None  # with the question that has read the value
        self._settings: list[tuple[Any, Any, Any]] = []  # the context variable, its value and the token
        self._get = functools.partial(m.invoke, ContextVar.get)
        self._rules: dict[int, Callable[..., Any]] = {
            id(id): self._address,
            id(ContextVar.get): self._get_variable,
            id(ContextVar.set): self._set_variable,
            id(ContextVar.reset): self._reset_variable,
        }

    @passes_result_on
    def call(self, call: Any, fn: Any, args: Any, kwargs: Any, only_rules: bool = False) -> Any:
        if self._passed is not None and self._passed[0].is_reached(self._m.frame):
            (passed, question), self._passed = self._passed, None
            if type(fn) in (types.FunctionType, types.MethodType) or issubclass(type(fn), torch.nn.Module):
                return self._inner_call(passed.argument, question, fn, args, kwargs)
        if (rule := self._rules.get(id(fn))) is not None and args and not kwargs:
            return rule(functools.partial(self._watch.unheard, call, fn, args, kwargs), *args)
        return call(fn, args, kwargs, only_rules)

    def finish(self) -> None:
        if self._settings:
            raise Unrepeatable("it leaves a context variable set")

    # ----- Addresses, and context variables that the layer sets around a part of itself

    def _address(self, run: Callable[[], int], value: Any, *_: Any) -> int:
        """Only the very object has it. But one that is just missing from a dict is as good as another."""
        m, watch = self._m, self._watch
        if watch.is_own(value):
            watch.flaw = "it takes the address of an object that it has made"
            return run()
        table = new_dict_keyed(m, only_by_get=True) if m.provenance.find(value) else None
        if table is not None and all(type(key) is int and key != id(value) for key in table):
            keys = frozenset(table)
            watch.ask(lambda value: address_as_key(m, value) in keys, value)
            return id(value)
        watch.ask(id, value)
        return run()

    def _get_variable(self, run: Callable[[], Any], variable: Any, *default: Any) -> Any:
        is_set_here = any(variable is other for other, _, _ in self._settings)
        return run() if is_set_here else self._watch.ask(self._get, variable, *default)

    def _set_variable(self, run: Callable[[], Any], *args: Any) -> Any:
        self._settings.append((args[0], args[-1], token := run()))
        return token

    def _reset_variable(self, run: Callable[[], Any], *args: Any) -> Any:
        if not self._settings or self._settings.pop()[-1] is not args[-1]:
            self._watch.flaw = "it resets a context variable out of turn"
        return run()

    # ----- Inner calls

    def read_key(self, read: Any, mapping: Any, key: Any, *options: Any) -> Any:
        watch = self._watch
        may_pass = self._passed is None and not watch.torch_calls.is_inside
        passed = passed_on(self._m.frame, mapping, key, self._siblings) if may_pass else None
        answer = watch.ask(read, mapping, key, *options, is_read=True, is_once=passed is None)
        if passed is not None and watch.flaw is None:
            self._passed = passed, watch.steps[-1]
        return answer

    @passes_result_on
    def _inner_call(self, index: int, question: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        """`question` has read the argument at `index`, which may be anything from here on."""
        m, watch, used = self._m, self._watch, self._watch.described.used
        with watch.describing():
            watch.end_stretch()
            patterns = [*map(used, (fn, *args, *kwargs.values()))]
            patterns[index] = question.answer = Anything()
            frames = itertools.takewhile(lambda f: f is not self._outer_frame, places.frames_from(m.frame))
            step = InnerCall(
                m.location(),
                callers=[*map(self._caller, frames)][::-1],
                variables=[Listed([used(variable), used(value)]) for variable, value, _ in self._settings],
                callee_and_args=Listed(patterns[: 1 + len(args)]),
                kwargs=dict(zip(kwargs, patterns[1 + len(args) :])),
                result=Pattern(),
            )
            watch.torch_calls.hand_over()
        result = watch.unheard(m.call, fn, args, kwargs)
        if watch.flaw is None:
            watch.steps.append(step)
            with watch.describing():
                step.result = watch.described.found(result, is_late=True)
            watch.begin_stretch()
        return result

    def _caller(self, frame: Frame) -> Caller:
        exits = [value if type(value) is types.MethodType else None for value in frame.stack]
        module = self._watch.described.get(places.module_of(frame))
        return Caller(frame.code, frame.globals, frame.position, exits, module)
