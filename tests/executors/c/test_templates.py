"""Products and convolutions: the templates, what fuses into them, and when they are chosen."""

import copy
import platform
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import C_COMPILERS, assert_same, check, need, ran_by, verify_traces
from torch import nn

import sferic
from sferic.executors import OperatorExecutor
from sferic.executors.c import CExecutor, choosing, sanitizer
from sferic.executors.c.compiler import find_compiler

TOLERANCES = {
    torch.float32: {"rtol": 1e-5, "atol": 2e-5},
    torch.bfloat16: {"rtol": 1.6e-2, "atol": 1.6e-2},
    torch.float16: {"rtol": 2e-3, "atol": 2e-3},
    torch.int8: {},
    torch.uint8: {},  # times int8
}
FLOATS = list(TOLERANCES)[:3]
# Vectors of four lanes are what NEON gets.
TARGETS = [*C_COMPILERS, *["gcc -mno-avx"] * (platform.machine() == "x86_64")]


@pytest.fixture
def ours(monkeypatch):
    monkeypatch.setattr(choosing, "chosen_among", lambda candidates, *_: candidates)
    return [CExecutor()]


@pytest.fixture(params=TARGETS)
def on_each_target(request, monkeypatch, ours):
    need(request.param.split()[0])
    monkeypatch.setenv("CC", request.param)
    return ours


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def drawn(*shape, dtype):
    return (torch.randn(shape) if dtype.is_floating_point else torch.randint(256, shape)).to(dtype)


def need_in_torch(dtype):
    if dtype is torch.uint8 and torch.__version__ < "2.13":
        pytest.skip("torch._int_mm may not take uint8")


def matrix(layout, *shape, dtype):
    if layout == "columns":
        return drawn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return drawn(*shape, dtype=dtype) if layout == "rows" else drawn(*shape, 2, dtype=dtype)[..., 0]


def products(jitted, trace=None):
    lines = (trace or sferic.last_traces(jitted)[-1]).bound_symbols
    kernels = (getattr(bound.sym.fn, "kernel", None) for bound in lines)
    return [kernel.product for kernel in kernels if kernel and kernel.product]


# ----- Matrix products


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_products_of_any_size_and_layout(on_each_target, dtype):
    need_in_torch(dtype)
    rng, is_integer = random.Random(0), not dtype.is_floating_point
    for layouts in [("rows", "columns"), ("rows", "rows"), ("columns", "every other"), ("columns", "rows")]:
        fn = torch._int_mm if is_integer else torch.baddbmm
        jitted = sferic.jit(fn, executors=on_each_target, strict=True, dynamic=True)
        for turn in range(10):
            rows, length, columns = (rng.choice([2, 3, 5, 16, 17, 64, 81, 295, 1030]) for _ in range(3))
            rows, length, columns, batch = (
                (rows, length, columns, rng.choice([2, 3])) if turn else (7, 9, 11, 4)
            )
            a, b = (
                matrix(layout, *[batch] * (not is_integer), *shape, dtype=dtype)
                for layout, shape in zip(layouts, [(rows, length), (length, columns)])
            )
            if is_integer:
                b = b.view(torch.int8)
                assert_same(jitted(a, b), (a.double() @ b.double()).int())
                continue
            args = (drawn(columns, dtype=dtype), a, b.div_(length**0.5))
            assert_same(jitted(*args), fn(*(t.double() for t in args)).to(dtype), **TOLERANCES[dtype])
        assert len(products(jitted)) == 1 and sferic.stats(jitted).compiles == 1


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_one_long_row(on_each_target, dtype):
    need_in_torch(dtype)
    is_integer = not dtype.is_floating_point
    jitted = sferic.jit(
        torch._int_mm if is_integer else torch.mm, executors=on_each_target, strict=True, dynamic=True
    )
    for length in (1030, 512, 835):
        a, b = drawn(1, length, dtype=dtype), matrix("columns", length, 21, dtype=dtype)
        b = b.view(torch.int8) if is_integer else b.div_(length**0.5)
        expected = (a.double() @ b.double()).to(torch.int32 if is_integer else dtype)
        assert_same(jitted(a, b), expected, **TOLERANCES[dtype])
        assert len(products(jitted)) == 1


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 70, 900), (4, 33, 3100), (16, 1, 40), (50, 600, 1)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_sizes_of_one_and_few_rows(ours, shape, layout):
    rows, length, columns = shape

    def make_args():
        weight = matrix(layout, length, columns, dtype=torch.float32) / length**0.5
        return torch.randn(rows, columns), torch.randn(rows, length), weight

    def fn(bias, x, weight):
        return torch.addmm(bias, x, weight).relu(), (x @ (weight + 1)).t().contiguous()

    assert len(products(check(fn, make_args, ours, rtol=1e-5, atol=1e-4))) == 2


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_frozen_weight_is_packed_once(on_each_target, dtype):
    need_in_torch(dtype)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer(
                "weight", drawn(75, 1100, dtype=torch.int8 if dtype is torch.uint8 else dtype)
            )

        def forward(self, x):
            return F.linear(x, self.weight) / 32 if dtype in FLOATS else torch._int_mm(x, self.weight.t())

    layer = Layer()
    jitted = sferic.jit(layer, executors=on_each_target, strict=True, frozen=True, dynamic=True)
    for rows in (40, 2, 601):
        x = drawn(rows, 1100, dtype=dtype)
        assert_same(jitted(x), layer(x), **TOLERANCES[dtype])
        layer.weight.neg_()
    assert len(ran_by(jitted, "c")) == 1 and sferic.stats(jitted).compiles == 1
    assert products(jitted)[0].prim.symbol.name == ("matmul" if dtype is torch.float16 else "convolution")


