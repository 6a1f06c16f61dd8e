"""Trace one call, and leave the world as it was."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from sferic.interpreter.machine import room_to_recurse
from sferic.ir.errors import Abort
from sferic.ir.names import Names
from sferic.ir.recording.recorder import DeferredError
from sferic.ir.symbols import BoundSymbol, Location
from sferic.ir.trace import RETURN, Trace
from sferic.ir.tree import map_leaves
from sferic.tracing.epilogue import EpilogueBuilder, is_plain_result
from sferic.tracing.sources import PrologueBuilder, Source
from sferic.tracing.tracer import Tracer


@dataclasses.dataclass
class Guards:
    """The prologue returns the computation's inputs, followed by the outside objects for the epilogue."""

    prologue: Trace
    conditions: list[Source]  # by the number that the prologue returns for one that fails
    source_of: dict[BoundSymbol, Source]


@dataclasses.dataclass
class Traced:
    guards: Guards
    computation: Trace
    epilogue: Trace | None  # None if the computation returns the call's result, and there are no effects
    outcomes: list[Any]  # what the computation's guards on tensors' values expect
    catches_operator_errors: bool


@dataclasses.dataclass
class Untraceable:
    """Calls that pass `guards` would run into the same thing."""

    guards: Guards
    cause: str
    location: Location | None


@dataclasses.dataclass
class Raised:
    """The program raised. `error` is None if an operator did so on the real values."""

    error: BaseException | None


def trace_call(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outcomes: Sequence[Any], replaced: Iterable[Any]
) -> Traced | Untraceable | Raised:
    with room_to_recurse() as depth_limit:
        return _Session(Tracer(depth_limit, outcomes, replaced)).run(fn, args, kwargs)


class _Session:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._parameters = [Source(name) for name in ("fn", "args", "kwargs")]

    def run(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced | Untraceable | Raised:
        tracer = self._tracer
        try:
            tracer.ambient.guard()
            self._adopt_arguments(fn, args, kwargs)
            with tracer.recorder.recording():
                result = tracer.call(fn, args, kwargs)
                tracer.stopped_at = _definition_of(fn)
                return self._finish(result)
        except Abort as abort:
            return Untraceable(self._guards([]), str(abort), tracer.stopped_at or _definition_of(fn))
        except DeferredError:
            return Raised(None)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:
            return Raised(error)
        finally:
            for variable, tokens in tracer.context_tokens.items():
                if tokens:
                    variable.reset(tokens[0])
            tracer.journal.undo()

    def _adopt_arguments(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        provenance = self._tracer.provenance
        fn_source, args_source, kwargs_source = self._parameters
        provenance.check("len({}) == {}", args_source, len(args))
        if kwargs:
            provenance.check("tuple({}) == {}", kwargs_source, tuple(kwargs), label="the keywords are {1}")
        else:
            provenance.check("not {}", kwargs_source, label="there are no keywords")
        for index, value in enumerate(args):
            provenance.adopt(value, Source("{}[{}]", args_source, index))
        for name, value in kwargs.items():
            provenance.adopt(value, Source("{}[{}]", kwargs_source, name, key=name))
        provenance.adopt(fn, fn_source)

    def _guards(self, results: list[Source]) -> Guards:
        conditions = self._tracer.provenance.finish()
        builder = PrologueBuilder(self._parameters, conditions, results)
        return Guards(builder.build(), conditions, builder.guard_of)

    def _finish(self, result: Any) -> Traced:
        tracer, recorder = self._tracer, self._tracer.recorder
        self._check_loose_ends()
        builder, names = EpilogueBuilder(tracer.provenance), Names()
        is_plain = not tracer.journal.calls and is_plain_result(result, tracer.provenance, set())
        if is_plain:
            output = map_leaves(recorder.proxy, result, torch.Tensor)
        else:
            for call in tracer.journal.calls:
                builder.add_effect(call)
            result = builder.value(result)
            output = tuple(builder.tensors)
        order = tracer.provenance.position()
        inputs = sorted(recorder.inputs, key=lambda proxy: order[id(tracer.inputs[proxy])])
        body = [*recorder.bound_symbols, RETURN.bind(output)]
        computation = Trace(
            "computation", tuple(inputs), body, "Made by the interpreter", tracer.ambient.mode, names
        )
        sources = [*(tracer.source_of(tracer.inputs[proxy]) for proxy in inputs), *builder.sources]
        epilogue = None if is_plain else builder.build(result, names)
        return Traced(
            self._guards(sources), computation, epilogue, recorder.outcomes, tracer.catches_operator_errors
        )

    def _check_loose_ends(self) -> None:
        tracer = self._tracer
        if tracer.recorder.failure is not None:
            raise tracer.recorder.failure
        tracer.ambient.finish()
        if any(tracer.context_tokens.values()):
            raise Abort("a context variable is set and not reset")
        for proxy, position in tracer.printed:
            written = {
                tensor.storage
                for bound in tracer.recorder.bound_symbols[position:]
                for tensor in bound.writes
            }
            if proxy.storage.may_alias(written):
                raise Abort("a tensor is printed or logged, and changed in place afterwards")


def _definition_of(fn: Any) -> Location | None:
    code = getattr(fn.forward if isinstance(fn, torch.nn.Module) else fn, "__code__", None)
    return None if code is None else Location(code.co_filename, code.co_firstlineno)
