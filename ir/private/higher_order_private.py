"""The private names of torch behind cond, while_loop, scan and their kin."""

from __future__ import annotations

from typing import Any

from sferic.ir.private.binding import optional, watched


def _part(path: str) -> Any:
    return optional(path, "cond, while_loop and scan may run eagerly")


Operator = watched("torch._ops.HigherOrderOperator")
run_under_dynamo = watched("torch._higher_order_ops.utils._maybe_compile_and_run_fn")
associative_scan_by_halves = _part("torch._higher_order_ops.associative_scan:generic_associative_scan")
flatten, unflatten = _part("torch.utils._pytree.tree_flatten"), _part("torch.utils._pytree.tree_unflatten")
