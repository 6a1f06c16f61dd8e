"""`cuda_graphs=True`, on a GPU if there is one, and otherwise on fake graphs."""

import copy
import functools
import re
import threading
import warnings

import gpu_workloads
import null_gpu
import pytest
import torch
import torch.nn.functional as F
from fake_graphs import FakeCuda
from helpers import assert_same, ran_by
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.runtime.graphs import runner

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
without_gpu = pytest.mark.skipif(HAS_GPU, reason="looks into the fake")
reads_values = pytest.mark.skipif(null_gpu.IS_ACTIVE, reason="the null GPU has none")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    return None if HAS_GPU else FakeCuda(monkeypatch)


def graphed(fn, **options):
    options = {"executors": None if HAS_GPU else ["torch"], "strict": True, **options}
    return sferic.jit(fn, cuda_graphs=True, **options)


def counts(jitted):
    """Captures and replays, of the forward trace and then of each backward trace."""
    found = re.findall(r"(\d+) captured, (\d+) replays", sferic.explain(jitted))
    return [(int(captures), int(replays)) for captures, replays in found]


def fresh(count, *shape):
    """All exist at once, so no two have the same address."""
    return [torch.randn(shape, device=DEVICE) for _ in range(count)]


def test_results_are_eagers_and_no_later_call_overwrites_them():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).to(DEVICE)
    jitted, inputs = graphed(model), fresh(5, 3, 8)
    with torch.no_grad():
        assert_same([jitted(x) for x in inputs], [model(x) for x in inputs])
    assert counts(jitted) == [(1, 4)]


def test_parameters_are_read_where_they_lie_and_followed_when_they_move():
    model = torch.nn.Linear(8, 4).to(DEVICE)
    jitted, old = graphed(model), model.weight.data
    with torch.no_grad():
        for step, x in enumerate(fresh(8, 3, 8)):
            model.bias += 1
            if step == 4:
                model.weight.data = torch.randn_like(old)
            assert_same(jitted(x), model(x))
    assert counts(jitted) == [(2, 6)]
    assert "1 calls launched as usual: an argument that the graph reads in place had moved" in sferic.explain(
        jitted
    )


def test_a_frozen_copy_that_is_made_again_is_read_where_it_lies(monkeypatch):
    weight, copied, graph = torch.nn.Parameter(torch.randn(8, 4, device=DEVICE)), [], runner.Graph
    monkeypatch.setattr(
        runner, "Graph", lambda *a: (copied.extend(a[2][i].shape for i in a[4]), graph(*a))[1]
    )
    jitted = graphed(lambda x: x @ weight.sin(), frozen=True)
    with torch.no_grad():
        for step, x in enumerate(fresh(8, 3, 8)):
            if step == 4:
                weight += 1
            assert_same(jitted(x), x @ weight.sin())
    assert set(copied) == {(3, 8)} and counts(jitted)[0][1] >= 6


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_graph_casts_a_weight_itself_under_autocast(is_inside):
    def cast_inside(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(x)

    model = torch.nn.Linear(8, 4).to(DEVICE)
    fn = cast_inside if is_inside else model
    jitted = graphed(fn)
    for x, y in zip(fresh(4, 3, 8), fresh(4, 3, 8)):
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            model.weight += 1
            assert_same([fn(x), jitted(y), jitted(x)][1:], [fn(y), fn(x)])
            assert torch.is_autocast_cache_enabled()
    assert counts(jitted) == [(1, 7)]


def test_an_argument_that_starts_to_move_is_copied_from_then_on():
    jitted, (first, *others) = graphed(torch.sin), fresh(4, 5)
    for x in first, first, first, *others, first:
        assert_same(jitted(x), x.sin())
    assert counts(jitted) == [(2, 6)]


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[1:, ::2], lambda x: x[0].expand(3, 6), lambda x: x[0].unfold(0, 3, 1)],
)
def test_copied_arguments_keep_their_strides(view):
    def fn(x):
        return x * 2, x[1:]

    jitted = graphed(fn)
    for x in map(view, fresh(4, 6, 6)):
        assert_same(jitted(x), fn(x))
    assert counts(jitted) == [(1, 3)]


