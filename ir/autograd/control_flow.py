"""Record a branch or a loop as one line that holds its bodies, and as one node of autograd's graph.

As in eager, the node saves only operands, and its line in the backward pass runs the bodies again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import Function

from sferic.ir.autograd.bodies import (
    Body,
    CannotNest,
    for_torch,
    is_floating,
    laid_out,
    parameter,
    plain_stand_ins,
    tracked,
)
from sferic.ir.errors import Abort
from sferic.ir.layout import Layout
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.runtime import control_flow
from sferic.ir.symbols import Effect, Symbol

COND, WHILE_LOOP, SCAN, REVERSE_LOOP = (
    Symbol(fn.__name__, fn, has_bodies=True)
    for fn in (control_flow.cond, control_flow.while_loop, control_flow.scan, control_flow.reverse_loop)
)
_COUNT = Layout.contiguous((), torch.int64, torch.device("cpu"))


class Nesting:
    """`give_up` is called if the backward pass turns out to need more than a first derivative."""

    def __init__(self, recorder: Recorder, give_up: Callable[[], Any]) -> None:
        self._recorder, self._give_up = recorder, give_up

    def cond(self, pred: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Sequence[Any]:
        recorder = self._recorder
        (pred,) = plain_stand_ins(recorder, [pred])
        first = Body(recorder, lambda: if_true(*operands), (), _packed)
        layouts = _layouts(first.results)
        bodies = [first, Body(recorder, lambda: if_false(*operands), (), lambda _: layouts)]
        captured, reached = _captured(bodies)
        traces = [body.trace(name, captured) for body, name in zip(bodies, ("if_true", "if_false"))]
        results = self._emit(COND, bodies, (pred, *traces, captured), layouts, ends := tracked(reached))
        if not (ends and any(map(is_floating, layouts))):
            return results
        seeds, found = _seeds(layouts), _packed(_layouts(ends))
        pulls = [
            Body(recorder, lambda body=body: body.gradients(seeds, ends), (), lambda _: found)
            for body in bodies
        ]
        args = (*captured, *recorder.tensors.proxies(_present(seeds)))
        traces = [
            pull.trace(f"{t.name}_backward", args, body) for pull, body, t in zip(pulls, bodies, traces)
        ]

        def backward(gradients: Sequence[Any]) -> Sequence[Any]:
            return self._emit(COND, pulls, (pred, *traces, (*captured, *_like(seeds, gradients))), found)

        return self._attach(results, ends, [pred, *reached], backward)

    def while_loop(
        self, goes_on: Any, step: Any, carries: Sequence[Any], others: Sequence[Any]
    ) -> Sequence[Any]:
        carries, given = self._carried(carries)
        test = Body(self._recorder, lambda *values: goes_on(*values, *others), given, _packed)
        body = Body(self._recorder, lambda *values: step(*values, *others), given, lambda _: _layouts(given))
        if [(layout.shape, layout.dtype) for layout in _layouts(test.results)] != [((), torch.bool)]:
            raise CannotNest
        captured, _ = _captured([test, body])
        args = (*self._recorder.tensors.proxies(given), *captured)
        traces = test.trace("goes_on", args), body.trace("step", args)
        ends = tracked([*carries, *body.reached])
        layouts = [*_layouts(given), _COUNT]
        results = self._emit(WHILE_LOOP, [test, body], (*traces, tuple(carries), captured), layouts, ends)
        return [*self._with_gradients(body, results[:-1], results[-1], carries, []), results[-1]]

    def scan(
        self, step: Any, carries: Sequence[Any], xs: Sequence[Any], others: Sequence[Any]
    ) -> Sequence[Any]:
        (carries, given), xs = self._carried(carries), plain_stand_ins(self._recorder, xs)
        if not xs or not all(x.dim() and x.shape[0] == xs[0].shape[0] != 0 for x in xs):
            raise CannotNest
        rows = [parameter(_row(x.sferic_proxy.layout), "row", bool(tracked([x]))) for x in xs]

        def layouts(found: list[Layout]) -> list[Layout]:
            return [*_layouts(given), *(_contiguous(layout) for layout in found[len(given) :])]

        body = Body(self._recorder, lambda *values: step(*values, *others), [*given, *rows], layouts)
        length, captured = xs[0].sferic_proxy.shape[0], tuple(body.captured)
        trace = body.trace("step", (*self._recorder.tensors.proxies(body.given), *captured))
        stacks = [_contiguous(layout, length) for layout in _layouts(body.results[len(given) :])]
        args, ends = (trace, tuple(carries), tuple(xs), captured), tracked([*carries, *xs, *body.reached])
        results = self._emit(SCAN, [body], args, [*_layouts(given), *stacks], ends)
        return self._with_gradients(body, results, None, carries, xs)

    def _carried(self, carries: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The first carries in the layouts that all steps keep, and the arguments that stand for them.

        Any of them may come to depend on a tensor that needs gradients.
        """
        tensors = plain_stand_ins(self._recorder, carries)
        layouts = _packed(_layouts(tensors))
        given = [parameter(layout, "carry", torch.is_grad_enabled()) for layout in layouts]
        return list(map(laid_out, tensors, layouts)), given

    def _with_gradients(
        self, body: Body, results: Sequence[Any], count: Any, carries: list[Any], xs: list[Any]
    ) -> Sequence[Any]:
        recorder, size = self._recorder, len(carries)
        captured, wanted_xs, wanted = tuple(body.captured), tracked(xs), tracked(body.reached)
        if not (tracked(carries) or wanted_xs or wanted) or not any(map(is_floating, _layouts(results))):
            return results
        seeds = _seeds(_layouts(body.results))
        carry_seeds, row_seeds = _present(seeds[:size]), _present(seeds[size:])
        sums = [parameter(layout, "sum") for layout in _packed(_layouts(wanted))]
        own_carries, own_rows = tracked(body.given[:size]), tracked(body.given[size:])

        def step_back() -> list[Any]:
            found = body.gradients(seeds, [*own_carries, *wanted, *own_rows])
            with torch.no_grad():
                added = list(map(torch.add, sums, found[len(own_carries) :]))
            return [*found[: len(own_carries)], *added, *found[len(own_carries) + len(sums) :]]

        kept = _layouts([*carry_seeds, *sums])
        pull = Body(recorder, step_back, (), lambda _: [*kept, *map(_contiguous, _layouts(own_rows))])
        args = (*recorder.tensors.proxies(body.given), *captured)
        more = recorder.tensors.proxies([*carry_seeds, *sums, *row_seeds])
        traces = body.trace("step", args, count=size), pull.trace("step_backward", (*args, *more), body)

        def backward(gradients: Sequence[Any]) -> Sequence[Any]:
            first = (*_like(seeds[:size], gradients), *map(_zeros, _layouts(sums)))
            floating = [g for g, seed in zip(gradients[size:], seeds[size:]) if seed is not None]
            stacks = tuple(
                laid_out(g, _contiguous(g.sferic_proxy.layout)) for g in plain_stand_ins(recorder, floating)
            )
            operands = (*traces, count, tuple(carries), tuple(xs), captured, first, stacks)
            return self._emit(
                REVERSE_LOOP, [body, pull], operands, [*kept, *map(_contiguous, _layouts(wanted_xs))]
            )

        ends = [*(t for t in carries if is_floating(t.sferic_proxy.layout)), *wanted, *wanted_xs]
        return self._attach(results, ends, [*carries, *xs, *body.reached], backward)

    def _emit(
        self,
        symbol: Symbol,
        bodies: list[Body],
        args: Any,
        layouts: Sequence[Layout],
        ends: Sequence[Any] = (),
    ) -> list[Any]:
        output, effects = tuple(map(TensorProxy, layouts)), Effect.NONE
        for body in bodies:
            effects |= body.effects
        if ends and Effect.RANDOM in effects:
            raise Abort(Reason.CONTROL_FLOW, "draws random numbers, which eager draws anew for the gradient")
        bound = symbol.bind(*self._recorder.tensors.proxies(args), output=output)
        self._recorder.emit(bound.replace(effects=effects, differentiable=bool(ends)))
        results = list(map(stand_in_for, output))
        for result in results:
            self._recorder.evaluation.held_by(result.sferic_proxy, result)
        return results

    def _attach(
        self, results: Sequence[Any], ends: list[Any], saved: list[Any], backward: Any
    ) -> Sequence[Any]:
        def checked(gradients: Sequence[Any]) -> Sequence[Any]:
            if not (torch.is_grad_enabled() or self._recorder.functorch.sees(gradients)):
                try:
                    return backward(gradients)
                except CannotNest:  # a gradient is a subclass
                    pass
            return self._give_up()

        return NestedNode.apply(results, saved, checked, *ends)


