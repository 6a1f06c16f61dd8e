"""A loaded export computes what eager does, or says why it cannot."""

import collections
import copy
import dataclasses
import math
import types

import numpy
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_same
from torch import nn, randn
from torchao import quantization

import sferic


def agrees(loaded, fn, *args, **kwargs):
    """On results, written arguments and the random stream."""
    copies, state = copy.deepcopy((args, kwargs)), torch.get_rng_state()
    got, after = loaded(*args, **kwargs), torch.get_rng_state()
    torch.set_rng_state(state)
    with torch.no_grad():
        assert_same(got, fn(*copies[0], **copies[1]))
    assert_same((args, kwargs), copies)
    assert torch.equal(after, torch.get_rng_state())


def test_a_transformer(round_trip):
    model = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu").eval()
    loaded = round_trip(model, (randn(6, 2, 32),))
    agrees(loaded, model, randn(6, 2, 32))
    agrees(loaded, model, src=randn(6, 2, 32))


def test_kernels_do_the_work_and_nothing_traces(folder, monkeypatch):
    sferic.export(lambda x: (x.exp() + 1).softmax(-1), (randn(4, 8),), folder)
    monkeypatch.setattr("sferic.tracing.tracer.Tracer.__init__", None)
    loaded, x = sferic.load(folder), randn(4, 8)
    with torch.profiler.profile() as profile:
        got = loaded(x)
    assert_same(got, (x.exp() + 1).softmax(-1))
    assert loaded.uses_kernels and "aten::exp" not in {event.name for event in profile.events()}
    assert not sferic.load(folder, kernels=False).uses_kernels


def test_large_products(round_trip):
    model = nn.Linear(512, 2048)
    x = randn(16, 512)
    torch.testing.assert_close(round_trip(model, (x,))(x), model(x))


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8WeightOnlyConfig(),
        quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
        quantization.Float8WeightOnlyConfig(),
    ],
    ids=["int8", "int4", "float8"],
)
def test_subclass_weights_stay_small(config, round_trip, folder):
    model = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 64))
    size = sum(p.nbytes for p in model.parameters())
    quantization.quantize_(model, config)
    agrees(round_trip(model, (randn(3, 256),)), model, randn(3, 256))
    assert (folder / "weights.safetensors").stat().st_size < 0.35 * size
    assert not any("torchao" in path.read_text() for path in folder.rglob("*.py"))


def test_tied_and_strided_weights(round_trip, folder):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
            self.head.weight = self.embedding.weight
            self.column = self.embedding.weight.detach()[:, 3]
            self.transposed, self.expanded = randn(8, 8).t(), randn(1, 8).expand(5, 8)
            self.slice, self.conjugate = randn(10_000, 8)[777], randn(8, dtype=torch.complex128).conj()
            self.empty, self.unused = torch.ones(0, 8), randn(10_000)

        def forward(self, tokens):
            x = self.embedding(tokens) @ self.transposed * self.expanded + self.slice
            return self.head(torch.cat([x, self.empty])) + self.column, x * self.conjugate, self.transposed

    model = Model()
    agrees(round_trip(model, (torch.arange(5),)), model, torch.randint(50, (5,)))
    stored = safetensors.torch.load_file(folder / "weights.safetensors")
    assert torch.equal(stored["embedding.weight"], model.head.weight)
    assert sum(tensor.nbytes for tensor in stored.values()) == 4 * (400 + 64 + 8 + 8) + 16 * 8


def test_tensors_of_a_function_and_constants(round_trip):
    table = randn(20)[4:]

    def fn(x):
        fill = torch.full((4,), math.nan, device=x.device).where(x > 0, -math.inf)
        return (
            x * torch.tensor([1.0, 2, 3, 4]) + table.as_strided((4,), (2,), 1),
            fill,
            x * 1j,
            x.shape,
            "text",
        )

    agrees(round_trip(fn, (randn(4),)), fn, randn(4))


def test_arguments_that_are_written(round_trip):
    def fn(x, cache):
        cache["keys"][1] = x.mul_(2).exp()
        return x

    example = (torch.ones(4), {"keys": torch.zeros(3, 4)})
    loaded = round_trip(fn, example)
    assert example[0].sum() == 4 and not example[1]["keys"].any()
    agrees(loaded, fn, randn(4), {"keys": randn(3, 4)})
    x = randn(4)
    assert loaded(x, {"keys": randn(3, 4)}) is x
    with pytest.raises(ValueError, match=r"the memory of x is written, so it must have strides \(1,\)"):
        loaded(randn(8)[::2], {"keys": randn(3, 4)})


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(2, 4))
        self.first_row, self.hidden, self.previous = self.total[0], torch.zeros(3, 4), torch.zeros(3, 4)

    def forward(self, x):
        self.total += x[:2]
        self.previous, self.hidden = self.hidden, (self.hidden + self.previous + self.norm(x)).tanh()
        self.never_read = x.sum()
        return F.dropout(self.hidden, 0.5) + self.first_row