def test_results_share_memory_as_in_eager():
    def fn(x):
        y = x.exp()
        return x, x[1], y, y, y.t()[2:], *(x + 1).chunk(2), (x * 3)[1:, 1], x[:0] + 1

    def sharing(tensors):
        return [[a is b or a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]

    jitted = graphed(fn)
    for x in fresh(4, 4, 4):
        got, expected = jitted(x), fn(x)
        assert_same(got, expected)
        assert sharing([x, *got]) == sharing([x, *expected]) and got[0] is x and got[2] is got[3]
        assert [t.storage_offset() for t in got] == [t.storage_offset() for t in expected]
    assert counts(jitted) == [(1, 3)]


def test_arguments_that_were_one_tensor_in_the_capture_are_told_apart_later():
    jitted, (x,) = graphed(lambda a, b: (a + b, a, b)), fresh(1, 4)
    first, second = x.view(4), x.view(4)
    for _ in range(3):
        _, a, b = jitted(first, second)
        assert a is first and b is second
    assert counts(jitted) == [(1, 2)]


def accumulate(total, x):
    total.add_(x)
    return x * 2 + total


def test_a_write_happens_once_in_each_call_and_autograd_learns_of_it():
    jitted, (total, *inputs) = graphed(accumulate), fresh(5, 6)
    twin = total.clone()
    for x in inputs:
        version = total._version
        assert_same((jitted(total, x), total), (accumulate(twin, x), twin))
        assert total._version > version
    assert counts(jitted) == [(1, 3)]


def test_an_argument_that_overlaps_a_written_one_is_not_copied():
    jitted, (total, *inputs) = graphed(accumulate), fresh(4, 6)
    for x in total[:], *inputs[1:]:  # with the first, the trace gets no guard against overlap
        jitted(total, x)
    twin = total.clone()
    assert_same(jitted(total, total[:]), accumulate(twin, twin[:]))
    assert counts(jitted) == [(1, 2)] and "overlapped" in sferic.explain(jitted)


def test_two_caches_in_turn_do_not_cause_a_capture_each_time():
    jitted, (first, second, x) = graphed(accumulate), fresh(3, 6)
    for total in first, first, *[second, first] * 4:
        twin = total.clone()
        assert_same(jitted(total, x), accumulate(twin, x))
    assert counts(jitted) == [(1, 5)]


def test_an_argument_that_is_read_beyond_its_elements_is_not_copied():
    def fn(x):
        return x.as_strided((8,), (1,)) + 1

    jitted = graphed(fn)
    for memory in fresh(4, 8):
        assert_same(jitted(memory[:4]), fn(memory[:4]))
    assert counts(jitted) == [(0, 0)]


def test_random_operators_give_eagers_stream():
    def fn(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    jitted, inputs = graphed(fn), fresh(4, 64)
    torch.manual_seed(1)
    got = [*map(jitted, inputs), torch.rand(3, device=DEVICE)]
    torch.manual_seed(1)
    assert_same(got, [*map(fn, inputs), torch.rand(3, device=DEVICE)])
    assert counts(jitted) == [(1, 3)]


def test_python_effects_happen_on_every_call():
    log = []
    jitted = graphed(lambda x: log.append(x + 1))
    inputs = fresh(4, 3)
    for x in inputs:
        jitted(x)
    assert_same(log, [x + 1 for x in inputs])
    assert counts(jitted) == [(1, 3)]


def test_a_change_of_a_librarys_settings_gets_a_graph_of_its_own(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    jitted, (x,) = graphed(lambda x: x @ x), fresh(1, 64, 64)
    for precision in "tf32", "ieee":
        matmul.fp32_precision = precision
        for _ in range(3):
            assert_same(jitted(x), x @ x)
    assert counts(jitted) == [(2, 4)]


def test_each_size_and_number_that_comes_again_gets_its_graph(monkeypatch):
    def fn(x, scale):
        return x[1:] * scale, x.shape[0] + 1

    monkeypatch.setattr(runner, "MOST_GRAPHS", 3)
    jitted = graphed(fn, dynamic=True)
    for _ in range(3):
        for length, scale in (4, 0.5), (5, 0.5), (5, 1.5), (6, 1.5):
            assert_same(jitted(x := torch.randn(length, device=DEVICE), scale), fn(x, scale))
    assert sferic.stats(jitted).compiles == 1 and counts(jitted)[0][1] == 6
    assert "2 calls launched as usual: it has 3 graphs" in sferic.explain(jitted)


def test_threads_do_not_see_each_others_buffers():
    jitted, inputs, results = graphed(lambda x: (x * 2).cumsum(0)), fresh(40, 16), {}
    for x in inputs[:2]:
        jitted(x)
    threads = [
        threading.Thread(target=lambda i=i: results.update({j: jitted(inputs[j]) for j in range(i, 40, 4)}))
        for i in range(4)
    ]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert_same([results[j] for j in range(40)], [(x * 2).cumsum(0) for x in inputs])
    assert counts(jitted) == [(1, 41)]


def test_a_replay_on_another_stream_waits_for_the_last(cuda):
    jitted, inputs, side = graphed(torch.cos), fresh(3, 5), torch.cuda.Stream()
    got = [jitted(x) for x in inputs[:2]]
    with torch.cuda.stream(side):
        got.append(jitted(inputs[2]))
    torch.cuda.current_stream().wait_stream(side)
    assert_same(got, [x.cos() for x in inputs])
    assert counts(jitted) == [(1, 2)] and (HAS_GPU or side.waited_for == [cuda.default_stream])


@without_gpu
def test_nothing_is_replayed_inside_the_users_own_capture(cuda):
    jitted, (x,) = graphed(torch.sin), fresh(1, 5)
    for _ in range(3):
        jitted(x)
    cuda.capturing = "the user's graph"
    assert_same(jitted(x), x.sin())
    assert counts(jitted) == [(1, 2)]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_inside_the_users_own_capture_the_launches_join_that_graph():
    jitted, (x,) = graphed(lambda x: torch.rand_like(x).floor() + x.sin()), fresh(1, 5)
    for _ in range(3):
        jitted(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jitted(x)
    x += 1
    graph.replay()
    assert_same(result, x.sin())
    assert counts(jitted) == [(1, 2)]


# ----- Training


def mlp():
    return torch.nn.Sequential(
        torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4), torch.nn.Sigmoid()
    )


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_training_replays_both_passes_and_copies_no_activation(monkeypatch):
    model = mlp().to(DEVICE)
    twin, jitted = copy.deepcopy(model), graphed(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin)]
    copied, graph = [], runner.Graph
    monkeypatch.setattr(
        runner, "Graph", lambda *a: (copied.extend(a[2][i].shape for i in a[4]), graph(*a))[1]
    )
    for step, x in enumerate(fresh(6, 3, 8)):
        results = [each(x) for each in (jitted, twin)]
        for result in results:
            result.square().sum().backward()
        assert_same((results[0], gradients(model)), (results[1], gradients(twin)))
        for optimizer in optimizers if step % 2 else ():  # the other steps accumulate
            optimizer.step()
            optimizer.zero_grad()
    assert [replays for _, replays in counts(jitted)] == [5, 5]
    assert (3, 8) in copied and (3, 16) not in copied


def test_activations_that_backward_still_needs_are_not_overwritten():
    model = mlp().to(DEVICE)
    twin, jitted = copy.deepcopy(model), graphed(model)
    for _ in range(4):
        inputs = fresh(3, 3, 8)
        for each in jitted, twin:
            losses = [each(x).sum() for x in inputs]
            losses[0].backward(retain_graph=True)
            each(inputs[1]).sum().backward()
            sum(losses).backward()
        assert_same(gradients(model), gradients(twin))
    assert counts(jitted)[0][1] >= 4 and "still needed what the graph had saved" in sferic.explain(jitted)


def test_decoding_writes_its_cache_in_place():
    model, (token, _) = gpu_workloads.llama_decoding(gpu_workloads.SMALL, DEVICE, torch.float32)
    twin, jitted = copy.deepcopy(model), graphed(model)
    for position in torch.arange(3, 8, device=DEVICE).split(1):
        got, expected = jitted(token, position), twin(token, position)
        assert_same((got, list(model.buffers())), (expected, list(twin.buffers())), rtol=1e-4, atol=1e-4)
        token = expected.argmax(-1)
    assert counts(jitted)[0][1] == 4, sferic.explain(jitted)


@without_gpu
def test_triton_kernels_are_tuned_before_the_capture_and_not_launched_after_it(driver, cuda, kernels):
    jitted = graphed(lambda x: (x @ x.sin()).softmax(0), executors=kernels)
    for x in fresh(5, 8, 8):
        assert_same(jitted(x), (x @ x.sin()).softmax(0))
    assert len(ran_by(jitted, "triton")) == 2 and len(driver.launches) == 2 * 2 and cuda.replays == 4


# ----- Numbers that change


@pytest.fixture
def kernels(request, cuda, monkeypatch):
    """Executors whose Triton kernels a graph can capture."""
    if HAS_GPU:
        return None
    from fake_driver import OnFakeGpu

    request.getfixturevalue("driver").enqueue = cuda.enqueue
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: cuda.capturing is not None)
    return [OnFakeGpu()]


@reads_values
def test_a_step_with_adamw_and_a_schedule_is_one_graph_and_gives_the_bits_that_it_does_without(kernels):
    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def trained(fn):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(2))).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for x in fresh(8, 3, 8):
            fn(model, optimizer, x)
            schedule.step()
        return list(model.parameters()), optimizer.state_dict()["state"]

    got = trained(jitted := graphed(step, executors=kernels))
    assert_same(got, trained(step))
    assert_same(got, trained(sferic.jit(step, kernels, strict=True)), rtol=0, atol=0)
    assert counts(jitted)[-1][1] == 5 and "changes with each call" not in sferic.explain(jitted)