@torch.no_grad()
@pytest.mark.parametrize("frozen", [False, True])
def test_torchaos_dynamic_int8_has_its_scales_in_the_epilogue(ours, frozen):
    from torchao import quantization

    model = nn.Sequential(nn.Linear(96, 80), nn.ReLU())
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    jitted = sferic.jit(model, executors=ours, strict=True, frozen=frozen)
    for rows in (40, 24, 700):
        x = torch.randn(rows, 96)
        assert_same(jitted(x), model(x), **TOLERANCES[torch.float32])
    (product,) = products(jitted)
    assert product.x.tensor.dtype.itemsize == 1
    # Without `frozen`, the sums of the weight's rows may share a kernel with the scales.
    assert not frozen or [store.tensor.dtype for store in product.epilogue.body[-1:]] == [torch.float32]


def test_a_weight_that_is_updated_is_read_again(ours):
    x, weight = torch.randn(40, 64), torch.randn(48, 64)
    jitted = sferic.jit(lambda x: F.linear(x, weight), executors=ours, strict=True)
    for _ in range(2):
        assert_same(jitted(x), F.linear(x, weight), rtol=1e-5, atol=1e-4)
        weight.data.mul_(-2)
    assert products(jitted)


def test_a_product_that_writes_stays_with_torch(ours):
    def fn(total, out, a, b):
        return total.addmm_(a, b), torch.mm(a, b, out=out), a @ a

    jitted = check(fn, lambda: [torch.randn(16, 16) for _ in range(4)], ours)
    assert ran_by(jitted, "c") == ["c_mm"] and ran_by(jitted, "torch") == ["addmm_", "mm"]


def test_a_product_is_made_before_its_factor_is_written(ours):
    def fn(x, weight):
        y = x @ weight
        x.mul_(2)
        return y.relu() + x

    assert products(check(fn, lambda: [torch.randn(16, 16) for _ in range(2)], ours))


# ----- Epilogues

