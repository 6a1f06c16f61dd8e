"""A shape rule may have no answer, and a program may be wrong. Any other error in a rule is a bug to show."""

import pytest
import torch
from helpers import assert_same

import sferic
from sferic.ir.aten import layouts, shapes
from sferic.ir.sizes import NoShape
from sferic.ir.symbolic.arithmetic import Arithmetic


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def errors_of_inference(monkeypatch, fn):
    """What escapes from `infer`, whatever the tracer then makes of it."""
    seen, infer = [], layouts._lifted

    def watching(*args):
        try:
            return infer(*args)
        except Exception as error:
            seen.append(type(error.__cause__))
            return None

    monkeypatch.setattr(layouts, "_lifted", watching)
    x = torch.randn(5, 5)
    assert_same(sferic.jit(fn, dynamic=True, strict=True)(x), fn(x))
    return seen


@pytest.mark.parametrize(("error", "expected"), [(NoShape, []), (KeyError, [KeyError])])
def test_only_the_lack_of_an_answer_is_taken_quietly(error, expected, monkeypatch):
    monkeypatch.setitem(shapes.RULES, "topk", raising(error))
    assert errors_of_inference(monkeypatch, lambda x: x.topk(2)[0]) == expected


def test_a_fault_of_ours_under_a_meta_kernel_is_not_taken_quietly(monkeypatch):
    @torch.library.custom_op("shape_rules::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x[: len(x) // 2].clone()

    halved.register_fake(lambda x: x.new_empty(x.shape[0] // 2, x.shape[1]))
    monkeypatch.setattr(Arithmetic, "_divide", raising(KeyError))
    assert errors_of_inference(monkeypatch, lambda x: halved(x)) == [KeyError]


UNUSUAL = {
    "topk_of_a_number": lambda x, k: x.sum().topk(k)[0],
    "gather_of_nothing": lambda x, k: x.gather(0, torch.zeros(0, dtype=torch.int64)),
    "selection_from_a_number": lambda x, k: x.sum().index_select(0, x[0, :1].long() * 0),
    "meta_kernel_that_needs_more": lambda x, k: torch.diag_embed(x),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_valid_call_that_no_rule_covers_fixes_its_sizes(name, monkeypatch):
    assert not errors_of_inference(monkeypatch, lambda x: UNUSUAL[name](x, len(x) - 4))


def test_a_missing_dimension_raises_eagers_error():
    with pytest.raises(IndexError, match="Dimension out of range"):
        sferic.jit(lambda x: x.select(3, 0), dynamic=True)(torch.randn(5, 5))


def test_an_error_in_a_rule_reaches_the_user_as_a_bug(monkeypatch, internal_errors):
    monkeypatch.setitem(shapes.RULES, "topk", raising(IndexError))
    jitted, x = sferic.jit(lambda x: x.topk(2)[0], dynamic=True, strict=True), torch.randn(5, 5)
    with pytest.warns(sferic.InternalErrorWarning, match="the shape rule of aten.topk"):
        assert_same(jitted(x), x.topk(2)[0])
    internal_errors.clear()


def test_views_of_a_slice_of_length_one_have_eagers_strides():
    def fn(x, start):
        rest = x[:, start:]
        return [rest.unflatten(-1, (2, -1)).stride() for _ in range(2)]

    jitted = sferic.jit(fn, strict=True)
    for length, start in [(6, 3), (5, 4), (7, 6), (7, 3)]:
        x = torch.randn(3, length, 8)
        assert jitted(x, start) == fn(x, start)
    assert sferic.stats(jitted).hits
