"""Kernels that write to existing tensors."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by

import sferic

R = torch.randn


def adam(p, g, m, v, step):
    step += 1
    p.mul_(0.99)
    m.lerp_(g, 0.1)
    v.mul_(0.9).addcmul_(g, g, value=0.1)
    p.sub_(m / (v.abs().sqrt() + 1) / step)


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def old_and_new(x, y):
    before = x * 2
    x.add_(y)
    return before, x.sum(-1), x.t() + 1


def halves(x, y):
    x[:, :20] = y[:, 20:].sin()
    x[:, 20:] *= 2
    return x + 1


def centred(x):
    x.sub_(x.mean(-1, keepdim=True)).div_(x.norm(dim=-1, keepdim=True))


def transposed_in_place(x):
    x.add_(x.t() * 2)


def shifted(x):
    x[1:] = x[:-1] * 2


def by_first_column(x):
    x.div_(x[:, :1] * 2)


def part_of_intermediate(x):
    y = x.exp()
    y[:, ::2] = 0
    y[1] += x[0]
    return y.sum(0)


def masked(x, y):
    x[y > 0] = 2
    x.masked_fill_(y < -1, 3).clamp_(min=-1)


def into_out(x, y):
    torch.mul(x.sin(), 2, out=y)
    return y + 1


def rotated(x):
    x.copy_(torch.cat([-x[:, 20:], x[:, :20]], 1))


def short_rows(x, y):
    x.add_(y)


# The function, its arguments, and how many kernels it takes.
PROGRAMS = [
    (adam, lambda: (*R(4, 9, 40).clone(), R(()).abs()), 2),
    (swap, lambda: (R(9, 40), R(9, 40)), 1),
    (old_and_new, lambda: (R(9, 40), R(9, 40)), 3),
    (halves, lambda: (R(9, 40), R(9, 40)), 3),
    (centred, lambda: (R(9, 40),), 1),
    (transposed_in_place, lambda: (R(40, 40),), 2),
    (shifted, lambda: (R(9, 40),), 2),
    (by_first_column, lambda: (R(9, 40),), 2),
    (part_of_intermediate, lambda: (R(9, 40),), 4),
    (masked, lambda: (R(9, 40), R(9, 40)), 1),
    (into_out, lambda: (R(9, 40), R(9, 40)), 1),
    (rotated, lambda: (R(9, 40),), 2),
    (short_rows, lambda: (R(9, 13).half(), R(13)), 1),
]


@pytest.mark.parametrize(("fn", "make_args", "most"), PROGRAMS, ids=[fn.__name__ for fn, *_ in PROGRAMS])
def test_a_write_fuses(target, fn, make_args, most):
    launchers = target.check(fn, make_args)
    assert len(launchers) <= most
    assert any(launcher.kernel.written for launcher in launchers)
    if fn in (adam, centred):
        target.compile_for_gpu(launchers)


@pytest.mark.parametrize("fn", [adam, old_and_new, halves, centred, shifted, part_of_intermediate])
def test_writes_take_symbolic_sizes(fn):
    (make_args,) = (make for each, make, _ in PROGRAMS if each is fn)
    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for rows in (5, 7, 3001):
        args = [R(rows, 40) if x.ndim else x for x in make_args()]
        copies = [x.clone() for x in args]
        assert_same([jitted(*args), args], [fn(*copies), copies], atol=1e-3, rtol=1e-4)
    assert sferic.stats(jitted).compiles <= 2
    assert set(ran_by(jitted, "torch")) == {"size"}


def test_updates_that_take_turns_each_make_one_pass(c):
    def step(*tensors):
        params, averages = tensors[:3], tensors[3:]
        for average in averages:
            average.mul_(0.9)
        for param, average in zip(params, averages):
            average.add_(param, alpha=0.1)
        for param, average in zip(params, averages):
            param.sub_(average)

    launchers = c.check(step, lambda: [R(n, 8) for n in (2, 3, 4) * 2])
    assert [len(launcher.kernel.written) for launcher in launchers] == [2, 2, 2]


def test_inputs_that_come_to_overlap_miss_the_guard():
    def fn(x, y):
        doubled = y * 2
        x.add_(1)
        return doubled + y

    jitted = sferic.jit(fn, strict=True)
    for x_from, y_from in ((0, 8), (0, 4), (8, 0), (3, 0)):
        ours, eagers = torch.arange(16.0), torch.arange(16.0)
        got = jitted(ours[x_from:][:8], ours[y_from:][:8])
        assert_same([got, ours], [fn(eagers[x_from:][:8], eagers[y_from:][:8]), eagers])
    assert sferic.stats(jitted).compiles == 2
    assert "share no memory" in sferic.explain(jitted)


def test_version_counters_move_as_in_eager():
    def fn(a, b, c, d, index):
        a.mul_(2).add_(b)
        b.data.add_(1)
        c[0].zero_()
        c.detach()[1] = 2
        d.index_add_(0, index, a)

    jitted = sferic.jit(fn, strict=True)
    for _ in range(3):
        ours, eagers = ([*(R(2, 4) for _ in range(4)), torch.tensor([1, 1])] for _ in range(2))
        jitted(*ours), fn(*eagers)
        assert [x._version for x in ours] == [x._version for x in eagers]
    assert ran_by(jitted, "torch") == []


def test_backward_notices_that_a_kernel_overwrote_what_it_saved():
    x, w = R(8), R(8, requires_grad=True)
    loss = (x * w).sum()
    sferic.jit(lambda x: x.mul_(2), strict=True)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_is_not_written_outside_its_mode():
    jitted = sferic.jit(lambda x: x.mul_(2))
    jitted(R(8))
    with torch.inference_mode():
        x = R(8)
    with pytest.raises(RuntimeError, match=r"(?i)inference ?mode"):
        jitted(x)


def test_a_bad_index_leaves_what_eager_leaves():
    def fn(first, second, table, index):
        first.add_(1)
        second.add_(F.embedding(index, table))
        first.add_(1)

    jitted = check(fn, lambda: (R(4), R(2, 4), R(3, 4), torch.tensor([0, 2])))
    assert ran_by(jitted, "torch") == []
    first, second = torch.zeros(4), torch.zeros(2, 4)
    with pytest.raises(IndexError):
        jitted(first, second, R(3, 4), torch.tensor([0, 3]))
    assert_same([first, second], [torch.ones(4), torch.zeros(2, 4)])


def test_a_write_that_is_undefined_stays_with_torch():
    jitted = sferic.jit(lambda x: x[1:].add_(x[:-1]))
    with pytest.raises(RuntimeError, match="single memory location"):
        jitted(R(8))


def test_writes_fuse_in_a_training_call():
    def fn(average, x, w):
        y = (x * w).tanh()
        with torch.no_grad():
            average.lerp_(y.mean(0), 0.1)
        return y

    jitted = sferic.jit(fn, strict=True)
    for _ in range(2):
        x, w, average = R(9, 8), R(8, requires_grad=True), R(8)
        results = [
            (kept := average.clone(), torch.autograd.grad(f(kept, x, w).sum(), w)) for f in (jitted, fn)
        ]
        assert_same(*results)
    assert ran_by(jitted, "torch") == []


def test_a_write_is_made_once_beside_a_lookup_that_shares_its_input(target):
    def fn(total, x, table, ids):
        looked_up = table[ids] * x
        total.add_(x * 2)
        return looked_up

    target.check(fn, lambda: (R(64), R(64), R(4), torch.randint(4, (64,), dtype=torch.int32)))


def test_a_handled_error_before_a_write_takes_the_call_back():
    def fn(total, table, index):
        try:
            row = F.embedding(index, table).exp()
        except IndexError:
            row = table[:1]
        total.add_(row)

    jitted = check(fn, lambda: (R(1, 4), R(3, 4), torch.tensor([2])))
    total, table = torch.zeros(1, 4), R(3, 4)
    with pytest.warns(UserWarning, match="the function handled that"):
        jitted(total, table, torch.tensor([3]))
    assert_same(total, table[:1])


def test_a_kernel_that_writes_is_never_timed(interpreted_triton, monkeypatch):
    from sferic.executors.triton import blocks, tuning

    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)

    def is_timed(fn):
        (launcher,) = interpreted_triton.check(fn, lambda: (R(300, 40), R(40)))
        return any(map(tuning.is_wanted, launcher.functions))

    assert is_timed(lambda x, y: x + y) and not is_timed(lambda x, y: x.add_(y))
