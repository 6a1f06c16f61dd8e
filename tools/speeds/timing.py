"""Time one program in eager and jitted."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import torch
from torch.utils import _pytree as pytree

import sferic

MOST_RATIO, ALLOWANCE = 1.25, 30e-6
_FEWEST_TURNS, _MOST_TURNS = 2, 16
_CALLS_IN_TURN = 3  # the first finds the caches full of the other side
_LONGEST_CALL = 0.1  # seconds; a program that takes eager longer is passed over


@dataclasses.dataclass
class Case:
    """`make` gives the arguments. Those of `earlier` come first, and leave the trace with symbolic sizes."""

    name: str
    fn: Callable
    make: Callable[[], tuple]
    earlier: tuple[Callable[[], tuple], ...] = ()


@dataclasses.dataclass
class Timing:
    eager: float = math.inf
    ours: float = math.inf
    work: tuple[str, ...] = ()  # the lines of the trace that ran

    @property
    def is_slow(self):
        return self.ours > MOST_RATIO * self.eager + ALLOWANCE


class Trial:
    """After an interruption, it starts again with the function that it has jitted."""

    def __init__(self, case, clock):
        self.case, self._clock = case, clock
        self._jitted = sferic.jit(case.fn, strict=True)
        self._args = None

    def __call__(self):
        """The best time of each side, or None if eager or Sferic refuses the program."""
        with warnings.catch_warnings(action="ignore"):
            try:
                if self._args is None:
                    self._args = self.case.make()
                    if self._seconds(self.case.fn) > _LONGEST_CALL:
                        return None
            except Exception:  # such as a sample that names its own shape, at another size
                return None
            try:
                for make in self.case.earlier:
                    self._jitted(*make())
                self._seconds(self._jitted)
            except sferic.UnsupportedError:
                return None
            return self._timing()

    def _timing(self):
        traces = (*sferic.last_traces(self._jitted)[-1:], *sferic.last_backward_traces(self._jitted)[-1:])
        lines = (bound for trace in traces for bound in trace.bound_symbols if bound.sym.executor)
        timing = Timing(work=tuple(bound.sym.name for bound in lines if not bound.is_view))
        for turn in range(1, _MOST_TURNS + 1):  # noise only ever adds time, so a slow result gets more turns
            timing.eager = min(timing.eager, *(self._seconds(self.case.fn) for _ in range(_CALLS_IN_TURN)))
            timing.ours = min(timing.ours, *(self._seconds(self._jitted) for _ in range(_CALLS_IN_TURN)))
            is_plain = turn >= 2 * _FEWEST_TURNS and timing.ours > 2 * timing.eager + 10 * ALLOWANCE
            if turn >= _FEWEST_TURNS and (is_plain or not timing.is_slow):
                break
        return timing

    def _seconds(self, fn):
        """Of a call, with its backward pass if it has one. What the call writes to is put back."""
        tensors = [leaf for leaf in pytree.tree_leaves(self._args) if isinstance(leaf, torch.Tensor)]
        versions = [tensor._version for tensor in tensors]
        inputs = [tensor for tensor in tensors if tensor.requires_grad]
        start = self._clock()
        results = fn(*self._args)
        leaves = pytree.tree_leaves(results) if inputs else ()
        if tracked := [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]:
            torch.autograd.grad(tracked, inputs, [each.detach() for each in tracked], allow_unused=True)
        seconds = self._clock() - start
        if versions != [tensor._version for tensor in tensors]:
            self._args = self.case.make()
        return seconds
