"""A jitted nn.Module: another face of the same module, and an instance of its class."""

from __future__ import annotations

import copy
import dis
import functools
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from sferic.function import JittedFunction, loaded_options, saved_options
from sferic.interpreter.lookasides.table import tracing_lookaside
from sferic.interpreter.suspension import passes_result_on
from sferic.ir.private import distributed_private, module_private
from sferic.ir.private.dynamo_private import hidden_from_dynamo
from sferic.module_classes import class_like
from sferic.options import Options
from sferic.submodules import Submodules, is_watched
from sferic.tracing.tracer import Tracer, Transparent

_Function = Callable[..., Any]


class JittedModule(torch.nn.Module, Transparent):
    """Every attribute is the original's, but methods are bound to this object, and reach compiled code."""

    __slots__ = ("__wrapped__", "sferic_function", "sferic_methods", "sferic_submodules")
    __wrapped__: torch.nn.Module
    sferic_function: JittedFunction
    sferic_methods: dict[tuple[Any, _Function], _Function]  # so that two reads of a method are equal
    sferic_submodules: Submodules
    __deepcopy__ = None  # the original's would give a plain module

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        fill = functools.partial(object.__setattr__, self)
        fill("__class__", class_like(type(module), JittedModule))
        fill("__dict__", module.__dict__)
        fill("__wrapped__", module)
        fill("sferic_function", JittedFunction(module, options))
        fill("sferic_methods", {})
        fill("sferic_submodules", Submodules(options))
        distributed_private.share_fsdp_state(module, self)

    def __init_subclass__(cls) -> None:
        """Keeps the hook of the original's class from registering this one."""

    def __setstate__(self, state: tuple[torch.nn.Module, Options]) -> None:
        JittedModule.__init__(self, state[0], loaded_options(state[1]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (
            object.__new__,
            (JittedModule,),
            (self.__wrapped__, saved_options(self.sferic_function.options)),
        )

    def __copy__(self) -> JittedModule:
        return JittedModule(copy.copy(self.__wrapped__), self.sferic_function.options)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.__wrapped__

    @hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = _original(self)
        if distributed_private.has_fsdp_hooks(module):  # they run around the trace of `forward`
            return module_private.plain_call(self)(*args, **kwargs)
        return _call(self, module, args, kwargs)

    @hidden_from_dynamo
    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        module = _original(self)
        value = getattr(module, name)
        is_method = type(value) is MethodType and type(value.__func__) is FunctionType
        if is_method and value.__self__ is module:
            return _rebound(self, name, value.__func__)
        if name == "forward":
            return _compiled_callable(self, value)
        if is_method and isinstance(value.__self__, torch.nn.Module) and name not in vars(module):
            return _borrowed(self, value)
        return value

    def __getattr__(self, name: str) -> Any:
        """Only to raise the original's error."""
        if name in JittedModule.__slots__:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        module = self.__wrapped__
        # A method that was read here goes back as it was, so the original stays eager and can be pickled.
        is_own = type(value) is MethodType and value.__self__ is self
        setattr(module, name, MethodType(_unwrapped(value.__func__), module) if is_own else _unwrapped(value))
        if name == "__class__":  # as `fully_shard` and parametrizations assign it
            object.__setattr__(self, name, class_like(value, JittedModule))
            distributed_private.share_fsdp_state(self, module)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.sferic_function)


_OWN = frozenset(
    (*JittedModule.__slots__, "__call__", "__copy__", "__deepcopy__", "__reduce_ex__", "__setstate__",
     "__prepare_scriptable__", "__setattr__", "__delattr__", "__repr__")
)  # fmt: skip
_OF_EVERY_MODULE = frozenset(dir(torch.nn.Module))
_TAKE_THE_JITTED_ONE = frozenset(("modules", "named_modules", module_private.PLAIN_CALL))

# These skip `__getattribute__`, for the sake of cached calls.
_original, _function, _submodules = (
    vars(JittedModule)[name].__get__ for name in ("__wrapped__", "sferic_function", "sferic_submodules")
)


def _call(jitted: JittedModule, fn: _Function, args: Any, kwargs: Any) -> Any:
    function = _function(jitted)
    options = function.options
    if (options.frozen or options.strict) and (submodules := _submodules(jitted)).is_running():
        # Neither option is a promise about a method that trains the module, exports it or counts its work.
        if is_watched():
            return fn(*args, **kwargs)
        if options.frozen and torch.is_grad_enabled():
            return submodules.call(_original(jitted), fn, args, kwargs)
    return function.call(fn, args, kwargs)


# ----- Methods. Libraries take `__func__` from one and bind it anew, so `self` may be the original.


def _rebound(jitted: JittedModule, name: str, fn: _Function) -> MethodType:
    if name in _TAKE_THE_JITTED_ONE:
        return MethodType(fn, jitted)
    is_torchs = name in _OF_EVERY_MODULE or str(fn.__module__).startswith("torch.")
    wrap = _compiled if name == "forward" else _on_original if is_torchs else _reaching
    methods = jitted.sferic_methods
    return MethodType(methods.get((wrap, fn)) or methods.setdefault((wrap, fn), wrap(fn)), jitted)


def _compiled(fn: _Function) -> _Function:
    @functools.wraps(fn)
    def compiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, JittedModule):
            return fn(self, *args, **kwargs)
        return _call(self, MethodType(fn, _original(self)), args, kwargs)

    return compiled


