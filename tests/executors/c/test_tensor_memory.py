"""From the second call on, C reads the addresses and versions of many tensors. It must miss nothing."""

import pytest
import torch
from helpers import assert_same, ran_by
from torch import nn

import sferic
from sferic.executors.c import tensor_memory

COUNT, WARM = tensor_memory.FEWEST + 2, 5


@pytest.fixture(autouse=True, params=["native", "python"])
def reader(request, monkeypatch):
    assert tensor_memory._functions() is not None
    if request.param == "python":
        monkeypatch.setattr(tensor_memory, "_functions", lambda: None)
    with torch.no_grad():
        yield


def chain(x, factors):
    for factor in factors:
        x = x * factor
        x = x - x.mean(0) - x.mean(1, True)
    return x


def views(rows):
    return [torch.rand(rows + 1, 6)[1:] + 0 if i % 2 else torch.rand(rows + 1, 6)[1:] for i in range(COUNT)]


def warmed(fn, *args, **options):
    jitted = sferic.jit(fn, strict=True, **options)
    for _ in range(WARM):
        jitted(*args)
    assert ran_by(jitted, "c")
    return jitted


def test_other_tensors_and_sizes():
    jitted = warmed(chain, torch.randn(4, 6), views(4), dynamic=True)
    for rows in (4, 9, 300):
        arguments = torch.randn(rows, 6), views(rows)
        assert_same(jitted(*arguments), chain(*arguments))
    assert sferic.stats(jitted).compiles == 1


@pytest.mark.parametrize("missing", [4, 5 * 6 * 4])
def test_a_storage_that_is_cut_short_is_an_error(missing):
    x, factors = torch.randn(4, 6), views(4)
    jitted = warmed(chain, x, factors)
    (storage := factors[2].untyped_storage()).resize_(storage.nbytes() - missing)
    with pytest.raises(RuntimeError, match="freed or is too small"):
        jitted(x, factors)


def test_a_lazy_clone_is_copied_before_it_is_written():
    def grow(tensors):
        for tensor in tensors:
            tensor.add_(1)

    jitted = warmed(grow, tensors := [torch.zeros(6) for _ in range(COUNT)])
    clone = torch._lazy_clone(tensors[3])
    jitted(tensors)
    assert_same((clone, tensors[3]), (torch.full((6,), 5.0), torch.full((6,), 6.0)))


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = nn.ParameterList(torch.rand(5, 6)[1:] for _ in range(COUNT))

    def forward(self, x):
        return chain(x, [factor.sin() for factor in self.factors])


@pytest.mark.parametrize(
    "change",
    [
        lambda factors: factors[3].mul_(2),
        lambda factors: setattr(factors[3], "data", torch.rand(4, 6)),
        lambda factors: setattr(factors[3], "data", factors[3].data.as_strided((4, 6), (6, 1), 0)),
        lambda factors: factors.__setitem__(3, nn.Parameter(torch.rand(4, 6))),
    ],
    ids=["write", "new memory", "other offset", "new parameter"],
)
def test_a_change_to_a_frozen_tensor_is_seen(change):
    model, x = Scales(), torch.randn(4, 6)
    jitted = warmed(model, x, frozen=True)
    change(model.factors)
    for _ in range(WARM):
        assert_same(jitted(x), model(x))
    assert sferic.last_traces(jitted)[-1].preparation is not None
