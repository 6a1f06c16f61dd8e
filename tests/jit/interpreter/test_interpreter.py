"""`sferic.interpret` gives what CPython gives. tools/cpython_tests.py runs CPython's far larger suite."""

import asyncio
import sys
import traceback
import weakref

import cpython_tests
import pytest

import sferic

PROGRAMS = []


def program(fn):
    PROGRAMS.append(fn)
    return fn


@program
def exceptions_chain_and_finally_runs():
    log = []
    for divisor in (0, 1, 2):
        try:
            try:
                if 1 / divisor == 1:
                    continue
                break
            except ZeroDivisionError:
                raise KeyError(sys.exc_info()[0].__name__)  # noqa: B904
            finally:
                log.append(divisor)
        except KeyError as error:
            log += [error.args, type(error.__context__), bool(traceback.extract_tb(error.__traceback__))]
    return log, sys.exc_info()


@program
def cleared_context_stays_cleared():
    def fail():
        error = KeyError()
        try:
            raise error
        finally:
            error.__context__ = None

    try:
        raise ValueError
    except ValueError:
        try:
            fail()
        except KeyError as error:
            return error.__context__


@program
def exception_groups():
    log = []
    try:
        try:
            raise ExceptionGroup("all", [KeyError(1), ValueError(2), TypeError(3)])
        except* KeyError as group:
            log.append(repr(group))
        except* ValueError:
            raise
    except ExceptionGroup as rest:
        log.append(repr(rest))
    return log


@program
def generators_delegate():
    log = []

    def inner():
        try:
            log.append((yield 1))
            yield 2
        except KeyError:
            return "caught"

    def outer():
        try:
            yield (yield from inner())
        finally:
            log.append("closed")

    generator = outer()
    return next(generator), generator.send("sent"), generator.throw(KeyError()), generator.close(), log


@program
def coroutines():
    async def numbers():
        for number in range(3):
            yield await asyncio.sleep(0, number)

    async def total():
        return [number async for number in numbers()]

    steps = total()
    while True:
        try:
            steps.send(None)
        except StopIteration as stop:
            return stop.value


@program
def classes():
    class Base:
        def __radd__(self, other):
            return "base"

        def __hash__(self):
            return 2**70

    class Derived(Base):
        size: int = 2
        doubled = size * 2

        def __radd__(self, other):
            return super().__radd__(other), __class__.__name__

    return 1 + Derived(), Derived.doubled, Derived.__annotations__, hash(Base())


@program
def patterns():
    def describe(value):
        match value:
            case [first, *rest] if rest:
                return first, rest
            case {"key": int(number), **rest}:
                return number, rest
            case complex(real=0) | None:
                return "nothing"

    return [describe(value) for value in ([1, 2], [1], {"key": 1, "other": 2}, 1j, None, "ab")]


@program
def scopes_and_calls():
    def f(a, /, b=2, *rest, c, **more):
        return sorted(locals().items())

    late = [lambda: i for i in range(2)]  # noqa: B023
    first, *others = (total := 3), total + 1, f"{total!r:>{total}}"
    return f(1, *others, **{"c": 3, "a": first}), [fn() for fn in late]


@program
def code_compiled_at_run_time():
    namespace = {}
    exec("def f(x: int): pass", namespace)
    return namespace["f"].__annotations__, eval(" len(namespace)")


@program
def bad_conversion():
    class Odd:
        def __float__(self):
            return "1"

    return float(Odd())


@program
def unbound_variable():
    value = 1
    del value
    return value  # noqa: F821


@program
def endless_recursion():
    class Endless:
        def __getitem__(self, key):
            return sum(self[key] for _ in "a")

    return Endless()[0]


@program
def tracebacks_show_the_programs_lines():
    def fail(table):
        return 1 + table["missing"]

    try:
        try:
            fail({})
        finally:
            pass
    except KeyError as error:
        return [(e.filename, e.name, e.lineno, e.colno) for e in traceback.extract_tb(error.__traceback__)]


@program
def frames_of_callers():
    def inner():
        return sys._getframe(1).f_code.co_name, sys._getframe().f_back.f_lineno, sys.getrecursionlimit()

    return inner()


@program
def handled_exceptions_release_their_values():
    class Payload:
        pass

    payload = Payload()
    reference = weakref.ref(payload)
    try:
        raise KeyError(payload)
    except KeyError:
        del payload
    return reference()


@program
def class_hooks():
    log = []

    class Meta(type):
        @classmethod
        def __prepare__(cls, name, bases, **options):
            return {"given": options.pop("flavour", None)}

        def __new__(cls, name, bases, namespace, **options):
            return super().__new__(cls, name, bases, namespace)

    class Alias:
        def __mro_entries__(self, bases):
            log.append(len(bases))
            return (dict,)

    class Made(Alias(), metaclass=Meta, flavour=3):
        pass

    return Made.given, Made.__bases__, log


NEWER_SYNTAX = {
    (3, 12): "type Pair[T] = tuple[T, Later]; Later = int; result = str(Pair.__value__)",
    (3, 13): "class Box[T = int]: pass\nresult = Box.__type_params__[0].__default__",
    (3, 14): "def f(a: Later): pass\nLater = 3; result = f.__annotations__, t'{Later!r:>2} x'.values",
}


@program
def newer_syntax():
    namespaces = {source: {} for version, source in NEWER_SYNTAX.items() if sys.version_info >= version}
    return [exec(source, names) or names["result"] for source, names in namespaces.items()]


def outcome(fn):
    try:
        return fn()
    except RecursionError:
        return RecursionError  # its message depends on where the limit was met
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_same_as_cpython(fn):
    assert outcome(sferic.interpret(fn)) == outcome(fn)


def test_nothing_runs_natively():
    def inner():
        return [square for square in (n * n for n in range(3))]  # noqa: C416

    ran, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and ran.append(frame.f_code.co_filename))
    try:
        result = sferic.interpret(lambda: inner())()
    finally:
        sys.setprofile(before)
    assert result == [0, 1, 4] and ran and __file__ not in ran


@pytest.mark.parametrize("module", ["except_star", "raise", "scope", "super", "with", "generators"])
def test_cpythons_own(module):
    if not cpython_tests.exists(module):
        pytest.skip("this Python comes without its tests")
    outcomes = cpython_tests.results(module)
    failures = {test.rpartition(".")[2] for test, (error, _) in outcomes.items() if error}
    assert len(outcomes) > 20
    assert failures <= {"test_attrs"}  # see docs/conformance.md


def test_newer_python_runs_eagerly_with_one_warning(monkeypatch):
    monkeypatch.setattr(sferic.interpreter.bytecode, "IS_SUPPORTED", False)
    f = sferic.jit(lambda n: n + 1)
    with pytest.warns(UserWarning, match="knows CPython 3.11, 3.12, 3.13, 3.14") as caught:
        assert [f(1), f(2)] == [2, 3]
    assert len(caught) == 1
