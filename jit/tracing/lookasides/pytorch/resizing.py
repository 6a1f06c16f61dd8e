"""Keep sizes symbolic through `F.interpolate`, whose C++ would read them to find the size of its result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.symbolic.traced import is_traced

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

aten = torch.ops.aten

# By mode and by the number of dimensions that are resized.
_OPERATORS = {
    **{("nearest", n): getattr(aten, f"upsample_nearest{n}d").default for n in (1, 2, 3)},
    ("linear", 1): aten.upsample_linear1d.default,
    ("bilinear", 2): aten.upsample_bilinear2d.default,
    ("bicubic", 2): aten.upsample_bicubic2d.default,
    ("trilinear", 3): aten.upsample_trilinear3d.default,
}


@lookaside(torch.nn.functional.interpolate, with_original=True)
def _interpolate(original: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = bool(args) and m.type_of(args[0]) is torch.Tensor and m.reads_symbolically
    m.exposure.deeply((args, kwargs))
    call = _as_operator(m, *args, **kwargs) if is_plain and len(args) < 6 else None
    return m.call_torch(original, args, kwargs) if call is None else m.call_torch(call[0], call[1:], {})


def _as_operator(
    m: Tracer,
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    **others: Any,
) -> Any:
    """The operator and its arguments, for the usual ways to call."""
    shape = m.attribute(x, "shape")
    count, given = len(shape) - 2, scale_factor if size is None else size
    given = list(given) if isinstance(given, (tuple, list)) else [given] * count
    is_usual = (
        (mode, count) in _OPERATORS
        and (size is None) != (scale_factor is None)
        and len(given) == count
        and (align_corners is None or (mode != "nearest" and type(align_corners) is bool))
        and others.keys() <= {"recompute_scale_factor", "antialias"}
        and not any(others.values())
        and not torch.are_deterministic_algorithms_enabled()
    )
    if not is_usual or not any(map(is_traced, (*shape, *given))):
        return None
    if size is None and all(type(scale) in (int, float) and scale > 0 for scale in given):
        lengths = [
            n * int(scale) if scale % 1 == 0 else m.invoke(int, n * scale)
            for n, scale in zip(shape[2:], given)
        ]
        scales: list[Any] = list(map(float, given))
    elif size is not None and all(m.type_of(length) is int for length in given):
        lengths, scales = given, [None] * count
    else:
        return None
    options = scales if mode == "nearest" else [bool(align_corners), *scales]
    return _OPERATORS[mode, count], x, lengths, *options
