"""With frozen=True, work on weights is done once, and again whenever a change to them can be seen."""

import copy
import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fake_graphs import FakeCuda
from helpers import assert_same, ran_by, verify_traces
from torch import nn

import sferic
from sferic.executors import Executor
from sferic.executors.toolkit import frozen_tensors
from sferic.ir.aten.operators import bind_operator
from sferic.ir.layout import Layout
from sferic.ir.passes.rewriting import swap_proxies
from sferic.ir.passes.verifier import verify
from sferic.ir.proxies import TensorProxy
from sferic.runtime import prepared

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def made(monkeypatch):
    """A weak reference to each copy that has been computed."""
    references, run = [], prepared._run

    def noting(*args):
        copies = run(*args)
        references.extend(map(weakref.ref, copies))
        return copies

    monkeypatch.setattr(prepared, "_run", noting)
    return references


def frozen(fn, **options):
    return sferic.jit(fn, frozen=True, strict=True, **options)


def final(jitted):
    return sferic.last_traces(jitted)[-1]


def operators(trace):
    return [op.sym.name for bound in trace.bound_symbols for op in bound.operators()]


def copies(jitted):
    return final(jitted).args[len(final(jitted).given_args) :]


def agree(jitted, eager, *args, **tolerance):
    assert_same(jitted(*args), eager(*args), **tolerance)
    verify_traces(jitted)
    if final(jitted).preparation is not None:
        verify(final(jitted).preparation)


def trained(*layers):
    model = nn.Sequential(*layers).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1.5)
    return model


def conv_norm():
    return trained(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())


def image(batch=2, side=6):
    return torch.randn(batch, 3, side, side)


class Scaled(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width)
        self.register_buffer("gain", torch.rand(width))

    def forward(self, x):
        return F.linear(x, self.weight * self.gain.exp()).tanh() + 1


# ----- What is computed once


def test_work_on_weights_runs_once(made):
    model = Scaled()
    jitted = frozen(model)
    for rows in (2, 2, 3, 500, 1):
        agree(jitted, model, torch.randn(rows, 8))
        assert "exp" in operators(final(jitted).preparation) and "exp" not in operators(final(jitted))
    assert ran_by(jitted, "c")
    assert sferic.stats(jitted).compiles > 1 and len(made) == 1, "the traces share one copy"
    assert "prepared once" in str(final(jitted))


def test_without_the_option_nothing_is_kept(made):
    model, x = Scaled(), torch.randn(2, 8)
    jitted = sferic.jit(model, strict=True)
    jitted(x)
    model.weight.data.mul_(2)
    agree(jitted, model, x)
    assert not made and not frozen_tensors(final(jitted))


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="frozen must be True or False"):
        sferic.jit(Scaled(), frozen="yes")


GLOBAL = Scaled()


def test_modules_count_however_they_are_reached(made):
    closed, first, second, x = Scaled(), Scaled(), Scaled(), torch.randn(2, 8)

    def fn(x, given):
        return given(closed(GLOBAL(x)))

    jitted = frozen(fn)
    for given in (first, second) * 3:
        agree(jitted, fn, x, given)
    assert len(copies(jitted)) == 3 and len(made) == 4 and sferic.stats(jitted).compiles == 1


def test_arguments_are_not_frozen(made):
    def fn(x, weight, more):
        return x @ weight.exp() @ more["weight"].exp()

    jitted, weights = frozen(fn), [nn.Parameter(torch.randn(8, 8) / 8) for _ in range(2)]
    agree(jitted, fn, torch.randn(2, 8), weights[0], {"weight": weights[1]})
    assert not made


def test_a_call_is_split_where_a_part_is_frozen():
    model = nn.Linear(8, 8)
    jitted = frozen(model)
    with torch.autocast("cpu", torch.bfloat16):
        agree(jitted, model, torch.randn(2, 8))
    assert [p.dtype for p in copies(jitted)] == [torch.bfloat16] * 2


def test_a_call_that_an_executor_replaces_stays_whole():
    mine, model = sferic.OperatorExecutor("mine"), nn.Linear(8, 8)
    mine.register_operator("my_linear", fn=lambda *args: F.linear(*args), replaces=F.linear)
    jitted = frozen(model, executors=[mine])
    with torch.autocast("cpu", torch.bfloat16):
        agree(jitted, model, torch.randn(2, 8))
    assert ran_by(jitted, "mine")


