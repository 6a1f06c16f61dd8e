"""What `sferic.jit` accepts, and how the thing that it returns behaves."""

import concurrent.futures
import copy
import gc
import inspect
import pickle
import sys
import threading
import traceback
import weakref

import pytest
import torch
from helpers import assert_same, check, ran_by
from scenarios import vector
from torch import nn

import sferic


@sferic.jit
def decorated(x, scale=2):
    """Scales."""
    return x.sin() * scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout()
        self.register_buffer("offset", torch.randn(4))
        self.scale = 2

    def forward(self, x):
        return self.dropout(self.norm(self.linear(x)).relu()) * self.scale + self.offset

    def width(self):
        return self.linear.in_features


def test_decorated_function_keeps_its_name_doc_and_signature():
    x = vector()
    assert_same(decorated(x, scale=3), x.sin() * 3)
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scales.")
    assert str(inspect.signature(decorated)) == "(x, scale=2)"


def test_methods_of_every_kind():
    class Scaler:
        factor = 5

        def __init__(self, k):
            self.k = k

        def plain(self, x):
            return x * self.k

        @sferic.jit(strict=True)
        def method(self, x):
            return x * self.k

        @sferic.jit(strict=True)
        @classmethod
        def of_class(cls, x):
            return x * cls.factor

        @staticmethod
        @sferic.jit(strict=True)
        def static(x):
            return x * 7

    x = vector()
    calls = [
        Scaler(2).method,
        Scaler(3).method,
        sferic.jit(Scaler(4).plain),
        Scaler.of_class,
        Scaler(0).static,
    ]
    assert_same([call(x) for call in calls], [x * k for k in (2, 3, 4, 5, 7)])
    assert sferic.stats(Scaler(9).method).compiles == 2


@pytest.mark.parametrize("fn", [torch.sin, torch.Tensor.relu, nn.functional.gelu, torch.ops.aten.exp.default])
def test_torch_function_itself(fn):
    check(fn, lambda: (vector(),))


def test_module_shares_its_state():
    net = Net()
    jitted = sferic.jit(net, strict=True)
    assert isinstance(jitted, nn.Module)
    assert list(jitted.state_dict()) == list(net.state_dict())
    assert all(a is b for a, b in zip(jitted.parameters(), net.parameters(), strict=True))
    assert jitted.linear is net.linear and jitted.width() == 4

    jitted.scale = 3
    assert jitted.eval() is jitted and not net.dropout.training and net.scale == 3
    assert jitted.to(torch.float64) is jitted and net.offset.dtype is torch.float64
    other = Net().double().eval()
    other.scale = 3
    for _ in range(2):
        x = vector().double()
        assert_same(jitted(x), net(x))
        jitted.load_state_dict(other.state_dict())
    assert_same(jitted(x), other(x))
    assert jitted.train() is jitted and net.training
    assert sferic.stats(jitted).compiles == 1


def test_jitted_child_keeps_the_parents_keys():
    plain = nn.Sequential(Net(), nn.Tanh()).eval()
    mixed = nn.Sequential(sferic.jit(Net()), nn.Tanh()).eval()
    mixed.load_state_dict(plain.state_dict())
    x = vector()
    assert_same(mixed(x), plain(x))
    assert_same(sferic.jit(mixed, strict=True)(x), plain(x))


