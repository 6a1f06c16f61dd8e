"""How the table of lookasides finds its rows."""

import math
import weakref

from sferic.interpreter.lookasides.table import BEFORE_C, CALL, DECLINED, ONE, Lookasides


def _ask(table, fn, /, *args, **kwargs):
    return table.answer(CALL, "machine", fn, args, kwargs)


def _make_closure():
    return lambda: None


def test_rows_are_asked_from_the_particular_to_the_general():
    fn, asked = _make_closure(), []

    def declining(name):
        return lambda *given: asked.append((name, *given)) or DECLINED

    first, second = Lookasides(), Lookasides()
    first(when=callable)(declining("test"))
    first(fn)(declining("older"))
    first(_make_closure().__code__)(declining("code"))
    second(of_class=type(fn))(declining("class"))
    second(of_class=type)(declining("another class"))
    second(fn, with_original=True)(declining("newer"))
    second(fn, stage=BEFORE_C)(declining("another stage"))

    assert _ask(Lookasides(first, second), fn, 1) is DECLINED
    assert asked == [
        ("newer", fn, "machine", 1),
        ("older", "machine", 1),
        ("code", fn, "machine", 1),
        ("test", fn, "machine", 1),
        ("class", fn, "machine", 1),
    ]


def test_other_arguments_go_to_the_next_row():
    table = Lookasides()
    table(when=callable)(lambda fn, m, /, *args, **kwargs: "rule")
    table(math.log, arity=ONE)(lambda m, x: None)
    assert _ask(table, math.log, 1) is None
    assert _ask(table, math.log, 1, 2) == _ask(table, math.log, 1, fn=2) == "rule"
    with table.without_rows_for(math.log):
        assert _ask(table, math.log, 1) == "rule"
    assert _ask(table, math.log, 1) is None


def test_a_function_in_c_is_tested_once_and_a_later_rule_still_applies():
    table, tested = Lookasides(), []
    table(when=tested.append)(lambda fn, m: "never")
    assert _ask(table, len) is _ask(table, len) is DECLINED
    assert tested == [len]
    table(when=callable)(lambda fn, m: "later")
    assert _ask(table, len) == "later"


def test_asking_keeps_no_object_of_the_programs_alive():
    table, items, closure = Lookasides(), set(), _make_closure()
    table(when=callable)(lambda fn, m: DECLINED)
    references = weakref.ref(items), weakref.ref(closure)
    _ask(table, items.add)
    _ask(table, closure)
    del items, closure
    assert [reference() for reference in references] == [None, None]
