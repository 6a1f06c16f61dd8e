"""A `for` loop that only changes tensors and counters is one line of the trace."""

import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.ir.passes.nesting import all_lines
from sferic.ir.passes.verifier import verify


def loops_in(trace):
    return [line for line in all_lines(trace) if line.sym.name == "loop"]


def final_state(x, w):
    h = torch.zeros(x.shape[1:])
    for t in range(x.shape[0]):
        h = torch.tanh(h @ w + x[t])
    return h


def stacked(x, w):
    h, outputs = torch.zeros(x.shape[1:]), []
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t])
        outputs.append(h[:, 1:])
    return torch.stack(outputs, dim=-1), h


def pair_of_states(x, w):
    state, outputs = (x[0] * 0, x[0] * 0), [x[0]]
    for row in x:
        h, c = state
        gate, value = F.linear(h + row, w).repeat(1, 2).chunk(2, -1)
        c = c * gate.sigmoid() + value.tanh()
        state = c.tanh(), c
        outputs.append(state[0])
    return torch.cat(outputs, 1), state[1]


def filling_a_buffer(x, w):
    out, h, total = torch.zeros_like(x), x[0], torch.zeros(())
    for t, row in enumerate(x.unbind(0)):
        h = (h @ w).sin() + row / (t + 1)
        out[t] = h
        total += h.mean()
    return out, total


def backwards_by_twos(x, w):
    h, steps = x[0], 0
    for t in range(len(x) - 1, 0, -2):
        h = (h @ w).tanh() + x[t] * x[t - 1]
        steps += 3
    return h * steps + t


def special_at_first(x, w):
    h = None
    for t in range(len(x)):
        h = x[t] if t == 0 else (h @ w).tanh() + x[t]
    return h


def layers_in_a_list(x, w):
    own = types.SimpleNamespace(states=[x[0] * 0, x[0] * 1])
    for row, other in zip(x, x.flip(0)):
        for layer in range(2):
            row = own.states[layer] = (row @ w + own.states[layer] * other).tanh()
    return own.states[1]


def with_the_one_before(x, w):
    before, now = x[0] * 1, x[0] * 2
    for t in range(len(x)):
        before, now = now, (now @ w - before / 2 + x[t]).tanh()
    return before, now


def comprehension(x, w):
    return torch.stack([(x[t] @ w).softmax(-1) for t in range(len(x))], 1)


def returns_its_list(x, w):
    return [x[t] @ w for t in range(len(x))]


def nested(x, w):
    h = x[0] * 1
    for t in range(len(x)):
        for u in range(len(x)):
            h = (h @ w + x[t] * x[u]).tanh()
    return h


def with_dropout(x, w):
    h = x[0]
    for t in range(len(x)):
        h = F.dropout((h @ w).tanh(), 0.25) + x[t]
    return h


def branching_afterwards(x, w):
    h = final_state(x, w)
    return h * 2 if h.abs().max() <= 1 else h


ROLLED = [
    *(final_state, stacked, pair_of_states, filling_a_buffer, backwards_by_twos, special_at_first),
    *(layers_in_a_list, with_the_one_before, comprehension, nested, with_dropout, branching_afterwards),
    returns_its_list,
]


def observed(fn, length, needs_gradients, used=slice(None)):
    torch.manual_seed(length), random.seed(length)
    x, w = torch.randn(length, 2, 4), torch.randn(4, 4) / 4
    x, w = x.requires_grad_(needs_gradients), w.requires_grad_(needs_gradients)
    results = torch.utils._pytree.tree_leaves(fn(x, w))
    if needs_gradients:
        sum(result.sin().sum() for result in results[used]).backward()
    return results, [result.stride() for result in results], x.grad, w.grad, torch.rand(1)


def check(f, fn, lengths, needs_gradients, **options):
    for length in lengths:
        got, expected = (observed(each, length, needs_gradients, **options) for each in (f, fn))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("fn", ROLLED)
