"""Remember which form the gradient of a result had, where a class's gradients come in several.

A backward trace is made for one form, such as a DTensor's placements. Converting another gradient to fit
would be work that eager does not do, a collective for one. So such a gradient goes through torch's autograd,
and the next trace expects it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from sferic.ir.adapters.registry import adapter_of
from sferic.ir.proxies import SubclassTensorProxy


class SeenGradients:
    """For one jitted function. Each result is learnt once, so that it cannot recompile without end."""

    def __init__(self) -> None:
        self._by_result: dict[Hashable, SubclassTensorProxy] = {}

    def count(self) -> int:
        return len(self._by_result)

    def expected(self, key: Hashable, guess: SubclassTensorProxy) -> SubclassTensorProxy:
        return self._by_result.get(key, guess)

    def note(self, key: Hashable, gradient: Any) -> None:
        if (form := adapter_of(type(gradient)).form_of_gradient(gradient)) is not None:
            self._by_result.setdefault(key, form)
