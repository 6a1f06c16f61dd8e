"""Give each nest of a kernel its schedule."""

from __future__ import annotations

from sferic.executors.kernels.form import Kernel
from sferic.executors.triton.partials import Plan
from sferic.executors.triton.products import plan_product
from sferic.executors.triton.rows import plan_rows
from sferic.executors.triton.tiled_products import plan_tiled_product
from sferic.executors.triton.tiles import plan_tiles


def emit(kernel: Kernel) -> Plan:
    plan = Plan(kernel)
    if kernel.product is not None and kernel.product.weights:
        plan_tiled_product(plan, kernel.product)
    for nest in kernel.nests:
        if kernel.product is not None:
            plan_product(plan, nest, kernel.product)
        elif any(loop.reductions or loop.scans for loop in nest.loops):
            plan_rows(plan, nest)
        else:
            plan_tiles(plan, nest)
    return plan
