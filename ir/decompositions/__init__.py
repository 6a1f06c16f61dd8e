"""Rules that spell ATen operators in prims. Importing a module of rules registers them."""

from sferic.ir.decompositions import (
    backward,
    movement,
    normalization,
    pointwise,
    pooling,
    reductions,
    resizing,
    scans,
)
from sferic.ir.decompositions.registry import decompose

__all__ = [
    "backward",
    "decompose",
    "movement",
    "normalization",
    "pointwise",
    "pooling",
    "reductions",
    "resizing",
    "scans",
]
