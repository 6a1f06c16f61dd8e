import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import ran_by
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_steps import leaf, same_as_eager
from workloads import KERNELS, kernel_arguments

import sferic


def gradients_of(fn, make_args, use=lambda result: (result * torch.randn_like(result)).sum(), **options):
    def scenario(wrap):
        wrapped = wrap(fn)

        def step():
            args = make_args()
            result = wrapped(*args)
            flags = [t.requires_grad for t in torch.utils._pytree.tree_leaves(result)]
            use(result).backward()
            return result, flags, args, [arg.grad for arg in args if arg.is_leaf]

        return step

    return same_as_eager(scenario, **options)


def backward_work(jitted, executor):
    return ran_by(jitted, executor, sferic.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("executor", ["c", "triton"])
@pytest.mark.parametrize("fn", KERNELS)
def test_backward_kernels_fuse(fn, executor):
    def make_args():
        args = kernel_arguments("cpu", torch.float32, scale=0.01)[fn]()
        return [arg.requires_grad_(arg.is_floating_point()) for arg in args]

    jitted = gradients_of(fn, make_args, executors=[executor])
    assert 1 <= len(backward_work(jitted, executor)) <= 3
    assert not backward_work(jitted, "torch")


def test_cross_entropy_needs_one_buffer_of_the_logits_size():
    jitted = gradients_of(F.cross_entropy, lambda: (leaf(64, 1000), torch.randint(1000, (64,))))
    logits = 64 * 1000 * 4
    assert sferic.peak_memory(sferic.last_traces(jitted)[-1]) < 0.05 * logits
    assert logits <= sferic.peak_memory(sferic.last_backward_traces(jitted)[-1]) < 1.05 * logits


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, other, factor=3):
        return x * other, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.factor = inputs[2]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad, _):
        x, other = ctx.saved_tensors
        return grad * other * ctx.factor, grad * x if ctx.needs_input_grad[1] else None, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def with_no_grad(x, w):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale * w.detach() + w


def with_autocast(x, w):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = x @ w
    return y.float() * x


def with_writes(x, w):
    y = x * w
    y[0] = 0
    y[:, 1].mul_(w[0].detach())
    return y.relu_().sin()


def with_penalty(x, w):
    (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
    return slope.square()


def with_inner_leaf(x, w):
    probe = x.detach().requires_grad_()
    return torch.autograd.grad(probe.sin().sum(), probe)[0] * w


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: Scaled.apply(x, w)[0] + Scaled.apply(x, x.detach(), 2)[0],
        lambda x, w: Reverse.apply(x),
        lambda x, w: F.dropout(x * w, 0.4).sin(),
        lambda x, w: checkpoint(lambda t: F.dropout(t @ w, 0.3).tanh(), x, use_reentrant=False).sin(),
        lambda x, w: checkpoint(lambda t: (t @ w).tanh(), x * 2, use_reentrant=True),
        lambda x, w: x.t()[1:],
        lambda x, w: torch.stack((x[0], w[:, 1])).flip(0),
        lambda x, w: x * w if (x * 0).sum() == 0 else x,
        lambda x, w: Doubled.apply(x + w).sin(),
        with_no_grad,
        with_autocast,
        with_writes,
        with_penalty,
        with_inner_leaf,
    ],
)
@pytest.mark.parametrize("options", [{}, {"activation_memory_budget": 0}, {"functionalize": False}], ids=str)
def test_gradients_match(fn, options):
    gradients_of(fn, lambda: (leaf(4, 4), leaf(4, 4)), **options)


def test_autocast_around_the_call():
    def scenario(wrap):
        layer = nn.Linear(8, 8)
        wrapped = wrap(layer)

        def step():
            with torch.autocast("cpu", dtype=torch.bfloat16):
                result = layer(wrapped(torch.randn(3, 8)))  # eager code shares autocast's cache of weights
            result.float().square().sum().backward()
            return result, layer.weight.grad

        return step

    same_as_eager(scenario, tolerance=2e-2)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_unused_results_give_no_gradient_and_no_nan(used):
    def fn(x, a, b):
        shared = x.exp()
        return shared * a, (shared * 0).log() * b, shared.sum()

    gradients_of(fn, lambda: (leaf(3), leaf(3), leaf(3)), lambda results: sum(results[i].sum() for i in used))


def test_independent_results_go_backward_one_after_the_other():
    def use(results):
        results[0].sum().backward()
        return results[1].sum()

    gradients_of(lambda a, b: (a.sin(), b.cos()), lambda: (leaf(3), leaf(3)), use)


def test_a_result_returned_twice_is_one_tensor():
    def use(results):
        assert results[0] is results[1]
        return (results[0] * 2 + results[1] * 5).sum()

    gradients_of(lambda x: (y := x.tanh(), y), lambda: (leaf(3),), use)


