"""Run each collective and custom operator once per call, however often the call begins again.

A call may be attempted several times: by a trace that leaves at a guard, by the tracer when it needs a
value, by another trace, eagerly, and again for a second derivative. Writes to inputs and random draws are
taken back in between, but these operators cannot be. So an attempt logs what they gave, and the next
attempt is handed that instead of running them.
"""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sferic.ir.aten import operators
from sferic.ir.distributed import collectives
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.runtime import randomness
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.tree import leaves, map_leaves


class Keep(enum.Enum):
    NOTHING = "no other attempt can follow"
    REFERENCES = "nothing overwrites what the operator reads or gives"
    COPIES = "anything may be overwritten"


@dataclasses.dataclass(frozen=True)
class _Slot:
    position: int


@dataclasses.dataclass(frozen=True)
class LoggedCall:
    """What one operator did. `tensors` are the contents of the operands that it wrote, then its results."""

    output: Any  # with a _Slot for each tensor, and None for a work object
    tensors: Sequence[Any]
    unawaited: list[Any]  # the work of an in-place collective. A second wait for a `send` would hang.
    random_state: Snapshot  # after the operator
    error: Exception | None = None


Log = dict[OpOverload, list[LoggedCall]]


def is_logged(op: Any) -> bool:
    return (
        isinstance(op, OpOverload)
        and op.namespace != "aten"
        and not op.is_view
        and not collectives.is_wait(op)
    )


class _Delivery:
    """A collective's results are copied at the wait, since waiting any sooner could deadlock."""

    def __init__(self, record: LoggedCall, targets: list[torch.Tensor]) -> None:
        self.record: LoggedCall | None = record
        self.targets = targets
        self.work = collectives.work_that_calls(self._deliver)

    def _deliver(self) -> None:
        record, self.record = self.record, None
        if record is not None:
            with _unobserved():
                while record.unawaited:
                    record.unawaited.pop().wait()
                for tensor in record.tensors:
                    distributed_private.wait_tensor(tensor)
                _fill(self.targets, record.tensors)

    def close(self, is_wanted: bool) -> None:
        self.record = self.record if is_wanted else None
        self._deliver()
        with _unobserved():
            for tensor in self.targets:
                distributed_private.wait_tensor(tensor)  # makes torch forget the work
        self.targets, self.work.on_wait = [], lambda: None


