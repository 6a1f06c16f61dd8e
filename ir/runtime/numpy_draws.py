"""Run a call that draws an array from NumPy's generators, as a line of a trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy
import torch

from sferic.ir.mode import under_autocast
from sferic.ir.tree import leaves, map_leaves


class TensorWritten(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True)
class NumpyGenerator:
    """Has as much of `torch.Generator` as it takes for a snapshot to take its draws back."""

    generator: Any
    device = torch.device("cpu")

    def get_state(self) -> Any:
        if isinstance(self.generator, numpy.random.RandomState):  # which also keeps a spare normal number
            return self.generator.get_state(legacy=False)
        return self.generator.bit_generator.state

    def set_state(self, state: Any) -> None:
        if isinstance(self.generator, numpy.random.RandomState):
            self.generator.set_state(state)
        else:
            self.generator.bit_generator.state = state


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """`fn` gets copies of the tensors, since the trace takes it that they stay as they are."""

    fn: Callable[..., Any]
    autocast: Any

    def __call__(self, generators: Any, /, *args: Any, **kwargs: Any) -> Any:
        given, named = map_leaves(torch.Tensor.clone, (args, kwargs), torch.Tensor)
        result = under_autocast(self.fn, self.autocast)(*given, **named)
        for copy, tensor in zip(leaves((given, named), torch.Tensor), leaves((args, kwargs), torch.Tensor)):
            if copy.shape != tensor.shape or not ((copy == tensor) | (copy != copy)).all():
                raise TensorWritten(
                    f"`{self.fn.__name__}` draws with NumPy and writes to a tensor, which a jitted function "
                    "cannot follow. Write to the tensor outside it."
                )
        return result


def kind_of_draw(result: Any) -> str:
    """All that a trace assumes of an array besides its sizes."""
    return f"{result.dtype}[{result.ndim}]" if type(result) is numpy.ndarray else type(result).__name__


def draw_as_tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.copy(order="K"))
