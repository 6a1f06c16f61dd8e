"""The transforms of torch.func, inside a jitted function and around one, give eager's results."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import sferic

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

WEIGHT = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def tracked(*shape):
    return torch.randn(shape).requires_grad_()


def rows(n):
    return [tracked(n, 4)]


def energy(x):
    return ((x @ WEIGHT).sin() * x).sum()


def field(x):
    return x.tanh() * x.sum()


def observe(fn, make_args, size):
    """The result, the arguments afterwards, gradients through the result, and the next random number."""
    torch.manual_seed(size)
    args = make_args(size)
    result = fn(*args)
    roots, ends = ([t for t in pytree.tree_leaves(each) if t.requires_grad] for each in (result, args))
    found = torch.autograd.grad(sum(t.cos().sum() for t in roots), ends, allow_unused=True) if roots else ()
    return result, args, [t if t is None else t.contiguous() for t in found], torch.rand(())


def compare(got, expected, make_args, sizes):
    for size in sizes:
        assert_same(observe(got, make_args, size), observe(expected, make_args, size), rtol=1e-3, atol=1e-3)


def check_inside(fn, make_args, sizes=(2, 2), executors=("torch",), **options):
    jitted = sferic.jit(fn, executors=executors, strict=True, **options)
    compare(jitted, fn, make_args, sizes)
    verify_traces(jitted)
    assert sferic.stats(jitted).hits and not sferic.stats(jitted).fallbacks
    return jitted


class Cube(torch.autograd.Function):
    """Its derivatives are wrong on purpose, which shows whether they are used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, power=3):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.power = inputs[1]
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * ctx.power, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * ctx.saved_tensors[0] * 7


class BatchedCube(Cube):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, dims, x, power):
        return BatchedCube.apply(x, power) + info.batch_size, dims[0]


def pulled_back(x):
    result, pull = vjp(field, x)
    return result, pull(x.cos())


def written(x):
    y = x.clone()
    y[0] = y[1] * 2
    y[1:].mul_(3)
    return (y * y).sum()


def rows_of_jacobian(x):
    y = field(x)
    return vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.ones(3, *x.shape))


INSIDE = {
    "jvp": lambda x: jvp(energy, (x,), (x.cos(),)),
    "absent tangent": lambda x: jvp(lambda y: y * (x.detach() / 0), (x,), (x,))[1].isnan(),
    "vjp": pulled_back,
    "jacrev": jacrev(field, chunk_size=3),
    "jacfwd": jacfwd(written),
    "hessian": hessian(energy),
    "dims": lambda x: vmap(lambda d, y: {"a": d["x"] * y}, ({"x": -1}, None), 1)({"x": x}, x[:, 0]),
    "aux": grad_and_value(lambda x: (energy(x), {"next": x + 1}), has_aux=True),
    "chunks": vmap(field, chunk_size=1),
    "same draws": vmap(lambda x: F.dropout(x) + torch.randn(4), randomness="same"),
    "different draws": vmap(lambda x: F.dropout(x) + torch.randn(4), randomness="different"),
    "writes to views": vmap(grad(written)),
    "values": grad(lambda x: x[x > 0].sum() * x.tolist()[0][0] if x.sum() > 0 else energy(x)),
    "generated rule": vmap(Cube.apply),
    "generated rule, nested": hessian(lambda x: Cube.apply(x).sum()),
    "own rule": vmap(grad(lambda x: BatchedCube.apply(x).sum())),
    "autograd.grad": rows_of_jacobian,
    "no_grad": torch.no_grad()(grad(energy)),
    "autocast": torch.autocast("cpu")(vmap(grad(lambda x: energy(x).float()))),
}


@pytest.mark.parametrize("name", INSIDE)
def test_inside(name):
    check_inside(INSIDE[name], rows)


def test_the_batch_size_is_symbolic():
    jitted = check_inside(vmap(grad(energy)), rows, sizes=(2, 3, 5, 300))
    assert sferic.stats(jitted).compiles == 2


def test_a_write_to_an_input():
    check_inside(vmap(lambda x, y: x.add_(y) * 2), lambda n: [torch.randn(n, 4), torch.randn(n, 4)])


def test_a_subclass():
    check_inside(
        lambda x: vmap(grad(energy))(x).b, lambda n: [TwoTensor(torch.randn(n, 4), torch.randn(n, 4))]
    )


def test_a_transform_of_the_trace():
    check_inside(vmap(grad(energy)), rows, transforms=[lambda trace: trace])


def per_sample_gradients(model):
    def loss(parameters, x, label):
        return F.cross_entropy(functional_call(model, parameters, (x[None],)), label[None])

    return vmap(grad(loss), in_dims=(None, 0, 0))


