"""Higher derivatives of a call that has `autograd.grad` in it."""

import torch
from scenarios import falls_back, traces
from torch import nn
from torch.autograd import grad


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient


def derivatives(y, x, count):
    found = []
    for _ in range(count):
        found.append(y := grad(y.sin().sum(), x, create_graph=True)[0])
    return found


@traces
def test_derivatives_of_forces(jit):
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Dropout(0.2), nn.Linear(3, 1)).double()

    def forces(x):
        energy = Cube.apply(net(x)).exp()  # saves a result, and has a backward in Python
        (first,) = grad(energy, x, torch.ones_like(energy), create_graph=True)
        constant = grad(first.sum(), [x, x], retain_graph=True)[1]
        return first * constant

    f, seen = jit(forces), []
    for n in (3, 4, 50):
        x = torch.randn(n, 2, dtype=torch.float64, requires_grad=True)
        seen.append(derivatives(f(x), x, 2 if n == 3 else 1))
        seen.append(grad(seen[-1][-1].sum(), net[0].weight))
    return seen


@traces
def test_a_gradient_penalty_on_a_tensor_with_a_history(jit):
    critic, w = nn.Linear(3, 1), torch.randn(3, requires_grad=True)

    def penalty(real, fake):
        mixed = (real + fake) / 2
        return grad(critic(mixed.tanh()).sum(), mixed, create_graph=True)[0].norm()

    f = jit(penalty)
    return [grad(f(torch.randn(3), w.sin()), (w, critic.weight)) for _ in range(2)]


@falls_back("through operations from before the call")
def test_one_input_comes_from_another(jit):
    x = torch.randn(3, requires_grad=True)
    return jit(lambda x, y: grad((x * y).sum(), x))(x, x.sin())
