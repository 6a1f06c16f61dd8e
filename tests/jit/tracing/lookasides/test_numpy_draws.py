"""An array of NumPy's random numbers is a line of the trace, which draws once however often a call begins."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_same, ran_by, verify_traces
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.storing import background

LOG = []


def spans(shape, share=0.3, lengths=None):
    """How often it draws depends on what it has drawn."""
    if shape[1] < 2:
        raise ValueError("too short")
    mask = np.zeros(shape, dtype=bool)
    for row, length in enumerate([shape[1]] * shape[0] if lengths is None else lengths.tolist()):
        count = int(share * length + np.random.rand(1).item())
        mask[row, np.random.choice(np.arange(length), count, replace=False)] = True
    return mask


def masks(x):
    y = x.sin()
    y[torch.tensor(spans(x.shape), dtype=torch.bool)] = 0.5
    return y * x


def masks_by_lengths(x):
    return x.masked_fill(torch.from_numpy(spans(x.shape, lengths=(x > -1).sum(1))), 0).exp()


def adds_noise(x):
    return (x + torch.as_tensor(np.random.normal(size=x.shape), dtype=x.dtype)).tanh()


def branches_afterwards(x):
    noise = torch.from_numpy(np.random.randn(*x.shape))
    y = x * noise if noise[0, 0] > 0 else x.cos() * 2
    return y + torch.from_numpy(np.random.permutation(x.shape[1]))


def shares_memory(x):
    noise = torch.from_numpy(array := np.random.rand(3))
    noise += 1
    return x.exp() * noise.sum() + torch.tensor(array).sum()


def sometimes_whole(count):
    numbers = np.random.rand(count) * 9
    return numbers if numbers[0] > 4 else numbers.astype(np.int64)


def changes_its_dtype(x):
    noise = torch.from_numpy(sometimes_whole(x.shape[1]))
    return x.sin() * x * noise + noise.is_floating_point()


def observe(fn, gradients=1, sizes=((2, 5), (2, 5), (3, 7), (4, 9), (40, 300), (4, 9), (5, 6))):
    np.random.seed(0), torch.manual_seed(0), LOG.clear()
    seen = []
    for shape in sizes:
        seen.append(y := fn(x := torch.randn(shape, requires_grad=gradients > 0)))
        for _ in range(gradients):
            seen.append(y := torch.autograd.grad(y.square().sum(), x, create_graph=gradients > 1)[0])
    return seen, np.random.rand(), list(LOG)


@pytest.mark.parametrize(
    ("program", "gradients", "most_traces"),
    [
        (masks, 0, 2),
        (masks, 2, 2),
        (masks_by_lengths, 1, 3),
        (adds_noise, 1, 2),
        (branches_afterwards, 1, 9),  # which is cut at its branch
        (shares_memory, 0, 2),
        (changes_its_dtype, 0, 4),
    ],
)
def test_arrays_are_drawn_in_the_trace(program, gradients, most_traces):
    f = sferic.jit(program, strict=True, executors=None if program is adds_noise else ["torch"])
    assert_same(observe(f, gradients), observe(program, gradients))
    assert sferic.stats(f).compiles <= most_traces
    assert program is not adds_noise or ran_by(f, "c")
    verify_traces(f)


def logs_sometimes(count):
    numbers = np.random.rand(count)
    if numbers[0] < 0.5:
        LOG.append(numbers[0].item())
    return numbers


def clears(tensor):
    tensor[0] = 0
    return np.random.rand(1) * 2


def writes_to_a_tensor(x):
    y = x.detach() + 1
    return x * torch.from_numpy(clears(y)) + y


UNTRACED = {
    "an effect on some paths": lambda x: x * torch.from_numpy(logs_sometimes(x.shape[1])),
    "a number first": lambda x: x * np.random.rand() + torch.from_numpy(np.random.rand(1)),
    "a number last": lambda x: torch.from_numpy(np.random.rand(1)) * x * np.random.rand(),
    "a checkpoint": lambda x: checkpoint(adds_noise, x, use_reentrant=False),
    "a write to a tensor": writes_to_a_tensor,
}


@pytest.mark.filterwarnings("ignore:Sferic")
@pytest.mark.parametrize("program", UNTRACED.values(), ids=UNTRACED)
def test_other_draws_run_as_they_are(program):
    assert_same(observe(sferic.jit(program, executors=["torch"])), observe(program))
    with pytest.raises(sferic.UnsupportedError, match="draws with NumPy"):
        observe(sferic.jit(program, executors=["torch"], strict=True))


def test_an_error_on_a_cached_call_is_eagers():
    def program(x):
        return x.masked_fill(torch.from_numpy(spans((x.shape[0], x.shape[1] - 2))).any(1, keepdim=True), 0)

    observe(f := sferic.jit(program, strict=True, executors=["torch"]), 0)
    with pytest.raises(ValueError, match="too short"):
        f(torch.ones(4, 3))


def test_an_error_while_tracing_is_eagers():
    f = sferic.jit(lambda x, rows: masks(x[rows]), strict=True, executors=["torch"])
    with pytest.raises(IndexError):
        f(torch.ones(2, 3), torch.tensor([0, 7]))
    with pytest.raises(ValueError, match="too short"):
        f(torch.ones(2, 1), torch.tensor([0, 1]))


@pytest.mark.filterwarnings("ignore:Sferic")
def test_each_generator_gives_its_own_numbers():
    def program(x, generator):
        return x + torch.from_numpy(generator.integers(9, size=x.shape))

    f, x = sferic.jit(program, executors=["torch"]), torch.ones(4)
    generators = [np.random.default_rng(seed) for seed in range(12) for _ in range(2)]
    for generator in generators:
        twin = copy.deepcopy(generator)
        assert_same([f(x, generator), f(x, generator)], [program(x, twin), program(x, twin)])
    assert sferic.stats(f).compiles <= 3


def test_a_stored_trace_holds_no_copy_of_a_generator(monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_STORE_TRACES", "1")
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        assert_same(observe(f := sferic.jit(masks, strict=True, executors=["torch"]), 0), observe(masks, 0))
        background.finish()
    assert not sferic.stats(f).loads
