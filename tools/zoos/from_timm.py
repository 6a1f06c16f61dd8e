"""The smallest model of each of timm's families."""

import functools

import timm
import torch

MOST_PARAMETERS = 60_000_000


def names():
    return [family for family in timm.list_modules() if timm.list_models(module=family)]


def _size(name):
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
    except Exception:  # some read their own tensors while they are built
        return float("inf")


def builders(family):
    variants = timm.list_models(module=family)
    likely = [
        name for name in variants if any(word in name for word in ("test", "atto", "nano", "tiny", "small"))
    ]
    smallest = min((likely or variants)[:4], key=_size)
    for options in ({"depth": 2}, {}):  # only transformers take a depth, and some need one for each stage
        yield functools.partial(timm.create_model, smallest, num_classes=10, **options)


def inputs(model):
    channels, *sides = model.pretrained_cfg["input_size"]
    try:
        with torch.no_grad():
            model(torch.randn(1, channels, 64, 64)), model(torch.randn(1, channels, 96, 96))
    except Exception:
        return lambda batch, step: ((torch.randn(batch, channels, *sides),), {})
    return lambda batch, step: (
        (torch.randn(batch, channels, 64 + 32 * (step % 2), 64 + 32 * (step // 2)),),
        {},
    )
