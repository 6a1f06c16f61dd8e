"""Sparse, quantized and nested tensors and packed sequences, which stay with torch inside the trace."""

import pytest
import torch
from helpers import ran_by
from scenarios import falls_back, traces
from torch import nn
from torch.autograd import grad
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import sferic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def sparse(rows, columns, layout=torch.sparse_coo):
    return (torch.randn(rows, columns) * (torch.rand(rows, columns) < 0.4)).to_sparse(layout=layout)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_graph_network_fuses_around_its_products_at_any_size(layout):
    def f(adjacency, x, w):
        return (torch.sparse.mm(adjacency, x * w).tanh() * 2 + x).square().sum(1)

    jitted, w = sferic.jit(f, strict=True), leaf(4)
    for n in (3, 5, 6, 300):
        args = sparse(n, n, layout), leaf(n, 4), w
        results = [(y := fn(*args), *grad(y.mean(), args[1:])) for fn in (jitted, f)]
        torch.testing.assert_close(*results)
    assert sferic.stats(jitted).compiles == 2
    assert ran_by(jitted, "c") and ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


@traces
def test_sparse_tensors_are_made_asked_and_returned(jit):
    def f(a, x):
        both = (a + x.relu().to_sparse()).coalesce()
        scaled = torch.sparse_coo_tensor(both.indices(), both.values().exp(), both.shape)
        return scaled.t(), both.values().sum() / both._nnz(), a.size(0), a.is_sparse, a.dim(), a @ x.T

    g, seen = jit(f), []
    for rows in (3, 4, 5, 6, 7, 40):
        made, *others = g(sparse(rows, 9), torch.randn(rows, 9))
        seen.append((made.layout, made.to_dense(), others))
    return seen


@traces
def test_each_kind_of_input_has_its_trace(jit):
    f, x = jit(lambda a: a.to_dense() * 2 if a.layout is not torch.sparse_csr else a.values()), torch.eye(2)
    return [f(a) for a in (x, x.to_sparse(), x.to_sparse_csr(), x.double().to_sparse()) * 2]


@traces
def test_every_kind_of_backward_pass(jit):
    adjacency, w = sparse(3, 3), leaf(2, 2)

    def layer(x):
        return (adjacency @ (x @ w)).sin()

    def whole(x):
        layer(x).sum().backward()

    f, g, step = jit(layer), jit(lambda x: checkpoint(layer, x, use_reentrant=False)), jit(whole)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = f(x := leaf(3, 2)).sum()
    seen = [grad(y, x, retain_graph=True), grad(y, w), grad(g(x).sum(), w), step(x), step(x), x.grad]
    return seen, grad(grad(f(x).sum(), x, create_graph=True)[0].square().sum(), w)


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, x):
        ctx.save_for_backward(a)
        return a @ x

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.saved_tensors[0].t() @ gradient


@traces
def test_a_custom_function_saves_a_sparse_tensor(jit):
    f = jit(lambda a, x: Spread.apply(a, x.sin()).exp().sum())
    return [grad(f(sparse(3, 3), x := leaf(3, 2)), x) for _ in range(3)]


@traces
def test_gradients_of_sparse_values_stay_with_autograd(jit):
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    f = jit(lambda v, x: torch.sparse.mm(torch.sparse_coo_tensor(edges, v.exp(), (3, 3)), x).sin().sum())
    return [grad(f(v := leaf(3), x := leaf(3, 2)), (v, x)) for _ in range(2)]


@falls_back("shares its memory with a sparse")
def test_a_write_to_the_values(jit):
    def f(x):
        values = x * 2
        a = torch.sparse_coo_tensor(torch.arange(2)[None], values, (2,))
        values.add_(1)
        return a.to_dense()

    return jit(f)(torch.randn(2))


@falls_back("nested tensor writes")
def test_a_write_to_a_sparse_tensor(jit):
    return jit(lambda a: a.mul_(2))(a := sparse(3, 3)).to_dense(), a.to_dense()


@traces
def test_quantized_tensors_and_layers(jit):
    static, dynamic = torch.ao.nn.quantized.Linear(4, 4), torch.ao.nn.quantized.dynamic.Linear(4, 4)
    for layer in (static, dynamic):
        layer.set_weight_bias(torch.quantize_per_tensor(torch.randn(4, 4), 0.05, 0, torch.qint8), None)

    def f(x, given):
        made = static(torch.quantize_per_tensor(x, 0.1, 64, torch.quint8)).relu()
        return dynamic(made.dequantize()).sin() * given.q_scale(), given.int_repr(), made.dtype

    g = jit(f)
    given = [torch.quantize_per_tensor(torch.rand(2), 1 / n, 0, torch.qint8) for n in (2, 3, 4, 5)]
    return [g(torch.randn(n, 4), q) for n, q in zip((2, 3, 5, 100), given)]


@traces
def test_nested_tensors_of_the_strided_layout(jit):
    f = jit(lambda x: (torch.nested.nested_tensor([x[:1], x[1:]]) * 2).to_padded_tensor(0.0).sin())
    return [f(torch.randn(n, 2)) for n in (3, 4, 5, 50)]


@traces
def test_an_encoder_with_a_padding_mask(jit):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    f, seen = jit(encoder), []
    for lengths in ([5, 3], [2, 4], [7, 1, 3], [9, 2, 2, 60], [3, 4, 5]):
        mask = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        with torch.no_grad():
            for each in (mask, mask.flip(1)):  # torch packs only rows that are padded on the right
                seen.append(f(torch.randn(*mask.shape, 8), src_key_padding_mask=each))
    return seen


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_packed_sequences_of_any_lengths(cls):
    layer = cls(3, 4, num_layers=2, dropout=0.3, bidirectional=True, batch_first=True)

    def f(x, lengths):
        packed, state = layer(rnn.pack_padded_sequence(x.sin(), lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed, batch_first=True)[0].exp().sum(1) * state[0].sum()

    jitted = sferic.jit(f, strict=True, executors=["torch"])
    for lengths in ([2, 3], [4, 2, 5], [3, 6, 2, 4], [40, 7, 2, 9, 11], [2, 8, 3], [5, 1, 3]):
        x, results = leaf(len(lengths), max(lengths) + 1, 3), []
        for fn in (jitted, f):
            torch.manual_seed(1)
            results.append((y := fn(x, torch.tensor(lengths)), *grad(y.sum(), (x, *layer.parameters()))))
        torch.testing.assert_close(*results)
    assert sferic.stats(jitted).hits >= 2
