"""Whatever a call reads may change before the next one."""

import abc
import collections
import contextvars
import dataclasses
import datetime
import enum
import functools
import itertools
import math
import operator
import os
import re
import sys
import threading
import types
import typing
import warnings
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from scenarios import between, falls_back, traces, vector
from torch import nn

import sferic

SCALE = 2


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@traces
def test_global(jit):
    with mock.patch.dict(globals()):
        return between(jit(lambda x: x * SCALE), partial(globals().update, SCALE=3))


@traces
def test_builtin_that_becomes_shadowed(jit):
    with mock.patch.dict(globals()):
        return between(jit(lambda x: x * abs(-2)), partial(globals().update, abs=lambda n: n))


@traces
def test_closure(jit):
    scale = 2
    f = jit(lambda x: x * scale)
    before = between(f)
    scale = 2.5
    return before, between(f)


@traces
def test_scalars_that_compare_equal(jit):
    f = jit(lambda x, k: (x * k, k, 1 / (x.float() * k)))
    return [f(torch.arange(1, 4), k) for k in (1, 1.0, True, 0.0, -0.0, 0, np.float32(2), np.float32(3))]


@traces
def test_nan_argument(jit):
    f = jit(lambda x, k: x + k)
    return [f(vector(), k) for k in (math.nan, math.nan, 1.0)]


class Celsius(float):
    pass


class Count(int):
    pass


class Label(str):
    pass


@traces
def test_subclasses_of_scalars(jit):
    f = jit(lambda x, degrees, count, label: x * degrees + (count + 1) * len(label))
    cases = [(1.5, 1, "a"), (2.5, 1, "a"), (2.5, 7, "a"), (2.5, 7, "abc")]
    return [f(vector(), Celsius(a), Count(b), Label(c)) for a, b, c in cases * 2]


@traces
def test_tensor_metadata(jit):
    f = jit(lambda x: (x + 1, x.stride(), x.dtype, x.requires_grad, isinstance(x, nn.Parameter)))
    x = torch.randn(2, 2)
    return [f(t) for t in (x, x.t(), x[:1], x.double(), x.clone().requires_grad_(), nn.Parameter(x), x)]


@traces
def test_attribute_of_a_tensor(jit):
    f = jit(lambda x: x * getattr(x, "scale", 1))
    tagged = vector()
    tagged.scale = 3
    return f(vector()), f(tagged), f(vector())


@traces
def test_same_object_or_two(jit):
    def f(a, b):
        a.append(1)
        return len(b), a is b

    f, shared = jit(f), []
    return f([], []), f(shared, shared), f([], [])


@traces
def test_same_tensor_or_two(jit):
    f = jit(lambda a, b: a.add_(1) * b)
    x, y = vector(), vector()
    return f(vector(), vector()), f(x, x), f(y, y[:]), x, y


@traces
def test_keywords_and_defaults(jit):
    def f(x, a=1, *, b=2):
        return x * a + b

    g = jit(f)
    changes = partial(setattr, f, "__defaults__", (5,)), partial(f.__kwdefaults__.update, b=9)
    return between(g, *changes), g(vector(), b=1), g(vector(), a=3), g(x=vector())


@traces
def test_replaced_code(jit):
    def f(x):
        return x + 1

    return between(jit(f), partial(setattr, f, "__code__", (lambda x: x - 1).__code__))


@traces
def test_attribute_moves_between_instance_class_and_hook(jit):
    class Base:
        def __getattr__(self, name):
            return 1

    class Settings(Base):
        pass

    settings = Settings()
    changes = [partial(setattr, owner, "k", k) for owner, k in ((Base, 2), (Settings, 3), (settings, 4))]
    return between(
        jit(lambda x: x * settings.k),
        *changes,
        partial(setattr, Settings, "k", property(lambda self: 5)),
        partial(setattr, settings, "__class__", Base),
    )


@traces
def test_slots(jit):
    class Slotted:
        __slots__ = ("k",)

    box = Slotted()
    changes = partial(setattr, box, "k", 2), partial(setattr, box, "k", 3), partial(delattr, box, "k")
    return between(jit(lambda x: x * getattr(box, "k", 1)), *changes)


@traces
def test_mapping_keys_values_and_order(jit):
    table = {"a": 1, "b": 2}

    def f(x):
        for value in table.values():
            x = x * 2 + value
        return x + table.get("c", 0)

    changes = partial(table.update, a=5), lambda: table.update(a=table.pop("a")), partial(table.update, c=3)
    return between(jit(f), *changes)