def test_one_trace_serves_every_length(fn, needs_gradients):
    f = sferic.jit(fn, strict=True, dynamic=True, executors=["torch"])
    check(f, fn, [9, 14, 11, 40], needs_gradients)
    assert sferic.stats(f).compiles == 1 and not sferic.stats(f).fallbacks
    assert loops_in(sferic.last_traces(f)[-1])
    assert not needs_gradients or any(map(loops_in, sferic.last_backward_traces(f)))
    for trace in (*sferic.last_traces(f), *sferic.last_backward_traces(f)):
        verify(trace)


@pytest.mark.parametrize("fn", [stacked, filling_a_buffer])
def test_kernels_run_the_body_at_every_length(fn):
    f = sferic.jit(fn, strict=True, dynamic=True)
    check(f, fn, [2, 3, 9, 150], needs_gradients=True)
    for traces in (sferic.last_traces(f), sferic.last_backward_traces(f)):
        bodies = [loop.args[0] for trace in traces for loop in loops_in(trace)]
        assert any(line.sym.name.startswith("c_") for body in bodies for line in body.bound_symbols)


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_long_loop_of_fixed_length_is_as_short_as_its_body(needs_gradients):
    short, long = (sferic.jit(stacked, strict=True, executors=["torch"]) for _ in range(2))
    check(short, stacked, [12], needs_gradients)
    check(long, stacked, [400], needs_gradients)
    unrolled, rolled = (sferic.last_traces(f)[0] for f in (short, long))
    assert not loops_in(unrolled) and len([*all_lines(rolled)]) < len(unrolled.bound_symbols)


def with_an_unused_head(x, w):
    h, outputs = x[0] * 1, []
    for t in range(len(x)):
        h = (h + x[t]).tanh()
        outputs.append((h * 0 @ w).sqrt())
    return h, torch.stack(outputs)


def test_a_result_without_a_gradient_sends_none():
    f = sferic.jit(with_an_unused_head, strict=True, dynamic=True, executors=["torch"])
    check(f, with_an_unused_head, [6], needs_gradients=True, used=slice(1))
    assert observed(f, 8, True, used=slice(1))[3] is None and loops_in(sferic.last_traces(f)[-1])


@pytest.mark.parametrize("is_inside", [False, True])
def test_second_derivatives(is_inside):
    def penalty(fn, x, w):
        return torch.autograd.grad(fn(x, w).sum(), x, create_graph=True)[0].square()

    def inside(x, w):
        return penalty(final_state, x, w)

    f = sferic.jit(inside if is_inside else final_state, strict=True, dynamic=True, executors=["torch"])
    check(f if is_inside else lambda x, w: penalty(f, x, w), inside, [5, 7], needs_gradients=True)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("fn", [stacked, filling_a_buffer])
def test_modes(fn, mode):
    f = sferic.jit(fn, strict=True, dynamic=True, executors=["torch"])
    with mode():
        check(f, fn, [6, 9], needs_gradients=False)
    assert loops_in(sferic.last_traces(f)[-1])


def reads_its_list(x, w):
    outputs = [x[0]]
    for t in range(len(x)):
        outputs.append(outputs[-1] @ w + x[t])
    return torch.stack(outputs)


def changes_the_last_item(x, w):
    h, outputs = x[0], []
    for t in range(len(x)):
        outputs.append(h := h @ w + x[t])
    h += 1
    return torch.stack(outputs)


def appends_one_tensor_again(x, w):
    total, outputs = x[0] * 1, []
    for t in range(len(x)):
        total += x[t] @ w
        outputs.append(total)
    return torch.stack(outputs)


def reads_a_view_of_its_buffer(x, w):
    out = x * 1
    first = out[0]
    for t in range(len(x)):
        out[0] = first * 0.5 + x[t] @ w.detach()
    return out


def differs_now_and_then(x, w):
    h = x[0]
    for t in range(len(x)):
        h = h @ w if t % 5 == 4 else h + x[t]
    return h


def differs_at_the_end(x, w):
    h = x[0]
    for t in range(len(x)):
        h = h @ w + x[t] if t < len(x) - 1 else -h
    return h


def catches_everything(x, w):
    def is_late(t):
        try:
            return t > 4
        except Exception:
            return False

    h = x[0]
    for t in range(len(x)):
        h = h @ w + x[t] * is_late(t)
    return h