EPILOGUES = {
    "bias, activation and residual": (1, lambda y, x: F.gelu(y + x[0, 0]) + x),
    "a cast and a scale for each row": (1, lambda y, x: (y * x[..., :1]).double()),
    "heads": (1, lambda y, x: y.unflatten(-1, (4, 12)).transpose(1, 2).contiguous() * 2),
    "a transposed result": (1, lambda y, x: y.mT.contiguous().sigmoid()),
    "the product too": (1, lambda y, x: (y, y.tanh(), y.tanh() > 0)),
    "a norm": (2, lambda y, x: F.layer_norm(y + x, (48,))),
    "halves": (2, lambda y, x: F.glu(y)),
    "a broadcast": (2, lambda y, x: y[:, :, None] * x[:, :3, None].mT[:, None, :1].flatten(2)[..., None]),
    "a reversal": (2, lambda y, x: y.flip(-1) + y),
    "an earlier reader": (2, lambda y, x: y - y.mean((0, 1)).detach().amax()),
    "a lookup": (2, lambda y, x: y + x.gather(1, (x > 0).long())),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", EPILOGUES)
def test_what_follows_a_product(ours, name, dynamic):
    (least_kernels, epilogue), layer = EPILOGUES[name], nn.Linear(48, 48).requires_grad_(False)

    def fn(x):
        return epilogue(layer(x), x)

    jitted = sferic.jit(fn, executors=ours, strict=True, dynamic=dynamic)
    for shape in [(2, 19, 48), (3, 700, 48)][: 1 + dynamic]:
        x = torch.randn(shape)
        assert_same(jitted(x), fn(x), rtol=1e-5, atol=1e-5)
    verify_traces(jitted)
    assert len(products(jitted)) == 1 and set(ran_by(jitted, "torch")) <= {"size"}
    assert (len(ran_by(jitted, "c")) == 1) == (least_kernels == 1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(40, 72) for _ in range(3))
        self.gate, self.up, self.down = nn.Linear(72, 300), nn.Linear(72, 300), nn.Linear(300, 72)

    def forward(self, x):
        q, k, v = (head(x) for head in self.heads)
        x = torch.linalg.cross(*(t.unflatten(-1, (-1, 3)) for t in (q, k))).flatten(-2) * v
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_products_that_share_an_input_merge(on_each_target, frozen):
    model = Gated().requires_grad_(False)
    jitted = sferic.jit(model, executors=on_each_target, strict=True, frozen=frozen)
    x = torch.randn(2, 170, 40)
    assert_same(jitted(x), model(x), **TOLERANCES[torch.float32])
    assert sorted(len(product.weights) for product in products(jitted))[-1] >= 2
    assert sum(len(product.weights) for product in products(jitted)) == 6


def test_products_forward_and_backward_at_any_number_of_rows(ours):
    model = Gated()
    jitted = sferic.jit(model, executors=ours, strict=True, dynamic=True)
    for rows in (9, 3, 300, 17):
        x = torch.randn(2, rows, 40, requires_grad=True)
        results = [fn(x) for fn in (jitted, model)]
        seed = torch.randn_like(results[1]) / rows**0.5
        gradients = [torch.autograd.grad(y, [x, *model.parameters()], seed) for y in results]
        assert_same((results[0], gradients[0]), (results[1], gradients[1]), **TOLERANCES[torch.float32])
    assert sferic.stats(jitted).compiles == 1
    assert sum(len(p.weights) for p in products(jitted, sferic.last_backward_traces(jitted)[-1])) == 12


# ----- Convolutions


GROUPS = [(1, 3, 20), (1, 1, 1), (1, 17, 70), (1, 130, 40), (2, 5, 8), (3, 16, 17), (16, 1, 1), (150, 1, 1)]


def random_convolution(rng, dtype, groups=GROUPS):
    rank, is_transposed = rng.choice([1, 2, 2, 3]), rng.random() < 0.35
    groups, channels, columns = rng.choice(groups)
    taps, stride, dilation = (
        [rng.choice(own) for _ in range(rank)] for own in ([1, 2, 3, 3, 4], [1, 1, 2, 3], [1, 1, 2])
    )
    options = {"stride": stride, "dilation": dilation, "padding": [rng.randrange(3) for _ in range(rank)]}
    if is_transposed:
        options["output_padding"] = [rng.randrange(step) for step in stride]
    cls = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = cls(groups * channels, groups * columns, taps, groups=groups, bias=rng.random() < 0.5, **options)
    sizes = [rng.randrange(7, [0, 400, 30, 10][rank]) for _ in range(rank)]
    x = torch.randn(rng.choice([1, 2]), *sizes, groups * channels).movedim(-1, 1)
    return layer.to(dtype), (x if rng.random() < 0.5 else x.contiguous()).to(dtype)


@torch.no_grad()
@pytest.mark.parametrize("dtype", FLOATS)
def test_convolutions_of_every_kind(on_each_target, dtype, request):
    rng = random.Random(request.node.name)
    for turn in range(4 if dtype is torch.float16 else 10):
        layer, x = random_convolution(rng, dtype)
        jitted = sferic.jit(layer, executors=on_each_target, strict=True, frozen=turn > 1)
        exact = copy.deepcopy(layer).double()(x.double())
        expected = torch.empty_like(layer(x)).copy_(exact)
        assert_same(jitted(x), expected, **TOLERANCES[dtype])
        assert len(products(jitted)) == 1, layer
        verify_traces(jitted)


def test_gradients_of_convolutions(ours):
    rng = random.Random(1)
    for _ in range(8):
        layer, x = random_convolution(rng, torch.float32)
        jitted = sferic.jit(layer, executors=ours, strict=True)
        inputs = [x.requires_grad_(), *layer.parameters()]
        seed = torch.randn_like(layer(x)) / 8
        got, expected = (torch.autograd.grad(fn(x), inputs, seed) for fn in (jitted, layer))
        assert_same(got, expected, rtol=1e-4, atol=1e-4)
        fills_panels = layer.groups in (1, 16, 150) or layer.in_channels >= 8 * layer.groups
        assert len(products(jitted, sferic.last_backward_traces(jitted)[-1])) == fills_panels, layer


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_gradients_of_weights(on_each_target, dtype, request):
    rng = random.Random(request.node.name)
    for turn in range(4):
        layer, x = random_convolution(rng, dtype, [(1, 16, 48), (1, 64, 32)])
        jitted = sferic.jit(layer, executors=on_each_target, strict=True, dynamic=not turn, verify=turn == 1)
        exact, seed = copy.deepcopy(layer).double(), torch.randn_like(layer(x))
        seed /= (seed.numel() / layer.out_channels) ** 0.5
        got = torch.autograd.grad(jitted(x.requires_grad_()), [x, *layer.parameters()], seed)
        expected = torch.autograd.grad(exact(x.double()), [x, *exact.parameters()], seed.double())
        torch.testing.assert_close(got, expected, check_dtype=False, **TOLERANCES[dtype])
        backward = sferic.last_backward_traces(jitted)[-1]
        assert len(products(jitted, backward)) == 2 and not ran_by(jitted, "torch", backward), layer


def test_prims_mean_what_the_kernels_compute(ours):
    rng = random.Random(2)
    with torch.no_grad():
        for _ in range(6):
            layer, x = random_convolution(rng, torch.float32)
            jitted = sferic.jit(layer, executors=ours, strict=True, frozen=True, verify=True)
            assert_same(jitted(x), layer(x), rtol=1e-4, atol=1e-4)
            assert products(jitted)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16)
        self.depthwise, self.mixing = nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 16, 1)
        self.up = nn.ConvTranspose2d(16, 5, 4, 2, 1)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        return self.up(x + self.mixing(F.relu6(self.depthwise(F.pad(x, (0, 2, 1, 1)))))).tanh()


