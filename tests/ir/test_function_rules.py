"""Torch functions that the recorder takes by a rule, since they do more than run operators."""

import pytest
import torch
from helpers import assert_same

import sferic


def positions(seed):
    return torch.randn(6), torch.tensor([1 + seed % 2, 4])


def row(seed):
    return (torch.randn(3, 4)[seed % 2],)


def leaf_or_not(seed):
    x = torch.randn(3, requires_grad=True)
    return (x * 1 if seed % 2 else x,)


def subtract_from_data(x, _):
    y = x * 2
    y.data -= 1
    return y


PROGRAMS = {
    "positions in a tensor": (lambda x, at: [part.sum() for part in x.tensor_split(at)], positions),
    "an index in a tensor": (lambda x, at: x[at[0]] + x[at[0] : at[1]].sum(), positions),
    "a formatted number": (lambda x, at: f"{at[0]:03d}", positions),
    "a tensor of a number": (lambda x, at: x + torch.tensor([at[0].item()]), positions),
    "a write through data": (subtract_from_data, positions),
    "a flag on a new tensor": (lambda x, at: (x * 2).requires_grad_(), positions),
    "a view's offset": (lambda x: x[1:].storage_offset(), row),
    "whether an input is a leaf": (lambda x: x.is_leaf, leaf_or_not),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_cached_calls_follow_what_a_rule_has_read(name):
    fn, make_args = PROGRAMS[name]
    jitted = sferic.jit(fn, executors=[], strict=True)
    for seed in range(4):
        args = make_args(seed)
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).hits >= 2


@pytest.mark.parametrize(
    ("fn", "culprit"),
    [
        (lambda x: x.data_ptr(), "data_ptr"),
        (lambda x: x.output_nr, "output_nr"),
        (lambda x: len(f"{x}"), "__repr__"),
        (lambda x: torch.tensor([x[0], x[1]]), "tensor"),
        (lambda x: x.requires_grad_().sin().detach()[:1].detach_(), "grad_fn"),
    ],
)
def test_a_refusal_names_the_function(fn, culprit):
    with pytest.raises(sferic.UnsupportedError, match=f"`{culprit}`"):
        sferic.jit(fn, strict=True)(torch.ones(2))