@reads_values
def test_numbers_reach_both_passes_through_memory_at_any_size(kernels):
    def fn(x, weight, scale, shift):
        y = (x @ weight * scale).tanh() @ weight
        return (y * (scale / x.shape[0]) + shift).sin() @ weight, x.argmax(1) + shift * 2**33

    jitted, weight = graphed(fn, executors=kernels, dynamic=True), fresh(1, 6, 6)[0].div(4).requires_grad_()
    scales = [0.5, 0.5, -0.0, 1 / 3, 1 / 3, 1e-50, 0.7, 0.7, 0.2, 0.3]  # never restless
    for step, (scale, length) in enumerate(zip(scales, [3] * 6 + [500] * 4)):
        args = *fresh(1, length, 6), weight, scale, step // 2 + 2
        results = [(y := each(*args), torch.autograd.grad(y[0].mean(), weight)) for each in (jitted, fn)]
        assert_same(*results)
    assert sferic.stats(jitted).compiles == 1 and [replays for _, replays in counts(jitted)] == [6, 6]


@reads_values
def test_changing_numbers_update_a_subclass_once_in_each_call(kernels):
    def fn(total, x, rate):
        total.add_(x @ x @ x, alpha=rate)

    jitted, total = graphed(fn, executors=kernels), TwoTensor(*fresh(2, 4, 4))
    twin = total.clone()
    for step, x in enumerate(fresh(6, 4, 4)):
        jitted(total, x, 1 / (step + 2))
        fn(twin, x, 1 / (step + 2))
        assert_same((total.a, total.b), (twin.a, twin.b))
    assert counts(jitted)[-1] == (1, 3) and "passes the numbers" in sferic.explain(jitted)


