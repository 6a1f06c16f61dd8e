"""What would go wrong only on a GPU, shown without one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sferic
from sferic.ir.aten import probing
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime.snapshots import Snapshot

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "rest"), [(aten.multinomial.default, (1,)), (aten._assert_async.msg, ("no",))]
)
def test_an_operator_that_asserts_on_the_device_is_not_tried_on_zeros(op, rest, monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend(args[0].tolist() if func is op else [])
            return func(*args, **kwargs or {})

    seen, operand = [], TensorProxy(Layout.contiguous([1], torch.float32, torch.device("cpu")))
    monkeypatch.setattr(probing, "_memo", {})
    with Watch():
        probing.infer(op, (operand, *rest), {})
    assert seen == [1.0]


def test_a_trace_depends_on_which_of_several_gpus_is_current(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    jitted = sferic.jit(lambda x: x + 1, executors=[], strict=True)
    for current in 0, 1, 0:
        monkeypatch.setattr(torch.cuda, "current_device", lambda current=current: current)
        jitted(torch.ones(2))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (2, 1)


def test_a_gpus_generator_is_not_read_during_a_capture(monkeypatch):
    class OnGpu:
        device = torch.device("cuda")

        def get_state(self):
            return "state"

    for is_capturing, count in (False, 2), (True, 1):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=is_capturing: answer)
        assert len(Snapshot([torch.default_generator, OnGpu()]).states) == count
