"""A replaced function that takes modules, as a `forward` does. The trace must see their tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.aten.operators import function_name

_MODULE = ""  # no parameter has this name


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def spread(module: torch.nn.Module) -> dict[str, Any]:
    """What stands for a module among the arguments of a line: its tensors by name, and then itself."""
    return {**tensors_of(module), _MODULE: module}


def _is_spread(argument: Any) -> bool:
    return type(argument) is dict and _MODULE in argument


def with_modules(args: Any) -> tuple[Any, ...]:
    return tuple(argument[_MODULE] if _is_spread(argument) else argument for argument in args)


class _Caller(torch.nn.Module):
    def __init__(self, fn: Callable[..., Any], modules: dict[str, torch.nn.Module]) -> None:
        super().__init__()
        self.fn, self.given = fn, torch.nn.ModuleDict(modules)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


class ModuleCall:
    """Calls `fn` with a module for each spread one. As a key, it finds what was registered for `fn`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = fn, function_name(fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        modules = {str(i): argument[_MODULE] for i, argument in enumerate(args) if _is_spread(argument)}
        # A second run, or a hook on saved tensors, gives other tensors than the module has.
        others = {
            f"given.{i}.{name}": args[int(i)][name]
            for i, module in modules.items()
            for name, own in tensors_of(module).items()
            if args[int(i)].get(name, own) is not own
        }
        if not others:
            return self.__wrapped__(*with_modules(args), **kwargs)
        return torch.func.functional_call(
            _Caller(self.__wrapped__, modules), others, with_modules(args), kwargs
        )

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == getattr(other, "__wrapped__", other) or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def like(replaced: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, taking its modules in the way that `replaced` does."""
    return ModuleCall(fn) if isinstance(replaced, ModuleCall) else fn
