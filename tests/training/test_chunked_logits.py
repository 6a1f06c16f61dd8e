"""The last product and its loss in chunks, with the limits lowered so that small tensors get them."""

import collections
import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from bench import peak_bytes
from fake_graphs import FakeCuda
from helpers import ran_by, verify_traces
from subclass_zoo import ScaleTensorSubclass
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.ir import TensorProxy
from sferic.ir.chunking import logits as chunking
from sferic.ir.passes.memory import peak_memory
from sferic.ir.sizes import hint
from sferic.storing import background, files

WIDTH, CLASSES = 6, 70
IS_GPU = chunking._is_gpu
Inputs = collections.namedtuple("Inputs", "h w b y")


@pytest.fixture(autouse=True)
def as_for_large_logits_on_a_gpu(monkeypatch):
    monkeypatch.setattr(chunking, "_is_gpu", lambda device: True)
    monkeypatch.setattr(chunking, "LEAST_BYTES", 0)
    monkeypatch.setattr(chunking, "FEWEST_CLASSES", 64)
    monkeypatch.setattr(chunking, "FEWEST_ROWS", 32)


def inputs(batch=3, length=13, dtype=torch.float32, learned="hwb"):
    shapes = {"h": (batch, length, WIDTH), "w": (CLASSES, WIDTH), "b": (CLASSES,)}
    tensors = (
        torch.randn(shape, dtype=dtype).requires_grad_(name in learned) for name, shape in shapes.items()
    )
    labels = torch.randint(CLASSES, (batch, length))
    return Inputs(*tensors, labels.masked_fill(torch.rand(labels.shape) < 0.2, -100))


def entropy(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), y.reshape(-1), **options)


def plain(h, w, b, y):
    return entropy(F.linear(h, w, b), y)


def final_traces(jitted):
    return [*sferic.last_traces(jitted)[-1:], *sferic.last_backward_traces(jitted)[-1:]]


def wide_results(jitted):
    """The lines that put logits or their like in memory, each with its number of rows."""
    lines = (line for trace in final_traces(jitted) for line in trace.bound_symbols if not line.is_view)
    made = (
        (line, [*map(hint, p.shape)]) for line in lines for p in line.results if isinstance(p, TensorProxy)
    )
    wide = ((line, shape) for line, shape in made if CLASSES in shape and WIDTH not in shape)
    return [(line, torch.Size(shape).numel() // CLASSES) for line, shape in wide]


def walks(jitted):
    """How often the product is computed in chunks: 0 if it is whole."""
    found = wide_results(jitted)
    products = [rows for line, rows in found if any("mm" in op.sym.name for op in line.operators())]
    assert len(products) < 4 or max(rows for _, rows in found) <= max(products)
    return len(products) // 4


def outcome(fn, args, factor=0.3):
    result = fn(*args)
    learned = [arg for arg in args if arg.requires_grad]
    if not result.requires_grad:
        return result
    tangent = torch.linspace(factor, 2 * factor, result.numel(), dtype=result.dtype).view(result.shape)
    return result, torch.autograd.grad(result, learned, tangent, allow_unused=True)


def compare(fn, jitted, args, **tolerance):
    torch.testing.assert_close(outcome(jitted, args), outcome(fn, args), equal_nan=True, **tolerance)
    verify_traces(jitted)


def checked(fn, make=inputs, executors=(), tolerance=None, **options):
    jitted = sferic.jit(fn, executors=executors, strict=True, **options)
    for _ in range(2):
        compare(fn, jitted, make(), **tolerance or {})
    assert sferic.stats(jitted).compiles == 1
    return jitted


def in_place(h, w, b, y):
    logits = F.linear(h, w)
    logits /= 3
    logits += b
    return entropy(logits, y)


def masked_mean(h, w, b, y):
    losses = entropy(F.linear(h, w, b), y, reduction="none")
    mask = (y.flatten() % 2 == 0).float()
    return (losses * mask).sum() / mask.sum()


def with_accuracy(h, w, b, y):
    logits = F.linear(h, w, b)
    return entropy(logits, y) + (logits.argmax(-1) == y).float().mean()


def z_loss(h, w, b, y):
    logits = F.linear(h, w, b)
    return entropy(logits, y) + 0.1 * logits.logsumexp(-1).square().mean()


def picked(h, w, b, y):
    return F.linear(h, w, b).log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])