@pytest.mark.parametrize("fn", [lambda x: (y := x * 2, y[1:]), lambda x: ((y := x * 2)[:3], y[1:])])
def test_writing_to_a_result_reaches_its_alias(fn):
    def use(results):
        results[1].mul_(3)
        return results[0].square().sum()

    gradients_of(fn, lambda: (leaf(4),), use)


def test_the_caller_may_overwrite_what_eager_does_not_save():
    def scenario(wrap):
        wrapped = wrap(lambda x, data: ((x + data).sin() * 2).view(2, 2))

        def step():
            x, data = leaf(4), torch.randn(4)
            result = wrapped(x, data)
            data.zero_()
            result.relu_().sum().backward()
            return x.grad

        return step

    same_as_eager(scenario)


def overwrites_inside(x):
    y = x.exp()
    return y.add_(1)


@pytest.mark.parametrize(
    ("fn", "overwrite"),
    [
        (torch.sin, lambda x, y: x.add_(1)),
        (torch.exp, lambda x, y: y.add_(1)),
        (overwrites_inside, lambda x, y: None),
    ],
)
def test_an_overwritten_saved_tensor_raises_in_backward(fn, overwrite):
    for run in (fn, sferic.jit(fn, strict=True)):
        x = leaf(3) * 1
        y = run(x)
        overwrite(x, y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_retain_graph_and_a_freed_graph():
    def use(result):
        result.backward(retain_graph=True)
        return result

    jitted = gradients_of(lambda x, w: (x @ w).sigmoid().sum(), lambda: (leaf(2, 3), leaf(3, 2)), use)
    result = jitted(leaf(2, 3), leaf(3, 2))
    result.backward()
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()


def test_second_derivative_with_dropout_and_running_statistics():
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Tanh())
        wrapped = wrap(model)

        def step():
            x = leaf(6, 3)
            (slope,) = torch.autograd.grad(wrapped(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            return slope, x.grad, model[0].weight.grad, dict(model.named_buffers()), torch.rand(1)

        return step

    same_as_eager(scenario, tolerance=1e-3)


def test_gradcheck_to_the_second_order():
    jitted = sferic.jit(lambda x, w: (y := (x * w).sin(), (y @ w).softmax(-1)), strict=True)
    args = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(jitted, args)
    assert torch.autograd.gradgradcheck(jitted, args)


def test_hooks_inside_and_outside():
    def scenario(wrap):
        seen = []

        def fn(x):
            inner = x * 2
            inner.register_hook(lambda grad: seen.append(grad.clone()) or grad + 1)
            hidden = inner.tanh()
            return hidden, hidden.square().sum()

        wrapped = wrap(fn)

        def step():
            x = leaf(3)
            x.register_hook(lambda grad: seen.append(grad.clone()))
            hidden, loss = wrapped(x)
            hidden.retain_grad()
            hidden.register_hook(lambda grad: grad * 10)
            loss.backward()
            return hidden.grad, x.grad, seen

        return step

    same_as_eager(scenario)


def test_a_buffer_written_in_forward_and_in_backward():
    class Track(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, history):
            scale = history.sum() + 1
            history[0] += x.abs().amax()
            ctx.history = history
            ctx.save_for_backward(scale)
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            ctx.history[1] += grad.abs().amax()
            return grad * ctx.saved_tensors[0], None

    def scenario(wrap):
        wrapped, history = wrap(lambda x, history: Track.apply(x, history).sin().sum()), torch.zeros(2)

        def step():
            x = leaf(3)
            losses = wrapped(x, history), wrapped(x, history)
            between = history.clone()
            sum(losses).backward()
            return between, history, x.grad

        return step

    for budget in (0, 1):
        same_as_eager(scenario, activation_memory_budget=budget)


def test_a_backward_with_effects_and_branches_runs_as_it_is():
    def scenario(wrap):
        log = {"calls": 0}

        class Clipped(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, limit):
                ctx.limit = limit
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, grad):
                log["calls"] += 1
                grad = grad * 2 * ctx.saved_tensors[0]
                return grad / grad.norm() if grad.norm() > ctx.limit else grad, None

        wrapped = wrap(lambda x: Clipped.apply(x.sin(), 1.0).cos().sum())

        def step():
            x = leaf(6)
            (wrapped(x) + wrapped(x) * 0.1).backward()
            return x.grad, log

        return step

    assert backward_work(same_as_eager(scenario), "c")


def test_an_untraceable_backward_beside_a_custom_function():
    def fn(x, table, ids):
        return Reverse.apply(x) * F.embedding(ids, table * 2, sparse=True)

    jitted = gradients_of(fn, lambda: (leaf(4), leaf(3, 4), torch.tensor([2, 0])))
    assert "Backward runs the call again" in sferic.explain(jitted)


def test_a_backward_that_makes_a_sparse_tensor_stays_with_autograd():
    def fn(table, ids):
        return F.embedding(ids, table * 2, sparse=True)

    jitted = gradients_of(fn, lambda: (leaf(3, 4), torch.tensor([2, 0])))
    assert "stay with torch's autograd, unfused: aten._sparse" in sferic.explain(jitted)


@pytest.mark.parametrize("shape", [(3, 37, 100), (64, 33), (2100, 48)])
def test_bias_and_weight_gradients_share_the_kernel_of_the_rows(shape):
    def make_args():
        return leaf(*shape), leaf(shape[-1]), leaf(shape[-1]), leaf(shape[-1])

    jitted = gradients_of(
        lambda x, shift, w, b: F.layer_norm(x + shift, w.shape, w, b), make_args, tolerance=2e-4
    )
    last = sferic.last_backward_traces(jitted)[-1]
    passes = [
        b
        for b in last.bound_symbols
        if b.results and not b.is_view and any(p.shape == shape for p in b.operands)
    ]
    assert len(passes) == 1


def test_inside_a_checkpoint_of_the_callers():
    def scenario(wrap):
        wrapped = wrap(lambda x: (x.sin() @ x).tanh())

        def step():
            x = leaf(3, 3)
            checkpoint(wrapped, x, use_reentrant=False).sum().backward()
            return x.grad

        return step

    same_as_eager(scenario)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        lambda p: torch.optim.AdamW(p, 0.01),
        lambda p: torch.optim.RMSprop(p, 0.01),
    ],
)
@pytest.mark.parametrize("whole", [True, False])
def test_an_optimizer_step(make_optimizer, whole):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
        optimizer = make_optimizer(model.parameters())
        update = optimizer.step if whole else wrap(optimizer.step)

        def train(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            update()
            return loss

        wrapped = wrap(train) if whole else train
        return lambda: (
            [wrapped(torch.randn(5, 4)) for _ in range(2)],
            [(p, p.grad) for p in model.parameters()],
        )

    same_as_eager(scenario, compiles=2)  # the first step creates the optimizer's state


def test_a_step_written_by_hand_with_clipping():
    def scenario(wrap):
        model = nn.Linear(3, 3)

        def train(x):
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                parameter.grad.zero_()

        wrapped = wrap(train)
        return lambda: (wrapped(torch.randn(2, 3)), list(model.parameters()))

    same_as_eager(scenario, compiles=2)  # the first step finds no gradients


def test_a_recurrent_layer_and_a_vectorized_jacobian():
    layer = nn.LSTM(4, 4)
    gradients_of(lambda x: layer(x)[0], lambda: (leaf(3, 2, 4),))
    x, jacobian = torch.randn(3), torch.autograd.functional.jacobian
    jitted = sferic.jit(lambda x: x.softmax(0), strict=True)
    torch.testing.assert_close(jacobian(jitted, x, vectorize=True), jacobian(lambda x: x.softmax(0), x))


def test_an_operator_executor_runs_the_forward_pass():
    calls, mine = [], sferic.OperatorExecutor("counting")
    mine.register_operator(
        "counted_norm", fn=lambda *a, **k: calls.append(1) or F.layer_norm(*a, **k), replaces=F.layer_norm
    )
    gradients_of(
        lambda x, w: F.layer_norm(x * 2, (4,), w), lambda: (leaf(3, 4), leaf(4)), executors=[mine, "c"]
    )
    assert len(calls) == 3


def test_activations_are_freed_without_the_garbage_collector():
    jitted, x = sferic.jit(lambda x: (y := x.exp(), y.sin().sum()), strict=True), leaf(3)
    jitted(x * 1)
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        given = x * 1
        y, loss = jitted(given)
        given, y = weakref.ref(given), weakref.ref(y)
        loss.backward()
        assert (given(), y()) == (None, None)


def test_backward_signature_says_what_each_value_is():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(6)))
    jitted = sferic.jit(model, strict=True)
    jitted(leaf(2, 4))
    forward, backward = str(sferic.last_traces(jitted)[-1]), str(sferic.last_backward_traces(jitted)[-1])
    for note in ("parameter 3.0.weight\n", "input args[0]\n", "# result\n", "# saved for backward\n"):
        assert note in forward
    for note in ("saved activation\n", "parameter 3.0.weight\n", "# gradient of v3_0_weight\n"):
        assert note in backward


@pytest.mark.parametrize("extreme", [torch.max, torch.min, torch.median])
def test_an_infinite_gradient_of_an_extreme_stays_at_its_place(extreme):
    def fn(x):
        return extreme(x * 2)

    jitted = sferic.jit(fn, strict=True)
    for _ in range(2):
        x, seed = torch.randn(3, 5, requires_grad=True), torch.tensor(torch.inf)
        got, expected = (torch.autograd.grad(each(x), x, seed)[0] for each in (jitted, fn))
        assert torch.equal(got, expected) and got.isinf().sum() == 1
    assert sferic.last_backward_traces(jitted)