class NestedNode(Function):
    @staticmethod
    def forward(ctx: Any, results: Any, saved: list[Any], backward: Any, *ends: Any) -> Any:
        ctx.save_for_backward(*saved)
        ctx.record_backward = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.saved_tensors  # noqa: B018  which raises if one has been overwritten
        return (None, None, None, *ctx.record_backward(gradients))


def _captured(bodies: list[Body]) -> tuple[tuple[Proxy, ...], list[Any]]:
    """What any of the bodies takes from the trace around it, as proxies and as stand-ins."""
    proxies = dict.fromkeys(proxy for body in bodies for proxy in body.captured)
    return tuple(proxies), list({id(t): t for body in bodies for t in body.reached}.values())


def _seeds(layouts: Sequence[Layout]) -> list[Any]:
    return [parameter(layout, "grad") if is_floating(layout) else None for layout in layouts]


def _present(seeds: Sequence[Any]) -> list[Any]:
    return [seed for seed in seeds if seed is not None]


def _like(seeds: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    return [laid_out(g, seed.sferic_proxy.layout) for seed, g in zip(seeds, gradients) if seed is not None]


def _zeros(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(*for_torch(layout), dtype=layout.dtype, device=layout.device).zero_()


def _layouts(tensors: Sequence[Any]) -> list[Layout]:
    return [tensor.sferic_proxy.layout for tensor in tensors]


def _packed(layouts: Sequence[Layout]) -> list[Layout]:
    return [layout.packed() for layout in layouts]


def _contiguous(layout: Layout, *leading: Any) -> Layout:
    return Layout.contiguous((*leading, *layout.shape), layout.dtype, layout.device)


def _row(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape[1:], strides=layout.strides[1:])
