"""A table of rules for ATen operators. Decompositions, shapes and views each have one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from sferic.ir.aten.traits import table_keys
from sferic.ir.private.torch_private import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])


class Rules(dict[str, Callable[..., Any]]):
    def register(self, names: str) -> Callable[[Function], Function]:
        """A decorator. Spaces separate the names: "add.Tensor" for one overload, "add" for all the others.

        A name also covers the form that works in place. It need not exist in every release of torch.
        """

        def add(rule: Function) -> Function:
            for name in names.split():
                if self.setdefault(name, rule) is not rule:
                    raise ValueError(f"{name} has a rule already")
            return rule

        return add

    def find(self, op: object) -> Callable[..., Any] | None:
        keys = table_keys(op) if isinstance(op, OpOverload) else ()
        return next((self[key] for key in keys if key in self), None)
