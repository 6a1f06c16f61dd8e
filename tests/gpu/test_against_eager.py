"""Whole programs against eager, with each executor for GPUs. Without one, Triton's interpreter stands in."""

import copy
import dataclasses
import importlib.util
import threading

import gpu_workloads
import null_gpu
import pytest
import torch
import torch.nn.functional as F
from bench import forward, forward_and_backward
from gpu_workloads import assert_near
from helpers import assert_same, check, ran_by

import sferic

pytest.importorskip("triton")

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
reads_values = pytest.mark.skipif(null_gpu.IS_ACTIVE, reason="the null GPU has none")

# On a GPU they are large enough for tuning, long rows and split reductions.
LARGER = {"rows": 1024, "width": 1280, "model_width": 512, "vocabulary": 9001, "tokens": (2, 256)}
SIZES = dataclasses.replace(gpu_workloads.SMALL, **LARGER) if HAS_GPU else gpu_workloads.SMALL
EXECUTORS = ["triton", *["nvfuser"] * (HAS_GPU and bool(importlib.util.find_spec("nvfuser_direct")))]


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return request.param


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *[torch.float32] * HAS_GPU], ids=str)
@pytest.mark.parametrize("workload", gpu_workloads.WORKLOADS, ids=lambda workload: workload.name)
def test_the_benchmarks_workloads(workload, executor, dtype):
    with torch.set_grad_enabled(workload.needs_grad):
        fn, args = workload.build(SIZES, DEVICE, dtype)
        run = forward_and_backward(fn, args) if workload.needs_grad else forward
        jitted = sferic.jit(fn, executors=[executor], strict=True)
        for _ in range(2):
            assert_near(run(jitted, args), run(fn, args), 1e-4 if dtype is torch.float32 else 3e-2)
            for arg in (arg for arg in args if type(arg) is torch.Tensor and arg.dim() > 1):
                arg.data.copy_(arg.flip(-1))
    assert sferic.stats(jitted).compiles == 1
    has_nothing_for_nvfuser = workload.group == "products" or workload.name == "cross_entropy"
    assert ran_by(jitted, executor) or (executor == "nvfuser" and has_nothing_for_nvfuser)


@reads_values
def test_the_comparison_notices_a_small_gradient_that_is_wrong():
    loss, gradient = torch.tensor(7.0), torch.full((9,), 1e-6)
    assert_near((loss, gradient * 1.01), (loss, gradient), 3e-2)
    with pytest.raises(AssertionError):
        assert_near((loss, gradient * 1.1), (loss, gradient), 3e-2)


def test_the_benchmark_runs(monkeypatch, capsys):
    import gpu_bench

    monkeypatch.setattr("sys.argv", ["bench", "--device", DEVICE, "--turns", "1", "-k", "swiglu_backward"])
    with torch.enable_grad(), pytest.raises(SystemExit) as ending:
        gpu_bench.main()
    assert ending.value.code is None and "| swiglu_backward | " in capsys.readouterr().out


@reads_values
def test_random_operators_give_eagers_stream_across_a_change_of_branch(executor):
    def fn(x):
        y = F.dropout(x.sin(), 0.5) + torch.rand_like(x)
        return y * 2 if x.sum() > 0 else y.exp() + torch.randn_like(x)

    jitted = sferic.jit(fn, executors=[executor], strict=True)
    for sign in 1, -1, 1, -1:
        x, results = randn(33, 8).abs() * sign, []
        for each in jitted, fn:
            torch.manual_seed(sign + 1)
            results.append((each(x), randn(3)))
        assert_same(*results)
    assert sferic.stats(jitted).compiles == 2 and ran_by(jitted, executor)


def test_a_checkpoint_draws_again_what_it_drew(executor):
    def fn(x):
        return torch.utils.checkpoint.checkpoint(
            lambda t: F.dropout(t.sin(), 0.3).cos(), x, use_reentrant=False
        )

    jitted = sferic.jit(fn, executors=[executor], strict=True)
    for seed in range(2):
        x, results = randn(64, 8, requires_grad=True), []
        for each in jitted, fn:
            torch.manual_seed(seed)
            results.append((y := each(x), torch.autograd.grad(y.sum(), x), randn(3)))
        assert_same(*results)