def _on_original(fn: _Function) -> _Function:
    """For the methods that torch defines, such as `to` and `apply`. They call no module."""

    @functools.wraps(fn)
    def on_original(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = _without_jit(self)
        result = fn(module, *args, **kwargs)
        return self if result is module else result

    return on_original


def _reaching(fn: _Function) -> _Function:
    """The method's Python runs as it is. Its calls to the module and to submodules are compiled."""
    if not any("CALL" in instruction.opname for instruction in dis.get_instructions(fn)):
        return fn  # Lightning calls dozens of empty hooks in each step

    @functools.wraps(fn)
    def reaching(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, JittedModule):
            return fn(self, *args, **kwargs)
        return self.sferic_submodules.compiled_during(self.__wrapped__, fn, (self, *args), kwargs)

    return reaching


def _compiled_callable(jitted: JittedModule, fn: _Function) -> _Function:
    """For a `forward` that has been replaced with something other than a method."""

    @functools.wraps(fn, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return _call(jitted, fn, args, kwargs)

    return compiled


def _borrowed(jitted: JittedModule, method: MethodType) -> _Function:
    """A wrapper such as PEFT's hands out the methods of the model inside it."""

    @functools.wraps(method, updated=())
    def borrowed(*args: Any, **kwargs: Any) -> Any:
        return jitted.sferic_submodules.compiled_during(jitted.__wrapped__, method, args, kwargs)

    return borrowed


def _without_jit(module: Any) -> Any:
    return module.__wrapped__ if isinstance(module, JittedModule) else module


def _inner_code(*wraps: Callable[..., _Function]) -> list[CodeType]:
    return [code for wrap in wraps for code in wrap.__code__.co_consts if type(code) is CodeType]


_OF_METHODS = _inner_code(_compiled, _on_original, _reaching)
_OF_CALLABLES = _inner_code(_compiled_callable, _borrowed)


def _unwrapped(fn: Any) -> Any:
    is_wrapper = type(fn) is FunctionType and fn.__code__ in (*_OF_METHODS, *_OF_CALLABLES)
    return fn.__wrapped__ if is_wrapper else fn


# ----- Inside a trace, a jitted module is the original.


@tracing_lookaside(JittedModule.__getattribute__)
def _attribute(m: Tracer, jitted: JittedModule, name: str) -> Any:
    if name in _OWN:
        return m.invoke(object.__getattribute__, jitted, name)
    return m.attribute(m.attribute(jitted, "__wrapped__"), name)


@tracing_lookaside(*_OF_METHODS)
@passes_result_on
def _call_method(wrapper: _Function, m: Tracer, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.attribute(wrapper, "__wrapped__"), (m.invoke(_without_jit, module), *args), kwargs)


@tracing_lookaside(*_OF_CALLABLES)
@passes_result_on
def _call_callable(wrapper: _Function, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.attribute(wrapper, "__wrapped__"), args, kwargs)
