"""One definition serves every size and every number."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by
from torch import randn
from without_gpu import WithoutGpu, compile_for_h100

import sferic

pytestmark = pytest.mark.filterwarnings("error:.*nvFuser refused")


class CompilingEveryCall(WithoutGpu):
    """nvFuser checks the definition's claims about strides, and settles its dynamic reshapes, at each run."""

    def load(self, definition, device):
        evaluate = super().load(definition, device)

        def run(inputs):
            if definition in self.compiled:
                compile_for_h100(definition, inputs)
            return evaluate(inputs)

        return run


def serves_all(fn, calls, left_to_torch=()):
    executor = CompilingEveryCall()
    jitted = sferic.jit(fn, [executor], strict=True, dynamic=True)
    for args in calls:
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles == 1, sferic.explain(jitted)
    assert set(ran_by(jitted, "torch")) <= {"size", "stride", *left_to_torch} and ran_by(jitted, "nvfuser")
    return executor.compiled


PROGRAMS = {
    "softmax": lambda x: (x / x.shape[-1]).softmax(-1),
    "layer norm": lambda x: F.gelu(F.layer_norm(x, x.shape[-1:])),
    "column means": lambda x: x.exp().mean((0, 1)),
    "merged": lambda x: x.exp().flatten(0, 1).sum(0),
    "transposed": lambda x: x.exp().transpose(0, 2) * x[0, 0, :, None, None],
    "sliced and joined": lambda x: torch.cat([(y := x.exp())[:, 1:], y[:, :1], y[:, -1, None]], 1),
    "factories": lambda x: x + torch.arange(x.shape[2]) * torch.ones(x.shape[1], 1),
    "expanded": lambda x: x.sum(1, keepdim=True).expand(x.shape).clone(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_sizes(name):
    (definition,) = serves_all(PROGRAMS[name], [[randn(3, 5, 8)], [randn(6, 4, 22)]])
    assert "-1" in definition


def test_strides():
    serves_all(lambda x: x.exp().sum(0), [[randn(9, 12).t()[2:7, 1:4]], [randn(7, 20).t()[1:9, 2:6]]])


def test_numbers():
    def fn(x, scale, count):
        return torch.where(x > scale, scale, x * scale) + count, x.int() * count

    serves_all(fn, [[randn(5) * 9, 0.5, 3], [randn(8) * 9, -1.25, 7]])


def test_sizes_from_data_may_be_zero_or_one():
    calls = [[randn(4, 3), torch.arange(4) < count] for count in (3, 1, 0, 4)]
    serves_all(lambda x, mask: (x[mask].exp() + 1).sum(0), calls, left_to_torch=["getitem", "index"])


def test_gradients():
    def fn(x, weight):
        return F.rms_norm(x, weight.shape, weight).softmax(-1)

    jitted = sferic.jit(fn, [WithoutGpu()], strict=True, dynamic=True)
    for shape in [(3, 8), (7, 20)]:
        args = [randn(size, dtype=torch.float64, requires_grad=True) for size in (shape, shape[1])]
        assert_same(*(torch.autograd.grad(f(*args).sin().sum(), args) for f in (jitted, fn)))
    backward = sferic.last_backward_traces(jitted)[-1]
    assert sferic.stats(jitted).compiles == 1 and ran_by(jitted, "nvfuser", backward)


def test_updates():
    def fn(weight, gradient, rate):
        return weight.sub_(gradient.tanh(), alpha=rate) + 1

    jitted = sferic.jit(fn, [CompilingEveryCall()], strict=True, dynamic=True)
    for shape, rate in ((3, 8), 0.5), ((70, 33), 0.25):
        weight, gradient = randn(shape), randn(shape)
        twin = weight.clone()
        assert_same((jitted(weight, gradient, rate), weight), (fn(twin, gradient, rate), twin))
    assert sferic.stats(jitted).compiles == 1 and set(ran_by(jitted, "torch")) <= {"size", "stride"}


class OnlySmall(WithoutGpu):
    def __init__(self):
        super().__init__(compiles=False)
        self.lengths = []

    def load(self, definition, device):
        def run(inputs, evaluate=super().load(definition, device)):  # noqa: B008
            self.lengths.append(max(len(x) for x in inputs if torch.is_tensor(x) and x.ndim))
            if self.lengths[-1] > 8:
                raise RuntimeError("no scheduler takes this")
            return evaluate(inputs)

        return run


def successors(trace):
    return [bound.sym.fn.successor.function for bound in trace.bound_symbols if "nvfuser" in bound.sym.name]


@pytest.mark.parametrize("name", ["triton", "c", "torch"])
def test_the_next_executor_runs_a_fusion_at_the_sizes_that_nvfuser_refuses(name):
    def fn(x, scale):
        return x.mul_(scale).sin() / x.shape[0]

    jitted = sferic.jit(fn, [executor := OnlySmall(), name], strict=True, dynamic=True)
    with pytest.warns(UserWarning, match="next executor runs it at such sizes instead: no sch") as caught:
        for step, length in enumerate([4, 20, 20, 3000, 5]):
            twin = (x := randn(length, 3)).clone()
            assert_same((jitted(x, step + 0.5), x), (fn(twin, step + 0.5), twin))
            assert x._version == twin._version
    assert executor.lengths == [4, 4, 20, 3000, 5] and len(caught) == 1 and sferic.stats(jitted).compiles == 1
    (successor,) = successors(sferic.last_traces(jitted)[-1])
    assert ran_by(successor, name) and sferic.stats(successor).hits == 2


def test_both_passes_go_to_the_next_executor():
    def fn(x, weight):
        return F.layer_norm(x.sin(), (6,), weight).tanh()

    jitted = sferic.jit(fn, [OnlySmall(), "c"], strict=True, dynamic=True)
    with pytest.warns(UserWarning, match="at such sizes"):
        for length in 4, 20, 50:
            args = randn(length, 6, requires_grad=True), randn(6, requires_grad=True)
            assert_same(*((y := each(*args), torch.autograd.grad(y.sum(), args)) for each in (jitted, fn)))
    for traces in sferic.last_traces(jitted), sferic.last_backward_traces(jitted):
        assert all(ran_by(each, "c") and not sferic.stats(each).fallbacks for each in successors(traces[-1]))
        assert successors(traces[-1])