def test_a_training_step_with_its_backward_pass_and_optimizer_inside(executor):
    def step(model, optimizer, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.GELU()).to(DEVICE)
    pairs = [(each, torch.optim.SGD(each.parameters(), 0.1, 0.9)) for each in (model, copy.deepcopy(model))]
    jitted = sferic.jit(step, executors=[executor], strict=True)
    for x in randn(3, 70, 16):
        got, expected = (
            (run(*pair, x), list(pair[0].parameters())) for run, pair in zip((jitted, step), pairs)
        )
        assert_same(got, expected, rtol=2e-2, atol=2e-3)
    assert ran_by(jitted, executor)


def test_tensors_on_both_devices(executor):
    def fn(x, scale, on_cpu):
        picked = (x * scale)[[0, 2]] + torch.tensor([1.0, 2.0, 3.0], device=DEVICE)
        return picked.cpu() + on_cpu, on_cpu.to(DEVICE).exp() * x[0]

    check(fn, lambda: [randn(4, 3), torch.randn(()), torch.randn(3)], [executor, "c"])


def test_a_thread_that_has_not_used_the_gpu(executor):
    jitted, x, results = (
        sferic.jit(lambda x: x.softmax(1) + 1, executors=[executor], strict=True),
        randn(5, 9),
        [],
    )
    for _ in range(2):
        thread = threading.Thread(target=lambda: results.append(jitted(x)))
        thread.start()
        thread.join()
    assert_same(results, [x.softmax(1) + 1] * 2)


@needs_gpu
def test_kernels_keep_their_place_on_a_busy_stream(executor):
    jitted, large = sferic.jit(lambda x: x.sin() * 2, executors=[executor], strict=True), randn(4096, 4096)
    jitted(x := randn(4096))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        x.copy_((large @ large @ large)[0].sign())  # on another stream, the kernel would come before this
        got = jitted(x)
    stream.synchronize()
    assert_same(got, x.sin() * 2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(executor):
    check(lambda x: x.softmax(1), lambda: [torch.randn(5, 9, device="cuda:1")], [executor])


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_clamping_gives_zeros_the_sign_that_eager_does(dtype):
    def fn(x):
        return x.relu(), x.clamp(0, 5), x.clamp(max=-0.0), F.hardtanh(x, 0, 6), F.relu6(x), F.hardswish(x)

    x = torch.tensor([-0.0, 0.0, -1, 1, -3], device=DEVICE, dtype=dtype)
    jitted = sferic.jit(fn, strict=True)
    assert_same(*([result.signbit() for result in each(x)] for each in (jitted, fn)))
    assert not ran_by(jitted, "torch")


@pytest.mark.parametrize("uses_cudnn", [True, False][: 1 + HAS_GPU])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_with_running_statistics_fuses(layout, uses_cudnn):
    norm = torch.nn.BatchNorm2d(16, device=DEVICE).requires_grad_(False)
    norm(randn(4, 16, 5, 5) * 3 + 1)
    norm.eval()
    with torch.backends.cudnn.flags(enabled=uses_cudnn):
        make_args = lambda: [randn(3, 16, 6, 6).contiguous(memory_format=layout)]  # noqa: E731
        jitted = check(lambda x: norm(x).relu(), make_args, ["triton"])
    assert len(ran_by(jitted, "triton")) == 1 and not any("norm" in name for name in ran_by(jitted, "torch"))


@needs_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GB")
    x = torch.zeros(2**15 + 1, 2**16, dtype=torch.int8, device=DEVICE)
    x[-1, -3:] = 1
    for dynamic in False, True:
        moved, largest = sferic.jit(lambda x: (y := x.flip(0) + 1, y.amax(1)), dynamic=dynamic, strict=True)(
            x
        )
        assert_same((moved[0, -4:], moved[-1, -4:]), (x[-1, -4:] + 1, x[0, -4:] + 1))
        assert_same(largest, x.amax(1).flip(0) + 1)


@needs_gpu
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_transformers_model_and_its_gradients(name, dtype, executor):
    cls = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    model = cls(cls.config_class(vocab_size=1000, use_cache=False, **sizes)).to(DEVICE, dtype).train()
    jitted = sferic.jit(model, executors=[executor], strict=True)
    for length in 16, 24, 40:
        ids, results = torch.randint(3, 1000, (2, length), device=DEVICE), []
        for each in jitted, model:
            torch.manual_seed(length)
            loss = each(ids, labels=ids).loss
            results.append((loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))))
        assert_near(*results, 1e-4 if dtype is torch.float32 else 3e-2)
    assert ran_by(jitted, executor)