@torch.no_grad()
@pytest.mark.parametrize("frozen", [False, True])
def test_a_network_at_any_size(ours, frozen):
    model = Network().eval()
    model.norm.running_var.uniform_(0.5, 2)
    jitted = sferic.jit(model, executors=ours, strict=True, frozen=frozen, dynamic=True)
    for shape in [(2, 3, 20, 24), (4, 3, 9, 15), (2, 3, 200, 301)]:
        x = torch.randn(shape)
        assert_same(jitted(x), model(x), **TOLERANCES[torch.float32])
    assert (
        len(products(jitted)) == 4
        and set(ran_by(jitted, "torch")) <= {"size"}
        and sferic.stats(jitted).compiles == 1
    )
    assert not frozen or len(ran_by(jitted, "c")) == 5  # the image is padded, and all else is in an epilogue


@torch.no_grad()
def test_padding_that_is_written_is_not_skipped(ours):
    layer = nn.Conv2d(16, 16, 3)

    def fn(x):
        padded = F.pad(x, (1, 1, 1, 1))
        x.mul_(2)
        return layer(padded), layer(F.pad(x, (1, 1, 1, 1), value=1.0))

    assert len(products(check(fn, lambda: [torch.randn(1, 16, 5, 5)], ours))) == 2


@torch.no_grad()
def test_a_nan_reaches_only_the_results_that_read_it(ours):
    for layer in (nn.Conv2d(3, 16, 3, 2, 1), nn.ConvTranspose2d(3, 16, 3, 2), nn.Conv2d(3, 16, 3, 4)):
        x = torch.randn(1, 3, 12, 12)
        x[0, 0, 4, 3] = x[0, 2, 0, 0] = torch.nan
        for dtype in FLOATS[:2]:
            jitted = sferic.jit(copy.deepcopy(layer).to(dtype), executors=ours, strict=True)
            assert torch.equal(jitted(x.to(dtype)).isnan(), layer(x).isnan()) and products(jitted)