READERS = {
    "sum": lambda rows: sum(map(sum, rows)),
    "chain": lambda rows: sum(itertools.chain.from_iterable(rows)),
    "starmap": lambda rows: sum(itertools.starmap(lambda *row: len(row), rows)),
    "filter": lambda rows: len(list(filter(None, rows))),
    "filter by function": lambda rows: len(list(filter(lambda row: row, rows))),
    "filterfalse": lambda rows: len(list(itertools.filterfalse(len, rows))),
    "takewhile": lambda rows: len(list(itertools.takewhile(lambda row: row, rows))),
    "compress": lambda rows: sum(itertools.compress([1, 2], rows)),
    "accumulate": lambda rows: len(list(itertools.accumulate(rows))[-1]),
    "groupby": lambda rows: len(list(itertools.groupby([[], *rows[1:]]))),
    "key": lambda rows: max(range(2), key=lambda i: rows[i]),
    "sort key": lambda rows: sorted(range(2), key=rows.__getitem__)[0],
    "cmp_to_key": lambda rows: min(0, 1, key=functools.cmp_to_key(lambda a, b: len(rows[a]) - len(rows[b]))),
    "sentinel": lambda rows: len(list(itertools.islice(iter(lambda: len(rows[1]), 0), 3))),
    "substitution": lambda rows: len(re.compile("a").sub(lambda match: "b" * len(rows[1]), "a")),
    "text": lambda rows: len(f"{rows}") + len("{}".format(rows)) + len("%s" % (rows,)),  # noqa: UP031, UP032
    "format field": lambda rows: len("{0.__self__}".format(rows.copy)),  # noqa: UP030, UP032
    "__call__": lambda rows: (lambda: len(rows[1])).__call__(),
    "namespace": lambda rows: types.SimpleNamespace(a=rows[1]) == types.SimpleNamespace(a=[]),
    "exception": lambda rows: len(str(ValueError(rows))),
    "equality": lambda rows: rows == [[1], []],
    "membership": lambda rows: [] in rows,
    "itemgetter": lambda rows: len(operator.itemgetter(1)(rows)),
    "methodcaller": lambda rows: operator.methodcaller("count", 5)(rows[1]),
    "operator.call": lambda rows: operator.call(lambda: len(rows[1])),
    "zip": lambda rows: len(list(zip(*rows))),
    "match": lambda rows: _matches_empty_tail(rows),
}


def _matches_empty_tail(rows):
    match rows:
        case [_, []]:
            return 1
    return 2


@pytest.mark.parametrize("name", READERS)
def test_nested_lists_that_c_reads(name):
    def scenario(jit):
        rows, read = [[1], []], READERS[name]
        return between(jit(lambda x: x + read(rows)), partial(rows[1].extend, [5, 6]))

    traces(scenario)()


@traces
def test_special_methods_that_c_calls(jit):
    settings = Box(sign=1, name="a")

    class Item:
        def __init__(self, rank):
            self.rank = rank

        def __lt__(self, other):
            return self.rank * settings.sign < other.rank * settings.sign

        def __repr__(self):
            return settings.name

    items = [Item(1), Item(2)]
    f = jit(lambda x: (x * min(items).rank, str(items)))
    return between(f, partial(setattr, settings, "sign", -1), partial(setattr, settings, "name", "b"))


