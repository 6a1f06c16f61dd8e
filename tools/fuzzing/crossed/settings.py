"""How a crossed program is compiled and called, and with which arguments."""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path
from unittest import mock

import batching
import torch
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from fuzzing.inputs import Input
from sferic.executors.c import choosing
from sferic.ir.autograd import stages
from sferic.ir.chunking import chunks, logits
from sferic.runtime import unit
from sferic.storing import background, files

ARGUMENTS = ("x", "y", "n", "ids", "labels", "cache", "count", "state", "request", "numbers", "notes")
NOT_TENSORS = ("n", "request", "numbers", "notes")


@dataclasses.dataclass(frozen=True)
class Settings:
    calls: list  # for each, the batch, the length, and maybe "bad labels"
    mode: str = "no_grad"  # or "inference_mode", "export", "gradients"
    sizes: str = "as they change"  # which are symbolic; or "marked", "all", "fixed"
    width: int = 32
    dtype: torch.dtype = torch.float32
    layout: str = "plain"  # of x; a "pair" is a subclass that holds two tensors
    threads: int = 1
    autocast: bool = False  # around the call and its backward pass
    budget: float = 1
    loss: str = "all results"  # or "the last result", or "through sgn", whose gradient has no memory
    saved: str = "as they are"  # or "transposed" or "in float64" by hooks, or "emptied" through `x.data`
    transform: str = "none"  # or "outlined", "copied" or "patterns"; see transforms.py
    hooks: bool = False  # on the weights, which must fire in eager's order
    templates: str = "where they gain"  # or "everywhere", since most of these products are too small to gain
    frozen: bool = False  # then the weights are changed before the third call
    stages: bool = False  # a backward trace hands over each weight's gradient as soon as it can
    order: int = 1  # with 2, the gradients are those of a penalty on the first ones
    stored: bool = False  # another jitted function makes all calls again, and finds the traces on disk

    def _unusual(self):
        return [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]

    def __str__(self):
        return ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in self._unusual())

    def features(self):
        return {f"{field.name}={getattr(self, field.name)!r}" for field in self._unusual()[1:]}

    def simpler(self):
        for field in self._unusual()[1:]:
            yield dataclasses.replace(self, **{field.name: field.default})
        if len(self.calls) > 1:
            for i in range(len(self.calls)):
                yield dataclasses.replace(self, calls=self.calls[:i] + self.calls[i + 1 :])

    def choice_of_templates(self):
        if self.templates == Settings.templates:
            return contextlib.nullcontext()
        return mock.patch.object(choosing, "chosen_among", lambda candidates, *_: candidates)

    @contextlib.contextmanager
    def choice_of_stages(self):
        with (
            mock.patch.object(unit, "is_worth_staging", lambda: self.stages),
            mock.patch.object(stages, "LEAST_BYTES", 1),
        ):
            yield

    @contextlib.contextmanager
    def choice_of_chunks(self):
        """For logits of any size, and in training too, as on a GPU."""
        with (
            mock.patch.multiple(logits, LEAST_BYTES=0, FEWEST_CLASSES=2, FEWEST_ROWS=4, _TOTALS_SHARE=0),
            mock.patch.object(logits, "_is_gpu", lambda device: True),
            mock.patch.object(chunks, "_ROW_MULTIPLE", 1),
        ):
            yield

    @contextlib.contextmanager
    def choice_of_store(self):
        """Each program has its own, since the other choices are no part of a stored trace's key."""
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, SFERIC_STORE_TRACES=str(int(self.stored))),
            mock.patch.object(files, "cache_folder", lambda kind: Path(folder)),
            batching.suspended() if self.stored else contextlib.nullcontext(),
        ):
            try:
                yield
            finally:
                background.finish()

    @contextlib.contextmanager
    def scope(self):
        grad_mode = {"gradients": torch.enable_grad, "inference_mode": torch.inference_mode}
        with grad_mode.get(self.mode, torch.no_grad)(), torch.autocast("cpu", enabled=self.autocast):
            yield

    def arguments(self, names, call, seed):
        batch, length, *is_spoiled = call

        def floats(rows=length, layout="plain"):
            return Input((batch, rows, self.width), self.dtype, layout, False).make({}, "cpu").mul_(0.5)

        def labels(last):
            return torch.cat([torch.randint(16, (batch, length - 1)), torch.full((batch, 1), last)], 1)

        makers = {
            "x": lambda: (
                TwoTensor(floats(), floats()) if self.layout == "pair" else floats(layout=self.layout)
            ),
            "y": floats,
            "n": lambda: 2 * length // 3,
            "ids": lambda: labels(seed + 2),
            "labels": lambda: labels(20 if is_spoiled else 3),
            "cache": lambda: floats(2 * length + 3),
            "count": lambda: torch.tensor(float(seed)),
            "state": floats,
            "request": lambda: str(seed * 7),
            "numbers": lambda: torch.rand(length).tolist(),
            "notes": list,
        }
        torch.manual_seed(seed)
        made = {name: makers[name]() for name in names}
        for name, value in made.items():
            if name in ("x", "y") and self.mode == "gradients":
                value.requires_grad_()
            if name not in (*NOT_TENSORS, "count") and self.sizes == "marked" and length > 1:
                sferic.mark_dynamic(value, 1)
        return made
