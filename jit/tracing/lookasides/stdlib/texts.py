"""Text that is made of symbolic numbers, of tensors, or of strings that change from call to call.

The epilogue makes it, long after the program could have handled an error. So a rule defers only what cannot
fail on some values and succeed on others, and tries it on an example now.
"""

from __future__ import annotations

import collections
import json
import operator
import re
import string
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.sizes import FLOAT_LIMITS, fits
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import TracedInt, is_traced
from sferic.ir.tree import leaves
from sferic.tracing import kinds
from sferic.tracing.deferred import Deferred, examples, is_unknown, place
from sferic.tracing.lookasides.stdlib import output
from sferic.tracing.native_methods import words
from sferic.tracing.snapshots import is_single_number
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_DEEPEST = 16  # since a container may hold itself


def _later(m: Tracer, fn: Any, /, *args: Any) -> Any:
    if m.is_inspected(key := place(m)):
        return DECLINED
    for number in leaves(args, TracedInt):
        fits(from_torch(number), FLOAT_LIMITS)  # Python refuses to format a huge one
    return Deferred(m, key, fn(*examples(args)), fn, *args)


def _is_text(value: Any) -> bool:
    return type(value) is str or (type(value) is Deferred and value.cls is str)


def _holds_unknown(value: Any, depth: int = _DEEPEST) -> bool:
    """This only chooses between two ways that are both right, so it needs no guard."""
    if type(value) in _DICTS:
        value = [*value.values()]
    if type(value) is list or issubclass(type(value), tuple):
        items = value if type(value) is list else tuple.__iter__(value)
        return depth > 0 and any(_holds_unknown(item, depth - 1) for item in items)
    return is_unknown(value) or kinds.is_tensor(value)


# ----- Strings from outside. The prologue can work on those, so a question about one guards only the answer.

_ANSWERS = (bool, int, float, str, bytes, list, tuple)
_OPERATORS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, operator.add)
_NEVER_FAIL = words(
    "upper lower title capitalize casefold strip lstrip rstrip removeprefix removesuffix replace "
    "ljust rjust center zfill"
)


def _is_plain(value: Any) -> bool:
    return all(type(leaf) in operations.SCALARS for leaf in leaves(value)) and type(value) not in (list, dict)


def _in_prologue(m: Tracer, fn: Any, args: tuple[Any, ...]) -> Any:
    known = [arg for arg in args if type(arg) is Deferred and arg.source and arg.cls in (str, bytes)]
    others = [arg for arg in args if not any(arg is each for each in known)]
    if not known or not all(type(a) in (*operations.SCALARS, tuple, slice) and _is_plain(a) for a in others):
        return DECLINED
    try:
        answer = fn(*examples(args))
    except Exception:
        known[0].refuse()
    if type(answer) not in _ANSWERS:
        return DECLINED
    operands = [arg.source if type(arg) is Deferred else _spelled(arg) for arg in args]
    source = Source(f"{{}}({', '.join(['{}'] * len(args))})", fn, *operands)
    if type(answer) not in (str, bytes):
        return m.provenance.adopt_varying(answer, source)
    m.provenance.check_type(source, type(answer))  # which also finds out whether it raises
    return Deferred(m, place(m), answer, source=source, made_from=known)


def _spelled(value: Any) -> Any:
    is_slice = type(value) is slice
    return Source("slice({}, {}, {})", value.start, value.stop, value.step) if is_slice else value


@lookaside(
    *_OPERATORS, tuple.__contains__, bool, int, float, stage=BEFORE_C, arity=range(1, 3), with_original=True
)
def _operate(fn: Any, m: Tracer, *args: Any) -> Any:
    if Deferred not in map(type, args):
        return DECLINED
    if (answer := _in_prologue(m, fn, args)) is not DECLINED:
        return answer
    return _join(m, "", args) if fn is operator.add and all(map(_is_text, args)) else DECLINED


@lookaside(len, arity=ONE)
def _length(m: Tracer, value: Any) -> Any:
    return _in_prologue(m, len, (value,)) if type(value) is Deferred else DECLINED