class Live:
    """Each special method reads a list that changes."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        yield from self.numbers

    def __index__(self):
        return len(self.numbers)

    def __rmul__(self, other):
        return len(self.numbers)

    __divmod__ = __rmul__

    def __array__(self, dtype=None, copy=None):
        return np.array(self.numbers)


def _assigned_to_a_slice(live):
    items = []
    items[:] = live
    return len(items)


@pytest.mark.parametrize(
    ("expectation", "read"),
    [
        (traces, lambda live: [5, 6, 7][live]),
        (traces, lambda live: len("abc"[:live]) + len([5, 6, 7][:live])),
        (traces, lambda live: len({0}.union(live))),
        (traces, lambda live: len(dict.fromkeys(live))),
        (traces, lambda live: len(type("Row", (tuple,), {})(live))),
        (falls_back("written in C calls"), _assigned_to_a_slice),
        (falls_back("written in C calls"), lambda live: divmod(live, 1)),
        (falls_back("written in C calls"), lambda live: math.prod([live])),
        (falls_back("written in C calls"), lambda live: len(np.asarray(live))),
    ],
)
def test_protocols_that_c_uses(expectation, read):
    def scenario(jit):
        live = Live([1])
        return between(jit(lambda x: x + read(live)), partial(live.numbers.append, 2))

    debugger = sys.gettrace()
    expectation(scenario)()
    assert sys.gettrace() is debugger


@pytest.mark.parametrize("make", [set, dict.fromkeys, lambda keys: dict(zip(keys, keys))])
def test_keys_that_become_one_object(make):
    def scenario(jit):
        keys = [Box(), Box()]
        return between(jit(lambda x: x + len(make(keys))), partial(keys.__setitem__, 1, keys[0]))

    traces(scenario)()


@traces
def test_dict_with_attribute_access(jit):
    class Settings(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    settings = Settings(k=1)

    def f(x):
        settings.last = x * settings.k

    return between(jit(f), partial(settings.update, k=3), watch=lambda: dict(settings))


@traces
def test_default_repr_and_hash(jit):
    f, boxes = jit(lambda box: repr(box)), [Box(), Box()]
    g = jit(lambda box: hash(box))
    return [(f(box) == repr(box), g(box) == hash(box)) for box in boxes * 2]


@traces
def test_bounded_deque(jit):
    def f(window):
        window.append(1)
        return len(window)

    f = jit(f)
    return [f(collections.deque([0], maxlen)) for maxlen in (1, 2, None) * 2]


@traces
def test_records(jit):
    Pair = collections.namedtuple("Pair", "x k")
    Mode = enum.Enum("Mode", "ADD MULTIPLY")

    @dataclasses.dataclass(frozen=True)
    class Settings:
        mode: Mode

    known = {Settings(Mode.ADD): torch.add, Settings(Mode.MULTIPLY): torch.mul}
    f = jit(lambda pair, settings: known[settings](pair.x, pair.k))
    return [f(Pair(vector(), k), Settings(mode)) for k in (2, 3, 3) for mode in Mode]


@traces
def test_environment_variable(jit):
    with mock.patch.dict(os.environ):
        changes = (partial(os.environ.update, DEMO_SCALE=text) for text in "23")
        return between(jit(lambda x: x * int(os.getenv("DEMO_SCALE", "1"))), *changes)


@traces
def test_thread_local_context_variable_and_weak_reference(jit):
    local, variable, box = threading.local(), contextvars.ContextVar("k", default=1), Box(k=1)
    reference = weakref.ref(box)
    f = jit(lambda x: x * getattr(local, "k", 1) * variable.get() * reference().k)
    return between(
        f, partial(setattr, local, "k", 2), partial(variable.set, 3), partial(setattr, box, "k", 5)
    )


@traces
def test_callables_as_arguments(jit):
    def times(k):
        return lambda x: x * k

    f = jit(lambda x, fn: fn(x))
    functions = [times(2), times(3), partial(torch.add, other=1), partial(torch.add, other=2), torch.sin]
    return [f(vector(), fn) for fn in (*functions, vector().add, vector().add, nn.ReLU(), nn.Tanh())]


@traces
def test_class_registered_with_an_abstract_base(jit):
    class Marked(abc.ABC):  # noqa: B024
        pass

    box = types.SimpleNamespace()
    return between(jit(lambda x: x + isinstance(box, Marked)), partial(Marked.register, type(box)))


@pytest.mark.xfail(
    sys.version_info >= (3, 13), reason="`inspect` makes weak references", raises=sferic.UnsupportedError
)
@traces
def test_protocol(jit):
    @typing.runtime_checkable
    class Sized(typing.Protocol):
        size: int

    box = Box()
    return between(jit(lambda x: x + isinstance(box, Sized)), partial(setattr, box, "size", 1))


@traces
def test_cached_function(jit):
    box = Box(k=2)
    cached = functools.lru_cache(lambda n: torch.arange(n) * box.k)
    return between(jit(lambda x: x + cached(len(x))), partial(setattr, box, "k", 3), cached.cache_clear)


@traces
def test_cached_function_of_a_tensor_that_the_call_makes(jit):
    box = Box(k=2)
    cached = functools.lru_cache(1)(lambda t, shape, shift=0: t.cumsum(0).view(shape) * box.k + shift)

    def f(x):
        y, z = x + 1, x - 1
        first, again = cached(y, x.shape), cached(y, x.shape)
        others = cached(y, x.shape, shift=1), cached(z, x.shape), cached(y, x.shape)
        return first, others, first is again, first is others[-1]

    f = jit(f)
    return between(f, partial(setattr, box, "k", 3)), [f(torch.randn(n)) for n in (5, 6, 900)]


@falls_back("an object made during the call")
def test_cached_function_of_a_new_tensor_with_an_effect(jit):
    seen = []
    cached = functools.lru_cache(lambda t: seen.append(1) or t * 2)
    return between(jit(lambda x: cached(x + 1)), watch=lambda: (len(seen), cached.cache_info().misses))


@traces
def test_flags_of_cudnn_around_work_on_the_cpu(jit):
    def f(x):
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
            return x * 2

    return between(jit(f), watch=lambda: torch.backends.cudnn.enabled)


@falls_back("cudnn")
def test_flags_of_cudnn_that_the_program_reads(jit):
    def f(x):
        with torch.backends.cudnn.flags(enabled=False):
            y = x + torch.backends.cudnn.enabled
        return y * torch.backends.cudnn.enabled

    return between(jit(f), watch=lambda: torch.backends.cudnn.enabled)


@falls_back("lru_cache")
def test_cache_made_during_the_call(jit):
    box = Box(k=2)
    return between(jit(lambda x: x * functools.cache(lambda: box.k)()), partial(setattr, box, "k", 3))


@traces
def test_changes_to_a_module(jit):
    model, handles = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), []
    return between(
        jit(model),
        model.eval,
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(model[0], "bias", None),
        lambda: model.append(nn.Tanh()),
        lambda: handles.append(model[0].register_forward_hook(lambda module, args, out: out + 1)),
        lambda: handles.append(model.register_forward_pre_hook(lambda module, args: args[0] * 2)),
        lambda: [handle.remove() for handle in handles],
        lambda: setattr(model[2], "forward", torch.sin),
    )


@traces
def test_global_module_hook(jit):
    f = jit(nn.Tanh())
    before = between(f)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        during = between(f)
    return before, during, between(f)


@traces
def test_modes_of_the_caller(jit):
    weight = torch.randn(4, 4, requires_grad=True)
    f, x, seen = jit(lambda x: (weight @ x, torch.ones(1))), torch.randn(4, 2), []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")) * 2:
        with mode():
            seen.append(f(x))
    torch.set_default_dtype(torch.float64)
    try:
        return seen, f(x)
    finally:
        torch.set_default_dtype(torch.float32)


@traces
def test_sign_of_nan(jit):
    f = jit(lambda x, number: x * math.copysign(1, number))
    return [f(vector(), number) for number in (math.nan, -math.nan) * 2]


@traces
def test_replaced_bases(jit):
    first, second = type("First", (), {"k": 1}), type("Second", (), {"k": 2})
    value = type("Derived", (first,), {})()
    change = partial(setattr, type(value), "__bases__", (second,))
    return between(jit(lambda x: (x * value.k, isinstance(value, first))), change)


@traces
def test_module_that_is_imported_again(jit):
    def f(x):
        import reloaded

        return x * reloaded.k

    def load(k):
        sys.modules["reloaded"] = types.ModuleType("reloaded")
        sys.modules["reloaded"].k = k

    load(1)
    return between(jit(f), partial(load, 2)), sys.modules.pop("reloaded").k


@pytest.mark.parametrize("read", [str, lambda day: day < datetime.date(2001, 1, 1), lambda day: day.year])
def test_object_written_in_c(read):
    f = sferic.jit(lambda day: read(day))
    with warnings.catch_warnings(action="ignore"):
        for year in (2000, 2001, 2002):
            assert f(datetime.date(year, 1, 1)) == read(datetime.date(year, 1, 1))


@traces
def test_equal_ranges(jit):
    f = jit(lambda numbers: numbers.stop)
    return [f(range(0, stop, 2)) for stop in (3, 4, 3, 4)]


@traces
def test_slot_reached_through_its_descriptor(jit):
    class Slotted:
        __slots__ = ("k",)

    box = Slotted()
    box.k = 1
    f = jit(lambda x: Slotted.k.__set__(box, Slotted.k.__get__(box) + 1))
    return between(f, partial(setattr, box, "k", 1), watch=lambda: box.k)


@traces
def test_name_added_to_an_empty_table(jit):
    table = {}
    f = jit(lambda x: x * table.get("a", 1) + table.get("b", 0))
    return between(f, partial(table.update, b=2), partial(table.update, a=3), table.clear)


def test_what_is_not_read_causes_no_compilation():
    box, log = Box(k=2, unread=0), []

    @sferic.jit(executors=["torch"], strict=True)
    def f(x, box):
        log.append(x)
        return x * box.k

    for unread in range(3):
        f(vector(), Box(k=box.k, unread=unread))
    assert (sferic.stats(f).compiles, len(log)) == (1, 3)


def test_earlier_versions_stay_cached():
    f = sferic.jit(lambda x: x + 1, executors=["torch"], dynamic=False)
    for size in (1, 2, 3) * 2:
        assert f(torch.zeros(size)).tolist() == [1] * size
    assert (sferic.stats(f).compiles, sferic.stats(f).hits) == (3, 3)


def test_endless_recompiling_ends_in_eager():
    f = sferic.jit(lambda x, k: x + k, executors=["torch"], dynamic=False)
    with pytest.warns(UserWarning, match=r"64 times.*args\[1\]") as caught:
        assert [f(torch.zeros(()), k).item() for k in range(70)] == list(range(70))
    assert (len(caught), sferic.stats(f).compiles) == (1, 64)