def under_a_mask(h, w, b, y):
    return entropy(F.linear(h[y >= 0], w, b), y[y >= 0])


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.002, 0.002))


class Shifted(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad + torch.ones(grad.shape))


def with_first_replaced(h, w, b, y):
    losses = entropy(F.linear(h, w, b), y, reduction="none") * 1
    losses[:5] = 0
    return losses.sum()


WEIGHTS = torch.linspace(0.5, 2, CLASSES)
PROBABILITIES = torch.linspace(0, 9, 39 * CLASSES).view(CLASSES, 39).T.softmax(1)
ONCE = {
    "plain": plain,
    "no bias": lambda h, w, b, y: entropy(F.linear(h, w).float(), y),
    "matmul": lambda h, w, b, y: entropy(h @ w.T + b, y),
    "einsum": lambda h, w, b, y: entropy(torch.einsum("btd,vd->btv", h, w), y),
    "weight by columns": lambda h, w, b, y: entropy(h @ w.T.contiguous(), y),
    "rows by columns": lambda h, w, b, y: entropy(h.flatten(0, 1).T.contiguous().T @ w.T, y),
    "sum": lambda h, w, b, y: entropy(F.linear(h, w, b), y, reduction="sum") / (y >= 0).sum(),
    "ignore_index": lambda h, w, b, y: entropy(F.linear(h, w, b), y.clamp(min=0), ignore_index=0),
    "shifted logits": lambda h, w, b, y: entropy(F.linear(h, w, b)[..., :-1, :].contiguous(), y[..., 1:]),
    "two slices": lambda h, w, b, y: entropy(F.linear(h, w, b)[1:, -9::2] * 2, y[1:, -9::2]),
    "shifted rows": lambda h, w, b, y: entropy(F.linear(h[:, :-1], w, b), y[:, 1:]),
    "padded classes": lambda h, w, b, y: entropy(F.linear(h, w, b)[..., :66], y.clamp(max=65)),
    "transposed": lambda h, w, b, y: F.cross_entropy(F.linear(h, w, b).transpose(1, 2), y),
    "soft cap": lambda h, w, b, y: entropy(torch.tanh(F.linear(h, w, b) / 3) * 3, y),
    "learned temperature": lambda h, w, b, y: entropy(F.linear(h, w) * b[0].exp(), y),
    "temperature by row": lambda h, w, b, y: entropy(
        F.linear(h, w, b) * h[..., :1].sigmoid() + y[:, :1, None] % 3, y
    ),
    "smoothing": lambda h, w, b, y: entropy(F.linear(h, w, b), y, label_smoothing=0.1),
    "class weights": lambda h, w, b, y: entropy(F.linear(h, w, b), y, weight=WEIGHTS),
    "both": lambda h, w, b, y: entropy(F.linear(h, w, b), y, weight=WEIGHTS, label_smoothing=0.1),
    "soft labels": lambda h, w, b, y: F.cross_entropy(F.linear(h, w, b).flatten(0, 1), PROBABILITIES),
    "tied": lambda h, w, b, y: entropy(F.linear(F.embedding(y.clamp(min=0), w) * h, w), y),
    "perplexity": lambda *args: (plain(*args) / 4).exp(),
    "in place": in_place,
    "masked mean": masked_mean,
    "with accuracy": with_accuracy,
    "gathered mean": lambda *args: picked(*args).mean(),
}
TWICE = {
    "none": lambda h, w, b, y: entropy(F.linear(h, w, b), y, reduction="none", weight=WEIGHTS),
    "none, transposed": lambda h, w, b, y: F.cross_entropy(
        F.linear(h, w, b)[:, 1:].mT, y[:, 1:], reduction="none"
    ),
    "squares": lambda h, w, b, y: entropy(F.linear(h, w, b), y, reduction="none").square().mean(),
    "clipped gradient": lambda h, w, b, y: entropy(Clipped.apply(F.linear(h, w, b)), y),
    "shifted gradient": lambda *args: Shifted.apply(TWICE["none"](*args)).sum(),
    "overwritten losses": with_first_replaced,
    "checkpoint": lambda *args: checkpoint(plain, *args, use_reentrant=False),
    "z-loss": z_loss,
    "gathered": picked,
}


