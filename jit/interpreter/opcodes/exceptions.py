"""Opcodes for raising and handling exceptions, and for `with`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from sferic.interpreter import attributes
from sferic.interpreter.bytecode import EXIT_METHOD_DEPTH, Instruction
from sferic.interpreter.frame import MISSING, NULL, Frame
from sferic.interpreter.native import mro
from sferic.interpreter.opcodes.table import opcode, replaces
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine

_CAUSE = BaseException.__dict__["__cause__"]

opcode("LOAD_ASSERTION_ERROR")(lambda f, i: f.stack.append(AssertionError))


def _instance(m: Machine, value: Any, what: str) -> BaseException:
    if isinstance(value, type) and issubclass(value, BaseException):
        cls, value = value, m.invoke(value)
        if not isinstance(value, BaseException):
            raise TypeError(
                f"calling {cls!r} should have returned an instance of BaseException, not {type(value)}"
            )
    if not isinstance(value, BaseException):
        raise TypeError(f"{what} must derive from BaseException")
    return value


def _reraise(f: Frame, error: BaseException) -> NoReturn:
    f.reraising, f.keeps_traceback = error, True
    raise error


@opcode("RAISE_VARARGS")
def raise_varargs(f: Frame, i: Instruction) -> None:
    m = f.machine
    if i.arg == 0:
        handled = m.handled_exception()
        if handled is None:
            raise RuntimeError("No active exception to reraise")
        _reraise(f, handled)
    value, *causes = f.pop(i.arg)
    error = _instance(m, value, "exceptions")
    if isinstance(error, m.uncatchable):
        raise Abort(Reason.UNCATCHABLE, type(error).__name__)
    for cause in causes:
        m.write_field(error, _CAUSE, None if cause is None else _instance(m, cause, "exception causes"))
    f.reraising = None
    if m.handled_exception() not in (None, error):
        error.__context__ = None  # the main loop links it anew
    raise error


opcode("RERAISE")(lambda f, i: _reraise(f, f.stack.pop()))


@opcode("PUSH_EXC_INFO")
def push_exc_info(f: Frame, i: Instruction) -> None:
    f.stack.insert(-1, f.handling)
    f.handling = f.stack[-1]


@opcode("POP_EXCEPT")
def pop_except(f: Frame, i: Instruction) -> None:
    f.handling = f.stack.pop()


def _classes(pattern: Any) -> tuple[Any, ...]:
    classes = pattern if isinstance(pattern, tuple) else (pattern,)
    if not all(isinstance(cls, type) and BaseException in mro(cls) for cls in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return classes


def _matches(error: Any, pattern: Any) -> bool:
    return any(cls in mro(type(error)) for cls in _classes(pattern))


@opcode("CHECK_EXC_MATCH")
def check_exc_match(f: Frame, i: Instruction) -> None:
    f.stack[-1] = _matches(f.stack[-2], f.stack[-1])


@opcode("END_ASYNC_FOR")
def end_async_for(f: Frame, i: Instruction) -> None:
    _, error = f.pop(2)
    if not isinstance(error, StopAsyncIteration):
        _reraise(f, error)


@opcode("CLEANUP_THROW")
def cleanup_throw(f: Frame, i: Instruction) -> None:
    _reraise(f, f.stack.pop())  # SEND has already dealt with a delegate that stops


# ----- except*


@opcode("CHECK_EG_MATCH")
def check_group_match(f: Frame, i: Instruction) -> None:
    error, pattern = f.pop(2)
    if any(issubclass(cls, BaseExceptionGroup) for cls in _classes(pattern)):
        raise TypeError("catching ExceptionGroups with except* is not allowed. Use except instead.")
    match, rest = None, error
    if _matches(error, pattern):
        match, rest = (
            error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error]),
            None,
        )
    elif isinstance(error, BaseExceptionGroup):
        match, rest = f.machine.invoke(attributes.get(f.machine, error, "split"), pattern)
    f.stack += [rest, match]
    if match is not None:
        f.handling = match


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for part in error.exceptions for leaf in _leaves(part)]
    return [error]


@replaces(2, "PREP_RERAISE_STAR")
def prepare_reraise(m: Machine, i: Instruction, original: BaseException, raised: list[Any]) -> Any:
    """Parts of the original that were raised again or never matched regain its structure."""
    raised = [error for error in raised if error is not None]
    if not isinstance(original, BaseExceptionGroup):
        return raised[0] if raised else None
    known = set(map(id, _leaves(original)))
    is_part = [isinstance(e, BaseExceptionGroup) and known.issuperset(map(id, _leaves(e))) for e in raised]
    kept = {id(leaf) for error, part in zip(raised, is_part) if part for leaf in _leaves(error)}
    remaining = original.subgroup(lambda error: id(error) in kept)
    errors = [error for error, part in zip(raised, is_part) if not part]
    if remaining is not None:
        errors.append(remaining)
    return BaseExceptionGroup("", errors) if len(errors) > 1 else errors[0] if errors else None


# ----- with


def _bound_to_manager(m: Machine, manager: Any, name: str, names_it: bool = True) -> Any:
    cls = m.type_of(manager)
    if (method := m.lookup(cls, name)) is MISSING:
        protocol = f"{'asynchronous ' * name.startswith('__a')}context manager protocol"
        missed = f" (missed {name} method)" * names_it
        raise TypeError(f"'{cls.__name__}' object does not support the {protocol}{missed}")
    return attributes.bind(m, method, manager, cls)


@opcode("BEFORE_WITH", "BEFORE_ASYNC_WITH")
def before_with(f: Frame, i: Instruction) -> None:
    m, manager, prefix = f.machine, f.stack.pop(), "a" * (i.name == "BEFORE_ASYNC_WITH")
    enter = _bound_to_manager(m, manager, f"__{prefix}enter__", names_it=False)
    f.stack += [_bound_to_manager(m, manager, f"__{prefix}exit__"), m.invoke(enter)]


opcode("LOAD_SPECIAL")(
    lambda f, i: f.stack.extend((_bound_to_manager(f.machine, f.stack.pop(), i.value), NULL))
)


@opcode("WITH_EXCEPT_START")
def with_except_start(f: Frame, i: Instruction) -> None:
    error = f.stack[-1]
    f.stack.append(f.machine.invoke(f.stack[-EXIT_METHOD_DEPTH], type(error), error, error.__traceback__))