def test_views_need_no_copy(made):
    model = nn.Linear(8, 8)
    agree(frozen(model), model, torch.randn(2, 8))
    assert not made


def test_what_an_executor_repacks_runs_once(made):
    class Repacking(Executor):
        takes_symbolic_sizes = True

        def prepare(self, trace):
            *before, product, ending = trace.bound_symbols
            weight = product.args[1]
            assert weight in frozen_tensors(trace) and product.args[0] not in frozen_tensors(trace)
            packed = TensorProxy(Layout(weight.shape, (1, 8), weight.dtype, weight.device))
            pack = bind_operator(aten.clone.default, (weight,), {}, packed)
            product = swap_proxies(product, lambda p: packed if p is weight else p)
            return trace.derive([*before, pack, product, ending], trace.origin)

    model = Scaled()
    jitted = frozen(lambda x: x @ model.weight, executors=[Repacking("repacking")], dynamic=True)
    for rows in (2, 300):
        agree(jitted, lambda x: x @ model.weight, torch.randn(rows, 8))
    assert [reference().stride() for reference in made] == [(1, 8)]


def test_large_expansions_stay_on_the_fly():
    model = nn.Module()
    model.register_buffer("packed", torch.randint(256, (1024, 512), dtype=torch.uint8))
    model.register_buffer("scale", torch.rand(1024, 1) / 1024)

    def fn(x):
        weight = torch.stack([model.packed & 15, model.packed >> 4], -1).flatten(1)
        return F.linear(x, weight.float() * model.scale.sqrt()), x * model.packed.sum(1)

    jitted = frozen(fn)
    agree(jitted, fn, torch.randn(2, 1024), atol=1e-3, rtol=1e-4)
    assert {p.shape for p in copies(jitted)} == {(1024, 1), (1024,)}


NOT_KEPT = {
    "random": lambda m, x: x + torch.rand_like(m.gain),
    "returned": lambda m, x: m.gain.exp(),
    "a returned view": lambda m, x: m.weight.exp()[1:].T,
    "written": lambda m, x: m.gain.exp().index_copy_(0, torch.tensor([1]), x[0, :1]) * x,
    "symbolic": lambda m, x: x + (m.gain * x.shape[0]),
}


@pytest.mark.parametrize("fn", NOT_KEPT.values(), ids=NOT_KEPT)
def test_what_may_differ_between_calls_is_not_kept(fn, made):
    model, jitted = Scaled(), frozen(fn, dynamic=True)
    for rows in (2, 3, 400):
        x = torch.randn(rows, 8)
        torch.manual_seed(rows)
        result = jitted(model, x)
        torch.manual_seed(rows)
        assert_same(result, fn(model, x))
        result.zero_()
    assert not made


def test_a_bad_index_among_the_weights_raises_eagers_error():
    model = Scaled()
    model.register_buffer("rows", torch.tensor([1, 2]))
    jitted = frozen(lambda x: x + F.embedding(model.rows, model.weight))
    jitted(torch.randn(2, 8))
    assert "embedding" in operators(final(jitted).preparation)
    model.rows.fill_(9)
    with pytest.raises(IndexError, match="out of range"):
        jitted(torch.randn(2, 8))


# ----- Changes


def _swap(model):
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight * 2))


def _train(model):
    model.train()(image() * 3)
    model.eval()


def _write_data_and_say_so(model):
    model[0].weight.data.mul_(2)
    torch.autograd.graph.increment_version(model[0].weight)