@pytest.mark.parametrize("name", ONCE)
def test_gradients_come_from_the_same_product(name):
    assert walks(checked(ONCE[name])) == 1


@pytest.mark.parametrize("name", TWICE)
def test_other_gradients_compute_the_product_again(name):
    assert walks(checked(TWICE[name])) == 2


@pytest.mark.parametrize("name", ["plain", "shifted rows", "both", "none, transposed", "gathered"])
def test_inference(name):
    assert walks(checked((ONCE | TWICE)[name], lambda: inputs(learned=""))) == 1


@pytest.mark.parametrize("learned", ["h", "w", "b"])
def test_only_the_gradients_that_are_needed(learned):
    jitted = checked(ONCE["shifted rows"], lambda: inputs(learned=learned))
    products = [name for name in ran_by(jitted, "torch") if "mm" in name]
    assert walks(jitted) == 1 and len(products) == (4 if learned == "b" else 8)


# ----- Sizes and values


def with_symbolic_sizes(fn, executors=()):
    jitted = sferic.jit(fn, executors=executors, strict=True, dynamic=True)
    compare(fn, jitted, inputs())
    assert walks(jitted)
    for size in (4, 11), (2, 3), (9, 301):
        compare(fn, jitted, inputs(*size), rtol=1e-4, atol=1e-4)
    assert sferic.stats(jitted).compiles == 1
    return jitted


@pytest.mark.parametrize("name", ["shifted logits", "none, transposed"])
def test_one_trace_serves_all_sizes(name):
    with_symbolic_sizes((ONCE | TWICE)[name])


def test_a_gather_with_symbolic_sizes():
    assert walks(checked(ONCE["gathered mean"], dynamic=True)) == 1


def test_c_kernels_do_the_work_in_a_chunk():
    jitted = with_symbolic_sizes(ONCE["soft cap"], ["c"])
    makers = collections.Counter(line.sym.executor.name for line, rows in wide_results(jitted) if rows > 1)
    assert makers["c"] >= 4 and set(ran_by(jitted, "torch")) <= {"size", "slice", "mm", "addmm", "addmm_"}
    compare(ONCE["soft cap"], jitted, inputs(0))
    args = inputs()
    args.y[-1, -1] = CLASSES
    with pytest.raises(IndexError):
        jitted(*args)


def test_triton_kernels_do_the_work_in_a_chunk():
    triton = pytest.importorskip("sferic.executors.triton")
    pytest.importorskip("triton")
    jitted = checked(ONCE["shifted logits"], executors=[triton.TritonExecutor(on_cpu=True)])
    assert walks(jitted) == 1 and set(ran_by(jitted, "torch")) <= {"slice", "mm", "addmm", "addmm_"}


def test_rows_that_depend_on_data():
    jitted = sferic.jit(under_a_mask, executors=[], strict=True)
    for args in inputs(6), inputs(6), inputs(6)._replace(y=torch.full((6, 13), -100)):
        compare(under_a_mask, jitted, args)
        assert ran_by(jitted, "torch").count("addmm") == 4
    assert sferic.stats(jitted).compiles == 1


@pytest.mark.parametrize("name", ["plain", "sum", "both"])
def test_all_labels_ignored(name):
    """The loss is NaN, and so may its gradient be, yet the rows get zeros."""
    jitted = checked(ONCE[name], lambda: inputs()._replace(y=torch.full((3, 13), -100)))
    assert walks(jitted) == 1


@pytest.mark.parametrize("name", ["plain", "shifted logits", "both"])
@pytest.mark.parametrize("label", [CLASSES, -1])
def test_a_bad_label_raises_eagers_error(name, label):
    args = inputs()
    args.y[-1, -1] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        checked(ONCE[name])(*args)


def test_a_longer_batch_gets_chunks():
    jitted = sferic.jit(plain, executors=[], strict=True, dynamic=True)
    compare(plain, jitted, inputs(2, 3))
    assert walks(jitted) == 0
    compare(plain, jitted, inputs())
    assert walks(jitted) == 1


# ----- Half types


def test_gradients_that_are_added_up_lose_nothing_in_bfloat16():
    """With a factor of one, only the order of the sums differs. Rounding each chunk's part would show."""

    def fn(h, w, b, y):
        return entropy(F.linear(h, w, b).float(), y, reduction="sum")

    args, jitted = inputs(8, 64, torch.bfloat16), sferic.jit(fn, executors=[], strict=True)
    got, expected = outcome(jitted, args, factor=1)[1], outcome(fn, args, factor=1)[1]
    assert walks(jitted) == 1
    for ours, eagers in zip(got, expected):
        assert (ours != eagers).float().mean() < 0.02


