"""Arguments that hold state, such as a KV cache: an export takes them, updates them and takes them again."""

import copy
import dataclasses
import enum
import json
import types

import pytest
import torch
import transformers
from helpers import assert_same
from torch import randn

import sferic
from sferic.exporting import holders

pytestmark = pytest.mark.filterwarnings("error:Sferic")

SMALL = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "num_hidden_layers": 1, "hidden_size": 32}
LLAMA = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}


def dynamic(tensor, dim):
    sferic.mark_dynamic(tensor, dim)
    return tensor


def contents(value):
    """All that is in it, by place, with each holder's class in place of the holder."""
    found = holders.places({"": value})
    return {
        at: type(x) if holders.kind_of(x) in ("tuple", *holders.MUTABLE) else x for at, x in found.items()
    }


def keep_up(loaded, fn, state, inputs):
    """The export and eager each get a state of their own."""
    twin = copy.deepcopy(state)
    for x in inputs:
        assert_same(loaded(x, state), fn(x, twin))
        assert_same(contents(state), contents(twin))


def test_a_llama_takes_and_returns_its_cache(folder):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).eval().requires_grad_(False)
    tokens = dynamic(torch.arange(4)[None], 1)
    sferic.export(model, {"input_ids": tokens, "cache": transformers.DynamicCache()}, folder)
    loaded = sferic.load(folder)
    assert loaded.uses_kernels
    for lengths in [(1, 1, 1, 3), (1, 5, 1), (300, 1, 200, 1)]:
        cache, twin = transformers.DynamicCache(), transformers.DynamicCache()
        for length in lengths:
            tokens = torch.randint(50, (1, length))
            with torch.profiler.profile() as profile:
                got = loaded(tokens, cache=cache)
            assert not any("attention" in event.name for event in profile.events())
            assert got.cache is cache
            torch.testing.assert_close(got.logits, model(tokens, cache=twin).logits)
            assert_same(contents(cache), contents(twin))
        assert cache.get_seq_length() == sum(lengths)


class Window:
    __slots__ = ("rows", "seen", "weight")

    def __init__(self):
        self.rows, self.seen, self.weight = torch.zeros(0, 3), 0, 1.0

    def push(self, x):
        self.rows, self.seen, self.weight = torch.cat([self.rows, x]), self.seen + len(x), self.weight / 2
        return self.rows.sum(0) * self.weight / self.seen


def test_sizes_and_numbers_that_change_are_dynamic(round_trip):
    def fn(x, window):
        return window.push(x)

    example = Window()
    loaded = round_trip(fn, (dynamic(randn(2, 3), 0), example))
    assert example.seen == 0 and not len(example.rows)
    for lengths in [(1, 1, 1, 4), (1, 2), (500, 1, 70)]:
        keep_up(loaded, fn, Window(), [randn(length, 3) for length in lengths])


def test_a_branch_on_a_number_is_checked(folder):
    def fn(x, state):
        state.count += 1
        return x * state.count if state.count < 5 else x if state.count < 8 else x.data_ptr()

    with pytest.warns(UserWarning, match="assumes that `state.count"):
        sferic.export(fn, (randn(2), types.SimpleNamespace(count=0)), folder)
    loaded, state = sferic.load(folder), types.SimpleNamespace(count=0)
    keep_up(loaded, fn, state, randn(7, 2))
    with pytest.raises(ValueError, match=r"must satisfy `.*count"):
        loaded(randn(2), state)
    assert state.count == 7


@dataclasses.dataclass
class Node:
    value: object
    parent: object = None
    activation: object = torch.tanh


def test_every_kind_of_change(round_trip):
    def fn(x, state):
        table, root = state.table, state.root
        table["old"] = table.pop("new")
        table["new"] = root.activation(x + table["old"])
        state.pair.reverse()
        state.last = Node((x.exp(), x.shape), root)
        state.last.itself, state.pair[0] = state.last, state.pair[0] * 2
        vars(state).pop("once", None)
        return table["new"]

    def fresh():
        table = {"new": randn(3), "other": 1}
        return types.SimpleNamespace(once=1, table=table, pair=[randn(3), randn(2)], root=Node(None))

    loaded, state = round_trip(fn, (randn(3), fresh())), fresh()
    keep_up(loaded, fn, state, randn(5, 3))
    assert state.last.itself is state.last and state.last.parent is state.root


