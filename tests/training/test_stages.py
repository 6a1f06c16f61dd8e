"""In a process that has a group, a backward trace hands over its gradients in stages."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.ir import verify
from sferic.ir.autograd import stages
from sferic.runtime import compiled_backward

WIDTH, DEPTH = 16, 3
events = []


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    """One for each layer. `events` notes each as it runs."""

    def noting(trace, count):
        verify(trace)
        stage = compile_stage(trace, count)
        return stage._replace(consume=lambda arguments: (events.append("stage"), stage.consume(arguments))[1])

    compile_stage = compiled_backward._compile_stage
    monkeypatch.setattr(compiled_backward, "_compile_stage", noting)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(stages, "LEAST_BYTES", 4 * WIDTH * WIDTH)
    events.clear()


def layer(x, weight, bias):
    return x + F.gelu(F.linear(x, weight, bias))


def plain(x, weights):
    for weight, bias in zip(weights[::2], weights[1::2]):
        x = layer(x, weight, bias)
    return x


def checkpointed(x, weights):
    for weight, bias in zip(weights[::2], weights[1::2]):
        x = checkpoint(layer, x, weight, bias, use_reentrant=False)
    return x


def make_weights():
    torch.manual_seed(0)
    return [(torch.randn(shape) / 4).requires_grad_() for shape in [(WIDTH, WIDTH), (WIDTH,)] * DEPTH]


def make_input(rows=4):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows)).requires_grad_()


def compare(scenario, fn=plain, **options):
    """`scenario` takes the function and the weights. Gives the number of stages that ran."""
    jitted = sferic.jit(fn, strict=True, **options)
    torch.testing.assert_close(
        scenario(jitted, make_weights()), scenario(fn, make_weights()), rtol=1e-4, atol=1e-4
    )
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])
    return events.count("stage")


@pytest.mark.parametrize(("fn", "budget"), [(plain, 1), (plain, 0), (checkpointed, 1)])
def test_hooks_fire_between_the_stages_in_eagers_order(fn, budget):
    def scenario(fn, weights):
        for i, weight in enumerate(weights):
            weight.register_hook(lambda gradient, i=i: events.append(i))
        inputs = [make_input(rows) for rows in (4, 5, 300)]
        for x in inputs:
            fn(x, weights).mean().backward()
        return [tensor.grad for tensor in (*inputs, *weights)]

    compare(scenario, fn, activation_memory_budget=budget)
    eagers = events[-2 * DEPTH :]
    expected = [event for i in range(0, 2 * DEPTH, 2) for event in ("stage", *eagers[i : i + 2])]
    assert events[: 3 * len(expected)] == expected * 3


def test_gradients_are_not_copied_and_stages_do_not_change_the_trace(monkeypatch):
    weights, given = make_weights(), []
    weights[-2].register_hook(lambda gradient: given.append(gradient.data_ptr()))
    staged, whole = sferic.jit(plain, strict=True), sferic.jit(plain, strict=True)
    staged(make_input(), weights).sum().backward()
    assert given == [weights[-2].grad.data_ptr()] and events.count("stage") == DEPTH
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    whole(make_input(), weights).sum().backward()
    assert events.count("stage") == DEPTH + 1
    assert str(sferic.last_backward_traces(staged)[-1]) == str(sferic.last_backward_traces(whole)[-1])


def test_a_hook_may_update_its_parameter_and_spoil_its_gradient():
    def step(weight):
        weight.data.sub_(weight.grad)
        weight.grad.fill_(torch.nan)

    def shifted(x, weights):
        return plain(x + weights[2][:4], weights) + weights[0][:4] + weights[-1]

    def scenario(fn, weights):
        for weight in weights:
            weight.register_post_accumulate_grad_hook(step)
        fn(x := make_input(), weights).sin().sum().backward()
        return x.grad, weights

    assert compare(scenario) == DEPTH
    assert compare(scenario, shifted) > DEPTH + 1


def test_a_hook_that_overwrites_a_weight_of_a_later_stage_is_an_error():
    for fn in (plain, sferic.jit(plain, strict=True)):
        weights = make_weights()
        weights[-1].register_hook(lambda gradient, first=weights[0]: first.detach().zero_() is None or None)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fn(make_input(), weights).sum().backward()


def test_some_gradients_take_only_their_stages_and_a_graph_can_be_kept():
    def scenario(fn, weights):
        loss = fn(make_input(), weights).sin().sum()
        found = [torch.autograd.grad(loss, weights[i], retain_graph=True) for i in (-1, 0, -2)]
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return found, [weight.grad for weight in weights]

    assert compare(scenario) == 1 + DEPTH + 1 + DEPTH


def test_stages_that_are_left_out_free_what_was_saved():
    weights, saved = make_weights(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (saved.append(weakref.ref(t)), t)[1], lambda t: t
    ):
        loss = sferic.jit(plain, strict=True)(make_input().detach(), weights).sum()
    activations = [ref for ref in saved if ref().shape == (4, WIDTH)][1:]
    torch.autograd.grad(loss, weights[-1])
    assert events == ["stage"] and sum(ref() is not None for ref in activations) <= 1 < len(activations)


def test_an_effect_of_the_backward_pass_happens_once_whichever_gradients_are_asked_for():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            ctx.count.add_(1)
            return gradient, None

    def scenario(fn, weights):
        count = torch.zeros(())
        return torch.autograd.grad(fn(make_input(), weights, count).sum(), weights[-1]), count

    assert compare(scenario, lambda x, weights, count: Counting.apply(plain(x, weights), count)) == DEPTH


def test_second_derivatives_several_results_and_calls_that_share_weights():
    def both(x, weights):
        middle = plain(x, weights[:4])
        return middle, plain(middle, weights[2:])

    def scenario(fn, weights):
        (middle, last), (unused_middle, _) = fn(x := make_input(), weights), fn(make_input(), weights)
        first = torch.autograd.grad(last.sin().sum(), [x, weights[0]], create_graph=True)
        (sum(map(torch.sum, first)) + middle.sum() + unused_middle.cos().sum()).backward()
        return [tensor.grad for tensor in (x, *weights)]

    assert compare(scenario, both) > 2


def test_subclasses_pass_from_stage_to_stage():
    def run(fn):
        weights = [TwoTensor(w.detach(), w.detach() / 2).requires_grad_() for w in make_weights()]
        x = TwoTensor(make_input().detach(), -make_input().detach())
        fn(x, weights).sum().backward()
        return [(weight.grad.a, weight.grad.b) for weight in weights]

    assert_same(run(sferic.jit(plain, strict=True)), run(plain), rtol=1e-4, atol=1e-4)
    assert events.count("stage") >= DEPTH
