"""Random programs with views, writes and several results, of which only some are used."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, verify_traces
from torch.utils.checkpoint import checkpoint

import sferic

EXPRESSIONS = [
    *(
        "{a} * {b}",
        "{a} + {b}",
        "{a}.sin()",
        "{a}.tanh()",
        "{a} @ {b}",
        "{a}.softmax(0)",
        "{a}.relu()",
        "{a} * 2",
    ),
    *(
        "{a}.t()",
        "{a}.t()",
        "{a}[1].expand(4, 4)",
        "{a}.flip(0)",
        "{a}.detach()",
        "{a}.clone()",
        "{a} - {b}.mean(1)",
    ),
    *(
        "F.layer_norm({a}, (4,), {b}[0])",
        "F.dropout({a}, 0.3)",
        "torch.cat(({a}[:1], {b}[1:]))",
        "{a}[index]",
    ),
    *("torch.no_grad()(torch.mul)({a}, {b})", "checkpoint(wave, {a}, {b}, use_reentrant=False)"),
    *("torch.cat({a}.split(2)[::-1])", "{a}.view(2, 8).view(4, 4)"),
]
WRITES = [
    "{a}.mul_(2)",
    "{a}.add_({b} + 0)",
    "{a}[0] = {b}[1] + 0",
    "{a}[:, 1].zero_()",
    "buffer.add_({a}.detach() + 0)",
]


def random_program(rng):
    names, lines = ["x", "w", "data", "buffer"], []
    for i in range(rng.randint(3, 12)):
        operands = {"a": rng.choice(names[-4:]), "b": rng.choice(names)}
        if rng.random() < 0.2:
            lines.append(rng.choice(WRITES).format(**operands))
        else:
            lines.append(f"v{i} = {rng.choice(EXPRESSIONS).format(**operands)}")
            names.append(f"v{i}")
    results = [names[-1], *rng.sample(names, rng.randint(0, 3))]
    source = "\n    ".join(
        ["def program(x, w, data, buffer, index):", *lines, f"return {', '.join(results)},"]
    )
    namespace = {"torch": torch, "F": F, "checkpoint": checkpoint, "wave": lambda a, b: (a @ b).sin()}
    exec(source, namespace)
    return source, namespace["program"]


def observe(program, seed):
    torch.manual_seed(seed)
    x, w, data, buffer = (torch.randn(4, 4, dtype=torch.float64, requires_grad=i < 2) for i in range(4))
    results = program(x, w * 1, data, buffer, torch.randint(4, (4,)))
    used = [result for i, result in enumerate(results) if result.requires_grad and (seed >> i) % 2]
    torch.autograd.backward(used, [torch.randn(4, 4, dtype=torch.float64) for _ in used])
    return [(r.detach().clone(), r.requires_grad) for r in results], buffer.detach(), x.grad, w.grad


def check_program(seed, executor):
    """Whether eager can run the program that this seed gives."""
    rng = random.Random(seed)
    source, program = random_program(rng)
    try:
        expected = [observe(program, uses) for uses in (15, 1, 6)]
    except RuntimeError:
        return False
    jitted = sferic.jit(program, [executor], strict=True, activation_memory_budget=rng.choice([0, 0.5, 1, 1]))
    for uses, wanted in zip((15, 1, 6), expected):
        got = observe(jitted, uses)
        gradients = [[None if g is None else g.contiguous() for g in seen[2:]] for seen in (got, wanted)]
        assert_same((got[:2], gradients[0]), (wanted[:2], gradients[1]), msg=lambda text: f"{source}\n{text}")
    verify_traces(jitted)
    return True


def test_a_view_whose_base_is_written_later():
    def program(x, w, *unused):
        base = x * w
        view = base.t()
        base.add_(w)
        return ((view * base).sin(),)

    assert_same(observe(sferic.jit(program, strict=True), 1), observe(program, 1))


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_programs(first):
    assert sum(check_program(seed, "c") for seed in range(first, first + 20)) >= 8
