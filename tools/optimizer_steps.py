"""The benchmark's optimizers. Each contender steps its own copy of the parameters, on fixed gradients."""

import copy
import functools

import torch
from bench_report import FUSED
from torch import optim

RATE = 0.01  # large enough that a wrong step fails the check


def _torchao(name):
    def make(params, **options):
        import torchao.optim

        return getattr(torchao.optim, name)(params, **options)

    return make


# With whether torch has a fused form, and whether gradients are clipped first.
OPTIMIZERS = {
    "sgd_momentum": (functools.partial(optim.SGD, momentum=0.9), True, False),
    "adam": (optim.Adam, True, False),
    "adamw": (optim.AdamW, True, False),
    "adamw_foreach": (functools.partial(optim.AdamW, foreach=True), True, False),
    "adamw_clipped": (optim.AdamW, True, True),
    "rmsprop": (optim.RMSprop, False, False),
    "adafactor": (optim.Adafactor, False, False),
    "adamw_8bit": (_torchao("AdamW8bit"), False, False),
}


def _stepper(model, make, wrap, is_clipped):
    params = list(copy.deepcopy(model).parameters())
    torch.manual_seed(0)
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = make(params, lr=RATE)

    def step():
        if is_clipped:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    wrapped, result = wrap(step), tuple(p.detach() for p in params)
    return lambda: (wrapped(), result)[1]


def steps(name, model, contenders):
    """For each contender, a function that takes a step and returns the parameters."""
    make, has_fused_form, is_clipped = OPTIMIZERS[name]
    calls = {who: _stepper(model, make, wrap, is_clipped) for who, wrap in contenders.items()}
    if has_fused_form:
        fused = functools.partial(make, fused=True, foreach=None)
        calls[FUSED] = _stepper(model, fused, lambda step: step, is_clipped)
    return calls
