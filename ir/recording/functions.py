"""Record a call of a torch function that no subclass handles.

Most functions only run operators, and `_record` takes them as they are. The others have a rule here, by
name. A rule answers the call by itself, or hands `_record` a call that does the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic.ir.aten import operators
from sferic.ir.private import opaque_private, torch_private
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording import (
    cudnn_recurrent,
    doubles,
    function_kinds,
    older_torch,
    recurrent,
    skipped_checks,
    updates,
)
from sferic.ir.recording.stand_in import StandIn, class_of
from sferic.ir.sizes import is_from_data
from sferic.ir.symbolic.traced import TracedInt, traced
from sferic.ir.symbols import Effect, Symbol, numbers_in
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

REQUIRES_GRAD = Symbol(
    "requires_grad_", torch.Tensor.requires_grad_, path="torch.Tensor.requires_grad_", runs_users_code=True
)
_OPERATORS = (torch_private.OpOverload, torch_private.OpOverloadPacket)


class _TorchCall(NamedTuple):
    """Its tensors are stand-ins."""

    name: str
    fn: Any
    args: Any
    kwargs: Any

    @property
    def is_on_tensor(self) -> bool:
        return bool(self.args) and isinstance(self.args[0], torch.Tensor)


_Rule = Callable[["Recorder", _TorchCall], Any]
_RULES: dict[str, _Rule] = {}


def handle(recorder: Recorder, fn: Any, args: Any, kwargs: Any) -> Any:
    name = operators.function_name(fn)
    if name == torch_private.TENSOR_HOOKS and args[1:] == (None,):
        return None  # autograd clears them on a tensor that a custom function has changed in place
    is_transformed = recorder.functorch.sees((args, kwargs))
    if is_transformed and (result := recorder.functorch.handle(name, fn, args, kwargs)) is not NotImplemented:
        return result
    if name in function_kinds.REFUSED:
        recorder.abort(function_kinds.REFUSED[name], name)
    is_setter = getattr(fn, "__name__", None) == "__set__"
    call = _TorchCall(name, fn, *recorder.tensors.stand_ins((args, kwargs)))
    if not is_setter and recorder.opaque_calls.takes(*call):
        with recorder.calling(name):
            return recorder.opaque_calls.record(*call)
    return (_set_attribute if is_setter else _RULES.get(name, _record))(recorder, call)


def _rule(names: Iterable[str]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        for name in names:
            assert name not in _RULES, name
            _RULES[name] = rule
        return rule

    return register


# ----- The usual call


def _record(recorder: Recorder, call: _TorchCall, formula: Any = None) -> Any:
    """A `formula` gives the call's parts in place of the function itself."""
    tensors, args, kwargs = recorder.tensors, call.args, call.kwargs
    if recorder.functorch.sees((args, kwargs)):
        return recorder.functorch.run(call.name, call.fn, args, kwargs)
    fn = operators.canonical_function(call.fn) if call.is_on_tensor else call.fn
    if recorder.numbers.keys and isinstance(fn, _OPERATORS):  # whose parser refuses some traced integers
        args, kwargs = map_leaves(traced, (args, kwargs), TracedInt)  # which is plain once it has been fixed
    symbol, whole_calls = operators.call_symbol(fn), recorder.whole_calls
    known = len(recorder.numbers.keys)
    try:
        if symbol.name in function_kinds.QUERIES and symbol.name != "type":  # which may also convert
            return tensors.visible(fn(*args, **kwargs))
        if formula is None and whole_calls.has_fixed_sizes_before(symbol.name, (args, kwargs)):
            formula = functools.partial(whole_calls.call, fn)
        with (
            recorder.calling(symbol.name),
            recorder.collecting() as parts,
            _keeping_out_whole(recorder, call),
        ):
            run = functools.partial(_run, formula or _with_markers(recorder, fn, call), symbol, args, kwargs)
            record = functools.partial(recorder.record, symbol, run, args, kwargs)
            result = whole_calls.watch(symbol.name, record, (args, kwargs))
    except Exception:
        recorder.numbers.blame_since(known, f"`{symbol.name}`")  # torch may have read sizes from tensors
        recorder.numbers.blame(numbers_in(tensors.proxies((args, kwargs))), f"`{symbol.name}`")
        raise
    is_harmless = symbol.name == "type" or result is NotImplemented or tensors.has_wrappers_in(args)
    only_tensors = result is not None and all(isinstance(leaf, torch.Tensor) for leaf in leaves(result))
    if not (parts or is_harmless or only_tensors):
        recorder.abort(Reason.NOT_OPERATORS, symbol.name)
    return tensors.visible(result)


