"""Subclasses that have data of their own, and a `__torch_function__` or none."""

import torch
import torch.nn.functional as F
from scenarios import traces
from subclass_zoo import ScaleTensorSubclass
from torch import nn
from torch.autograd import grad


class Image(torch.Tensor):
    """Every result is an Image too."""


class Mask(Image):
    def sum(self):
        return super().sum() / super().shape[0]


class Labelled(torch.Tensor):
    """Keeps its class and its label through a few operators, as torchvision's images do."""

    calls = []  # noqa: RUF012

    def __new__(cls, data, label):
        made = torch.as_tensor(data).as_subclass(cls)
        made.label = label
        return made

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ != "__get__":
            cls.calls.append(func.__name__)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return cls(result, args[0].label) if func in (torch.Tensor.clone, torch.Tensor.to) else result


def plain(tensor):
    return type(tensor), tensor.as_subclass(torch.Tensor), dict(vars(tensor))


@traces
def test_results_get_the_most_derived_class(jit):
    def f(a, b):
        return (
            F.gelu(2 * a + b),
            a.max(0).values,
            (b * 1).sum(),
            a,
            isinstance(a * 1, Mask),
            type(b[0]) is Mask,
        )

    g, seen = jit(f), []
    for n, cls in ((3, Mask), (4, Mask), (500, Mask), (5, torch.Tensor), (5, Image)):
        a, b = torch.randn(n).as_subclass(Image), torch.randn(n).as_subclass(cls)
        *tensors, is_mask, is_item_mask = g(a, b)
        seen.append((list(map(plain, tensors)), tensors[-1] is a, is_mask, is_item_mask))
    return seen


@traces
def test_the_handler_runs_once_for_each_call(jit):
    f, seen = jit(lambda x: (x.clone().to(torch.float64), x.sin(), x.mul_(2), x.label * 2)), []
    for label in "aab":
        Labelled.calls.clear()
        *tensors, text = f(x := Labelled(torch.randn(3), label))
        seen.append((list(Labelled.calls), list(map(plain, [*tensors, x])), text))
    return seen


@traces
def test_the_caller_turns_handlers_off(jit):
    f, x = jit(lambda x: x * 2), torch.ones(2).as_subclass(Image)
    seen = [f(x), f(x)]
    with torch._C.DisableTorchFunctionSubclass():
        seen.append(f(x))
    return list(map(plain, seen))


@traces
def test_gradients_writes_and_second_derivatives(jit):
    layer = nn.Linear(3, 3)
    f, seen = jit(lambda x, y: layer(x).tanh() * y.mul_(x)), []
    for n in (2, 3, 4, 300):
        x = torch.randn(n, 3).as_subclass(Image).requires_grad_()
        out = f(x, y := torch.randn(n, 3).as_subclass(Image))
        (slope,) = grad((out + y).sum(), x, create_graph=n == 4, retain_graph=True)
        (slope if n == 4 else out).sum().backward()
        seen.append(list(map(plain, (out, y, slope, x.grad, layer.weight.grad.clone()))))
    return seen


@traces
def test_a_backward_pass_inside_the_call_goes_through_the_handler(jit):
    def f(x):
        (x * x).sum().backward()
        return grad(x.sin().sum(), x)[0]

    g, seen = jit(f), []
    for _ in range(2):
        x = torch.randn(3).as_subclass(Image).requires_grad_()
        seen.append((plain(g(x)), plain(x.grad)))
    return seen


@traces
def test_instances_that_the_call_makes(jit):
    def f(x):
        own = torch.Tensor._make_subclass(Image, x, True)
        inner = x.as_subclass(Mask) * 2
        inner.register_hook(lambda gradient: gradient * 3)
        return own, own.sin() + inner, Image([1, 2]), Image(x), Labelled(x, "c")

    g, seen = jit(f), []
    for _ in range(2):
        own, y, *others = g(x := torch.randn(3, requires_grad=True))
        y.sum().backward()
        seen.append((own.is_leaf, list(map(plain, (own, own.grad, x.grad, y, *others)))))
    return seen


@traces
def test_beside_a_wrapper(jit):
    f = jit(lambda x, w: F.linear(x, w).relu())
    weight = ScaleTensorSubclass(torch.randn(2, 3), torch.tensor(2.0))
    return [plain(f(torch.randn(n, 3).as_subclass(Image), weight)) for n in (2, 3, 4)]


@traces
def test_a_loop_keeps_the_class(jit):
    def f(x, count):
        rows = [row.sin() for row in x]
        for _ in range(count):
            x = x.cos()
        return x, torch.stack(rows)

    g = jit(f)
    return [list(map(plain, g(torch.randn(2, 2).as_subclass(Image), count))) for count in (3, 5, 6, 7)]