def test_state_is_carried_from_call_to_call(round_trip):
    model, state = Stateful(), torch.get_rng_state()
    hidden = model.hidden
    loaded = round_trip(model, (torch.ones(3, 4),))
    assert model.hidden is hidden and not model.total.any() and not hasattr(model, "never_read")
    assert model.norm.num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())
    for _ in range(4):
        agrees(loaded, model, randn(3, 4))
    assert_same(loaded.weights["norm.running_var"], model.norm.running_var)


def test_python_state_is_refused(folder):
    calls = 0

    def counting(x):
        nonlocal calls
        calls += 1
        return x * calls

    with pytest.raises(sferic.ExportError, match=r"changes Python state .*calls == 0"):
        sferic.export(counting, (randn(3),), folder)
    assert calls == 0 and not folder.exists()


def test_branches_on_values(round_trip):
    total = torch.zeros(3)

    def fn(x):
        total.add_(x.add_(0.001) + torch.rand(3))
        return (x.exp() if (x > 0).all() else x.sin()) + total

    loaded = round_trip(fn, (torch.ones(3),))
    for sign in (-1, 1, -1):
        agrees(loaded, fn, sign * torch.rand(3))


def test_a_side_that_is_not_covered_changes_nothing(round_trip):
    total = torch.zeros(3)

    def fn(x):
        total.add_(x.add_(0.001) + torch.rand(3))
        return total + (x if (x > 0).all() else x.data_ptr())

    with pytest.warns(UserWarning, match="assumes"):
        loaded, x = round_trip(fn, (torch.ones(3),)), -torch.ones(3)
    with pytest.raises(
        ValueError, match=r"value read from a tensor at test_export_calls.py:\d+ must be True"
    ):
        loaded(x)
    assert (x == -1).all()
    agrees(loaded, fn, torch.rand(3))


def test_numbers_and_shapes_that_depend_on_data(round_trip):
    def fn(x):
        picked = x[x > 0]
        return picked.exp() * x.max().item(), picked.shape[0]

    loaded = round_trip(fn, (randn(20),))
    for _ in range(3):
        agrees(loaded, fn, randn(20))


def test_dynamic_sizes(round_trip):
    weight = randn(8, 8)

    def fn(x, mask):
        y = (x @ weight).softmax(1) * mask[..., None] / x.shape[1]
        return y.flatten(0, 1).exp(), x.shape

    x, mask = randn(3, 5, 8), randn(3, 5)
    for tensor in (x, mask):
        sferic.mark_dynamic(tensor, (0, 1))
    loaded = round_trip(fn, (x, mask))
    for shape in [(3, 5), (2, 70), (9, 9), (1, 4), (4, 1), (1, 1)]:
        agrees(loaded, fn, randn(*shape, 8), randn(shape))
    with pytest.raises(ValueError, match=r"the sizes must satisfy `.*mask\.shape"):
        loaded(randn(3, 5, 8), randn(3, 6))
    with pytest.raises(ValueError, match=r"x must have shape \[any, any, 8\], and has \[3, 5, 7\]"):
        loaded(randn(3, 5, 7), mask)


def test_dynamic_sizes_inside_an_object(round_trip):
    x = randn(4, 2)
    sferic.mark_dynamic(x, 0)
    got = round_trip(lambda x: types.SimpleNamespace(shape=x.shape, count=x.numel()), (x,))(randn(7, 2))
    assert_same([got.shape, got.count], [torch.Size([7, 2]), 14])


def test_numpy_arrays(round_trip):
    array = numpy.arange(6.0)
    head = array[:3]

    def fn(x):
        return x * torch.from_numpy(array).view(2, 3) + torch.from_numpy(head) * numpy.float64(2)

    loaded = round_trip(fn, (randn(3),))
    for _ in range(2):
        agrees(loaded, fn, randn(3))


def test_a_branch_on_a_dynamic_size_is_checked(round_trip):
    def fn(x):
        return x.exp() if len(x) < 2000 else x.sin()

    x = randn(4)
    sferic.mark_dynamic(x, 0)
    with pytest.warns(UserWarning, match="assumes"):
        loaded = round_trip(fn, (x,))
    agrees(loaded, fn, randn(1999))
    with pytest.raises(ValueError, match=r"must satisfy `x.shape\[0\] <"):
        loaded(randn(2000))


def test_a_mark_that_cannot_hold_is_reported(folder):
    x, bias = randn(4), randn(4)
    sferic.mark_dynamic(x, 0)
    with pytest.warns(UserWarning, match=r"fixed in the export: x.shape\[0\] == 4"):
        sferic.export(lambda x: x + bias, (x,), folder)


def test_a_jitted_function_brings_its_options(folder):
    def sin_to_cos(trace):
        cos = sferic.Symbol("cos", torch.cos, path="torch.cos")
        body = [b.replace(sym=cos, subsymbols=()) if b.sym.name == "sin" else b for b in trace.bound_symbols]
        return trace.derive(body, "cos")

    sferic.export(
        sferic.jit(lambda x: torch.sin(x) + 1, dynamic=True, transforms=[sin_to_cos]), randn(3), folder
    )
    agrees(sferic.load(folder), lambda x: x.cos() + 1, randn(7))