class Attempt:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._counts: collections.Counter[OpOverload] = collections.Counter()
        self._deliveries: list[_Delivery] = []

    def close(self, is_complete: bool) -> None:
        """An abandoned attempt waits for nothing: its collectives go on, for the next attempt to collect."""
        while self._deliveries:
            self._deliveries.pop(0).close(is_complete)

    def run(self, op: OpOverload, args: Any, kwargs: Any, keep: Keep, perform: Any = None) -> Any:
        """`perform` stands in for the operator, if an executor has replaced it."""
        position, perform = self._counts[op], perform or op
        self._counts[op] += 1
        if position < len(records := self._log.get(op, [])):
            return self._repeat(records[position], op, args, kwargs)
        if keep is Keep.NOTHING:
            return perform(*args, **kwargs)
        self._log[op] = records
        is_collective = collectives.is_collective(op)
        # A collective goes on in the background, so it gets operands that nothing else will touch.
        is_apart = is_collective and keep is Keep.COPIES
        with _unobserved():
            given, named = map_leaves(torch.clone, (args, kwargs), torch.Tensor if is_apart else ())
        try:
            output = perform(*given, **named)
        except Exception as error:
            records.append(
                dataclasses.replace(_record(op, given, named, None, not is_collective), error=error)
            )
            raise
        records.append(_record(op, given, named, output, keep is Keep.COPIES and not is_collective))
        return self._repeat(records[-1], op, args, kwargs) if is_apart else output

    def run_ahead(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run an operator before its turn. When that comes, it gives the same again."""
        try:
            return self.run(op, args, kwargs, Keep.COPIES)
        finally:
            self._counts[op] -= 1

    def _repeat(self, record: LoggedCall, op: OpOverload, args: Any, kwargs: Any) -> Any:
        targets = _written(op, args, kwargs)
        with _unobserved():
            results = record.tensors[len(targets) :]
            if record.error is None and collectives.is_collective(op):
                targets += map(torch.empty_like, results)
                self._deliveries.append(delivery := _Delivery(record, targets))
                if collectives.is_functional(op):
                    for tensor in targets:
                        distributed_private.register_work(tensor, delivery.work)
                return map_leaves(
                    lambda leaf: targets[leaf.position] if type(leaf) is _Slot else delivery.work.boxed(),
                    record.output,
                )
            _fill(targets, record.tensors)
            targets += map(_exact_copy, results)
        record.random_state.restore()
        if record.error is not None:
            raise record.error
        return map_leaves(lambda slot: targets[slot.position], record.output, _Slot)


def _unobserved() -> Any:
    return torch_private.below_autograd(torch_private.dispatch_keys())


def _written(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if collectives.is_in_place(op):
        return leaves(collectives.written_argument(op, args), torch.Tensor)
    return list(operators.written_operands(op, args, kwargs, torch.Tensor))


def _record(op: OpOverload, args: Any, kwargs: Any, output: Any, copies: bool) -> LoggedCall:
    tensors, results = _written(op, args, kwargs), leaves(output, torch.Tensor)
    tensors += [result for result in results if not any(result is tensor for tensor in tensors)]
    slots = {id(tensor): _Slot(position) for position, tensor in enumerate(tensors)}
    count = len(_written(op, args, kwargs))
    if copies:
        with _unobserved():
            tensors = [*map(torch.clone, tensors[:count]), *map(_exact_copy, tensors[count:])]
    devices = [tensor.device for tensor in (*tensors, *leaves((args, kwargs), torch.Tensor))]
    generators = [] if collectives.is_collective(op) else randomness.generators((args, kwargs), devices)
    return LoggedCall(
        output=map_leaves(lambda leaf: slots.get(id(leaf)), output),
        tensors=tensors,
        unawaited=leaves(output, torch.ScriptObject),
        random_state=Snapshot(generators),
    )


def _fill(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, this keeps gaps and zero strides, on which generated kernels may rely."""
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Intercepting(torch_private.DispatchMode):
    def __init__(self, attempt: Attempt, keep: Keep) -> None:
        super().__init__()
        self.attempt, self.keep = attempt, keep

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(torch_private.has_dispatch_handler, types)):
            return NotImplemented  # the subclass goes first, and this sees what it does
        if not is_logged(func):
            return func(*args, **(kwargs or {}))
        if torch_private.is_composite(func):
            with _Intercepting(self.attempt, self.keep):
                return torch_private.call_composite(func, args, kwargs or {})
        return self.attempt.run(func, args, kwargs or {}, self.keep)


# ----- Eager attempts

_is_eager: contextvars.ContextVar[bool] = contextvars.ContextVar("is_eager", default=False)


