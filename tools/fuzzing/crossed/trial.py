"""Call a crossed program through Sferic and in eager, and compare."""

import contextlib
import dataclasses
import inspect
import json
import tempfile
import warnings
from unittest import mock

import torch

import sferic
from fuzzing.comparing import (
    STATED_LIMIT,
    aliasing,
    assert_no_internal_error,
    compare_within_spread,
    expect_error,
)
from fuzzing.crossed.evidence import Evidence
from fuzzing.crossed.settings import NOT_TENSORS, Settings
from fuzzing.crossed.transforms import TRANSFORMS
from fuzzing.disturbing import Disturbed
from fuzzing.reference import plain_parts
from sferic.storing import background

# What `saved_tensors_hooks` give back. No value is lost, so the gradients must be eager's.
_UNPACKING = {
    "transposed": lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
    "in float64": lambda t: t.double() if t.is_floating_point() else t,
}
_ABUSES = ("in float64", "emptied")  # backward may refuse these
_BACKWARD_ERRORS = (RuntimeError, IndexError)

# What the manual says that Sferic does in place of running a trace, by a part of its message.
_HANDLED_ERROR = "and the function handled that"
_STATED_REFUSALS = {
    STATED_LIMIT: f"the stated refusal that {STATED_LIMIT}",
    "are fixed in the export": "an export that warns of a size that it has fixed",
}
# Only for an export that has said so when it was made.
_ASSUMING = {"does not cover this call": "an export that refuses what it has said that it assumes"}


class _Run:
    """One call: its tensors by name, and then their gradients."""

    def __init__(self, program, settings, number, disturbed=None):
        self._settings, self._weights = settings, _trained_weights(program)
        with settings.scope():
            self.arguments = settings.arguments(
                inspect.signature(program).parameters, settings.calls[number], number
            )
            self.tensors = {name: value for name, value in self.arguments.items() if name not in NOT_TENSORS}
            for tensor in self.tensors.values() if disturbed else ():
                disturbed.disturb(tensor)

    def forward(self, fn):
        unpack = _UNPACKING.get(self._settings.saved)
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack)
        with self._settings.scope(), hooks if unpack else contextlib.nullcontext():
            self._results = fn(*self.arguments.values())
        self.tensors |= {f"result {i}": result for i, result in enumerate(self._results)}
        self.aliasing = aliasing([part for t in self.tensors.values() for part in plain_parts(t)])
        for i, (dtype, note) in enumerate(self.arguments.get("notes", ())):
            self.tensors[f"note {i}"] = _read(note).to(dtype)
        return self

    def backward(self):
        settings = self._settings
        results = [result for result in self._results if result.requires_grad]
        results += [t for name, t in self.tensors.items() if name == "cache" and t.requires_grad]
        results = results[-1:] if settings.loss == "the last result" else results
        leaves = {name: t for name, t in self.tensors.items() if name in ("x", "y")} | self._weights
        for leaf in leaves.values():
            leaf.grad = None
        torch.manual_seed(0)
        if settings.loss == "through sgn":
            results[-1:] = map(torch.sgn, results[-1:])
        seeds = [_seed_for(result) for result in results]
        x, data = leaves["x"], leaves["x"].data
        try:
            x.data = data.new_empty(0) if settings.saved == "emptied" else data
            if settings.order == 2:
                with settings.scope():
                    results, seeds = _penalty(results, seeds, leaves)
            with settings.scope(), self._noting_hooks():
                torch.autograd.backward(results, seeds)
        finally:
            x.data = data
        return {f"the gradient of {name}": leaf.grad for name, leaf in leaves.items()}

    @contextlib.contextmanager
    def _noting_hooks(self):
        self.hooks_fired = []
        with contextlib.ExitStack() as handles:
            if self._settings.hooks:
                for name, weight in self._weights.items():
                    handles.enter_context(
                        weight.register_hook(lambda _, name=name: self.hooks_fired.append(name))
                    )
            yield


def _read(note):
    """The numbers in an array, a list, a dict from a text to one of those, or a text in JSON."""
    if type(note) is dict:
        ((key, content),) = note.items()
        return _read(content) + int(key)
    return torch.tensor(
        json.loads(note) if type(note) is str else note.tolist() if hasattr(note, "flags") else note
    )


def _penalty(results, seeds, leaves):
    """The first gradients that have gradients of their own, and a seed for each."""
    found = torch.autograd.grad(results, list(leaves.values()), seeds, create_graph=True, allow_unused=True)
    tracked = [gradient for gradient in found if gradient is not None and gradient.requires_grad]
    return tracked, [_seed_for(gradient) for gradient in tracked]


def _seed_for(result):
    parts = [torch.randn(result.shape).to(result.dtype) for _ in plain_parts(result)]
    return type(result)(*parts) if len(parts) > 1 else parts[0]


def _trained_weights(program):
    return {name: value for name, value in program.__globals__.items() if type(value) is torch.nn.Parameter}


def _change_weights(program):
    """In turn by a write, and by new memory."""
    with torch.no_grad():
        for number, weight in enumerate(_trained_weights(program).values()):
            if number % 2:
                weight.data = weight.flip(0)
            else:
                weight.mul_(-0.75)


