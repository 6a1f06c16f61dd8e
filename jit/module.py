"""A jitted nn.Module: another face of the same module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from sferic.function import JittedFunction, loaded_options, saved_options
from sferic.ir.private import distributed_private
from sferic.options import Options
from sferic.tracing.tracer import Transparent


def _forwarded(name: str) -> Callable[..., Any]:
    """A method that the module's class may have overridden."""

    def method(self: JittedModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    method.__name__ = name
    return method


class JittedModule(torch.nn.Module, Transparent):
    """Shares the module's `__dict__`, and with it the parameters, buffers, children, hooks and `training`."""

    __slots__ = ("__wrapped__", "sferic_function")
    __wrapped__: torch.nn.Module
    sferic_function: JittedFunction

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        object.__setattr__(self, "__dict__", module.__dict__)
        object.__setattr__(self, "__wrapped__", module)
        object.__setattr__(self, "sferic_function", JittedFunction(module, options))
        if distributed_private.has_fsdp_hooks(module):
            distributed_private.share_fsdp_state(module, self)

    def __setstate__(self, state: tuple[torch.nn.Module, Options]) -> None:
        JittedModule.__init__(self, state[0], loaded_options(state[1]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (
            object.__new__,
            (JittedModule,),
            (self.__wrapped__, saved_options(self.sferic_function.options)),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if distributed_private.has_fsdp_hooks(self):  # they run around the trace of `forward`
            return distributed_private.call_with_hooks(self, args, kwargs)
        return self.sferic_function.call(self.__wrapped__, args, kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.sferic_function.call(self.__wrapped__.forward, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in JittedModule.__slots__ or name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and issubclass(value, JittedModule):  # `fully_shard` adds a base
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.sferic_function)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]


_MAY_BE_OVERRIDDEN = (
    "train", "eval", "to", "cpu", "cuda", "half", "float", "double", "bfloat16", "apply", "_apply",
    "state_dict", "load_state_dict", "_load_from_state_dict", "requires_grad_", "zero_grad",
    "parameters", "named_parameters", "buffers", "named_buffers",
)  # fmt: skip
for _name in _MAY_BE_OVERRIDDEN:
    setattr(JittedModule, _name, _forwarded(_name))