@torch.no_grad()
def test_results_do_not_depend_on_the_threads(ours, many_threads):
    cases = [(Network().eval(), torch.randn(3, 3, 90, 70)), (Gated(), torch.randn(400, 40))]
    cases += [(lambda x: x @ x.mT, torch.randn(batch, 100, 700)) for batch in (1, 6, 70)]
    for fn, x in cases:
        jitted, results = sferic.jit(fn, executors=ours, strict=True), []
        for threads in (1, 2, 7, 12, 16):
            many_threads(threads)
            results.append(jitted(x))
        assert all(torch.equal(result, results[0]) for result in results) and products(jitted)


@torch.no_grad()
def test_an_export_has_the_templates(ours, tmp_path):
    model, x = Network().eval(), torch.randn(2, 3, 20, 24)
    sferic.export(model, (x,), tmp_path / "network")
    loaded = sferic.load(tmp_path / "network")
    assert_same(loaded(x), model(x), **TOLERANCES[torch.float32])
    assert loaded.uses_kernels and len(list((tmp_path / "network").rglob("template_*.c"))) == 2


@torch.no_grad()
@pytest.mark.parametrize("frozen", [False, True])
def test_an_earlier_executor_still_replaces_a_convolution(ours, frozen):
    mine, layer, x = OperatorExecutor("mine"), nn.Conv2d(16, 16, 3), torch.randn(1, 16, 9, 9)
    mine.register_operator(
        "convolve", fn=lambda *args: torch.convolution(*args), replaces=torch.ops.aten.convolution
    )
    jitted = sferic.jit(layer, executors=[mine, *ours], strict=True, frozen=frozen)
    assert_same(jitted(x), layer(x))
    assert ran_by(jitted, "mine") == ["convolve"]


# ----- The choice


def test_a_few_small_products_stay_with_torch():
    assert ran_by(check(F.linear, lambda: (torch.randn(4, 64), torch.randn(64, 64))), "torch") == ["linear"]


@pytest.mark.skipif(sanitizer.is_on(), reason="nothing is timed under the sanitizers")
@pytest.mark.parametrize("is_template_quicker", [False, True])
def test_the_quicker_is_measured_once_and_remembered(monkeypatch, tmp_path, is_template_quicker):
    if not choosing._is_able(find_compiler(), torch.float32):
        pytest.skip("needs fused multiply-add")
    measure, measured = choosing._seconds, []

    def seconds(library, dtype):
        measured.append(measure(library, dtype))
        return (1, 2) if is_template_quicker else (2, 1)

    def uses_template():
        choosing._verdicts.clear()  # as in a new process
        jitted = sferic.jit(F.linear, executors=[CExecutor()], strict=True)
        jitted(torch.randn(64, 512), torch.randn(512, 512))
        return bool(products(jitted))

    monkeypatch.setattr(choosing, "_seconds", seconds)
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SFERIC_AUTOTUNE", "0")
    assert uses_template() and not measured
    monkeypatch.delenv("SFERIC_AUTOTUNE")
    assert [uses_template(), uses_template()] == [is_template_quicker] * 2
    assert len(measured) == 1 and min(measured[0]) > 0
    (record,) = tmp_path.rglob("*.choice")
    record.write_text("temp")
    assert uses_template() == is_template_quicker and len(measured) == 2
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert uses_template()
