"""Compile a torch function or a first trace by itself, with no interpreter, guards or cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from sferic.ir import subclasses
from sferic.ir.autograd.histories import can_rewrite
from sferic.ir.errors import UnsupportedError
from sferic.ir.layout import Layout
from sferic.ir.mode import Mode
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.recording.native import property_of, record_natively
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.runtime.exits import Exit, outcome_key
from sferic.ir.trace import Trace
from sferic.options import Options
from sferic.pipeline import compile_traces
from sferic.runtime.unit import RunEagerly, Unit


class NotAsRecorded(ValueError):
    """A call differs from the one that was recorded, and there is no other trace to turn to."""


class Standalone:
    """One unit, for calls like `example`: tensors of the same layouts, and the same numbers.

    The program's Python runs once, here. Tensors that it reaches by itself, such as parameters, are held and
    read on each call, unless they are in the example too. A trace with symbolic sizes is compiled for the
    sizes of the example.
    """

    def __init__(self, program: Callable[..., Any] | Trace, example: Sequence[Any], options: Options) -> None:
        if _is_intercepted():
            raise UnsupportedError(
                "a call cannot be recorded under a mode of torch's or a transform such as vmap"
            )
        for value in example:
            if not isinstance(value, (torch.Tensor, int, float)):
                raise TypeError(f"the example must be tensors and numbers, got {type(value).__name__}")
        if isinstance(program, Trace):
            _check_example(program, example)
        self._settings = _settings()
        self._recording = record_natively(program, example, options.recorder())
        recorded = self._recording.recorded
        self.unit = Unit(recorded, compile_traces(recorded, options))

    def __call__(self, *args: Any) -> Any:
        with torch_private.no_subclass_function():
            inputs = self._load(args)
        try:
            result = self.unit.run(tuple(inputs[proxy] for proxy in self._recording.recorded.loaded), {})
        except Exit:
            raise NotAsRecorded("the tensors' values lead along another branch than was recorded") from None
        except RunEagerly as error:
            raise error.__cause__ or error from None
        for proxy in self._recording.written_wrappers:
            torch_private.increment_version(inputs[proxy])
        return result

    def _load(self, args: Sequence[Any]) -> dict[Proxy, Any]:
        recording = self._recording
        for name, value in _settings().items():
            if value != self._settings[name]:
                _differs(name, value, self._settings[name])
        for query, answer in recording.queries.items():
            if query() != answer:
                _differs(getattr(query, "__name__", "a setting"), query(), answer)
        if len(args) != len(recording.arguments):
            _differs("the number of arguments", len(args), len(recording.arguments))
        inputs: dict[Proxy, Any] = {}
        for position, (expected, value) in enumerate(zip(recording.arguments, args)):
            if isinstance(expected, Proxy):
                self._match(f"argument {position}", expected, value, inputs)
            elif type(value) is not type(expected) or outcome_key(value) != outcome_key(expected):
                _differs(f"argument {position}", value, expected)
        for proxy, tensor in recording.captured.items():
            self._match(f"the captured tensor {proxy.name}", proxy, tensor, inputs)
        for (proxy, attribute), answer in recording.properties.items():
            if (found := property_of(inputs[proxy], attribute)) != answer:
                _differs(f"`{attribute}` of {proxy.name}", found, answer)
        backward = recording.recorded.backward
        if backward is not None and (written := list(backward.rewritten.values())):
            others = (p for p in inputs if isinstance(p, TensorProxy) and p not in written)
            if not can_rewrite(len(written), *map(inputs.__getitem__, (*written, *others))):
                raise NotAsRecorded(
                    "a written input is a leaf or an unusual view, or shares memory with another"
                )
        return inputs

    def _match(self, what: str, proxy: Any, tensor: Any, inputs: dict[Proxy, Any]) -> None:
        """Add the tensor and its inner tensors to `inputs`."""
        _check_layout(what, proxy, tensor)
        if tensor.requires_grad != (proxy in self._recording.tracked):
            _differs(f"`requires_grad` of {what}", tensor.requires_grad, not tensor.requires_grad)
        if inputs.setdefault(proxy, tensor) is not tensor:
            raise NotAsRecorded(
                f"{what} was the same tensor as another input in the recording, and is not now"
            )
        if isinstance(proxy, SubclassTensorProxy):
            members = subclasses.members(tensor)
            for name, value in proxy.attributes.items():
                if (members.get(name) == value) is not True:
                    _differs(f"`{name}` of {what}", members.get(name), value)
            for name, inner in proxy.inner.items():
                self._match(f"`{name}` of {what}", inner, members.get(name), inputs)


def _check_example(trace: Trace, example: Sequence[Any]) -> None:
    if len(example) != len(trace.args):
        _differs("the number of arguments", len(example), len(trace.args))
    for proxy, value in zip(trace.args, example):
        if isinstance(proxy, (TensorProxy, SubclassTensorProxy)) and proxy.layout.is_static:
            with torch_private.no_subclass_function():
                _check_layout(f"the example for {proxy.name}", proxy, value)


def _check_layout(what: str, proxy: TensorProxy | SubclassTensorProxy, tensor: Any) -> None:
    cls = proxy.cls if isinstance(proxy, SubclassTensorProxy) else torch.Tensor
    is_plain = isinstance(tensor, torch.Tensor) and not is_wrapper(tensor)
    if (torch.Tensor if is_plain else type(tensor)) is not cls:
        _differs(f"the class of {what}", type(tensor).__name__, cls.__name__)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotAsRecorded(f"{what} is sparse or nested, and only strided tensors can be checked")
    found, expected = Layout.of(tensor), proxy.layout.evaluated()
    for field in Layout._fields:
        if field != "offset" and getattr(found, field) != getattr(expected, field):
            _differs(f"`{field}` of {what}", getattr(found, field), getattr(expected, field))


def _is_intercepted() -> bool:
    has_modes = torch_private.torch_function_mode_count() or torch_private.dispatch_mode_count()
    return bool(has_modes or torch_private.is_transformed())


def _settings() -> dict[str, Any]:
    return {
        "the state of autograd and autocast": Mode.current(),
        "the default dtype": torch.get_default_dtype(),
        "the current GPU": torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        "the presence of a mode or a transform": _is_intercepted(),
    }


def _differs(what: str, found: Any, recorded: Any) -> NoReturn:
    raise NotAsRecorded(f"{what} is {found}, but was {recorded} in the recording")
