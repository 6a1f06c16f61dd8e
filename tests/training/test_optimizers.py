"""Optimizers, and what goes with them: few compilations, no exits, and one pass over each parameter."""

import functools

import fusion_executor
import pytest
import torch
from helpers import assert_same, ran_by, verify_traces
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import sferic
from sferic.ir.symbols import Effect
from sferic.runtime.linking import linked

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

SHAPES = [(8, 16), (16,), (8, 16)]
FORMS = {"plain": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}


class Lion(optim.Optimizer):
    """A user's own, with a warm-up that is computed from a count in a tensor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(count=torch.zeros((), dtype=torch.int64), mean=torch.zeros_like(p))
            state["count"] += 1
            rate = self.param_groups[0]["lr"] * min(1.0, float(state["count"]) / 3)
            p.add_(state["mean"].lerp(p.grad, 0.1).sign(), alpha=-rate)
            state["mean"].lerp_(p.grad, 0.01)


ELEMENTWISE = {
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": functools.partial(optim.Adam, lr=0.01, amsgrad=True, weight_decay=0.1, maximize=True),
    "adamw": functools.partial(optim.AdamW, lr=0.01),
    "rmsprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1),
}
OPTIMIZERS = {
    f"{name}-{form}": functools.partial(make, **options)
    for name, make in ELEMENTWISE.items()
    for form, options in FORMS.items()
    if f"{name}-{form}" not in {"rmsprop-fused", "adagrad-plain", "adagrad-foreach", "adamw-plain"}
}
OPTIMIZERS["own"] = Lion
OPTIMIZERS["rate in a tensor"] = lambda params: optim.AdamW(params, lr=torch.tensor(0.01))
OPTIMIZERS["fused rate in a tensor"] = lambda params: optim.AdamW(params, lr=torch.tensor(0.01), fused=True)


def state_of(optimizer):
    params = optimizer.param_groups[0]["params"]
    return [(p.detach(), p.grad, dict(optimizer.state[p])) for p in params]


def versions(optimizer):
    return [[x._version for x in (p, grad)] for p, grad, _ in state_of(optimizer)]


def compare(make, shapes=SHAPES, dtype=torch.float32, steps=5, executors=None, **tolerance):
    """The rate changes on every step. Returns the jitted step."""
    start = [torch.randn(shape, dtype=dtype) for shape in shapes]
    ours, eager = both = [make([nn.Parameter(x.clone()) for x in start]) for _ in range(2)]
    schedules = [lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in both]
    jitted = sferic.jit(ours.step, strict=True, executors=executors)
    for _ in range(steps):
        for p, q in zip(*(optimizer.param_groups[0]["params"] for optimizer in both), strict=True):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.clone()
        jitted(), eager.step()
        assert_same(state_of(ours), state_of(eager), **tolerance)
        assert versions(ours) == versions(eager)
        for schedule in schedules:
            schedule.step()
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == 2
    assert not has_exits(jitted)
    return jitted


def passes(jitted):
    """The lines that touch more than a scalar."""
    lines = (bound for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.executor)
    return sum(any(tensor.numel() > 1 for tensor in bound.operands) for bound in lines)


def has_exits(jitted):
    return any(Effect.EXITS in bound.effects for bound in sferic.last_traces(jitted)[-1].bound_symbols)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_elementwise_optimizer_is_one_pass_and_one_native_call(name):
    jitted = compare(OPTIMIZERS[name])
    assert passes(jitted) == len(SHAPES) and not ran_by(jitted, "torch")
    assert ran_by(jitted, "c", linked(sferic.last_traces(jitted)[-1])) == ["c_run"]


@pytest.mark.parametrize("form", FORMS)
def test_half_types_round_as_in_eager(form):
    compare(functools.partial(ELEMENTWISE["adamw"], **FORMS[form]), dtype=torch.bfloat16)


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_without_fusion_torch_runs_its_own_operator(form):
    jitted = compare(OPTIMIZERS[f"adamw-{form}"], executors=["torch"], rtol=0, atol=0)
    assert {"foreach": "_foreach_addcdiv_", "fused": "_fused_adamw_"}[form] in ran_by(jitted, "torch")


def test_an_executor_for_plain_numbers_leaves_the_bias_correction_to_others(monkeypatch):
    monkeypatch.setitem(fusion_executor.TEMPLATES, "div", "{} / {}")
    jitted = compare(optim.Adam, executors=[fusion_executor.NumpyExecutor("numpy")])
    assert ran_by(jitted, "numpy") == ["numpy_add"] * len(SHAPES)


@pytest.mark.parametrize("foreach", [False, True])
def test_adafactor(foreach):
    assert ran_by(compare(functools.partial(optim.Adafactor, lr=0.9, foreach=foreach)), "c")


def test_muon():
    assert ran_by(compare(optim.Muon, shapes=[(8, 16)], rtol=0, atol=1e-4), "c")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchaos_states_in_four_bits():
    """The step calls torch.compile, and writes to subclasses."""
    low_bit = pytest.importorskip("torchao.optim")
    ours, eager = (low_bit.AdamW4bit([nn.Parameter(torch.ones(32, 128))], lr=0.01) for _ in range(2))
    (p,), (q,) = (optimizer.param_groups[0]["params"] for optimizer in (ours, eager))
    eager_step = torch.compiler.set_stance("force_eager")(eager.step)
    jitted = sferic.jit(ours.step, strict=True)
    for step in [torch.compiler.set_stance("force_eager")(ours.step), jitted, jitted]:
        p.grad = q.grad = torch.randn_like(p)
        step(), eager_step()
        assert_same(p, q)
        assert_same(*(o.state[x]["exp_avg"].dequantize() for o, x in [(ours, p), (eager, q)]))
    assert sferic.stats(jitted).compiles == 1 and not ran_by(jitted, "torch")


def test_fused_kernels_go_by_memory_whatever_the_strides():
    def step(p, grad):
        options = {
            "weight_decay": 0.0,
            "momentum": 0.0,
            "dampening": 0.0,
            "nesterov": False,
            "maximize": False,
        }
        torch._fused_sgd_([p], [grad], [], lr=0.1, is_first_step=False, **options)
        return p

    p, grad = torch.randn(4, 4), torch.randn(4, 4).t()
    assert_same(sferic.jit(step, strict=True)(p.clone(), grad), step(p, grad))


# ----- A whole step


def scheduled(make):
    def extra(model, optimizer):
        schedule = make(optimizer)
        return lambda loss: (loss.backward(), optimizer.step(), schedule.step(), schedule.get_last_lr())

    return extra


def clipped(clip, **options):
    return lambda model, optimizer: (
        lambda loss: (
            loss.backward(),
            clip(model.parameters(), 0.01, **options),
            optimizer.step(),
        )
    )


def averaged(model, optimizer):
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    return lambda loss: (
        loss.backward(),
        optimizer.step(),
        ema.update_parameters(model),
        ema.module.weight + 0,
    )


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return lambda loss: (
        scaler.scale(loss).backward(),
        scaler.step(optimizer),
        scaler.update(),
        scaler.scale(loss),
    )


STEPS = {
    "warm-up": scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: min(1.0, n / 4))),
    "milestones": scheduled(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [100, 200])),
    "norm": clipped(nn.utils.clip_grad_norm_, foreach=True),
    "value": clipped(nn.utils.clip_grad_value_),
    "average": averaged,
}


def compare_steps(extra, overflows=(), **options):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        optimizer = optim.AdamW(model.parameters(), lr=0.1, **options)
        finish = extra(model, optimizer)

        def step(x):
            optimizer.zero_grad()
            return finish(model(x).square().mean())

        return optimizer, step

    (ours, step), (eager, eager_step) = make(), make()
    jitted = sferic.jit(step, strict=True)
    for n in range(7):
        x = torch.randn(2 + 50 * n, 4) * (torch.inf if n in overflows else 1)
        assert_same((jitted(x), state_of(ours)), (eager_step(x), state_of(eager)))
    return jitted


@pytest.mark.parametrize("name", STEPS)
def test_a_whole_step_on_batches_of_any_size(name):
    jitted = compare_steps(STEPS[name])
    assert sferic.stats(jitted).compiles == 2 and not has_exits(jitted)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_steps_that_overflow(fused):
    jitted = compare_steps(scaled, overflows=(3, 5), fused=fused)
    assert sferic.stats(jitted).compiles == (2 if fused else 3)


@pytest.mark.parametrize("clears", [False, True])
def test_gradients_that_a_step_clears_never_leave_its_trace(clears):
    def step(model, optimizer, x):
        model(x).square().sum().backward()
        optimizer.step()
        if clears:
            optimizer.zero_grad()

    jitted, outcomes = sferic.jit(step, strict=True, executors=["torch"]), []
    for fn in (jitted, step):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        fn(model, optimizer, torch.randn(2, 4))
        outcomes.append([(parameter, parameter.grad) for parameter in model.parameters()])
    assert_same(*outcomes)
    assert len(sferic.last_traces(jitted)[-1].output) == (0 if clears else 2)
