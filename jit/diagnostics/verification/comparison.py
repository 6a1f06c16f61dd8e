"""Tell a wrong result from one that is only rounded differently.

No fixed tolerance can: a long sum that cancels to nearly zero may differ in every digit. So a result that
misses a tight tolerance gets a second hearing, in which torch's own computation is repeated with every
operand disturbed in its last bit. How far that moves an element is how far rounding can move it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.private import torch_private
from sferic.ir.tree import map_leaves

_RELATIVE = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}
_RANDOM_TRIALS = 4
_MARGIN = 4


class Difference(NamedTuple):
    position: int
    description: str


def first_difference(
    got: Sequence[Any], reference: Callable[[], Sequence[Any]], tolerance: float | None = None
) -> Difference | None:
    """`reference` computes with torch what `got` should be. It may be called several times."""
    expected = reference()

    @functools.cache
    def disturbed() -> list[Sequence[Any]]:
        runs = []
        for seed in range(_RANDOM_TRIALS):
            try:
                with _Disturbance(seed):
                    runs.append(reference())
            except (RuntimeError, IndexError):  # a disturbed index may be out of range
                continue
        return runs

    for position, (found, wanted) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(found, torch.Tensor) or not isinstance(wanted, torch.Tensor):
            if type(found) is not type(wanted) or found != wanted:
                return Difference(position, f"it gave {found!r:.60} where torch gives {wanted!r:.60}")
            continue
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            layouts = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (found, wanted)]
            return Difference(position, f"it gave {layouts[0]} where torch gives {layouts[1]}")
        error, allowed = _distance(found, wanted), _tolerance(wanted, tolerance)
        if (error > allowed).any():
            moves = [_distance(run[position], wanted) for run in disturbed()]
            allowed = allowed + _MARGIN * _reach(moves, wanted)
        if (is_wrong := error > allowed).any():
            worst = torch.unravel_index(torch.where(is_wrong, error, -1).argmax(), error.shape)
            index = tuple(map(int, worst))
            return Difference(
                position,
                f"{int(is_wrong.sum())} of {is_wrong.numel()} elements differ: at {list(index)} "
                f"it gave {found[index].item()!r} where torch gives {wanted[index].item()!r}",
            )
    return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero between two NaNs, and infinite between a NaN and a number."""
    if not (b.is_floating_point() or b.is_complex()):  # large integers may be one float
        return torch.where(a == b, 0, (a.double() - b.double()).abs().clamp(min=1))
    a, b = _widened(a), _widened(b)
    distance = (a - b).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, distance)


def _tolerance(expected: torch.Tensor, relative: float | None) -> torch.Tensor:
    size = _widened(expected).abs().nan_to_num(0, 0, 0)
    usual = _RELATIVE.get(expected.dtype.to_real(), 0.0)
    relative = usual if relative is None or not usual else relative
    # The absolute part shrinks with the tensor, or any small gradient would pass.
    return relative * (size + (size.max().clamp(max=1) / 2 if size.numel() else 0))


def _reach(moves: list[torch.Tensor], expected: torch.Tensor) -> Any:
    if not moves:
        return 0
    reach = torch.stack(moves).nan_to_num(0, 0, 0).amax(0)
    # Among many elements, some stay nearly still in every trial by chance.
    return reach + reach.median() if expected.dtype in _RELATIVE else reach


class _Disturbance(torch_private.DispatchMode):
    """Moves each float operand of each operator by about a unit in its last place.

    Seeds come in pairs that move the opposite way, so that a value next to a step crosses it in one of them.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator, self._direction = torch.Generator().manual_seed(seed // 2), (-1) ** seed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            kept = int(torch_private.schema(func).is_mutable)  # the tensor that it writes
            args = (*args[:kept], *map_leaves(self._disturb, args[kept:], torch.Tensor))
        return func(*args, **(kwargs or {}))

    def _disturb(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in _RELATIVE:
            return tensor
        signs = torch.randint(2, tensor.shape, generator=self._generator, device="cpu").to(tensor) * 2 - 1
        factor = 1 + signs * (self._direction * torch.finfo(tensor.dtype).eps)
        return torch.mul(tensor, factor, out=torch.empty_like(tensor))