def sums_floats(x, w):
    h, time = x[0], 0.0
    for t in range(len(x)):
        h, time = h @ w + x[t] * time, time + 0.1
    return h


def takes_from_an_iterator(x, w):
    h, signs = x[0], iter([1, -1, 2] * 9)
    for t in range(len(x)):
        h = h @ w + x[t] * next(signs)
    return h


def draws_in_python(x, w):
    h = x[0]
    for t in range(len(x)):
        h = h @ w + x[t] * random.random()
    return h


def swaps_two_lists(x, w):
    first = a = [x[0] * 1]
    b = [x[0] * 2]
    for t in range(len(x)):
        a[0] = b[0] @ w + x[t]
        a, b = b, a
    return first[0]


def looks_at_all_before(x, w):
    return torch.stack([(x[: t + 1] @ w).sum(0) for t in range(len(x))])


def differentiates_each_step(x, w):
    h, total = x[0], 0
    for t in range(len(x)):
        h = (h @ w).tanh() + x[t]
        total = total + (torch.autograd.grad(h.sum(), w, retain_graph=True)[0] if w.requires_grad else w)
    return h + total.sum()


@pytest.mark.parametrize(
    "fn",
    [
        *(reads_its_list, changes_the_last_item, appends_one_tensor_again, sums_floats),
        *(reads_a_view_of_its_buffer, differs_now_and_then, differs_at_the_end, catches_everything),
        draws_in_python,
        *(takes_from_an_iterator, swaps_two_lists, looks_at_all_before, differentiates_each_step),
    ],
)
def test_a_loop_whose_iterations_differ_or_can_be_told_apart(fn):
    f = sferic.jit(fn, strict=True, dynamic=True, executors=["torch"])
    check(f, fn, [8, 7], needs_gradients=fn is not reads_a_view_of_its_buffer)


def test_a_subclass_is_not_rolled():
    f = sferic.jit(final_state, strict=True, dynamic=True, executors=["torch"])
    for length in (5, 8):
        x, w = torch.randn(length, 2, 4), TwoTensor(torch.randn(4, 4), torch.randn(4, 4))
        torch.testing.assert_close(f(x, w).b, final_state(x, w).b)


@pytest.mark.parametrize("options", [{"verify": True}, {"frozen": True}, {"activation_memory_budget": 0}])
def test_other_options(options):
    f = sferic.jit(final_state, strict=True, dynamic=True, **options)
    check(f, final_state, [5, 12], needs_gradients="frozen" not in options)
    assert loops_in(sferic.last_traces(f)[-1])


def test_a_loop_is_stored_on_disk(monkeypatch):
    monkeypatch.setenv("SFERIC_STORE_TRACES", "1")
    for length in (5, 9):
        f = sferic.jit(final_state, strict=True, dynamic=True)
        check(f, final_state, [length], needs_gradients=True)
        assert "Not stored" not in sferic.explain(f)
    assert sferic.stats(f).loads == 1 and loops_in(sferic.last_traces(f)[-1])


def test_a_row_that_is_missing_raises_as_in_eager():
    def fn(x, n):
        h = x[0]
        for t in range(n):
            h = h.tanh() + x[t]
        return h

    f, x = sferic.jit(fn, strict=True, dynamic=True), torch.randn(6, 3)
    for n in (5, 6, 3, 0):
        torch.testing.assert_close(f(x, n), fn(x, n))
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        f(x, 7)


def test_mamba_takes_any_prompt():
    from transformers import MambaConfig, MambaForCausalLM

    model = MambaForCausalLM(MambaConfig(vocab_size=64, hidden_size=8, num_hidden_layers=2, state_size=4))
    f = sferic.jit(model.eval(), strict=True, executors=["torch"])
    with torch.no_grad():
        for prompt in (torch.randint(64, (1, length)) for length in (5, 6, 9, 30)):
            torch.testing.assert_close(
                f(prompt, use_cache=False).logits, model(prompt, use_cache=False).logits
            )
    assert sferic.stats(f).compiles == 2