def test_autocast():
    with torch.autocast("cpu"):
        jitted = checked(ONCE["soft cap"], tolerance={"rtol": 1.6e-2, "atol": 2e-4})
    assert walks(jitted) == 1


def test_a_scaled_loss_keeps_small_gradients_in_float16():
    def fn(h, w, b, y):
        return entropy(F.linear(h, w, b).float() * 1e-7, y)

    args, jitted = inputs(dtype=torch.float16), sferic.jit(fn, executors=[], strict=True)
    assert not outcome(fn, args, factor=1)[1][1].any()
    torch.testing.assert_close(outcome(jitted, args, factor=2**24), outcome(fn, args, factor=2**24))
    assert walks(jitted) == 2


# ----- What is left alone


def hooked(h, w, b, y):
    logits = F.linear(h, w, b)
    logits.register_hook(torch.neg)
    return entropy(logits, y)


def using(other):
    return lambda h, w, b, y: (lambda logits: entropy(logits, y) + other(logits))(F.linear(h, w, b))


def overwriting_rows(h, w, b, y):
    rows = h.detach() * 1
    logits = F.linear(rows, w.detach(), b)
    rows[0] = 0
    return entropy(logits, y) + rows.sum()


WHOLE = {
    "returned": lambda h, w, b, y: (lambda logits: logits + entropy(logits, y))(F.linear(h, w, b)),
    "across rows": using(lambda logits: logits.softmax(1)[..., 0].square().sum()),
    "by position": lambda h, w, b, y: entropy(F.linear(h, w, b).tril(), y),
    "mixed rows": lambda h, w, b, y: entropy(F.linear(h, w, b).transpose(0, 1), y),
    "two shifts": using(lambda logits: (logits[:, 1:] * logits[:, :-1]).mean(-1).sum()),
    "largest": using(lambda logits: logits.amax(-1).sum()),
    "a count": using(lambda logits: ((logits > 0).long() * (2**30 + 1)).sum() % 7),
    "hooked": hooked,
    "overwritten rows": overwriting_rows,
}


@pytest.mark.parametrize("name", WHOLE)
def test_logits_that_are_needed_whole(name):
    assert walks(checked(WHOLE[name])) == 0


@pytest.mark.parametrize("limit", ["LEAST_BYTES", "FEWEST_CLASSES", "FEWEST_ROWS", "_TOTALS_SHARE"])
def test_small_logits_stay_whole(limit, monkeypatch):
    monkeypatch.setattr(chunking, limit, 2**14)
    assert walks(checked(plain)) == 0


def test_a_cpu_trains_in_chunks_only_for_a_memory_budget(monkeypatch):
    monkeypatch.setattr(chunking, "_is_gpu", IS_GPU)
    assert walks(checked(plain, lambda: inputs(learned=""))) == 1
    assert walks(checked(plain)) == 0
    assert walks(checked(plain, activation_memory_budget=0.9)) == 2
    assert walks(checked(z_loss, activation_memory_budget=0)) == 2


def test_an_executor_keeps_the_call_that_it_replaces():
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("my_loss", fn=lambda *a, **k: F.cross_entropy(*a, **k), replaces=F.cross_entropy)
    jitted = checked(plain, lambda: inputs(learned=""), executors=[mine])
    assert ran_by(jitted, "mine") == ["my_loss"] and walks(jitted) == 0


# ----- With other features


def test_a_retained_graph_hooks_and_second_derivatives():
    def results(fn, args):
        seen = []
        with args.w.register_hook(seen.append):
            loss = fn(*args)
            for factor in 2.0, 3.0:
                torch.autograd.grad(loss * factor, args.w, retain_graph=True)
            (slope,) = torch.autograd.grad(loss, args.h, create_graph=True)
            return seen, torch.autograd.grad(slope.square().sum(), args[:3])

    args, jitted = inputs(), sferic.jit(plain, executors=[], strict=True)
    torch.testing.assert_close(results(jitted, args), results(plain, args))
    assert walks(jitted) == 1