@lookaside(when=lambda fn: getattr(fn, "__objclass__", None) in (str, bytes), stage=BEFORE_C)
def _method(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or Deferred not in map(type, args) or fn.__name__ in ("__hash__", "format", "format_map"):
        return DECLINED
    if (answer := _in_prologue(m, fn, args)) is not DECLINED:
        return answer
    is_slicing = fn is str.__getitem__ and type(args[-1]) is slice
    never_fails = (is_slicing or fn.__name__ in _NEVER_FAIL) and _is_text(args[0]) and _is_plain(args[1:])
    return _later(m, fn, *args) if never_fails else DECLINED


# ----- Formatting


@lookaside(str, repr, ascii, format, stage=BEFORE_C, arity=range(1, 3), with_original=True)
@lookaside(int.__repr__, float.__repr__, stage=BEFORE_C, arity=ONE, with_original=True)
def _spell(fn: Any, m: Tracer, value: Any, *spec: Any) -> Any:
    if not _holds_unknown(value) or (spec and (fn is not format or type(spec[0]) is not str)):
        return DECLINED
    if _is_text(value) and fn in (str, format) and not any(spec):
        return value
    if is_traced(value) or _is_text(value):
        is_character = any(text.endswith("c") for text in spec)  # which not every integer is
        return DECLINED if is_character else _later(m, fn, value, *spec)
    is_number = type(value) is Deferred and value.cls is int
    return DECLINED if any(spec) or is_number or kinds.is_tensor(value) else output.text_later(m, fn, value)


@lookaside(
    json.encoder.encode_basestring, json.encoder.encode_basestring_ascii, arity=ONE, with_original=True
)
def _quote(fn: Any, m: Tracer, text: Any) -> Any:
    return _later(m, fn, text) if type(text) is Deferred and _is_text(text) else DECLINED


def join(separator: str, *parts: str) -> str:
    return separator.join(parts)


@lookaside(str.join, stage=BEFORE_C, arity=TWO)
def _join(m: Tracer, separator: Any, items: Any) -> Any:
    if not m.deferred_keys and type(items) in (list, tuple) and m.provenance.find(items) is None:
        return DECLINED
    if type(separator) is not str or m.lookup(m.type_of(items), "__iter__") is MISSING:
        return DECLINED
    parts = list(operations.each(m, items))  # which may be what makes the placeholders
    if Deferred not in map(type, parts) or not all(map(_is_text, parts)) or m.is_inspected(key := place(m)):
        m.exposure.deeply(parts)
        return separator.join(parts)
    start = parts[0].recipe if type(parts[0]) is Deferred else ()
    is_growing = start and start[0] is join and start[1] == separator  # and would otherwise nest deeply
    recipe = (*start, *parts[1:]) if is_growing else (join, separator, *parts)
    return Deferred(m, key, separator.join(examples(parts)), *recipe, made_from=parts)


@lookaside(str.format)
def _format(m: Tracer, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _holds_unknown((args, kwargs)):
        return DECLINED
    return m.invoke(string.Formatter().vformat, template, args, kwargs)


_FIELD = re.compile(r"%(?:\((\w*)\))?([-#0 +]*\d*(?:\.\d*)?)(.?)", re.DOTALL)
# What `%` does to an operand first, by the letter of its field.
_CONVERSIONS: dict[str, Any] = {"s": str, "r": repr, "a": ascii, **dict.fromkeys("diu", int)}
_CONVERSIONS |= dict.fromkeys("eEfFgG", float) | dict.fromkeys("oxX")


@lookaside(operator.mod, str.__mod__, stage=BEFORE_C, arity=TWO)
def _percent(m: Tracer, template: Any, operand: Any) -> Any:
    """Field by field, so that the interpreter sees each conversion."""
    if type(template) is not str or not _holds_unknown(operand):
        return DECLINED
    fields = [field for field in _FIELD.finditer(template) if field[0] != "%%"]
    if (values := _operands(m, [field[1] for field in fields], operand)) is None:
        return DECLINED
    if not all(_suits(m, value, field[3]) for field, value in zip(fields, values)):
        return DECLINED
    parts, start = [], 0
    for field, value in zip(fields, values):
        convert, letter = _CONVERSIONS[field[3]], "s" if field[3] in "ra" else field[3]
        if letter == "s" or _holds_number(m, value) or (convert is int and is_traced(value)):
            value = m.invoke(convert, value)
        single = f"%{field[2]}{letter}"
        text = _later(m, operator.mod, single, (value,)) if is_unknown(value) else DECLINED
        parts += [template[start : field.start()] % (), single % (value,) if text is DECLINED else text]
        start = field.end()
    return _join(m, "", [*parts, template[start:] % ()])


def _operands(m: Tracer, names: list[str | None], operand: Any) -> list[Any] | None:
    """One for each field. None if they do not match."""
    if names and None not in names and type(operand) is dict:
        return [operations.get_item(m, operand, name) for name in names]
    values = list(operations.each(m, operand)) if issubclass(m.type_of(operand), tuple) else [operand]
    return values if [None] * len(values) == names else None


def _suits(m: Tracer, value: Any, letter: str) -> bool:
    if letter not in _CONVERSIONS or letter in "sra":
        return letter in _CONVERSIONS
    is_number = type(value) in (int, float, bool) or is_traced(value)
    return is_number or (_holds_number(m, value) and _CONVERSIONS[letter] is not None)


def _holds_number(m: Tracer, value: Any) -> bool:
    return m.type_of(value) is torch.Tensor or is_single_number(value)


# ----- JSON

_JSON_OPTIONS = words("skipkeys ensure_ascii indent separators sort_keys default")


class _NotPlain(Exception):
    pass


def _plain_copy(m: Tracer, value: Any, depth: int = _DEEPEST) -> Any:
    """Of data that the encoder needs no help with."""
    if type(value) in (list, tuple) and depth:
        return [_plain_copy(m, item, depth - 1) for item in operations.each(m, value)]
    if type(value) in _DICTS and depth:
        items = list(operations.each(m, m.invoke(m.attribute(value, "items"))))
        if all(type(key) in (str, int) for key, _ in items):
            return {key: _plain_copy(m, item, depth - 1) for key, item in items}
    if m.type_of(value) in (str, int, float, bool, type(None)) or (
        type(value) is Deferred and value.cls is list and value.source is None
    ):
        return value
    raise _NotPlain


def dumps(data: Any, options: tuple[tuple[str, Any], ...]) -> str:
    return json.dumps(data, **dict(options))


@lookaside(json.dumps)
def _dumps(m: Tracer, /, *args: Any, **options: Any) -> Any:
    """Interpreted, the encoder would branch on whether each float is finite."""
    needed = tuple((name, value) for name, value in options.items() if name != "default")
    if len(args) != 1 or not options.keys() <= _JSON_OPTIONS or not _is_plain(needed):
        return DECLINED
    try:
        data = _plain_copy(m, args[0])
    except _NotPlain:
        return DECLINED
    return _later(m, dumps, data, needed) if _holds_unknown(data) else dumps(data, needed)