def _run(fn: Any, symbol: Symbol, args: Any, kwargs: Any) -> Any:
    result = older_torch.call(fn, args, kwargs)
    skipped_checks.record(symbol.name, args, kwargs)
    return result


def _with_markers(recorder: Recorder, fn: Any, call: _TorchCall) -> Any:
    """`fn`, made to keep floats symbolic if it can be. Subclasses and torch.func have other formulas."""
    if call.name not in doubles.ROWS or not recorder.numbers.keys or not call.args:
        return fn
    is_handled = recorder.functorch.is_used or recorder.tensors.has_wrappers_in((call.args, call.kwargs))
    if is_handled or not _is_torchs_own(fn):
        return fn

    def marking(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = recorder.numbers.doubles.marked(call.name, args, kwargs)
        return older_torch.call(fn, args, kwargs)

    return marking


def _is_torchs_own(fn: Any) -> bool:
    """A custom operator may have any name."""
    return not isinstance(fn, _OPERATORS) or str(fn).startswith("aten.")


def _keeping_out_whole(recorder: Recorder, call: _TorchCall) -> AbstractContextManager[Any]:
    """Under a dispatch mode, some composite operators take a path that does not write to `out`."""
    arguments = call.args, call.kwargs
    if call.kwargs.get("out") is None or recorder.tensors.has_wrappers_in(arguments):
        return nullcontext()
    is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in leaves(arguments, StandIn))
    return nullcontext() if is_tracked else torch_private.no_autograd()


@_rule(updates.FORMULAS)
def _update(recorder: Recorder, call: _TorchCall) -> Any:
    tensors = leaves((call.args, call.kwargs), torch.Tensor)
    is_plain = all(type(t) is StandIn for t in tensors) and not isinstance(call.fn, _OPERATORS)
    if not is_plain or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return _record(recorder, call)
    original = _with_markers(recorder, call.fn, call)
    return _record(recorder, call, functools.partial(updates.run, recorder, call.name, original))


@_rule(["lstm", "gru", "rnn_tanh", "rnn_relu", opaque_private.PAD_SEQUENCE])
def _over_sequences(recorder: Recorder, call: _TorchCall) -> Any:
    if any(type(lengths) is StandIn and lengths.dtype is torch.int64 for lengths in call.args[1:2]):
        recorder.abort(Reason.NEEDS_INTERPRETER, "a packed sequence")
    if cudnn_recurrent.is_for_cudnn(call.name, call.args):
        return _record(recorder, call, functools.partial(cudnn_recurrent.layers, recorder, call.name))
    return _record(recorder, call, recurrent.formula(recorder, call.name, call.fn, call.args))


# ----- Attributes


@_rule(function_kinds.PROPERTY_GUARDS)
def _read_property(recorder: Recorder, call: _TorchCall) -> Any:
    if call.is_on_tensor:
        depend_on_property(recorder, call.name, call.args[0])
    return _record(recorder, call)


def depend_on_property(recorder: Recorder, name: str, tensor: torch.Tensor) -> None:
    proxy = recorder.proxy(tensor)
    for other, real in list(recorder.tensors.inputs.items()):
        if other is proxy or _share_memory(other, proxy):
            with recorder.paused():
                recorder.host.depend_on(real, function_kinds.PROPERTY_GUARDS[name])


@_rule(["requires_grad_"])
def _set_attribute(recorder: Recorder, call: _TorchCall) -> Any:
    name, tensor = call.name.rstrip("_"), call.args[0]
    wanted = [*call.args[1:], *call.kwargs.values(), True][0]
    if name == "data":
        if not _is_same_view(*recorder.tensors.proxies((tensor, wanted))):  # as at the end of `x.data -= y`
            recorder.host.access_state(name, tensor, wanted)
    elif name != "requires_grad" or type(wanted) is not bool:
        recorder.abort(Reason.TENSOR_ATTRIBUTE, name)
    elif tensor.requires_grad != wanted and recorder.tensors.is_input(tensor):
        recorder.host.access_state(name, tensor, wanted)
    elif tensor.requires_grad != wanted:
        tensor.requires_grad_(wanted)
        line = REQUIRES_GRAD.bind(recorder.proxy(tensor), wanted)
        recorder.add(line.replace(effects=Effect.OPAQUE, differentiable=wanted))
    return recorder.tensors.visible(tensor) if call.name.endswith("_") else None


