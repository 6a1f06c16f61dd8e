"""A value that a call only hands on needs no guard, however often it changes."""

import collections
import io
import json
import time
import types
import uuid

import pytest
import torch
from helpers import assert_same, ran_by
from torch import nn
from torch.utils.hooks import RemovableHandle

import sferic
from sferic import function


def compare(make, calls, most=2, **options):
    """`make` gives a function and the state that it changes. `calls` gives the arguments of each call."""
    (fn, state), (eager, eager_state) = make(), make()
    jitted = sferic.jit(fn, **{"executors": ["torch"], "strict": True} | options)
    for n in range(7):
        seen = []
        for run in (jitted, eager):
            torch.manual_seed(n)
            seen.append((run(*(args := calls(n))), args))
        assert_same((*seen[0], state), (*seen[1], eager_state))
    assert sferic.stats(jitted).compiles <= most, sferic.explain(jitted)
    return jitted


def stateless(fn):
    return lambda: (fn, None)


def name(n):
    return f"req-{n}" + "x" * n


STRINGS = {
    "returned": lambda x, rid: {"id": rid, "y": x.sin()},
    "in a text": lambda x, rid: (f"[{rid:>20}] {rid!r} {x.sum():.1f}", "%s" % rid + "!", json.dumps([rid])),  # noqa: UP031
    "methods": lambda x, rid: (rid.upper().removeprefix("REQ")[1:], rid.encode(), rid.split("-")),
    "questions": lambda x, rid: x + (isinstance(rid, str) and rid and rid != "a" and rid.startswith("r")),
    "not among": lambda x, rid: x + (rid in ("a", None)),
    "length": lambda x, rid: x * len(rid),
    "key": lambda x, rid: {"a": 1, rid: x + 1, "req-3xxx": 2, "a" + "": 3},
}


@pytest.mark.parametrize("case", STRINGS)
def test_a_string_argument(case):
    compare(stateless(STRINGS[case]), lambda n: (torch.randn(3), name(n)), most=3)


def test_each_answer_about_a_string_gets_its_own_trace():
    def f(x, mode):
        return (
            x * 2
            if mode.endswith("2xx")
            else x + int(mode[4])
            if mode < "req-5"
            else {"req-5xxxxx": x}.get(mode)
        )

    compare(stateless(f), lambda n: (torch.randn(3), name(n)), most=7)


def test_an_error_that_only_some_strings_cause():
    def f(x, text):
        try:
            return x + int(text), text[1]
        except (ValueError, IndexError):
            return x

    compare(stateless(f), lambda n: (torch.randn(3), ["11", "12", "13", "a", "5", "14", "15"][n]), most=5)


HOLDERS = {
    "item": (lambda r: (r["id"], r["x"] * r["step"]), dict),
    "unpacked": (lambda r: {**r, "y": r["x"] + 1}, dict),
    "walked": (
        lambda r: {k: v * 2 if torch.is_tensor(v) else v for k, v in r.items()},
        collections.OrderedDict,
    ),
    "copied": (lambda r: (r.copy(), json.dumps({"id": r["id"]}), list(r)), dict),
    "popped": (lambda r: (r.pop("id"), r.pop("step") + r["x"]), dict),
    "attribute": (lambda r: (r.id, r.x + r.step), types.SimpleNamespace),
    "list": (lambda r: [*zip(r, r[::-1]), r[0] + "!"], lambda **r: list(r.values())),
    "tuple": (lambda r: r[:2], lambda **r: tuple(r.values())),
    "uuid": (lambda r: str(r), lambda step, **r: uuid.UUID(int=step * 3**70)),
}


@pytest.mark.parametrize("case", HOLDERS)
def test_inside_a_container(case):
    fn, holder = HOLDERS[case]
    jitted = sferic.jit(fn, executors=["torch"], strict=True)
    for n in range(2, 8):
        x = torch.randn(3)
        assert_same(*(run(holder(id=name(n), step=n, x=x)) for run in (jitted, fn)))
    assert sferic.stats(jitted).compiles == 2, sferic.explain(jitted)


def test_a_counter_and_a_name_that_a_class_keeps():
    def make():
        class Steps:
            count, last = 0, ""

        def f(x, rid):
            before, Steps.last = Steps().last, rid
            Steps.count += 1
            return x * Steps().count, before

        return f, None

    compare(make, lambda n: (torch.randn(3), name(n)))


def test_a_container_that_changes_while_it_is_walked():
    def f(items):
        seen = []
        for item in items:
            items[-1] = "changed"
            seen.append(item)
        return seen, items == ["a", "changed"]

    compare(stateless(f), lambda n: ([name(n), n],), most=7)


def test_stores_under_changing_keys():
    def make():
        results, history, seen, log = {}, collections.OrderedDict(), set(), []

        def f(x, rid, step):
            results[rid] = history[step] = x * 2
            results["req-3xxx"] = None
            seen.add(rid)
            log.append((rid, step))

        return f, (results, history, seen, log)

    compare(make, lambda n: (torch.randn(3), name(n % 5), n))


@pytest.mark.parametrize("look", [len, list, lambda table: "req-2xx" in table, lambda table: table.get("a")])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_look_after_such_a_store_sees_it(look, is_new):
    def f(table, rid):
        table = {"a": 0} if is_new else table
        keys = table.keys()
        table[rid] = 1
        return look(table), [*keys]

    compare(stateless(f), lambda n: ({"a": 0}, name(n) if n < 4 else "a"), most=7)


