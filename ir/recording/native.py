"""Record a call without the interpreter: its Python runs once, as it is, and only torch's part is kept."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from sferic.ir import subclasses
from sferic.ir.autograd import engine
from sferic.ir.autograd.functions import apply_function
from sferic.ir.errors import Abort, Crash, DeferredError, Refusal, UnsupportedError, UntraceableBackward
from sferic.ir.mode import Mode
from sferic.ir.names import Names
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy
from sferic.ir.recorded import Ending, Recorded, Signature
from sferic.ir.recording import stand_in
from sferic.ir.recording.host import Host
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.symbols import BoundSymbol, Symbol
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

_RETURNABLE = (torch.Tensor, type(None), int, float, complex, str, torch.dtype, torch.device)


@dataclasses.dataclass(kw_only=True)
class NativeRecording:
    """A recording, and what it assumes beyond the layouts of its inputs."""

    recorded: Recorded
    arguments: list[Any]  # a proxy for each tensor, and each number as it is
    captured: dict[Proxy, torch.Tensor]  # other tensors that the function has reached, such as parameters
    tracked: set[Proxy]  # inputs that need gradients
    properties: dict[tuple[Proxy, str], Any]  # what the function has asked of inputs, and the answers
    queries: dict[Callable[[], Any], Any]  # what it has asked of torch
    written_wrappers: list[Proxy]


def record_natively(
    program: Callable[..., Any] | Trace, args: Sequence[Any], new_recorder: Callable[..., Recorder] = Recorder
) -> NativeRecording:
    """`args` are tensors and numbers, and stay unchanged. A trace must be a first one."""
    opaque_backwards: set[type] = set()
    while True:
        try:
            return _NativeHost(opaque_backwards, new_recorder).record(program, args)
        except UntraceableBackward as untraceable:
            opaque_backwards.add(untraceable.function)
        except (Refusal, Crash) as failure:
            raise failure.error from None
        except DeferredError as deferred:
            raise deferred.__cause__ or deferred from None
        except Abort as abort:
            raise UnsupportedError(abort.with_hint()) from None
        finally:
            torch.clear_autocast_cache()  # it may hold casts of stand-ins


def property_of(tensor: torch.Tensor, attribute: str) -> Any:
    answer = getattr(tensor, attribute)
    return answer() if callable(answer) else answer


class _NativeHost(Host):
    def __init__(self, opaque_backwards: set[type], new_recorder: Callable[..., Recorder]) -> None:
        self.opaque_backwards = opaque_backwards
        self._recorder = new_recorder(self)
        self._proxies: dict[int, Proxy] = {}  # by the id of a real input
        self._given: set[int] = set()  # the ids of the arguments, and of their inner tensors
        self._properties: dict[tuple[Proxy, str], Any] = {}
        self._queries: dict[Callable[[], Any], Any] = {}

    def declare_input(self, tensor: torch.Tensor, proxy: Proxy) -> None:
        self._proxies[id(tensor)] = proxy

    def depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        self._properties[self._proxies[id(tensor)], attribute] = property_of(tensor, attribute)

    def rely_on(self, query: Callable[[], Any], answer: Any) -> None:
        self._queries.setdefault(query, answer)

    def is_fresh(self, wrapper: torch.Tensor) -> bool:
        """One that was there before the call holds nothing that the call was given or has made."""
        return any(
            id(inner) in self._given
            or self._recorder.tensors.is_made_here(inner)
            or (is_wrapper(inner) and self.is_fresh(inner))
            for inner in leaves(subclasses.members(wrapper), torch.Tensor)
        )

    def record(self, program: Callable[..., Any] | Trace, args: Sequence[Any]) -> NativeRecording:
        recorder, tensors, mode = self._recorder, self._recorder.tensors, Mode.current()
        fn = self._function_of(program) if isinstance(program, Trace) else program
        with torch_private.preserved_dispatch_keys(), recorder.recording():
            arguments = tensors.proxies(list(args))
            self._given = set(self._proxies)
            recorded = self._end(fn(*args), mode)
            written = [self._proxies[id(wrapper)] for wrapper in tensors.changed_input_wrappers()]
        with torch_private.no_torch_function():
            tracked = {proxy for proxy, real in tensors.inputs.items() if real.requires_grad}
        return NativeRecording(
            recorded=recorded,
            arguments=arguments,
            captured={
                p: tensors.inputs[p]
                for p in recorded.computation.args
                if id(tensors.inputs[p]) not in self._given
            },
            tracked=tracked,
            properties=self._properties,
            queries=self._queries,
            written_wrappers=written,
        )

    def _function_of(self, trace: Trace) -> Callable[..., Any]:
        """Custom functions in a trace can be handed to the recorder, unlike those that Python calls."""

        def rerouted(bound: BoundSymbol) -> BoundSymbol:
            cls = getattr(bound.sym.fn, "__self__", None)
            if not (isinstance(cls, type) and issubclass(cls, torch.autograd.Function)):
                return bound
            return bound.replace(sym=Symbol(cls.__name__, functools.partial(self._apply, cls)))

        return trace.derive(map(rerouted, trace.bound_symbols), trace.origin).compile().function

    def _apply(self, cls: type, *args: Any) -> Any:
        return apply_function(self._recorder, cls, args, {})

    def _end(self, result: Any, mode: Mode) -> Recorded:
        recorder, tensors = self._recorder, self._recorder.tensors
        if recorder.failure is not None:
            raise recorder.failure
        recorder.runners.check_at_end()
        for leaf in leaves(result):
            if not isinstance(leaf, _RETURNABLE):
                raise UnsupportedError(
                    f"without the interpreter, a function cannot return a {type(leaf).__name__}"
                )
        results, output = leaves(result, torch.Tensor), tensors.proxies(result)
        self._refuse_custom_functions([*tensors.stand_ins(results), *tensors.tracked_inputs()])
        signature = Signature(
            inputs=lambda: list(tensors.inputs),
            output=output,
            origin="Recorded natively",
            mode=mode,
            names=Names(),
            role=lambda proxy: "input",
        )
        return Ending(recorder, results, set(), signature).recorded(catches_operator_errors=False)

    def _refuse_custom_functions(self, ends: list[torch.Tensor]) -> None:
        """Autograd has tied such a node to real inputs and not to stand-ins, so gradients would be lost."""
        with torch_private.no_torch_function():
            roots = [engine.edge_of(tensor) for tensor in ends if tensor.grad_fn is not None]
        for node in engine.nodes_behind(roots, engine.is_accumulator):
            is_unseen = isinstance(node, BackwardCFunction) and engine.custom_backward(node) is None
            if is_unseen and (cls := torch_private.function_of(node)).__module__ != stand_in.__name__:
                raise UnsupportedError(
                    f"the gradient of the custom function {cls.__name__} needs the interpreter"
                )
