"""What the handler of a subclass asks about an operator, and state that torch builds on first use."""

import subprocess
import sys

import torch
from scenarios import traces
from subclass_zoo import ScaleTensorSubclass

aten = torch.ops.aten


def facts(op):
    schema = op._schema
    arguments = [
        (a.name, str(a.type), a.N, a.kwarg_only, a.is_out, a.has_default_value(), a.default_value)
        for a in schema.arguments
    ]
    aliases = [
        a.alias_info and (a.alias_info.is_write, sorted(a.alias_info.before_set)) for a in schema.returns
    ]
    tensors = [a.type == torch.TensorType.get() or a.type.kind() == "ListType" for a in schema.arguments]
    names = schema.name, schema.overload_name, f"{schema}", op.name(), op.namespace, str(op), op._opname
    tags = [(tag.name, tag.value) for tag in op.tags], torch.Tag.pointwise in op.tags, op.is_view
    has = KEYS.has(torch.DispatchKey.CPU), op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    return schema.is_mutable, arguments, aliases, tensors, names, tags, has, op.overloadpacket.overloads()


KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)


@traces
def test_facts_about_operators(jit):
    f = jit(lambda x, op: (x + 1, facts(op)))
    return [f(torch.ones(1), op) for op in (aten.add_.Tensor, aten.cat.out, aten.view.default) * 2]


@traces
def test_a_schema_or_a_part_of_one_as_an_argument(jit):
    f = jit(lambda x, schema, argument: (x + schema.is_mutable, argument.name, argument.is_write))
    schemas = aten.add_.Tensor._schema, aten.add.Tensor._schema
    return [f(torch.ones(1), a, b.arguments[0]) for a in schemas for b in schemas * 2]


class Decomposing(ScaleTensorSubclass):
    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result
        return super().__torch_dispatch__(func, types, args, kwargs)


@traces
def test_a_handler_decomposes(jit):
    f = jit(lambda x, w: torch.nn.functional.linear(x, w).sin())
    with torch.inference_mode():  # where composite operators reach the handler
        return [f(torch.randn(n, 3), Decomposing(torch.randn(2, 3), torch.tensor(2.0))) for n in (2, 3, 4)]


FIRST_USES = """
import torch, sferic

library = torch.library.Library("first", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
offsets = torch.tensor([0, 1, 3])
uses = [
    lambda x: torch.ops.first.twice(x),
    lambda x: torch.ops.first.twice.default(x),
    lambda x: torch.ops.aten.special_bessel_j0.default(x) + hasattr(torch.ops.first, "absent"),
    lambda x: torch.nested.nested_tensor_from_jagged(x[:, None], offsets).sin().values(),
    lambda x: x * torch.manual_seed(1).initial_seed(),
]
for use in uses:
    jitted, x = sferic.jit(use, strict=True, executors=["torch"]), torch.randn(3)
    torch.testing.assert_close([jitted(x), jitted(x)], [use(x)] * 2)
    print(sferic.stats(jitted).hits)
"""


def test_first_uses_in_a_new_process():
    done = subprocess.run([sys.executable, "-c", FIRST_USES], capture_output=True, text=True)
    assert done.stdout.split() == ["1"] * 5, done.stderr
