"""Stand-ins for built-in functions that look at their caller's frame."""

from __future__ import annotations
import __future__

import builtins
import inspect
import sys
import types
from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, generators, mirrors
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.lookasides.table import lookaside

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine


def _frame(m: Machine) -> Frame:
    assert m.frame is not None
    return m.frame


@lookaside(super)
def _super(m: Machine, *args: Any) -> Any:
    if args:
        return super(*args)
    frame = _frame(m)
    if not frame.code.co_argcount:
        raise RuntimeError("super(): no arguments")
    if "__class__" not in frame.code.co_freevars:
        raise RuntimeError("super(): __class__ cell not found")
    first = frame.variables[0]
    first = m.read_cell(first) if frame.names[0] in frame.code.co_cellvars else first
    free = frame.code.co_freevars
    cls = m.read_cell(frame.variables[free.index("__class__") - len(free)])
    if first is MISSING or cls is MISSING:
        raise RuntimeError("super(): arg[0] deleted" if first is MISSING else "super(): empty __class__ cell")
    return super(cls, first)


@lookaside(locals)
def _locals(m: Machine) -> Any:
    return _frame(m).locals()


@lookaside(vars, arity=range(2))
def _vars(m: Machine, value: Any = MISSING) -> Any:
    found = _locals(m) if value is MISSING else attributes.find(m, value, "__dict__")
    if found is MISSING:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


@lookaside(eval, exec, with_original=True)
def _evaluate(
    fn: Any, m: Machine, source: Any, /, globals: Any = None, locals: Any = None, **options: Any
) -> Any:
    if globals is None:
        globals, locals = _frame(m).globals, _locals(m) if locals is None else locals
    locals = globals if locals is None else locals
    if isinstance(source, (str, bytes, bytearray)):
        blanks: Any = " \t" if isinstance(source, str) else b" \t"
        source = _compile(m, source.lstrip(blanks) if fn is eval else source, "<string>", fn.__name__)
    is_module = type(source) is types.CodeType and not source.co_flags & inspect.CO_OPTIMIZED
    are_namespaces = isinstance(globals, dict) and m.lookup(type(locals), "__getitem__") is not MISSING
    if options or not is_module or source.co_freevars or generators.suspends(source) or not are_namespaces:
        return m.call_native(fn, (source, globals, locals), options)
    table = m.call_native(dict.setdefault, (globals, "__builtins__", m.instance_dict(builtins)), {})
    frame = Frame(m, source, globals, None)
    frame.namespace, frame.builtins = locals, vars(table) if type(table) is types.ModuleType else table
    _, result = m.run(frame)
    return result if fn is eval else None


@lookaside(compile)
def _compile(
    m: Machine,
    /,
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: Any = False,
    *more: Any,
    **options: Any,
) -> Any:
    """`from __future__` imports are inherited from the program's frame, and not from the interpreter's."""
    flags |= 0 if dont_inherit else _frame(m).code.co_flags & __future__.annotations.compiler_flag
    return m.call_native(compile, (source, filename, mode, flags, True, *more), options)


lookaside(globals)(lambda m: _frame(m).globals)
lookaside(dir, arity=range(1))(lambda m: sorted(_locals(m)))


@lookaside(sys.exception)
def _exception(m: Machine) -> Any:
    return m.callers_exception if (error := m.handled_exception()) is None else error


@lookaside(sys.exc_info)
def _exc_info(m: Machine) -> Any:
    error = m.invoke(sys.exception)
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


@lookaside(sys._getframe, arity=range(2))
def _get_frame(m: Machine, depth: int = 0) -> Any:
    frame: Any = m.call_native(mirrors.mirror_with_callers, (m.frame,), {})
    for _ in range(depth):
        if (frame := frame.f_back) is None:
            raise ValueError("call stack is not deep enough")
    return frame


if hasattr(sys, "_getframemodulename"):

    @lookaside(sys._getframemodulename)
    def _module_of_caller(m: Machine, depth: int = 0) -> Any:
        frame = m.frame
        for _ in range(depth):
            frame = frame and frame.caller
        return None if frame is None else m.invoke(dict.get, frame.globals, "__name__")


lookaside(sys.getrecursionlimit)(lambda m: m.depth_limit)