@_rule(["detach_", torch_private.VERSION])
def _access_state(recorder: Recorder, call: _TorchCall) -> Any:
    return recorder.tensors.visible(recorder.host.access_state(call.name, *call.args, *call.kwargs.values()))


def _share_memory(a: Any, b: Any) -> bool:
    return isinstance(a, TensorProxy) and isinstance(b, TensorProxy) and a.storage is b.storage


def _is_same_view(a: Any, b: Any) -> bool:
    return _share_memory(a, b) and a.layout.is_same(b.layout)


# ----- From a tensor to a Python value


@_rule(function_kinds.VALUE_READS)
def _read_value(recorder: Recorder, call: _TorchCall) -> Any:
    tensor = call.args[0]
    return (
        _value(recorder, call.name, call.fn, tensor) if type(tensor) is StandIn else _record(recorder, call)
    )


@_rule(["__format__"])
def _format(recorder: Recorder, call: _TorchCall) -> str:
    tensor, spec = call.args
    if tensor.dim() or class_of(tensor) is not torch.Tensor:
        recorder.abort(Reason.FORMATS_TENSOR, "format")
    return format(_value(recorder, "item", torch.Tensor.item, tensor), spec)


def _value(recorder: Recorder, name: str, fn: Any, tensor: StandIn) -> Any:
    """As a variable where that is allowed, and otherwise under a guard."""
    if name != "tolist" and (tensor.numel() != 1 or (name == "__index__" and tensor.is_floating_point())):
        with recorder.unrecorded():
            fn(torch.empty([*map(int, tensor.shape)], dtype=tensor.dtype))  # raises eager's error
    if name in ("item", "tolist") and recorder.numbers.can_read(tensor):
        return recorder.numbers.read(getattr(torch.Tensor, name), tensor)
    if name == "__bool__" and (truth := recorder.numbers.counters.truth(tensor.sferic_proxy)) is not None:
        return truth
    read = Symbol("bool", bool, path="bool") if name == "__bool__" else operators.call_symbol(fn)
    return recorder.guard_on(read.bind(tensor.sferic_proxy, output=Proxy()))


# ----- Functions that would read a tensor or a symbolic number without an operator


@_rule(function_kinds.CONSTRUCTORS)
def _construct(recorder: Recorder, call: _TorchCall) -> Any:
    if any(leaves(data, StandIn) for data in call.args if isinstance(data, (list, tuple))):
        recorder.abort(Reason.LIST_OF_TENSORS, call.name)
    may_be_symbolic = call.name in ("tensor", "as_tensor") and recorder.numbers.keys and len(call.args) == 1
    made = recorder.numbers.as_tensor(call.args[0], call.kwargs) if may_be_symbolic else None
    return _record(recorder, call) if made is None else made


@_rule(["__getitem__", "__setitem__"])
def _subscript(recorder: Recorder, call: _TorchCall) -> Any:
    tensor, key, *assigned = call.args
    args = (*recorder.numbers.subscript(tensor, key), *assigned)
    return _record(recorder, call._replace(args=args), _put if assigned and _puts_a_count(*args) else None)


def _puts_a_count(tensor: Any, key: Any, value: Any) -> bool:
    """Whether it assigns as many rows as data says. Torch would ask if that is one, to drop the dimension."""
    indices = key if type(key) is tuple else (key,)
    if not (indices and all(type(t) is StandIn and t.dim() for t in (tensor, value, *indices))):
        return False
    masks = [index.dim() for index in indices if index.dtype in (torch.bool, torch.uint8)]
    positions = [index.dim() for index in indices if index.dtype not in (torch.bool, torch.uint8)]
    rank = tensor.dim() - sum(masks) - len(positions) + max(positions, default=1)
    return is_from_data(value.sferic_proxy.shape[0]) and value.dim() <= rank


def _put(tensor: Any, key: Any, value: Any) -> None:
    tensor.index_put_(key if type(key) is tuple else (key,), value)


@_rule(["tensor_split"])
def _split_at_positions(recorder: Recorder, call: _TorchCall) -> Any:
    rest = [
        _value(recorder, "tolist", torch.Tensor.tolist, argument) if type(argument) is StandIn else argument
        for argument in call.args[1:]
    ]
    return _record(recorder, call._replace(args=(*call.args[:1], *rest)))