@pytest.mark.parametrize("is_around", [False, True])
def test_per_sample_gradients_are_fused(is_around):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
    own = list(model.parameters())

    def make_args(n):
        parameters = {name: torch.randn_like(p) for name, p in model.named_parameters()}
        return parameters, torch.randn(n, 4), torch.randint(3, (n,))

    jitted = sferic.jit(model if is_around else per_sample_gradients(model), executors=["c"], strict=True)
    compare(
        per_sample_gradients(jitted) if is_around else jitted, per_sample_gradients(model), make_args, (5, 5)
    )
    assert ran_by(jitted, "c") and sferic.stats(jitted).hits == 1
    assert all(a is b for a, b in zip(model.parameters(), own, strict=True))


def test_functional_call_does_not_return_the_weights_that_it_swaps_in():
    model = nn.Linear(4, 4)
    jitted = check_inside(lambda x: functional_call(model, {"weight": x.T @ x, "bias": x[0] * 2}, x), rows)
    assert len(sferic.last_traces(jitted)[0].output) == 1


def several(x):
    return {"scaled": x * len(x), "place": x.argmax(), "same": x, "constant": WEIGHT * 2}


AROUND = {
    "vmap": (vmap, several),
    "grad": (grad, energy),
    "vmap of grad": (lambda f: vmap(grad(f)), energy),
    "grad of vmap": (lambda f: grad(lambda x: vmap(f)(x).sum()), energy),
    "one of several results": (lambda f: jacrev(lambda x: f(x)["scaled"]), several),
    "hessian": (hessian, energy),
    "jacfwd twice": (lambda f: jacfwd(jacfwd(f)), energy),
    "a transform inside too": (jacrev, jacfwd(energy)),
    "draws": (lambda f: vmap(f, randomness="different"), F.dropout),
    "draws without a batch": (
        lambda f: vmap(lambda x: x + f(WEIGHT), randomness="different"),
        torch.rand_like,
    ),
    "no_grad": (lambda f: grad(lambda x: (torch.no_grad()(f)(x) * x).sum()), field),
    "autocast": (lambda f: grad(torch.autocast("cpu")(f)), lambda x: energy(x).float()),
    "custom function": (lambda f: vmap(grad(f)), lambda x: Cube.apply(x).sum()),
}


@pytest.mark.parametrize("name", AROUND)
def test_around(name):
    transform, fn = AROUND[name]
    jitted = sferic.jit(fn, executors=["torch"], strict=True)
    compare(transform(jitted), transform(fn), rows, (2, 2))
    assert sferic.stats(jitted).hits and not sferic.stats(jitted).fallbacks
    assert len(sferic.last_traces(jitted)) > 2


def test_around_with_effects_writes_and_new_sizes():
    seen = []

    def double(x):
        seen.append(len(x))
        return x.mul_(2).sum()

    jitted = sferic.jit(double, executors=["torch"], strict=True)
    compare(vmap(jitted, 1), vmap(double, 1), lambda n: [torch.randn(n, n + 1)], (2, 3, 70))
    assert seen == [2, 2, 3, 3, 70, 70] and sferic.stats(jitted).compiles == 2
    assert_same(jitted(torch.ones(3)), torch.tensor(6.0))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: energy(F.dropout(x)), "draws random numbers"),
        (lambda x: x[0, 0], "returns a view"),
        (lambda x: energy(x) if x.sum() > 0 else x.sum(), "value is needed"),
    ],
)
def test_around_what_cannot_run_twice_or_needs_values(fn, reason):
    with pytest.warns(UserWarning, match=reason):
        compare(grad(sferic.jit(fn, executors=["torch"])), grad(fn), rows, (2, 2))


@pytest.mark.parametrize("fn", [lambda x: x + torch.rand(4), lambda x: torch.zeros(4).add_(x)])
def test_errors_are_eagers(fn):
    with pytest.raises(RuntimeError) as expected:
        vmap(fn)(torch.ones(2, 4))
    for call in (sferic.jit(vmap(fn), strict=True), vmap(sferic.jit(fn, strict=True))):
        with pytest.raises(RuntimeError) as raised:
            call(torch.ones(2, 4))
        assert str(raised.value) == str(expected.value)


def test_a_trace_that_stops_inside_a_transform_leaves_it():
    def fn(x):
        return hessian(lambda y: energy(y) * (WEIGHT.data_ptr() > 0))(x)

    with pytest.warns(UserWarning, match="data_ptr"):
        compare(sferic.jit(fn, executors=["torch"]), fn, rows, (2, 2))
    with forward_ad.dual_level(), torch.autograd.graph.save_on_cpu():
        assert tracked(1).sin().grad_fn is not None


def test_the_function_from_vjp_cannot_leave():
    x = torch.randn(4)
    with pytest.warns(UserWarning, match="outlives the call"):
        _, pull = sferic.jit(lambda x: vjp(field, x))(x)
    assert_same(pull(x), vjp(field, x)[1](x))
