"""What the executor does around nvFuser: regions, refusals, the cache, memory and scripts."""

import os
import random
import re
import subprocess
import sys

import nvfuser_direct
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from without_gpu import WithoutGpu, compile_for_h100, evaluate

import sferic
from sferic.executors.nvfuser.script import Script
from sferic.ir import TensorProxy, prims
from sferic.ir.layout import Layout

pytestmark = pytest.mark.filterwarnings("error:.*nvFuser refused")

randn = torch.randn


def fusions(jitted):
    executed = [bound.sym for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.executor]
    return [symbol.fn for symbol in executed if symbol.executor.name == "nvfuser"]


def test_by_name_it_leaves_cpu_tensors_to_others():
    jitted = check(lambda x: x.exp() + 1, lambda: (randn(5),), ["nvfuser"])
    assert ran_by(jitted, "torch") == ["exp", "add"]


def test_regions_form_no_cycle_around_a_product():
    def fn(x, w):
        y = x.exp()
        return (y @ w).tanh() + y

    jitted = check(fn, lambda: (randn(4, 4), randn(4, 4)), [WithoutGpu()])
    assert ran_by(jitted, "nvfuser") == ["nvfuser_exp", "nvfuser_tanh_add"]
    assert ran_by(jitted, "torch") == ["matmul"]


@pytest.mark.parametrize("sibling", [lambda t: t, torch.cos], ids=["itself", "a sibling"])
def test_a_result_that_is_also_broadcast_has_a_fusion_of_its_own(sibling):
    def fn(x, bias):
        small = bias.sin()
        return sibling(small), (x + small).softmax(-1)

    jitted = check(fn, lambda: (randn(3, 8, 8), randn(8, 8)), [WithoutGpu()])
    assert [fusion.source.count("add_output") for fusion in fusions(jitted)] == [1, 1]
    assert not ran_by(jitted, "torch")


def test_layers_share_their_definitions():
    layers = [torch.nn.TransformerEncoderLayer(32, 2, 64, 0, F.gelu, norm_first=True) for _ in range(3)]
    executor = WithoutGpu()
    with torch.no_grad():
        jitted = check(torch.nn.Sequential(*layers), lambda: (randn(5, 2, 32),), [executor], calls=2)
    assert len(executor.compiled) == len({fusion.source for fusion in fusions(jitted)})
    assert 0 < 2 * len(executor.compiled) <= len(fusions(jitted))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i],
        lambda x, i: x.flip(0),
        lambda x, i: i.to(torch.int8) + 1,
        lambda x, i: i > -(2**63),
    ],
)
def test_what_has_no_translation_goes_to_the_next_executor(fn):
    jitted = check(fn, lambda: (randn(5, 3), torch.randint(5, (4,))), [WithoutGpu(), "c"])
    assert ran_by(jitted, "c") and not ran_by(jitted, "nvfuser")


def test_a_view_that_cuts_across_rows_is_made_by_torch():
    jitted = check(lambda x: x.exp()[:, ::2].sin(), lambda: (randn(4, 5),), [WithoutGpu()])
    assert ran_by(jitted, "nvfuser") == ["nvfuser_exp", "nvfuser_sin"]


def test_what_nvfuser_refuses_goes_to_the_next_executor(capfd):
    class Mistranslating(WithoutGpu):
        def load(self, definition, device):
            return super().load(definition.replace("ops.sin(", "ops.bitwise_not("), device)

    with pytest.warns(UserWarning, match=r"nvFuser refused `nvfuser_sin_add` for .*test_nvfuser_executor.py"):
        jitted = check(lambda x: (x.exp() @ x).t().sin() + 1, lambda: (randn(4, 4),), [Mistranslating(), "c"])
    assert ran_by(jitted, "nvfuser") == ["nvfuser_exp"] and ran_by(jitted, "c") == ["c_sin_add"]
    assert capfd.readouterr().out == ""


def update(weight, average, gradient):
    average.lerp_(gradient, 0.1)
    weight.mul_(0.9).addcdiv_(average, gradient.abs() + 1, value=-0.5)
    return weight * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_updates_are_outputs_that_lie_in_their_inputs(dtype):
    def arguments():
        return randn(6, 8).to(dtype), randn(8, 6).to(dtype).t(), randn(6, 8).to(dtype)

    jitted = check(update, arguments, [WithoutGpu()])
    (fusion,) = fusions(jitted)
    assert len(re.findall(r"add_output\(\w+, \w+\)", fusion.source)) == 2 and not ran_by(jitted, "torch")
    ours, theirs = arguments(), arguments()
    jitted(*ours), update(*theirs)
    assert [tensor._version for tensor in ours] == [tensor._version for tensor in theirs]


def test_a_write_to_rows_of_an_input_and_its_gradient():
    def fn(total, x):
        total[1:3] += x.detach().sin()
        return x.exp()

    jitted = check(fn, lambda: (randn(4, 8), randn(2, 8, requires_grad=True)), [WithoutGpu()])
    assert not ran_by(jitted, "torch")
    x = randn(2, 8, requires_grad=True)
    assert_same(*(torch.autograd.grad(each(randn(4, 8), x).sum(), x) for each in (jitted, fn)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.add_(x.exp().t()),
        lambda x: x.sub_(x.exp().sum(0)),
        lambda x: x[:, ::2].mul_(x[:, 1::2].exp()),
        lambda x: (y := x.clone(), x.add_(y.exp()))[0],
    ],
    ids=["transposed", "reduced", "strided", "copied"],
)
def test_a_write_that_could_race_is_left_out_of_its_fusion(fn):
    jitted = check(fn, lambda: (randn(6, 6),), [WithoutGpu()])
    assert any("exp" in name for name in ran_by(jitted, "nvfuser"))
    assert not any(
        re.search(r"add_output\(\w+, \w+\)", f.source) and "exp(" in f.source for f in fusions(jitted)
    )


