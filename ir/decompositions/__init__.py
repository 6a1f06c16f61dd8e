"""Rules that spell ATen operators in prims. Importing a module of rules registers them."""

from sferic.ir.decompositions import movement, normalization, pointwise, reductions
from sferic.ir.decompositions.registry import decompose

__all__ = ["decompose", "movement", "normalization", "pointwise", "reductions"]
