"""An input that is written in place, where autograd records the write."""

import gc
import weakref

import pytest
import torch
from helpers import ran_by
from training_steps import assert_compiled, leaf, same_as_eager

import sferic


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def before_and_after(x, w):
    earlier = x + w
    x.mul_(w)
    return earlier.sin(), x.cos()


def a_part(x, w):
    x[1:, ::2] = w[::2].exp()
    return x[0]


def under_a_mask(x, w):
    x[x > 0] *= w[0]


def then_a_branch(x, w):
    x += w
    return x.sin() if x[0, 0] != 7 else x


WRITES = {
    "whole": lambda x, w: x.mul_(w).sin() + x,
    "returned": lambda x, w: x.add_(w).relu_(),
    "replaced": lambda x, w: x.copy_(w.tanh()).sum(),
    "custom": lambda x, w: Doubled.apply(x.add_(w)).sin(),
    **{fn.__name__: fn for fn in (before_and_after, a_part, under_a_mask, then_a_branch)},
}
# From a leaf to the tensor that the caller keeps, and the one that it passes.
INPUTS = {
    "computed": lambda source: (base := source * 1, base),
    "a view": lambda source: (base := source.repeat(1, 2), base[:, 3 : 3 + source.shape[1]]),
    "a buffer": lambda source: (base := source.detach().clone(), base),
    "a view of a buffer": lambda source: (base := source.detach().repeat(2, 1), base[2:]),
}


def scenario_of(fn, kind, rows=(4, 4, 4), create_graph=False):
    def scenario(wrap):
        wrapped, sizes = wrap(fn), iter(rows)

        def step():
            source, w = leaf(next(sizes), 16), leaf(16)
            base, x = INPUTS[kind](source)
            other_view = base[-1]
            results = [t for t in torch.utils._pytree.tree_leaves(wrapped(x, w)) if t is not None]
            seen = [t for t in (*results, x, base, other_view) if t.requires_grad]
            loss = sum((t * torch.randn(t.shape)).sum() for t in seen)
            found = torch.autograd.grad(loss, (source, w, x), create_graph=create_graph, allow_unused=True)
            if create_graph:
                found += torch.autograd.grad(found[1].square().sum(), (source, w), allow_unused=True)
            version = (
                x._version > 1 if fn is WRITES["custom"] else x._version
            )  # eager counts `mark_dirty` too
            return seen, found, version, x.is_leaf, [result is x for result in results]

        return step

    return scenario


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", WRITES)
def test_the_input_gets_eagers_history_and_version(name, kind):
    assert_compiled(same_as_eager(scenario_of(WRITES[name], kind), executors=[]))


@pytest.mark.parametrize("kind", ["computed", "a view"])
def test_both_passes_fuse_at_every_size(kind):
    jitted = same_as_eager(scenario_of(before_and_after, kind, (4, 9, 700)), executors=["c"], dynamic=True)
    assert ran_by(jitted, "c") and ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("kind", INPUTS)
def test_a_second_derivative(kind):
    same_as_eager(scenario_of(before_and_after, kind, create_graph=True), executors=[])


def test_hooks_see_the_gradients_of_their_own_version():
    def scenario(wrap):
        wrapped = wrap(lambda x, w: x.mul_(w).sin())

        def step():
            x, w, seen = leaf(4) * 1, leaf(4), []
            x.register_hook(seen.append)
            x.retain_grad()
            result = wrapped(x, w)
            x.register_hook(lambda gradient: gradient * 2)
            result.sum().backward()
            return seen, x.grad, w.grad

        return step

    assert_compiled(same_as_eager(scenario, executors=[]))


@pytest.mark.parametrize(
    ("columns", "is_compiled"), [(slice(4, 8), True), (slice(2, 6), False), (slice(0, 4), False)]
)
def test_two_views_of_one_tensor(columns, is_compiled):
    def fn(q, k, w):
        return (q.mul_(2) + k.add_(w)).sin()

    jitted, source, w = sferic.jit(fn, executors=[], strict=True), leaf(3, 12), leaf(4)
    jitted((source * 1)[:, :4], (source * 1)[:, columns], w)

    def gradients(fn):
        base = source * 1
        return torch.autograd.grad(fn(base[:, :4], base[:, columns], w).sum() + base.cos().sum(), (source, w))

    torch.testing.assert_close(gradients(jitted), gradients(fn))
    assert bool(sferic.last_backward_traces(jitted)) == is_compiled
    assert ("shares memory with another input" in sferic.explain(jitted)) != is_compiled


@pytest.mark.parametrize("make", [lambda t: t, lambda t: t[:], lambda t: (t * 1).chunk(1)[0]])
def test_what_eager_refuses_stays_unwritten(make):
    jitted, source, w = sferic.jit(lambda x, w: x.mul_(w), executors=[]), leaf(4), leaf(4)
    jitted(source * 1, w)
    x, before = make(source), source.detach().clone()
    with pytest.raises(RuntimeError, match=r"leaf Variable|multiple views"):
        jitted(x, w)
    assert torch.equal(x, before) and x._version == source._version == 0


def test_overwriting_what_backward_needs_raises():
    x = leaf(4) * 1
    result = sferic.jit(lambda x: x.exp_() * 2, executors=[], strict=True)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("kind", INPUTS)
def test_the_input_is_freed_without_a_backward_pass(kind):
    jitted = sferic.jit(lambda x, w: x.mul_(w)[1:].relu_(), executors=[], strict=True)
    for _ in range(2):  # tracing leaves cycles behind
        gc.collect()
        base, x = INPUTS[kind](leaf(4, 16))
        jitted(x, leaf(16))
        memory = weakref.ref(base.untyped_storage())
        del base, x
    assert memory() is None


@pytest.mark.parametrize("budget", [1, 0])
def test_a_state_that_several_calls_write_before_one_backward_pass(budget):
    def scenario(wrap):
        wrapped = wrap(lambda state, w: (state.mul_(w.sigmoid()).add_(w) * 2).sin())

        def step():
            source, w = leaf(4, 16), leaf(16)
            state = source * 1
            return torch.autograd.grad(sum(wrapped(state, w).sum() for _ in range(3)), (source, w))

        return step

    assert_compiled(same_as_eager(scenario, executors=[], activation_memory_budget=budget))
