"""Know which placements the gradient of a DTensor result will have.

A backward trace is made for certain placements. Redistributing another gradient to fit would be a collective
that eager does not issue. So such a gradient goes through torch's autograd, and the next trace expects it.
"""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import distributed_private
from sferic.ir.private.distributed_private import LOCAL, SPEC
from sferic.ir.proxies import SubclassTensorProxy, TensorProxy


class SeenGradients:
    """For one jitted function. Each result is learnt once, so that it cannot recompile without end."""

    def __init__(self) -> None:
        self._by_result: dict[Any, SubclassTensorProxy] = {}

    def count(self) -> int:
        return len(self._by_result)

    def expected(self, key: Any, result: SubclassTensorProxy) -> SubclassTensorProxy:
        if key in self._by_result:
            return self._by_result[key]
        spec = distributed_private.with_partials_replicated(result.attributes[SPEC])
        local = result.inner[LOCAL].layout._replace(dtype=result.dtype)  # plain, even if that is quantized
        return SubclassTensorProxy(result.cls, result.layout, {LOCAL: TensorProxy(local)}, {SPEC: spec})

    def note(self, key: Any, gradient: Any) -> None:
        if distributed_private.is_dtensor(type(gradient)) and not distributed_private.mask_buffers(gradient):
            local = distributed_private.awaited(getattr(gradient, LOCAL))
            if type(local) is torch.Tensor:
                parts = {LOCAL: TensorProxy(Layout.of(local))}, {SPEC: getattr(gradient, SPEC)}
                self._by_result.setdefault(
                    key, SubclassTensorProxy(type(gradient), Layout.of(gradient), *parts)
                )
