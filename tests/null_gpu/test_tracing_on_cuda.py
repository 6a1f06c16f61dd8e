"""Tracing against torch's CUDA side."""

import re
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import sferic
from sferic.ir.aten import probing
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording import cudnn_recurrent

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def traced(fn, *args):
    """Once, and with eager's layouts."""
    jitted = sferic.jit(fn, executors=["torch"], strict=True)
    for _ in range(2):
        assert_same(jitted(*args), fn(*args))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (1, 1)
    return jitted


def test_torchs_first_choice_of_attention_neither_recompiles_nor_is_undone():
    """This must be the process's first attention, so it has a process of its own."""
    script = """
import torch, sferic
q, order = torch.randn(1, 2, 64, 64, device="cuda").half(), torch._C._get_sdp_priority_order
before, jitted = order(), sferic.jit(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q))
jitted(q), jitted(q)
assert sferic.stats(jitted).compiles == 1 and order()[0] == 3 != before[0], (sferic.stats(jitted), order())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def on_its_device(x):
    with torch.cuda.device(x.device), torch.accelerator.device_index(0), torch.cuda.device(-1):
        return x + 1


@pytest.mark.parametrize(
    "fn",
    [
        on_its_device,
        lambda x: x[: torch.cuda.get_device_properties(x.device).major],
        lambda x: x[: len(torch.cuda.get_device_name())],
        lambda x: x[torch.accelerator.current_stream().is_capturing() :],
    ],
)
def test_queries_of_the_device_are_traced(fn):
    traced(fn, randn(20))


def test_a_stream_that_is_used_for_more_is_not_traced():
    with pytest.raises(sferic.UnsupportedError):
        sferic.jit(lambda x: torch.accelerator.current_stream().synchronize(), strict=True)(randn(2))


def test_nvtx_ranges_are_repeated_in_each_call(monkeypatch):
    def fn(x):
        with torch.cuda.nvtx.range("step {}", 1):
            return x + 1

    calls = []
    nvtx = types.SimpleNamespace(rangePushA=calls.append, rangePop=lambda: calls.append("end"))
    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", nvtx)
    traced(fn, randn(2))
    assert calls == ["step 1", "end"] * 4


def test_a_block_with_other_flags_of_cudnn_runs_under_them():
    def fn(x):
        with torch.backends.cudnn.flags(enabled=False):
            return norm(x)

    norm, x, jitted = nn.BatchNorm2d(3).cuda(), randn(2, 3, 4, 4), sferic.jit(fn, executors=["torch"])
    with pytest.warns(UserWarning, match="for one line"):
        assert_same([jitted(x), jitted(x)], [fn(x)] * 2)
    accounts = sferic.explain(jitted)
    assert (
        "native_batch_norm" in accounts
        and "cudnn_batch_norm" not in accounts
        and torch.backends.cudnn.enabled
    )


class Noting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._cudnn_rnn.default:
            self.args = args
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 8, 2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(3, 8, 2, dropout=0.5, bias=False).eval(),
        lambda: nn.RNN(3, 8, nonlinearity="relu"),
        lambda: nn.RNN(3, 8),
    ],
)
def test_a_recurrent_layer_gives_cudnn_what_eager_does(make):
    def described(args):
        """Eager alone hands over a state for dropout, which is not read."""
        tensors = (torch.Tensor, TensorProxy)
        return pytree.tree_map_only(
            tensors, lambda t: (tuple(t.shape), t.dtype), [*args[:14], list(args[14])]
        )

    layer, x = make().cuda(), randn(5, 2, 3)
    jitted = traced(layer, x)
    with Noting() as eager:
        layer(x)
    (ours,) = (
        op
        for line in sferic.last_traces(jitted)[0].bound_symbols
        for op in line.operators()
        if "rnn" in op.sym.name
    )
    assert described(ours.args) == described(eager.args)
    if layer.training:
        assert_same(
            *(torch.autograd.grad(fn(x)[0].sum(), list(layer.parameters())) for fn in (jitted, layer))
        )


def test_the_buffer_of_a_recurrent_layer_has_each_weight_at_its_offset():
    weights = [torch.full((2, 2), 1.0), torch.full((3,), 2.0)]
    assert cudnn_recurrent._gathered(weights, [4, 0], 9).tolist() == [2, 2, 2, 0, 1, 1, 1, 1, 0]


def test_a_recurrent_layer_with_dropout_says_why_it_is_not_traced():
    with pytest.raises(sferic.UnsupportedError, match="cuDNN runs `lstm` with dropout"):
        sferic.jit(nn.LSTM(3, 8, 2, dropout=0.5).cuda(), strict=True)(randn(5, 2, 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.linalg.solve_ex(x, x + 1).result,
        lambda x: torch.linalg.lu_factor_ex(x).LU,
        lambda x: x.repeat_interleave(torch.ones(4, dtype=torch.long, device="cuda"), 0, output_size=4),
    ],
)
def test_no_kernel_is_given_made_up_pivots_or_counts(fn, monkeypatch):
    def observe(op, args, kwargs, example, observe=probing._observe):
        if example is probing._zeros:
            tried.append(op.name())
        return observe(op, args, kwargs, example)

    tried, x = [], randn(4, 4, requires_grad=True)
    monkeypatch.setattr(probing, "_memo", {})
    monkeypatch.setattr(probing, "_observe", observe)
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (traced(fn, x), fn)))
    assert tried and not [name for name in tried if re.search("lu_solve|lu_unpack|repeat_interleave", name)]


def test_tracing_takes_no_memory_for_copies_of_large_weights():
    def fn(ids):
        return F.linear(F.embedding(ids, table), table)

    table, ids = randn(2**16, 1024, dtype=torch.half), torch.zeros(2, dtype=torch.long, device="cuda")
    fn(ids)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    traced(fn, ids)
    assert torch.cuda.max_memory_allocated() - before < table.nbytes / 8