def test_a_kernel_that_does_not_compile_is_noticed():
    definition = (
        "def define(fd): fd.add_output(fd.ops.sum(fd.define_tensor([8, 8], True, DataType.Half), [1]))"
    )
    with pytest.raises(RuntimeError, match="compiled_kernel"):
        compile_for_h100(definition, [randn(8, 8).half()])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x, x.clone()),
        lambda x: (x, x.exp()[1:].clone()),
        lambda x: (x, x[1:].t().clone()),
        lambda x: (y := x.exp(), y.clone(), y.view(-1).clone()),
    ],
)
def test_a_copy_has_memory_of_its_own(fn):
    jitted = check(fn, lambda: (randn(4, 6),), [WithoutGpu()])
    results = jitted(randn(4, 6))
    assert ran_by(jitted, "nvfuser")
    assert len({x.untyped_storage().data_ptr() for x in results}) == len(results)
    assert not any(x.storage_offset() for x in results)


def test_a_fusion_is_a_script_that_reproduces_it(tmp_path):
    def fn(x, w):
        return F.layer_norm(x.t().exp(), [6], w).softmax(-1)

    (fusion,) = fusions(check(fn, lambda: (randn(6, 4), randn(6)), [WithoutGpu()]))
    script = {}
    exec(fusion.source, script)
    inputs = script["make_inputs"]("cpu")
    definition = re.search(r"def define.*?\n\n", fusion.source, re.DOTALL)[0]
    torch.testing.assert_close(evaluate(definition, inputs), [fn(inputs[0].t(), inputs[1])])
    # Run whole, it gets as far as nvFuser's demand for a GPU.
    (tmp_path / "fusion.py").write_text(fusion.source)
    run = subprocess.run([sys.executable, "fusion.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "fd.execute" in run.stderr and "must be a CUDA device" in run.stderr


def test_an_export_holds_its_fusions(tmp_path, monkeypatch):
    def fn(x):
        return x.t().exp().softmax(-1), x.clone()

    def execute(fd, inputs, **options):
        assert options == {"device": "cpu", "_disable_options": ["fma"]}
        return evaluate(repr(fd).replace("nvfuser_fusion(fd : FusionDefinition)", "define(fd)"), inputs)

    sferic.export(sferic.jit(fn, [WithoutGpu()]), (randn(4, 6),), tmp_path)
    monkeypatch.setattr(nvfuser_direct.FusionDefinition, "execute", execute)
    loaded, x = sferic.load(tmp_path), randn(4, 6)
    assert loaded.uses_kernels and loaded(x)[1].data_ptr() != x.data_ptr()
    assert_same(loaded(x), fn(x))


def test_products_are_not_contracted(tmp_path):
    program = (
        "import torch, sferic, without_gpu\n"
        "sferic.jit(lambda x: x * x + x, [without_gpu.WithoutGpu()])(torch.ones(8))"
    )
    environment = os.environ | {"NVFUSER_DUMP": "ptx", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    (ptx,) = (path.read_text() for path in tmp_path.glob("*.ptx"))
    assert ".target sm_90" in ptx and "mul.rn.f32" in ptx and "fma." not in ptx


def random_view(x, rng):
    for _ in range(rng.randint(1, 4)):
        dim = rng.randrange(x.ndim) if x.ndim else None
        choice = (
            rng.choice(["permute", "slice", "select", "expand", "split", "merge"]) if x.ndim else "expand"
        )
        if choice == "permute":
            x = x.permute(rng.sample(range(x.ndim), x.ndim))
        elif choice == "slice":
            start = rng.randrange(x.shape[dim])
            x = torch.ops.aten.slice(
                x, dim, start, rng.randint(start + 1, x.shape[dim]), rng.choice([1, 1, 2])
            )
        elif choice == "select":
            x = x.select(dim, rng.randrange(x.shape[dim]))
        elif choice == "expand":
            x = x.expand(rng.choice([1, 3]), *x.shape)
        elif choice == "split" and x.shape[dim] % 2 == 0:
            x = x.unflatten(dim, (2, -1))
        elif choice == "merge":
            x = x.flatten(dim)
    return x


def test_random_views_match_torch():
    executor, inside = WithoutGpu(compiles=False), 0
    for seed in range(150):
        x = random_view(randn(4, 1, 6, 2), random.Random(-seed))
        view = random_view(base := x.exp(), random.Random(seed))
        if view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr():
            layout = view.shape, view.stride(), view.storage_offset()
            jitted = sferic.jit(
                lambda x, layout=layout: x.exp().as_strided(*layout) + 1, [executor], strict=True
            )
            assert_same(jitted(x), view + 1)
            inside += len(fusions(jitted)) == 1
    assert inside > 100


def test_inputs_are_described_as_nvfuser_would():
    for seed in range(200):
        x = random_view(randn(4, 2, 6, 2), random.Random(seed))
        if 1 not in x.shape and 0 not in x.stride() and x.ndim:
            negated = prims.neg.bind(TensorProxy(Layout.of(x)))
            definition = Script([negated], [negated.output]).definition
            contiguity, order = nvfuser_direct.compute_tensor_descriptor(x.shape, x.stride())
            assert f"contiguity={contiguity}" in definition
            assert f"stride_order={order}" in definition or order == sorted(order, reverse=True)
