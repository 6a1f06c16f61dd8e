"""Native code gets only memory that has been checked: a call gives eager's result or raises."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by

import sferic
from sferic.executors.c import choosing
from sferic.executors.toolkit import conform
from sferic.ir import Layout

ROWS, COLUMNS = 40, 64


def zero(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)


def negated(x):
    return torch._neg_view(-x)


def with_storage_of(nbytes):
    def cut(x):
        x = x.clone()
        x.untyped_storage().resize_(nbytes)
        return x

    return cut


def past_the_end(x):
    """The storage is as large as the tensor, which starts further on."""
    view = torch.cat([x, x])[len(x) :]
    view.untyped_storage().resize_(x.nbytes)
    return view


READABLE = {"zero": zero, "negated": negated, "transposed": lambda x: x.t().contiguous().t()}
UNREADABLE = {"freed": with_storage_of(0), "short": with_storage_of(64), "past_the_end": past_the_end}
UNLIKE = {
    "bfloat16": torch.Tensor.bfloat16,
    "smaller": lambda x: x[:2].clone(),
    "meta": lambda x: x.to("meta"),
}


def each(changes):
    return pytest.mark.parametrize("change", changes.values(), ids=changes)


def one_kernel(x):
    return x.sin() + 1


def linked_run(x):
    for _ in range(choosing.FEWEST_SMALL):
        x = x @ x.t()[:, :1].expand(-1, COLUMNS) / 1000 + 1
    return x


PROGRAMS = pytest.mark.parametrize(
    ("fn", "executor"), [(one_kernel, "c"), (one_kernel, "triton"), (linked_run, "c")]
)


def warmed_up(fn, executor, dynamic=False):
    jitted = sferic.jit(fn, executors=[executor], strict=True, dynamic=dynamic)
    jitted(torch.randn(ROWS, COLUMNS))
    assert ran_by(jitted, executor)
    return jitted


@PROGRAMS
@pytest.mark.parametrize("dynamic", [False, True])
@each(READABLE)
def test_unusual_input(change, dynamic, fn, executor):
    x = change(torch.randn(ROWS, COLUMNS))
    torch.testing.assert_close(warmed_up(fn, executor, dynamic)(x), fn(x.clone()))


@PROGRAMS
@pytest.mark.parametrize("dynamic", [False, True])
@each(UNREADABLE)
def test_input_without_its_memory(change, dynamic, fn, executor):
    jitted, x = warmed_up(fn, executor, dynamic), torch.randn(ROWS, COLUMNS)
    with pytest.raises(RuntimeError, match="freed or is too small"):
        jitted(change(x))
    torch.testing.assert_close(jitted(x), fn(x))


_changes = []


@torch.library.custom_op("door::library", mutates_args=())
def library(x: torch.Tensor) -> torch.Tensor:
    return _changes.pop()(x) if _changes else x.clone()


library.register_fake(torch.empty_like)


@PROGRAMS
@each(READABLE)
def test_unusual_result_of_a_library(change, fn, executor):
    jitted, x = warmed_up(lambda x: fn(library(x)), executor), torch.randn(ROWS, COLUMNS)
    _changes[:] = [change]
    torch.testing.assert_close(jitted(x), fn(change(x).clone()))


@PROGRAMS
@each(UNREADABLE | UNLIKE)
def test_bad_result_of_a_library(change, fn, executor):
    jitted, x = warmed_up(lambda x: fn(library(x)), executor), torch.randn(ROWS, COLUMNS)
    _changes[:] = [change]
    with pytest.raises(RuntimeError, match="an operator gave"):
        jitted(x)


def test_template_that_is_called_by_itself(monkeypatch):
    """As it is under a debugger."""
    monkeypatch.setattr(choosing, "FEWEST_SMALL", 1)
    a, b = torch.randn(ROWS, COLUMNS), torch.randn(COLUMNS, 24)
    jitted = sferic.jit(lambda a, b: a @ b.cumsum(0), executors=["c"], strict=True)
    jitted(a, b)
    (mm,) = (
        bound.sym.fn for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.name == "c_mm"
    )
    for change in READABLE.values():
        torch.testing.assert_close(mm(a, change(b)), a @ change(b).clone(), atol=1e-4, rtol=1e-4)
    for change in (*UNREADABLE.values(), UNLIKE["bfloat16"], UNLIKE["smaller"]):
        with pytest.raises(RuntimeError):
            mm(a, change(b))


@pytest.mark.parametrize("kernels", [True, False])
def test_export(kernels, tmp_path):
    norm, x = torch.nn.LayerNorm((ROWS, COLUMNS)), torch.randn(ROWS, COLUMNS)
    with torch.no_grad():
        norm.weight.normal_()
        sferic.export(norm, (x,), tmp_path / "norm")
        loaded = sferic.load(tmp_path / "norm", kernels=kernels)
        assert loaded.uses_kernels is kernels
        weight = loaded.weights["weight"]
        for change in READABLE.values():
            torch.testing.assert_close(loaded(change(x)), norm(change(x).clone()))
        weight.data = READABLE["transposed"](norm.weight)
        torch.testing.assert_close(loaded(x), norm(x))
        for change in UNREADABLE.values():
            with pytest.raises(RuntimeError, match="freed or is too small"):
                loaded(change(x))
        for change in (*UNREADABLE.values(), UNLIKE["bfloat16"], UNLIKE["smaller"]):
            weight.data = change(norm.weight)
            with pytest.raises(RuntimeError, match="the weight 'weight' gave"):
                loaded(x)


@pytest.mark.parametrize("wanted", [torch.clone, torch.conj])
@pytest.mark.parametrize("given", [torch.clone, torch.conj, negated, zero])
def test_conform_gives_the_lazy_bits_of_the_layout(given, wanted):
    x = torch.randn(3, 4, dtype=torch.complex64)
    layout = Layout.of(wanted(x))
    result = conform(given(x), layout, "a test")
    assert Layout.of(result) == layout
    assert result.data_ptr() and torch.equal(result, given(x).clone())


def test_conform_refuses_a_sparse_tensor():
    with pytest.raises(RuntimeError, match=r"a test gave a torch\.sparse_coo tensor"):
        conform(torch.eye(2).to_sparse(), Layout.of(torch.eye(2)), "a test")


@pytest.mark.parametrize("dynamic", [False, True])
def test_linked_view_of_another_dtype_at_an_offset(dynamic):
    def fn(z, w):
        return F.linear(torch.view_as_real(z).flatten(1) * 2, w).sum() + z.view(torch.int16)[1:].amax(0)

    jitted = sferic.jit(fn, executors=["c"], strict=True, dynamic=dynamic)
    for rows in (5, 5, 9):
        args = torch.randn(rows + 3, 4, dtype=torch.complex64)[3:], torch.randn(3, 8)
        assert_same(jitted(*args), fn(*args))
    assert ran_by(jitted, "c")


@pytest.mark.parametrize("view", [torch.as_strided, torch.as_strided_copy])
@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_view_that_reaches_past_its_operand(dynamic, view, target):
    def fn(x):
        return view(x, (6,), (1,)).sin() + 1

    jitted = sferic.jit(fn, executors=[target.executor], strict=True, dynamic=dynamic)
    for x in (target.randn(8), target.randn(10)[:2], target.randn(10)[3:5]):
        torch.testing.assert_close(jitted(x), fn(x))
        assert ran_by(jitted, target.executor)
    for x in (target.randn(2), target.randn(10)[7:9]):
        with pytest.raises(RuntimeError, match="out of bounds"):
            jitted(x)


def sgn_inside(jit):
    return jit(lambda x: torch.sgn(x) * torch.log1p(x.abs()))


def sgn_after(jit):
    inner = jit(lambda x: (x * 2).tanh())
    return lambda x: torch.sgn(inner(x))


@pytest.mark.parametrize("make", [sgn_inside, sgn_after])
def test_gradient_that_is_a_zero_tensor(make, target):
    jitted = make(functools.partial(sferic.jit, executors=[target.executor], strict=True))
    for rows in (8, 8, 9, 300):
        x = target.randn(rows, 8).requires_grad_()
        got, expected = (torch.autograd.grad(fn(x).sum(), x) for fn in (jitted, make(lambda fn: fn)))
        torch.testing.assert_close(got, expected)