CHANGES = {
    "a write": lambda model: model[0].weight.mul_(2),
    "a write to a view": lambda model: model[1].running_var[2:].add_(1),
    "a new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.randn(8))),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(8, 3, 3, 3)),
    "swap_tensors": _swap,
    "load_state_dict": lambda model: model.load_state_dict(conv_norm().state_dict()),
    "load_state_dict, assigning": lambda model: model.load_state_dict(conv_norm().state_dict(), assign=True),
    "to": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "training": _train,
    "increment_version": _write_data_and_say_so,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_prepares_again(change, made):
    model, x = conv_norm(), image()
    jitted = frozen(model)
    for _ in range(4):
        agree(jitted, model, x, atol=1e-4, rtol=1e-4)
        change(model)
    assert len(made) > 2 and sferic.stats(jitted).compiles == 1
    assert sum(reference() is not None for reference in made) <= 2, "outdated copies are freed"


@pytest.mark.parametrize("update", [lambda m: m.gain.mul_(0.9), lambda m: setattr(m, "gain", m.gain * 0.9)])
def test_a_buffer_that_the_call_changes_is_not_frozen(update, made):
    def fn(model, x):
        y = x * model.gain.exp() @ model.weight.sin()
        update(model)
        return y * model.gain.exp()

    model, jitted = Scaled(), frozen(fn)
    twin = copy.deepcopy(model)
    for x in torch.randn(3, 2, 8):
        assert_same(jitted(model, x.clone()), fn(twin, x))
    assert len(made) == 1


class Norm(nn.Module):
    """Torch counts none of its writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x, training):
        return F.batch_norm(x, self.mean, self.variance, training=training).relu()


def test_one_trace_writes_what_another_has_frozen(tmp_path):
    model, twin, x = Norm(), Norm(), torch.randn(4, 8) + 3
    sferic.export(model, (x, False), tmp_path, more_examples=[(x, True)])
    jitted, loaded = frozen(model), sferic.load(tmp_path)
    for training in (False, True, False, True, False):
        expected = twin(x, training)
        assert_same(jitted(x, training), expected)
        assert_same(loaded(x, training), expected)
    assert copies(jitted)


def test_a_written_argument_that_is_a_view_of_a_weight():
    def fn(model, target):
        target.add_(1)
        return model.gain.exp() * target

    model, jitted = Scaled(), frozen(fn, executors=[])  # a kernel that writes would have a guard on overlap
    twin = copy.deepcopy(model)
    assert_same(jitted(model, torch.ones(8)), fn(twin, torch.ones(8)))
    with pytest.warns(UserWarning, match="shares memory with a frozen one"):
        assert_same(jitted(model, model.gain[:]), fn(twin, twin.gain[:]))
    assert_same(frozen(fn)(model, model.gain[:]), fn(twin, twin.gain[:]))


def test_inference_mode(made):
    with torch.inference_mode():
        model, x = Scaled(), torch.randn(2, 8)
        jitted = frozen(model)
        agree(jitted, model, x)
    agree(jitted, model, x)
    assert len(made) == 1
    with torch.inference_mode():
        model.gain = model.gain + 1
        agree(jitted, model, x)


def test_subclass_weights(made):
    quantization = pytest.importorskip("torchao.quantization")

    def quantized():
        model = nn.Sequential(nn.Linear(32, 32))
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model

    model = quantized()
    jitted = frozen(model, dynamic=True)
    for rows in (2, 3, 300):
        agree(jitted, model, torch.randn(rows, 32), atol=1e-4, rtol=1e-4)
        count = len(made)
        jitted(torch.randn(rows, 32))
        assert copies(jitted) and len(made) == count
        model.load_state_dict(quantized().state_dict())


def test_threads_prepare_once(made):
    model, x = Scaled(64), torch.randn(2, 64)
    jitted = frozen(model.requires_grad_(False))
    with ThreadPoolExecutor(4) as pool:
        for count in (1, 2, 3):
            for result in pool.map(jitted, [x] * 16):
                assert_same(result, model(x))
            assert len(made) == count
            model.gain.add_(0.1)


def test_cuda_graphs_replay_the_new_copies(monkeypatch):
    cuda, model = FakeCuda(monkeypatch), Scaled()
    jitted = frozen(model, cuda_graphs=True, executors=[])
    for _ in range(3):
        before = cuda.replays
        for x in torch.randn(4, 2, 8):
            assert_same(jitted(x.clone()), model(x))
        assert cuda.replays > before and copies(jitted)
        model.gain.add_(0.5)


def test_copies_go_with_the_weights_and_with_the_function(made):
    kept, dropped, jitted = Scaled(), Scaled(), frozen(lambda model, x: model(x))
    for model in (kept, dropped):
        jitted(model, torch.randn(2, 8))
    del model, dropped
    gc.collect()
    assert [reference() is not None for reference in made] == [True, False]
    del jitted
    gc.collect()
    assert made[0]() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda jitted: pickle.loads(pickle.dumps(jitted))])
def test_copies_are_not_pickled(clone):
    jitted, x = frozen(Scaled(64)), torch.randn(2, 64)
    size = len(pickle.dumps(jitted))
    jitted(x)
    assert len(pickle.dumps(jitted)) < size + 1000
    other = clone(jitted)
    other.gain.add_(1)
    agree(other, other.__wrapped__, x)
    assert copies(other)


# ----- Gradients


@pytest.mark.parametrize("strict", [True, False])
def test_gradients_of_frozen_weights_are_an_error(strict):
    jitted = sferic.jit(Scaled(), frozen=True, strict=strict)
    jitted(torch.randn(2, 8))
    with torch.enable_grad(), pytest.raises(sferic.UnsupportedError, match=r"gradient of weight.*no_grad"):
        jitted(torch.randn(2, 8))


def test_gradients_of_arguments():
    model = conv_norm().requires_grad_(False)
    jitted = frozen(model)
    for side in (6, 7, 40):
        with torch.enable_grad():
            x = image(side=side).requires_grad_()
            got, expected = (torch.autograd.grad(fn(x).square().sum(), x) for fn in (jitted, model))
        assert_same(got, expected, atol=1e-4, rtol=1e-4)
        model[0].weight.mul_(0.5)


# ----- Batch norm

FOLDED = {
    "conv1d": (lambda: [nn.Conv1d(3, 8, 3, bias=False), nn.BatchNorm1d(8)], (3, 9)),
    "groups": (lambda: [nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8, affine=False)], (4, 6, 6)),
    "transposed": (lambda: [nn.ConvTranspose2d(3, 8, 2, 2), nn.BatchNorm2d(8)], (3, 4, 4)),
    "linear": (lambda: [nn.Linear(5, 8), nn.BatchNorm1d(8)], (5,)),
    "linear without bias": (lambda: [nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8)], (5,)),
}


@pytest.mark.parametrize(("layers", "shape"), FOLDED.values(), ids=FOLDED)
def test_batch_norm_is_folded(layers, shape):
    model = trained(*layers(), nn.ReLU(inplace=True))
    jitted = frozen(model)
    for batch in (2, 3, 200):
        agree(jitted, model, torch.randn(batch, *shape))
        assert not {"native_batch_norm", "mul"} & set(operators(final(jitted)))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kernel", [1, 3])
def test_channels_last(batch, kernel):
    model = trained(nn.Conv2d(3, 8, kernel), nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8))
    jitted = frozen(model.to(memory_format=torch.channels_last))
    agree(jitted, model, image(batch))
    assert "native_batch_norm" not in operators(final(jitted))


def test_a_layer_that_something_else_reads_is_not_folded():
    conv, norm, _ = conv_norm()

    def fn(x):
        y = conv(x)
        return norm(y) + y

    jitted = frozen(fn)
    for side in (6, 7, 90):
        agree(jitted, fn, image(side=side))
        assert [p.shape for p in copies(jitted)] == [(8,), (8,)] and ran_by(jitted, "c")


def test_bfloat16_rounds_where_eager_does():
    model = conv_norm().bfloat16()
    jitted, x = frozen(model), image(side=20).bfloat16()
    assert (jitted(x) != model(x)).float().mean() < 0.01
    assert [(p.shape, p.dtype) for p in copies(jitted)] == [((8,), torch.float32)] * 2


# ----- Exports


@pytest.mark.parametrize("kernels", [True, False])
def test_exports_are_frozen(kernels, tmp_path):
    model, x = trained(*conv_norm(), nn.BatchNorm2d(8), nn.Tanh()), image()
    sferic.mark_dynamic(x, 0)
    sferic.export(model, (x,), tmp_path)
    loaded = sferic.load(tmp_path, kernels=kernels)
    assert loaded.uses_kernels is kernels
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2
    assert set(loaded.weights) <= set(model.state_dict())

    def prepares(x):
        with torch.profiler.profile() as profile:
            result = loaded(x)
        assert_same(result, model(x))
        return any(event.name == "aten::rsqrt" for event in profile.events())

    assert not any(prepares(image(batch)) for batch in (2, 1, 300))
    for weights in (loaded.weights, model.state_dict()):
        weights["1.running_var"].add_(1)
    assert prepares(image()) and not prepares(image(1))


def test_an_export_with_a_constant_and_a_buffer_that_one_example_replaces(tmp_path):
    model, x = Scaled(2), torch.randn(3, 2)

    def fn(x, resets):
        if resets:
            model.gain = x[0].cos()
            return x + 1
        return x @ (model.weight * torch.tensor([1.0, 2.0])) * model.gain.exp()

    sferic.export(fn, (x, False), tmp_path, more_examples=[(x, True)])
    assert (tmp_path / "program.py").read_text().count("@_once_for") == 1
    loaded = sferic.load(tmp_path)
    for resets in (False, True, False):
        with torch.inference_mode():
            assert_same(loaded(x, resets), fn(x, resets))