@without_gpu
def test_a_kernel_that_loads_its_numbers_keeps_its_tuned_blocks(driver, kernels, monkeypatch, tmp_path):
    from sferic.executors.triton import blocks, tuning

    winners = iter([1, 0, 0])
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    monkeypatch.setattr(tuning, "fastest", lambda launches, device: next(winners))
    jitted, (x,) = (
        graphed(lambda x, s: (x @ x * s).sum(1) @ x, executors=kernels, dynamic=True),
        fresh(1, 9, 9),
    )
    for scale in 0.5, 1.5, 2.5:
        assert_same(jitted(x, scale), (x @ x * scale).sum(1) @ x)
    first, *later = (each.request for each in driver.launches if each.request.function.schedule != "numbers")
    assert first.blocks == first.function.candidates[1] and first.function.values
    assert [(each.blocks, each.function.values) for each in later] == [(first.blocks, {})] * 2


# ----- In parts


kept = []


@torch.library.custom_op("graph_tests::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x * 2


keep.register_fake(torch.empty_like)


def in_parts(fn, **options):
    """Fused, these functions would launch too little for a graph."""
    return graphed(fn, executors=["torch"], **options)


def chain(x):
    return x.sin().cumsum(0).cos().flip(0)


@reads_values
def test_a_branch_on_a_value_runs_between_two_graphs():
    def fn(total, x):
        y = chain(x)
        total[3:5] += y[:2]
        return chain(y) * x if x.sum() > 0 else chain(y + total[:4])

    jitted, total = in_parts(fn), torch.zeros(2**13, device=DEVICE)
    twin, results = total.clone(), []
    for sign, x in zip([1, 1, 1, -1, -1, -1, 1, -1] * 2, fresh(16, 4)):
        results.append((jitted(total, x := x.abs() * sign), fn(twin, x)))
        assert_same(total, twin)
    assert_same(*zip(*results))
    assert sferic.stats(jitted).compiles == 2 and all(replays >= 10 for _, replays in counts(jitted))
    assert "Between graphs: " in sferic.explain(jitted) and "as usual" not in sferic.explain(jitted)


@reads_values
def test_a_test_of_the_inputs_runs_before_the_one_graph():
    def fn(x, mask):
        y = chain(F.dropout(x))
        return chain(y) if mask.all() else chain(y * mask)

    jitted = in_parts(fn)
    for seed, x in enumerate(fresh(8, 6)):
        mask = torch.arange(6, device=DEVICE) >= seed // 4
        assert_same(*((torch.manual_seed(seed) and each(x, mask), torch.rand(2)) for each in (jitted, fn)))
    assert counts(jitted) == [(1, 3), (1, 3)]


@reads_values
def test_a_test_stays_after_a_write_to_what_it_reads():
    def fn(x):
        y = chain(x)
        first = y[:1]
        y[0].sub_(x[0] * 100)
        return chain(y) if first > 0 else y

    jitted = in_parts(fn, functionalize=False)
    for x in fresh(12, 6):
        assert_same(jitted(x), fn(x))


@reads_values
def test_a_test_that_depends_only_on_sizes_is_made_once_for_each():
    def fn(x):
        y, positions = chain(x), torch.arange(x.shape[0], device=DEVICE)
        return chain(y + positions) if (positions < 10).all() else chain(y)

    jitted, lengths = in_parts(fn, dynamic=True), [4, 7, 300] * 3
    for length in lengths:
        assert_same(jitted(*(args := fresh(1, length))), fn(*args))
    for length, is_new in (4, False), (300, False), (8, True), (7, False):
        with torch.autograd.profiler.profile() as profile:
            jitted(*fresh(1, length))
        assert any(event.name == "aten::is_nonzero" for event in profile.function_events) == is_new
    assert sferic.stats(jitted).compiles == 2


def test_a_custom_operator_runs_in_each_call_and_may_keep_what_a_graph_gave_it():
    def fn(x):
        return chain(keep(chain(x)))

    jitted, inputs = in_parts(fn), fresh(8, 6)
    for i, x in enumerate(inputs):
        expected = fn(x)
        kept.pop()
        assert_same(jitted(x), expected)
        if i < 4:
            kept.pop()
    assert_same(kept, [chain(x) for x in inputs[4:]])
    assert counts(jitted)[0][1] >= 8 and "still" in sferic.explain(jitted)
    kept.clear()


@reads_values
def test_parts_with_symbolic_sizes_and_a_size_from_data():
    def fn(x):
        y = chain(x[1:]) * x.shape[0]
        picked = y[y > 0].exp().sum()
        return chain(y + picked).view(-1, 1), y[1:], x.shape[0] * 2

    jitted = in_parts(fn, dynamic=True)
    inputs = [x for _ in range(4) for length in (9, 700) for x in fresh(1, length)]
    assert_same([jitted(x) for x in inputs], [fn(x) for x in inputs])
    assert sferic.stats(jitted).compiles == 1 and counts(jitted)[0][1] == 2 * 2 * 3


@reads_values
def test_both_passes_of_a_checkpoint_with_dropout_and_a_branch():
    def fn(x):
        y = torch.utils.checkpoint.checkpoint(lambda t: chain(F.dropout(chain(t))), x, use_reentrant=False)
        return chain(y) if y.abs().sum() > 0 else y

    jitted = in_parts(fn)
    for seed, x in enumerate(fresh(5, 16)):
        results = []
        for each in jitted, fn:
            torch.manual_seed(seed)
            y = each(x.requires_grad_())
            results.append((y, torch.autograd.grad(y.sum(), x), torch.rand(2, device=DEVICE)))
        assert_same(*results)
    assert all(replays >= 4 for _, replays in counts(jitted)), sferic.explain(jitted)


def test_a_subclass_is_made_after_the_graph():
    def fn(x):
        return TwoTensor(chain(x), chain(x + 1))

    jitted, inputs = in_parts(fn), fresh(4, 5)
    assert_same(*([(y.a, y.b) for y in map(each, inputs)] for each in (jitted, fn)))
    assert counts(jitted) == [(1, 3)]


@reads_values
def test_each_piece_around_an_untraced_line_has_its_graph():
    def fn(x):
        y = chain(x)
        sizes.append(len(f"{y}") > 0)
        return chain(y)

    sizes, jitted = [], in_parts(fn, strict=False)
    with pytest.warns(UserWarning, match="for one line"):
        for x in fresh(5, 6):
            assert_same(jitted(x), fn(x))
    assert len(sizes) == 10 and [replays for _, replays in counts(jitted)] == [4, 4]


def test_a_line_that_takes_a_new_number_in_each_call_leaves_the_graph():
    def fn(x, rate):
        return chain(x) * rate

    jitted = in_parts(fn, dynamic=True)
    for step, x in enumerate(fresh(9, 6)):
        assert_same(jitted(x, 0.5 + step), fn(x, 0.5 + step))
    assert counts(jitted) == [(1, 5)] and "changes with each call" in sferic.explain(jitted)


@without_gpu
def test_an_error_in_a_part_is_eagers_and_takes_back_the_call(monkeypatch):
    def fn(x, index):
        y = chain(x)[index]
        return chain(y) if y.abs().sum() > 0 else y

    jitted, (x,) = in_parts(fn), fresh(1, 6)
    with pytest.raises(IndexError) as expected:
        fn(x, torch.tensor([9]))
    jitted(x, torch.tensor([2]))
    monkeypatch.setattr(runner.GraphedTrace, "_graph_for", lambda self, args: None)
    with pytest.raises(IndexError) as got:
        jitted(x, torch.tensor([9]))
    assert str(got.value) == str(expected.value) and got.traceback[-1].name == "fn"


# ----- Stepping aside


@torch.library.custom_op("graph_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
OWN_GENERATOR = torch.Generator(DEVICE)

UNSAFE = {
    "needs a tensor's values": lambda x: x * 2 if x.any() else x,
    "`nonzero` needs a tensor's values": lambda x: (x * 0 + 1).nonzero() + 1,
    "may run Python of its own": lambda x: twice(x) + 1,
    "draws from a generator of its own": lambda x: (
        x + torch.rand(4, generator=OWN_GENERATOR, device=DEVICE).floor()
    ),
    "has a tensor on meta": lambda x: (x + 1, x.new_ones(1, device="meta")),
    "reads memory as another dtype": lambda x: (y := x + 1, y.view(torch.int32)),
    "fills a tensor on the CPU": lambda x: x + x.new_tensor([1, 2, 3, 4]),
}


@reads_values
@pytest.mark.parametrize("reason", UNSAFE)
def test_it_steps_aside_with_one_warning(reason):
    jitted = graphed(fn := UNSAFE[reason])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in fresh(4, 4):
            assert_same(jitted(x), fn(x))
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert reason in sferic.explain(jitted) and sferic.stats(jitted).fallbacks == []


@pytest.mark.filterwarnings("error")
def test_a_trace_of_views_needs_no_graph_and_no_warning():
    jitted = graphed(lambda x: x[1:])
    for x in fresh(3, 4):
        assert_same(jitted(x), x[1:])
    assert "launches nothing" in sferic.explain(jitted)


def test_a_users_executor_is_captured_only_if_it_says_so():
    calls, mine = [], sferic.OperatorExecutor("mine")
    mine.register_operator("counted_sin", fn=lambda x: (calls.append(1), x.sin())[1], replaces=torch.sin)
    with pytest.warns(UserWarning, match="is_capturable"):
        list(map(graphed(lambda x: torch.sin(x), executors=[mine]), fresh(4, 3)))
    assert len(calls) == 4
    mine.is_capturable = True
    list(map(graphed(lambda x: torch.sin(x), executors=[mine]), fresh(4, 3)))
    assert len(calls) == 4 + 2


@reads_values
def test_a_capture_that_fails_has_no_effect_and_leaves_torch_usable(cuda):
    def fn(total, x):
        total += 1
        return x.histc(4) + torch.rand_like(x)  # histc reads the range of the values

    jitted, total = graphed(fn), torch.zeros(1, device=DEVICE)
    with pytest.warns(UserWarning, match="capturing it raised.*(not permitted|during CUDA graph capture)"):
        for seed, x in enumerate(fresh(3, 4)):
            torch.manual_seed(seed)
            got = jitted(total, x)
            torch.manual_seed(seed)
            assert_same(got, fn(total.clone(), x))
    assert total.item() == 3 and (HAS_GPU or not cuda.is_spoilt)


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="cuda_graphs must be True or False"):
        sferic.jit(torch.sin, cuda_graphs="yes")
    with pytest.raises(ValueError, match="cuda_graphs and verify"):
        sferic.jit(torch.sin, cuda_graphs=True, verify=True)