def check(program, **options):
    """Raises unless every call matches eager. Returns words for what really ran."""
    settings = Settings(**options)
    with settings.choice_of_store():
        covered = _check_calls(program, settings)
        if settings.stored:
            background.finish()
            covered |= _check_calls(program, settings)
    return covered


def _check_calls(program, settings):
    dynamic = {"all": True, "as they change": None}.get(settings.sizes, False)
    is_strict = "untraced" not in program.__code__.co_names
    jitted = sferic.jit(
        program,
        strict=is_strict,
        dynamic=dynamic,
        activation_memory_budget=settings.budget,
        transforms=TRANSFORMS[settings.transform](),
        frozen=settings.frozen,
    )
    covered, evidence = set(), Evidence()
    with (
        warnings.catch_warnings(action="ignore"),
        _noting_stated_refusals(covered),
        settings.choice_of_templates(),
        settings.choice_of_stages(),
        settings.choice_of_chunks(),
        mock.patch("sferic.entry.WALKS_BEFORE_COMPILING", 0),  # every cached call checks its guards in C
    ):
        warnings.filterwarnings("error", message=f"(?!.*{_HANDLED_ERROR}).*[Ss]feric")
        if not is_strict:  # as with a transform, the call may run eagerly as a whole
            warnings.filterwarnings("ignore", message="Sferic runs program eagerly")
        compiled, allowed = (
            _exported(jitted, program, settings) if settings.mode == "export" else (jitted, {})
        )
        for number, (_, length, *_) in enumerate(settings.calls):
            if settings.frozen and number == 2:
                _change_weights(program)
            with _noting_stated_refusals(covered, f"in call {number}", also=allowed):
                covered |= _compare_call(program, compiled, settings, number)
                evidence.gather(compiled, length, "gradients" in covered)
    assert_no_internal_error(jitted)
    return covered | evidence.found


@contextlib.contextmanager
def _noting_stated_refusals(covered, *notes, also=()):
    try:
        yield
    except Exception as error:
        refusals = {name for text, name in (_STATED_REFUSALS | dict(also)).items() if text in str(error)}
        if not refusals:
            for note in notes:
                error.add_note(note)
            raise
        covered |= refusals


def _exported(jitted, program, settings):
    example = dataclasses.replace(settings, calls=[settings.calls[0][:2]])
    with tempfile.TemporaryDirectory() as folder, settings.scope():
        with warnings.catch_warnings(record=True) as said:
            warnings.filterwarnings("always", message="Sferic: the export assumes")
            sferic.export(jitted, tuple(_Run(program, example, 0).arguments.values()), folder)
        return sferic.load(folder), _ASSUMING if said else {}


@contextlib.contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _compare_call(program, compiled, settings, number):
    """Torch's own attention gets wrong gradients from transposed saved tensors, so eager keeps its own.

    But a call whose handler has caught an operator's error is eager's itself, and shares that fault.
    """
    if settings.saved != "transposed":
        return _compare_with(program, compiled, settings, settings, number)
    try:
        unhooked = dataclasses.replace(settings, saved=Settings.saved)
        return _compare_with(program, compiled, settings, unhooked, number)
    except Exception:
        if "bad labels" not in settings.calls[number] or not sferic.stats(compiled).fallbacks:
            raise
    return _compare_with(program, compiled, settings, settings, number)


def _compare_with(program, compiled, settings, for_eager, number):
    def disturbed(trial, with_gradients):
        mode = Disturbed(trial)
        run = _Run(program, for_eager, number, mode)
        with mode:
            run.forward(program)
            return run.backward() if with_gradients else run.tensors

    ours = _Run(program, settings, number)
    try:
        eagers = _Run(program, for_eager, number).forward(program)
    except Exception as error:  # at these sizes, or with these values
        with _threads(settings.threads):
            expect_error(ours.forward, [compiled], error)
        return {"an error"}
    with _threads(settings.threads):
        ours.forward(compiled)
    covered = compare_within_spread(ours.tensors, eagers.tensors, lambda trial: disturbed(trial, False))
    assert ours.aliasing == eagers.aliasing, "the aliasing differs"
    if settings.mode != "gradients":
        return covered
    try:
        expected = eagers.backward()
    except _BACKWARD_ERRORS:  # something that it saved was spoiled, which need not hold for ours
        with contextlib.suppress(*_BACKWARD_ERRORS), _threads(settings.threads):
            ours.backward()
        return covered | {"a backward pass that eager refuses"}
    try:
        with _threads(settings.threads):
            got = ours.backward()
    except _BACKWARD_ERRORS:
        if settings.saved not in _ABUSES:
            raise
        return covered | {"a backward pass that refuses spoiled tensors, where eager's does not"}
    assert ours.hooks_fired == eagers.hooks_fired, (
        f"hooks fire as {ours.hooks_fired}, not {eagers.hooks_fired}"
    )
    covered |= compare_within_spread(got, expected, lambda trial: disturbed(trial, True), has_layout=False)
    return covered | {"gradients"}