def test_the_caller_may_overwrite_what_eager_does_not_save():
    def gradient(fn, h, w, b, y):
        rows, bias = h * 1, b * 1
        losses = fn(rows, w, bias, y)
        rows.zero_(), bias.zero_()
        return torch.autograd.grad(losses.sum(), h)

    args, jitted = inputs(learned="h"), sferic.jit(TWICE["none"], executors=[], strict=True)
    torch.testing.assert_close(gradient(jitted, *args), gradient(TWICE["none"], *args))
    assert walks(jitted) == 2


@pytest.mark.parametrize(("name", "expected"), [("tied", 1), ("z-loss", 2)])
def test_a_whole_step(name, expected):
    def step(*args):
        loss = (ONCE | TWICE)[name](*args)
        loss.backward()
        with torch.no_grad():
            args[1].sub_(args[1].grad)
        return loss.detach()

    jitted = sferic.jit(step, executors=[], strict=True)
    for args in inputs(), inputs():
        theirs = copy.deepcopy(args)
        torch.testing.assert_close((jitted(*args), args, args.h.grad), (step(*theirs), theirs, theirs.h.grad))
    assert walks(jitted) == expected


def test_a_frozen_weight_of_a_subclass():
    def make():
        return inputs(learned="h")._replace(
            w=ScaleTensorSubclass(torch.randn(CLASSES, WIDTH), torch.rand(()))
        )

    assert walks(checked(plain, make)) == 1


def test_a_transform():
    jitted = checked(plain, transforms=[lambda trace: trace.derive(trace.bound_symbols, "Copied")])
    assert walks(jitted) == 1


def test_an_export(tmp_path):
    fn, example = TWICE["none, transposed"], inputs(learned="")
    jitted = sferic.jit(fn, executors=[], strict=True)
    for tensor in example.h, example.y:
        sferic.mark_dynamic(tensor, 1)
    sferic.export(jitted, tuple(example), tmp_path / "loss")
    loaded = sferic.load(tmp_path / "loss")
    for args in inputs(3, 3, learned=""), inputs(3, 200, learned=""):
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(loaded(*args), fn(*args))
        assert [event.name for event in profile.events()].count("aten::addmm") == 4 + 1  # the last is eager's


def test_a_stored_trace(monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_STORE_TRACES", "1")
    monkeypatch.setattr(files, "cache_folder", lambda kind: tmp_path)
    checked(plain)
    background.finish()
    jitted = checked(plain)
    assert sferic.stats(jitted).loads == 1 and walks(jitted) == 1


def test_cuda_graphs(monkeypatch):
    cuda, jitted = FakeCuda(monkeypatch), sferic.jit(plain, executors=[], strict=True, cuda_graphs=True)
    for _ in range(4):
        compare(plain, jitted, inputs())
    assert cuda.replays >= 4 and walks(jitted) == 1


def test_a_model_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=CLASSES, tie_word_embeddings=True, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)

    def loss(weight, y):
        return model(y.clamp(min=0), labels=y, num_items_in_batch=(y >= 0).sum()).loss

    assert walks(checked(loss, lambda: (model.lm_head.weight, inputs().y))) == 1


# ----- Memory


def test_the_peak_of_allocated_bytes_falls(monkeypatch):
    def peak():
        jitted = sferic.jit(plain, executors=["c"], strict=True)
        outcome(jitted, args)
        return peak_bytes(lambda: outcome(jitted, args), "cpu")

    args = inputs(16, 1024)
    in_chunks = peak()
    monkeypatch.setattr(chunking, "LEAST_BYTES", 2**40)
    logits_bytes = 16 * 1024 * CLASSES * 4
    assert in_chunks < 0.75 * logits_bytes and peak() >= 2 * logits_bytes


def test_the_benchmarks_llama_gets_chunks():
    pytest.importorskip("triton")
    import gpu_report
    from gpu_workloads import FULL, llama_training

    traces = gpu_report.planned(*llama_training(dataclasses.replace(FULL, layers=0), "meta", torch.bfloat16))
    assert max(map(peak_memory, traces)) < math.prod(FULL.tokens) * FULL.vocabulary * 2
    # The chunks share one kernel for the loss, and one for its gradient.
    looped = [function for function in gpu_report.functions_of(traces) if function.schedule == "looped_rows"]
    assert (len(looped), len(gpu_report.distinct(looped))) == (16, 2)