def test_hooks_run_when_a_module_is_called_and_not_in_forward():
    jitted, x = sferic.jit(nn.Identity(), strict=True), vector()
    jitted.register_forward_hook(lambda module, args, out: out + 1)
    for _ in range(2):
        assert_same((jitted(x), jitted.forward(x)), (x + 1, x))
    assert_same(sferic.jit(lambda x: (jitted(x), jitted.forward(x)), strict=True)(x), (x + 1, x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_jitted_and_independent(duplicate):
    net, x = Net().eval(), vector()
    jitted = sferic.jit(net, strict=True)
    with torch.no_grad():
        expected = jitted(x)
        twin = duplicate(jitted)
        net.linear.weight.zero_()
        assert_same(twin(x), expected)
    assert ran_by(twin, "c") == ran_by(jitted, "c") != []
    assert sferic.last_traces(twin)[-1].bound_symbols[0].sym.executor is sferic.default_executors()[-1]
    assert duplicate(decorated) is decorated
    assert_same(duplicate(sferic.jit(torch.sin))(x), x.sin())


def test_copy_of_a_module_whose_forward_is_jitted():
    net, x = Net().eval(), vector()
    net.forward = sferic.jit(net.forward, strict=True)
    expected, twin = net(x), copy.deepcopy(net)
    net.scale = 0
    assert_same(twin(x), expected)


def test_jit_inside_jit_is_one_trace():
    inner = sferic.jit(lambda x: x.cos())
    outer = check(lambda x: decorated(inner(x)) + 1, lambda: (vector(),))
    assert len(ran_by(outer, "c")) == 1
    assert sferic.jit(inner).__wrapped__ is inner.__wrapped__


def test_recursion():
    @sferic.jit(strict=True)
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    assert power(torch.tensor(1.0), 300) == 1 and power(torch.tensor(2.0), 5) == 32


def test_threads_share_the_cache_and_keep_their_own_modes():
    net, barrier = Net().eval(), threading.Barrier(4)
    jitted = sferic.jit(net, strict=True)

    def work(number):
        barrier.wait()
        with torch.set_grad_enabled(number < 2):
            for step in range(20):
                x = torch.randn(1 + step % 2, 4)
                assert_same(jitted(x), net(x))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sferic.stats(jitted).compiles == 4


def test_cache_hit_runs_none_of_the_users_python():
    class Watched(Net):
        scale = property(lambda self: 2, lambda self, value: None)

        def __getattribute__(self, name):
            return super().__getattribute__(name)

    jitted, x, ran = sferic.jit(Watched(), strict=True), vector(), []
    jitted(x)
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and ran.append(frame.f_code.co_filename))
    try:
        jitted(x)
    finally:
        sys.setprofile(before)
    assert ran and __file__ not in ran and nn.modules.module.__file__ not in ran


@pytest.mark.filterwarnings("ignore:Sferic runs")
@pytest.mark.parametrize(
    "ending", [lambda y: y, lambda y: y if y.sum() > 0 else -y, lambda y: y.detach().numpy()]
)
def test_cache_keeps_no_model_or_tensor_alive(ending):
    jitted, net, x = sferic.jit(lambda net, x: ending(net(x))), Net(), vector()
    jitted(net, x)
    references = [weakref.ref(value) for value in (net, net.linear.weight, x)]
    del net, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_dropping_a_jitted_module_frees_the_module():
    jitted = sferic.jit(Net())
    jitted(vector())
    weight = weakref.ref(jitted.linear.weight)
    del jitted
    gc.collect()
    assert weight() is None


def test_gradients_equal_eagers():
    net = Net()
    jitted = sferic.jit(net, strict=True)
    for seed in range(3):
        x, gradients = torch.randn(3, 4, requires_grad=True), []
        for model in (jitted, net):
            torch.manual_seed(seed)
            gradients.append(torch.autograd.grad(model(x).square().sum(), [x, *net.parameters()]))
        assert_same(*gradients, rtol=1e-4, atol=1e-5)


MISTAKES = [
    lambda x: x + torch.ones(3),
    lambda x: x @ x.double(),
    lambda x: x.view(3),
    lambda x: x.sum(2),
    lambda x: x[7],
    lambda x: x.long().mul_(0.5),
    lambda x: x & x,
    lambda x: x + "1",
    lambda x: x.no_such_method(),
    lambda x: bool(x),
    lambda x: nn.functional.embedding(torch.tensor([9]), x[:, None]) + 1,
]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_raises_eagers_error_at_the_users_line(mistake, strict):
    with pytest.raises(Exception) as expected:
        mistake(vector())
    with pytest.raises(Exception) as got:
        sferic.jit(mistake, strict=strict)(vector())
    assert (got.type, str(got.value)) == (expected.type, str(expected.value))
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(got.tb)]
    assert (__file__, mistake.__code__.co_firstlineno) in places


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sferic.jit(abs, executors=["tritn"]), ValueError, "'tritn'.*c, .*torch, triton"),
        (lambda: sferic.jit(abs, executors="c"), TypeError, "must be a list"),
        (lambda: sferic.jit(abs, executors=[3]), TypeError, "name or an executor"),
        (lambda: sferic.jit(abs, fullgraph=True), TypeError, "fullgraph"),
        (lambda: sferic.jit(abs, strict="yes"), TypeError, "strict"),
        (lambda: sferic.jit(abs, transforms=abs), TypeError, "transforms"),
        (lambda: sferic.jit(None), TypeError, "NoneType"),
        (lambda: sferic.interpret(3), TypeError, "int"),
        (lambda: sferic.stats(abs), TypeError, "sferic.jit"),
        (lambda: sferic.last_traces(sferic.jit(abs)), ValueError, "no call"),
        (lambda: decorated(), TypeError, "missing 1 required positional argument: 'x'"),
    ],
)
def test_bad_input_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
