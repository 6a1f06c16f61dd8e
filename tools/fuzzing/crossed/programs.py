"""Draw a crossed program, and make it smaller. As text, it is a script that checks itself."""

import dataclasses
import random
import re
import textwrap
import warnings

import torch

from fuzzing.crossed import features
from fuzzing.crossed.settings import ARGUMENTS, Settings
from fuzzing.programs import Step

_IMPORTS = "from fuzzing.crossed.trial import check\nfrom fuzzing.crossed.vocabulary import *\n"
_MOST_ELEMENTS = 2**17


def _names_in(text):
    return set(re.findall(r"(?<![\w.'])\w+", text))


@dataclasses.dataclass(frozen=True)
class CrossedProgram:
    weights: dict  # the expression that makes each
    steps: list  # the `form` of each is the set of its features
    outputs: list
    settings: Settings

    @classmethod
    def random(cls, seed):
        rng = random.Random(seed)
        builder, length = (
            Builder(rng, Settings(**features.draw_settings(rng))),
            rng.choice([2, 3, 3, 4, 4, 5, 6]),
        )
        while len(builder.steps) < length:
            builder.try_step(features.draw_row(rng, builder.settings.mode))
        read = {name for step in builder.steps for name in step.operands}
        outputs = [step.name for step in builder.steps if step.name not in read or rng.random() < 0.1]
        settings = dataclasses.replace(builder.settings, **features.draw_extras(rng, builder.settings))
        used = {feature for step in builder.steps for feature in step.form}
        if "inner backward passes" in used and settings.saved == "in float64":
            # Eager's would refuse what the hooks give back, and a trace saves nothing for it.
            settings = dataclasses.replace(settings, saved=Settings.saved)
        if not used.isdisjoint(features.CHANGING_STATE):
            layout = Settings.layout if settings.layout == "pair" else settings.layout
            settings = dataclasses.replace(settings, transform=Settings.transform, layout=layout)
        if not features.can_run_again(settings, used):
            is_unexpected = (settings.layout, settings.loss) == (
                "pair",
                "through sgn",
            )  # the gradient's class
            settings = dataclasses.replace(
                settings, order=1, loss=Settings.loss if is_unexpected else settings.loss
            )
        if settings.frozen or settings.mode == "export":
            builder.try_step(rng.choice(features.ON_WEIGHTS))
            outputs += [step.name for step in builder.steps[length:]]
        return cls(builder.weights, builder.steps, outputs, settings)

    def __str__(self):
        body = "\n".join([*(step.text for step in self.steps), f"return [{', '.join(self.outputs)}]"])
        used = _names_in(body) | {"x"}
        return "\n".join(
            [
                _IMPORTS,
                *(f"{name} = {text}" for name, text in self.weights.items() if name in used),
                f"def program({', '.join(name for name in ARGUMENTS if name in used)}):",
                textwrap.indent(body, "    "),
                f"covered = check(program, {self.settings})",
            ]
        )

    def check(self):
        """Raises unless every call matches eager. Returns words for what really ran."""
        namespace = {"__name__": "crossed"}
        exec(compile(str(self), "<crossed program>", "exec"), namespace)
        return namespace["covered"]

    def features(self):
        return {feature for step in self.steps for feature in step.form} | self.settings.features()

    def smaller(self):
        """Programs with one thing less."""
        for step in reversed(self.steps):
            yield self._without(step)
        for name in self.outputs * (len(self.outputs) > 1):
            yield dataclasses.replace(self, outputs=[other for other in self.outputs if other != name])
        for settings in self.settings.simpler():
            yield dataclasses.replace(self, settings=settings)

    def _without(self, removed):
        """Its first operand takes its place."""

        def renamed(text):
            return re.sub(rf"\b{removed.name}\b", removed.operands[0], text)

        steps = [
            dataclasses.replace(step, text=renamed(step.text), operands=tuple(map(renamed, step.operands)))
            for step in self.steps
            if step is not removed
        ]
        return dataclasses.replace(self, steps=steps, outputs=[*dict.fromkeys(map(renamed, self.outputs))])


class Builder:
    """Tries each step in eager, on the smallest call's arguments. Sferic has no say in what is drawn."""

    def __init__(self, rng, settings):
        self.random, self.settings = rng, settings
        self.weights, self.steps = {}, []
        self.values = {}
        exec(_IMPORTS, self.values)
        self._replay()

    def _replay(self):
        batch, length = self.settings.calls[0][:2]
        with self.settings.scope():
            self.values |= self.settings.arguments(ARGUMENTS, (batch, min(length, 6)), 0)
        for step in self.steps:
            self._run(step)

    def _run(self, step):
        with self.settings.scope(), warnings.catch_warnings(action="ignore"):
            exec(step.text, self.values)
        result = self.values[step.name]
        assert result.ndim == 3 and 0 < result.numel() <= _MOST_ELEMENTS and result.isfinite().all()

    def new_weight(self, kind, *shape):
        name, dtype = f"w{len(self.weights)}", self.settings.dtype
        options = f"seed={len(self.weights)}" + f", dtype={dtype}" * (dtype is not torch.float32)
        self.weights[name] = f"weight({kind!r}, {', '.join(map(str, shape))}, {options})"
        self.values[name] = eval(self.weights[name], self.values)
        return name

    def try_step(self, row):
        rng, name, mode = self.random, f"v{len(self.steps)}", self.settings.mode
        recent = [*(step.name for step in reversed(self.steps)), "x", "y"]
        a, b = (recent[int(rng.expovariate(rate)) % len(recent)] for rate in (2, 0.4))
        try:
            fields = _Fields(self, self.values[a].shape[-1], set(), a=a, b=b, v=name)
            text = fields.fill(row)
            assert mode != "export" or fields.features.isdisjoint(features.NOT_EXPORTED)
            operands = (a, b) if b in _names_in(text) else (a,)
            step = Step(name, text if "{v}" in row.text else f"{name} = {text}", operands, fields.features)
            self._run(step)
        except Exception:  # eager refuses it, maybe after a write
            self._replay()
        else:
            self.steps.append(step)


class _Fields(dict):
    """Makes weights and nested expressions as a row's text asks for them."""

    def __init__(self, builder, width, used_features, **names):
        super().__init__(names)
        self._builder, self._width, self.features = builder, width, used_features

    def fill(self, row):
        self.features.add(row.feature)
        return row.text.format_map(self)

    def __missing__(self, key):
        rng = self._builder.random
        if key in ("of_a", "of_t"):
            a, b = (self["a"], self["b"]) if key == "of_a" else ("t", "t")
            nested = _Fields(self._builder, self._width, self.features, a=a, b=b)
            self[key] = nested.fill(rng.choice(rng.choice(features.EXPRESSIONS)))
        else:
            other = rng.choice([self._width] * 4 + [64, 40])
            self[key] = self._builder.new_weight(*features.WEIGHTS[key](self._width, other))
        return self[key]