def run_eagerly(log: Log, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not log:
        return fn(*args, **kwargs)
    attempt, token = Attempt(log), _is_eager.set(True)
    try:
        with _Intercepting(attempt, Keep.NOTHING):
            return fn(*args, **kwargs)
    finally:
        _is_eager.reset(token)
        attempt.close(is_complete=True)


def is_in_eager_attempt() -> bool:
    """A jitted function that is called from one runs eagerly too, since its operators may be in the log."""
    return _is_eager.get()


# ----- Compiled attempts

_attempt: contextvars.ContextVar[Attempt] = contextvars.ContextVar("attempt")


@contextmanager
def attempting(log: Log) -> Iterator[None]:
    """Run bound symbols that come from `logging`."""
    attempt, is_complete = Attempt(log), False
    token = _attempt.set(attempt)
    try:
        yield
        is_complete = True
    finally:
        _attempt.reset(token)
        attempt.close(is_complete)


def has_logged_operators(bound: BoundSymbol) -> bool:
    return Effect.OPAQUE in bound.effects and any(is_logged(op.sym.fn) for op in _parts(bound))


def forget(log: Log, completed: Sequence[BoundSymbol]) -> None:
    """These lines will not run again. What an earlier attempt did beyond them is left for the next lines."""
    for op in (op.sym.fn for bound in completed if has_logged_operators(bound) for op in _parts(bound)):
        if is_logged(op) and (rest := log.pop(op, [])[1:]):
            log[op] = rest


def logging(bound_symbols: Sequence[BoundSymbol], count: int, exposed: set[Storage]) -> list[BoundSymbol]:
    """All of these take from the log, and the first `count` add to it. Callers may overwrite `exposed`."""
    written = {tensor.storage for bound in bound_symbols for tensor in bound.writes}
    result = list(bound_symbols)
    for position, bound in enumerate(bound_symbols):
        if has_logged_operators(bound):
            keep = _what_to_keep(bound, written, exposed) if position < count else Keep.NOTHING
            fn = functools.partial(_entry_point(bound), keep)
            result[position] = bound.replace(
                sym=dataclasses.replace(bound.sym, fn=fn, path=None, syntax=None)
            )
    return result


def _parts(bound: BoundSymbol) -> list[BoundSymbol]:
    return list(bound.operators())


def _what_to_keep(bound: BoundSymbol, written: set[Storage], exposed: set[Storage]) -> Keep:
    for op in (op for op in _parts(bound) if is_logged(op.sym.fn)):
        in_flight = op.operands if collectives.is_collective(op.sym.fn) else []
        tensors = [p for p in (*op.results, *in_flight) if isinstance(p, TensorProxy)]
        is_exposed = any(p.storage in exposed for p in op.results if isinstance(p, TensorProxy))
        is_overwritten = any(tensor.storage.may_alias(written) for tensor in tensors)
        if op.writes or is_exposed or is_overwritten or collectives.is_in_place(op.sym.fn):
            return Keep.COPIES
    return Keep.REFERENCES


def _entry_point(bound: BoundSymbol) -> Callable[..., Any]:
    """A dispatch mode finds the operators under any call. A call that is one operator needs none."""
    (first, *others), fn = _parts(bound), bound.sym.fn
    is_whole = not others and (first.operands, first.results) == (bound.operands, bound.results)
    if is_whole and not bound.differentiable and (not first.writes or first.args == bound.args):
        return functools.partial(_run_operator, first.sym.fn, fn)
    return functools.partial(_run_call, fn)


def _run_operator(op: OpOverload, fn: Any, keep: Keep, /, *args: Any, **kwargs: Any) -> Any:
    return _attempt.get().run(op, args, kwargs, keep, fn)


def _run_call(fn: Any, keep: Keep, /, *args: Any, **kwargs: Any) -> Any:
    with _Intercepting(_attempt.get(), keep):
        return fn(*args, **kwargs)


# ----- A log that waits for a backward pass


def take_tensors(log: Log) -> tuple[Log, list[torch.Tensor]]:
    """The log without its tensors, and those, for autograd to save as it saves any other."""
    hollow = {
        op: [dataclasses.replace(r, tensors=[None] * len(r.tensors)) for r in records]
        for op, records in log.items()
    }
    return hollow, [tensor.detach() for records in log.values() for r in records for tensor in r.tensors]


def with_tensors(hollow: Log, tensors: Iterable[torch.Tensor]) -> Log:
    supply = iter(tensors)
    return {
        op: [dataclasses.replace(r, tensors=[next(supply) for _ in r.tensors]) for r in records]
        for op, records in hollow.items()
    }
