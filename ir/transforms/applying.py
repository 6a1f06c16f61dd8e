"""Run the transforms on a finished recording, and give its gradients something to follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch

from sferic.ir.autograd import engine
from sferic.ir.control import reads_a_size
from sferic.ir.errors import Refusal
from sferic.ir.passes.conditions import with_checks
from sferic.ir.passes.flatten_subclasses import flatten_subclasses, flattened, needs_flattening
from sferic.ir.passes.scopes import close_calls
from sferic.ir.passes.verifier import verify
from sferic.ir.plain_numbers import fix_sizes_held_by, plain_numbers
from sferic.ir.private import modes_private, torch_private
from sferic.ir.proxies import Proxy, with_inner
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.transforms.backward_passes import plain_parts
from sferic.ir.transforms.gradients import Rederivation
from sferic.ir.transforms.recorder import GraphRecorder
from sferic.ir.transforms.repeating import NoGradient
from sferic.ir.tree import leaves

Transform = Callable[[Trace], Trace]


class Transformation:
    """`first` is the first trace, with one line for each backward pass. `loaded` is as in `Recorded`."""

    def __init__(self, recorder: GraphRecorder, first: Trace, loaded: list[Proxy]) -> None:
        self._recorder = recorder
        self._flattened = {line: list(flattened([line])) for line in first.bound_symbols}
        self.stages: list[Trace] = []
        if recorder.tensors.has_wrappers or any(map(needs_flattening, first.bound_symbols)):
            lines = [part for parts in self._flattened.values() for part in parts]
            self.stages.append(flatten_subclasses(first.derive(lines, first.origin), loaded))
        self._given = self.stages[-1] if self.stages else first
        for transform in recorder.transforms:
            self.stages.append(self._apply(transform, self.stages[-1] if self.stages else first))
        self.redirections: dict[engine.Edge, engine.Edge] = {}
        self.failure: str | None = None  # why the gradients cannot be traced
        self._lines: list[BoundSymbol] | None = None

    def _apply(self, transform: Transform, trace: Trace) -> Trace:
        name = getattr(transform, "__name__", type(transform).__name__)
        wants_plain = bool(self._recorder.numbers.keys) and not self._recorder.shows_sizes
        try:
            with modes_private.no_modes(), plain_numbers(wants_plain):
                result = transform(trace.derive(trace.bound_symbols, f"Made by the transform {name!r}"))
            if not isinstance(result, Trace):
                raise TypeError(f"the transform {name} must return a Trace, and returned {result!r}")
            if wants_plain:
                given = {line.sym for line in trace.bound_symbols}
                fix_sizes_held_by([line.sym.fn for line in result.bound_symbols if line.sym not in given])
            result.name_proxies()
            verify(result)
        except Exception as error:
            pass_on_if_from_signal(error)
            host, keys = self._recorder.host, self._recorder.numbers.keys.values()
            if varying := [key for key in keys if not host.must_be_fixed(key)]:
                raise NeedsConcrete(varying, f"the transform {name}", None) from None
            raise Refusal(error) from None
        return result

    def follow(self, results: list[torch.Tensor], spent: set[engine.Node]) -> list[torch.Tensor]:
        """Bring autograd's graph up to date. Returns the tensors that are now the results."""
        recorder, last = self._recorder, self.stages[-1]
        tensors = recorder.tensors.stand_ins([t for t in results if recorder.tensors.is_made_here(t)])
        with torch_private.no_torch_function():
            is_tracked = any(t.requires_grad for tensor in tensors for t in (tensor, *plain_parts(tensor)))
        if not (is_tracked or recorder.backward_passes or recorder.tensors.rewritten_inputs()):
            return results
        rederivation = Rederivation(recorder, self._given, last, spent)
        try:
            if last.args != self._given.args:
                raise NoGradient("the trace has other arguments")
            with engine.redirecting(rederivation.redirections), recorder.tensors.unsealed():
                self._lines = rederivation.lines()
        except NoGradient as failure:
            self.failure = str(failure)
            return results
        self.redirections = rederivation.redirections
        given = {recorder.proxy(tensor): tensor for tensor in results}
        found = (rederivation.result(proxy, given) for proxy in leaves(last.output, Proxy))
        return [tensor for tensor in found if tensor is not None]

    def traces(self, computation: Trace) -> list[Trace]:
        """What follows the first trace, which has by now all the inputs that backward needs."""
        last = self.stages[-1]
        if self.failure is not None:
            *body, final = last.bound_symbols
            tracked = [*map(_for_autograd, body), final]
            return [*self.stages, last.derive(tracked, "Made by leaving the gradients to autograd")]
        if self._lines is None:
            return self.stages
        defined = {proxy for line in self._lines for proxy in line.results}
        sizes = [b for b in computation.bound_symbols if reads_a_size(b) and b.output not in defined]
        lines = close_calls(
            [*sizes, *self._nested_again(self._lines)], computation.args, self._recorder.split
        )
        if self._recorder.numbers.keys:
            lines = with_checks(lines, self._recorder.numbers.solver.conditions)
        origin = "Made by recording the changed lines under autograd"
        return [*self.stages, dataclasses.replace(computation, bound_symbols=lines, origin=origin)]

    def _nested_again(self, lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
        """A second run needs the calls of custom functions and of subclasses whole."""
        positions = {line: position for position, line in enumerate(lines)}
        replacements: dict[BoundSymbol, list[BoundSymbol]] = {}
        for call, parts in self._flattened.items():
            if parts in ([], [call]):
                continue
            places = sorted(positions.get(part, -1) for part in parts)
            if places[0] >= 0 and _can_pass(call, set(lines[places[0] : places[-1]]).difference(parts)):
                replacements |= {part: [] for part in parts} | {lines[places[0]]: [call]}
            elif not _can_be_opened(call):
                self._recorder.keeps_autograd = False
        return [made for line in lines for made in replacements.get(line, [line])]


def _can_be_opened(call: BoundSymbol) -> bool:
    """Whether autograd sees all the parts that matter, as those of a `__torch_function__`."""
    if not (call.differentiable and needs_flattening(call)):
        return True
    is_seen = not call.sym.runs_users_code and any(part.differentiable for part in call.subsymbols)
    return is_seen and all(map(_can_be_opened, call.subsymbols))


def _can_pass(call: BoundSymbol, others: set[BoundSymbol]) -> bool:
    """Whether the call may run before the lines that a transform has put among its parts."""
    operands = set(with_inner(call.operands))
    return all(call.is_pure and not line.writes and operands.isdisjoint(line.results) for line in others)


def _for_autograd(line: BoundSymbol) -> BoundSymbol:
    """Nothing says which lines need gradients. A function of the user's must run as it is to give its own."""
    if line.sym.runs_users_code:
        line = line.replace(sym=dataclasses.replace(line.sym, runs_users_code=False), subsymbols=())
    return line.replace(differentiable=True)