def test_other_strides_and_repeated_tensors(round_trip):
    attention = nn.MultiheadAttention(8, 2).eval()
    x = randn(1, 2, 8).expand(5, 2, 8)
    loaded = round_trip(attention, (x, x, x))
    y = randn(8, 2, 5).permute(2, 1, 0)
    for args in [(y, y, y), (y, randn(5, 2, 8), randn(6, 2, 8)[1:])]:
        torch.testing.assert_close(loaded(*args), attention(*args))


def test_what_depends_on_identity_or_offset_is_checked(round_trip):
    loaded, x = round_trip(lambda a, b: a + (1 if a is b else 2), (randn(3), randn(3))), randn(3)
    with pytest.raises(ValueError, match="passed twice"):
        loaded(x, x)
    loaded = round_trip(lambda x: x + x.storage_offset(), (randn(3),))
    with pytest.raises(ValueError, match="offset"):
        loaded(randn(4)[1:])


def test_autocast_is_written_out(round_trip):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), randn(2, 8)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        halved, expected = round_trip(model, (x,)), model(x)
    assert_same(halved(x), expected)
    loaded, expected = round_trip(model, (x,)), model(x).detach()
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"), torch.inference_mode():
        got = loaded(x)
    assert_same(got, expected)


def test_results_lose_their_classes_and_keep_their_fields(round_trip):
    @dataclasses.dataclass
    class Scores:
        best: object
        note: object = None

    Pair = collections.namedtuple("Pair", "low high")
    x = randn(3, 4)
    got = round_trip(lambda x: {"scores": Scores(x.max(1)), "pair": [Pair(x - 1, x + 1)]}, (x,))(x)
    assert got["scores"].note is None and repr(got["scores"]).startswith("Scores(best=")
    assert_same([got["scores"].best.indices, got["pair"][0].high], [x.argmax(1), x + 1])


def test_a_model_output(round_trip):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    loaded = round_trip(model, {"input_ids": torch.arange(6)[None]})
    tokens = torch.randint(50, (1, 6))
    got, expected = loaded(tokens), model(tokens)
    assert got.logits is got["logits"] is got[0] and got.loss is None and list(got) == list(expected)
    torch.testing.assert_close(got.logits, expected.logits)
    torch.testing.assert_close(got[1].layers[0].keys, expected[1].layers[0].keys)
    assert "DynamicCache(layers=[DynamicLayer(keys=" in repr(copy.deepcopy(got))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((randn(2, 4), [2]), ValueError, r"x must have shape \[2, 3\], and has \[2, 4\]"),
        ((randn(2, 3).double(), [2]), ValueError, "x must have dtype torch.float32, and has torch.float64"),
        ((randn(2, 3, device="meta"), [2]), ValueError, "x must be on the device cpu, and is on meta"),
        ((randn(2, 3).to_sparse(), [2]), TypeError, "x must be a plain dense tensor"),
        ((None, [2]), TypeError, "x must be a plain dense tensor, and is of type NoneType"),
        ((randn(2, 3), [2.0]), ValueError, r"powers\[0\] must be 2, as in the example, and is 2.0"),
        ((randn(2, 3), [2, 2]), ValueError, "powers must have 1 items, and has 2"),
        ((randn(2, 3),), TypeError, r"the arguments must be \(x, powers\), and are \(x\)"),
        ((randn(2, 3).requires_grad_(), [2]), ValueError, "x needs gradients"),
    ],
)
def test_wrong_inputs(args, error, message, folder):
    sferic.export(lambda x, powers: x ** powers[0], (torch.ones(2, 3), [2]), folder)
    with pytest.raises(error, match=message):
        sferic.load(folder)(*args)


def test_a_bad_index_raises_eagers_error(round_trip):
    loaded = round_trip(nn.Sequential(nn.Embedding(5, 4), nn.Tanh()), (torch.tensor([1, 2]),))
    with pytest.raises(IndexError):
        loaded(torch.tensor([1, 5]))


GENERATOR = torch.Generator()


@pytest.mark.parametrize(
    ("fn", "example", "error", "message"),
    [
        (3, (), TypeError, "takes a function or an nn.Module"),
        (torch.sin, 3, TypeError, "must be a tuple of arguments"),
        (lambda x: x, (object(),), sferic.ExportError, "x is a object"),
        (lambda x: x @ x, (randn(2, 3),), sferic.ExportError, "fails on the example"),
        (
            lambda x: x.data_ptr(),
            (randn(2),),
            sferic.UnsupportedError,
            r"test_export_calls.py:\d+: `data_ptr`",
        ),
        (lambda: torch.rand(2, generator=GENERATOR), (), sferic.ExportError, "`rand` at .* uses .*Generator"),
        (lambda x: (x, print), (randn(2),), sferic.ExportError, r"the result\[1\] cannot be exported"),
        (
            nn.Linear(2, 2, device="meta"),
            (randn(2, device="meta"),),
            sferic.ExportError,
            "weight is on the meta",
        ),
    ],
)
def test_what_cannot_be_exported(fn, example, error, message, folder):
    with pytest.raises(error, match=message):
        sferic.export(fn, example, folder)
    assert not any(folder.parent.iterdir())
