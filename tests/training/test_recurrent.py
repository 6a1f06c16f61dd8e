import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from training_steps import assert_compiled, leaf, same_as_eager

MODULES = {
    "LSTM": lambda: nn.LSTM(4, 5),
    "deep LSTM": lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "LSTM without biases": lambda: nn.LSTM(4, 5, bias=False),
    "GRU": lambda: nn.GRU(4, 5),
    "deep GRU": lambda: nn.GRU(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "RNN": lambda: nn.RNN(4, 5, nonlinearity="relu"),
    "LSTMCell": lambda: nn.LSTMCell(4, 5),
    "GRUCell": lambda: nn.GRUCell(4, 5),
}


@pytest.mark.parametrize("used", [slice(None), slice(1), slice(-1, None)])
@pytest.mark.parametrize("name", MODULES)
def test_a_recurrent_module_has_backward_traces(name, used):
    def scenario(wrap):
        module = MODULES[name]()
        wrapped = wrap(module)

        def step():
            x = leaf(2, 4) if "Cell" in name else leaf(3, 2, 4)
            results = pytree.tree_leaves(wrapped(x))
            sum((result * torch.randn_like(result)).sum() for result in results[used]).backward()
            return results, x.grad, [parameter.grad for parameter in module.parameters()]

        return step

    assert_compiled(same_as_eager(scenario, executors=[]))


@pytest.mark.parametrize("options", [{"activation_memory_budget": 0}, {"quantize_activations": True}])
def test_an_lstm_under_autocast_and_with_less_memory(options):
    def scenario(wrap):
        module = nn.LSTM(4, 5, 2)
        wrapped = wrap(lambda x: module(x.tanh())[0].float().sin())

        def step():
            with torch.autocast("cpu", enabled=torch.ops.mkldnn._is_mkldnn_bf16_supported()):
                result = wrapped(torch.randn(3, 2, 4))
            return torch.autograd.grad(result.sum(), list(module.parameters()))

        return step

    assert_compiled(same_as_eager(scenario, executors=[], **options))


def test_the_biases_of_an_lstm_get_gradients_of_their_own_in_a_whole_step():
    def scenario(wrap):
        module = nn.LSTM(4, 5)
        wrapped = wrap(lambda x: module(x)[0].sum().backward())

        def step():
            wrapped(torch.randn(3, 2, 4))
            return module.bias_ih_l0.grad.mul_(2), module.bias_hh_l0.grad

        return step

    same_as_eager(scenario, compiles=2, executors=[])


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("name", [name for name in MODULES if "Cell" not in name])
def test_one_trace_of_a_recurrent_layer_serves_every_length_and_batch(name, is_training):
    def scenario(wrap):
        module, shapes = MODULES[name](), iter([(3, 2, 4), (7, 5, 4), (90, 33, 4)])
        wrapped = wrap(module)

        def step():
            x = leaf(*next(shapes))
            with torch.set_grad_enabled(is_training):
                results = pytree.tree_leaves(wrapped(x))
            seeds = [torch.randn_like(result) for result in results]
            return results, is_training and torch.autograd.grad(results, [x, *module.parameters()], seeds)

        return step

    same_as_eager(scenario, executors=[], dynamic=True)