def test_state_that_is_kept_by_request():
    def make():
        states = {}

        def f(x, rid):
            states[rid] = y = x + (states[rid] if rid in states else states.get(rid, 1))
            return y

        return f, states

    compare(make, lambda n: (torch.randn(3), name(n % 4)), most=3)


def test_a_call_that_cannot_be_traced_is_not_tried_for_each_string(monkeypatch):
    attempts, trace_call = [], function.trace_call
    monkeypatch.setattr(function, "trace_call", lambda *a, **k: attempts.append(1) or trace_call(*a, **k))
    stream = io.BytesIO()

    def whole(x, text):

        return sorted([x], key=lambda t: stream.write(text.encode()))

    def line(x, text):
        time.sleep(0 * len(text))
        return x + 1, text

    for fn, transforms, most in ((line, [], 5), (whole, [lambda trace: trace], 2)):
        jitted, attempts[:] = sferic.jit(fn, executors=["torch"], transforms=transforms), []
        with pytest.warns(UserWarning, match="Sferic runs"):
            for n in range(9):
                assert_same(jitted(x := torch.randn(3), name(n)), fn(x, name(n)))
        assert len(attempts) <= most


# ----- Lists of numbers

MAKERS = {
    "tensor": torch.tensor,
    "options": lambda row: torch.tensor(row, dtype=torch.float64, device="cpu", requires_grad=True),
    "as_tensor": lambda row: torch.as_tensor([row, row]).add_(1),
    "new_tensor": lambda row: torch.ones(1, dtype=torch.int32).new_tensor(row),
    "legacy": lambda row: torch.Tensor(row) + torch.LongTensor(row),
}


@pytest.mark.parametrize("case", MAKERS)
def test_a_list_becomes_a_tensor(case):
    fn = stateless(lambda row: MAKERS[case](row) * 2)
    compare(fn, lambda n: ((torch.randn(2 + n**4) * 9).tolist(),))


def test_lists_of_other_kinds_get_other_traces():
    rows = [[1, 2], [3, 4], [1.5, 2], [True, False], [[1], [2]], [], [2**40, 1]]
    compare(stateless(lambda row: torch.tensor(row) + 1), lambda n: (rows[n],), most=6)
    jitted = compare(stateless(torch.tensor), lambda n: ([[n, 1], [2, 3]],))
    with pytest.raises(ValueError, match="expected sequence of length"):
        jitted([[1, 2], [3]])


def test_numbers_that_are_computed_or_nested():
    def f(row, scale):
        return (
            torch.tensor([value / scale for value in row]),
            torch.tensor([[scale, 1], [2, row[0]]]),
            torch.tensor(row + [1.0] * 2),
        )

    compare(stateless(f), lambda n: (torch.randn(12).tolist(), n + 2.0))


def test_a_list_that_the_call_has_changed():
    def f(rows, other):
        other.append(7)
        return torch.tensor(rows)

    compare(stateless(f), lambda n: ([row := [n, 1]], row if n > 3 else [0]), most=5)


def test_a_list_with_kernels_and_gradients():
    weight = torch.randn(1, requires_grad=True)
    fn = lambda row: (torch.tensor(row) * weight).sin().sum()  # noqa: E731
    jitted = sferic.jit(fn, strict=True)
    for length in (3, 4, 900):
        row = torch.rand(length).tolist()
        assert_same(*((y := run(row), *torch.autograd.grad(y, weight)) for run in (jitted, fn)))
    assert sferic.stats(jitted).compiles == 2 and ran_by(jitted, "c")


def test_a_list_of_sizes():
    compare(stateless(lambda x, sizes: x.split(sizes)), lambda n: (torch.randn(20), [n + 2, 18 - n]))


# ----- Hooks


def test_hooks_that_are_registered_around_each_call():
    model = nn.Linear(2, 2)
    jitted = sferic.jit(model, executors=["torch"], strict=True)
    for n in range(8):
        first = model.register_forward_pre_hook(lambda m, args, *rest: print(end=""), with_kwargs=n > 3)
        with (
            first,
            model.register_forward_hook(lambda m, args, *rest: rest[-1] * len(rest), with_kwargs=n > 3),
        ):
            assert_same(jitted(x := torch.randn(2)), model(x))
    assert sferic.stats(jitted).compiles == 2


@pytest.mark.parametrize(("options", "most"), [({}, 1), ({"prepend": True}, 7), ({"always_call": True}, 7)])
def test_a_hook_that_the_call_registers(options, most):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        model.register_forward_hook(lambda m, args, y: y + 1)

        def f(x):
            seen = []
            with model.register_forward_hook(lambda m, args, y: seen.append(y) or y * 2, **options):
                y = model(x)
            return y, model(x), seen

        return f, None

    compare(make, lambda n: (torch.randn(2),), most)


def test_a_handle_that_leaves_the_call_is_real():
    model = nn.Identity()
    jitted = sferic.jit(lambda: model.register_forward_hook(lambda m, args, y: y + 1), strict=True)
    for _ in range(3):
        with jitted() as handle:
            assert handle.id == RemovableHandle.next_id - 1 and model(0) == 1
        assert model(0) == 0
    assert sferic.stats(jitted).compiles == 1


def test_stored_traces(monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_STORE_TRACES", "1")
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))

    def f(row, rid):
        return {rid: torch.tensor(row), "text": f"{rid[1:].upper()}!", "is": rid.startswith("r")}

    sferic.explain(compare(stateless(f), lambda n: ([n, 2.0], name(n))))  # which waits for the files
    jitted = compare(stateless(f), lambda n: ([n, 5.0], name(n + 9)), most=1)
    assert sferic.stats(jitted).loads == 1