def test_a_returned_object_can_be_passed_back(round_trip):
    def fn(x, node=None):
        node = node or Node(x)
        node.value = torch.cat([node.value, node.activation(x)])
        return node

    loaded = round_trip(fn, (randn(2),), more_examples=[(randn(2), fn(randn(2)))])
    got, expected = loaded(x := randn(2)), fn(x)
    for x in randn(4, 2):
        assert loaded(x, got) is got
        assert_same(got.value, fn(x, expected).value)
    assert_same(loaded(x, copy.deepcopy(got)).value, fn(x, expected).value)


def test_a_kernel_writes_to_state_that_lies_apart(folder):
    def fn(x, state):
        state.total.add_(x.exp())
        return state.total * x

    sferic.export(fn, (randn(8), types.SimpleNamespace(total=randn(8))), folder)
    loaded, state = sferic.load(folder), types.SimpleNamespace(total=randn(8))
    with torch.profiler.profile() as profile:
        loaded(randn(8), state)
    assert "aten::add_" not in {event.name for event in profile.events()} and state.total._version == 1
    keep_up(loaded, fn, state, randn(2, 8))
    memory = randn(9)
    got, expected = (
        f(m[:8], types.SimpleNamespace(total=m[1:])) for f, m in [(loaded, memory.clone()), (fn, memory)]
    )
    assert_same(got, expected)


def test_kernels_are_linked_as_when_jitted(folder):
    def fn(x, index):
        y = x[index].softmax(0).softmax(1)[None, None]
        return torch.nn.functional.scaled_dot_product_attention(y, y, y).softmax(2)

    x, index = randn(8, 16), dynamic(torch.arange(4), 0)
    sferic.export(fn, (x, torch.arange(4)), folder)
    assert (folder / "fused_program.py").read_text().count("kernels.c_") == 1
    assert len(json.loads((folder / "manifest.json").read_text())["kernels"]) > 3
    loaded = sferic.load(folder)
    assert_same(loaded(x, index), fn(x, index))
    with pytest.raises(IndexError):
        loaded(x, index + 5)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (
            types.SimpleNamespace(value=randn(2)),
            TypeError,
            "b must be of the class .*:Node, and is of types:Simple",
        ),
        (Node(randn(2), activation=torch.sin), ValueError, "b.activation must be torch:tanh"),
        (Node(randn(3)), ValueError, r"b.value must have shape \[2\]"),
        (Node.__new__(Node), ValueError, r"b must have the attributes \['value', .* and has \[\]"),
        (None, ValueError, "no list, dict or object may be passed twice"),
    ],
)
def test_wrong_objects_are_left_alone(second, error, message, folder):
    def fn(a, b):
        a.value = a.value + 1
        return b.activation(b.value)

    sferic.export(sferic.jit(fn, ["torch"]), (Node(randn(2)), Node(randn(2))), folder)
    first = Node(value := randn(2))
    with pytest.raises(error, match=message):
        sferic.load(folder)(first, second or first)
    assert first.value is value


DEFAULT, Colour = Node(1), enum.Enum("Colour", "RED")


@pytest.mark.parametrize(
    ("fn", "node", "message"),
    [
        (
            lambda x, node: x + (node is DEFAULT),
            DEFAULT,
            "also reaches one of its arguments as .*DEFAULT",
        ),
        (lambda x, node: x, Node(lambda: 1), r"node.value is a function"),
        (lambda x, node: x, Node(torch.nn.ReLU()), r"node.value is a ReLU"),
        (lambda x, node: setattr(node, "value", Colour.RED), Node(1), "puts a Colour at node.value"),
    ],
)
def test_objects_that_cannot_be_exported(fn, node, message, folder):
    with pytest.raises(sferic.ExportError, match=message):
        sferic.export(fn, (randn(2), node), folder)
    assert not folder.exists()
