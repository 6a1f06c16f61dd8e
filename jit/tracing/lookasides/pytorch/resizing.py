"""Keep sizes symbolic through `F.interpolate`, whose C++ would read them to find the size of its result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.symbolic.traced import is_traced

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

aten = torch.ops.aten

# By mode, the number of dimensions that are resized, and whether it antialiases.
_OPERATORS = {
    **{("nearest", n, False): f"upsample_nearest{n}d" for n in (1, 2, 3)},
    **{("nearest-exact", n, False): f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)},
    **{(mode, 2, True): f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic")},
    ("linear", 1, False): "upsample_linear1d",
    ("bilinear", 2, False): "upsample_bilinear2d",
    ("bicubic", 2, False): "upsample_bicubic2d",
    ("trilinear", 3, False): "upsample_trilinear3d",
}


@lookaside(torch.nn.functional.interpolate, with_original=True)
def _interpolate(original: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = bool(args) and m.type_of(args[0]) is torch.Tensor and m.reads_symbolically
    m.exposure.deeply((args, kwargs))
    call = _as_operator(m, *args, **kwargs) if is_plain and len(args) < 8 else None
    return m.call_torch(original, args, kwargs) if call is None else m.call_torch(call[0], call[1:], {})


def _as_operator(
    m: Tracer,
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
    **others: Any,
) -> Any:
    """The operator and its arguments, for the usual ways to call."""
    shape = m.attribute(x, "shape")
    count, given = len(shape) - 2, scale_factor if size is None else size
    given = list(given) if isinstance(given, (tuple, list)) else [given] * count
    name = _OPERATORS.get((mode, count, antialias))
    is_usual = (
        name is not None
        and (size is None) != (scale_factor is None)
        and len(given) == count
        and (align_corners is None or ("nearest" not in mode and type(align_corners) is bool))
        and not (others or (recompute_scale_factor and size is not None))
        and (m.attribute(x, "is_cpu") or not torch.are_deterministic_algorithms_enabled())
    )
    if not is_usual or not any(map(is_traced, (*shape, *given))):
        return None
    scales: list[Any] = [None] * count
    if size is None and all(m.type_of(scale) in (int, float) and scale > 0 for scale in given):
        if not recompute_scale_factor:  # then the kernel takes the factors too
            given = scales = list(map(float, given))
        lengths = [_scaled(m, length, scale) for length, scale in zip(shape[2:], given)]
    elif size is not None and all(m.type_of(length) is int for length in given):
        lengths = given
    else:
        return None
    options = scales if "nearest" in mode else [bool(align_corners), *scales]
    return getattr(aten, str(name)).default, x, lengths, *options


def _scaled(m: Tracer, length: Any, scale: Any) -> Any:
    is_whole = not is_traced(scale) and scale % 1 == 0
    return length * int(scale) if is_whole else m.invoke(int, length * scale)
