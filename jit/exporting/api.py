"""`export`: trace the examples, and write what they do to a folder."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from sferic.api import jit
from sferic.executors import Executor
from sferic.executors.torch_executor import torch_executor
from sferic.exporting import folder
from sferic.exporting.arguments import describe_all, name_arguments
from sferic.exporting.calls import ExampleCall
from sferic.exporting.capturing import Capture
from sferic.exporting.covering import covering
from sferic.exporting.examples import Example
from sferic.exporting.kernels import Kernels
from sferic.exporting.preparing import Preparations
from sferic.exporting.printing import HEADER
from sferic.exporting.weights import Weights
from sferic.function import JittedFunction
from sferic.ir.names import identifier
from sferic.module import JittedModule
from sferic.options import Options


def export(
    fn_or_module: Any,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    more_examples: Iterable[Any] = (),
) -> None:
    """Write a folder that `sferic.load` runs for inference, without the model's code and without tracing.

    fn_or_module: if it is jitted, its executors and transforms are used.
    example_args: a tuple of arguments, or a mapping of keyword arguments. Nothing in it, or in the model,
        is changed. If the call updates an argument, such as a cache, the export takes the updated one too.
    path: a new or an empty folder, or that of an earlier export, whose other files are kept.
    kwargs: further keyword arguments, for every example.
    more_examples: like `example_args`, for other shapes, constants or branches on tensors' values.
    """
    if not callable(fn_or_module):
        raise TypeError(f"sferic.export takes a function or an nn.Module, got {type(fn_or_module).__name__}")
    target = Path(path).expanduser().resolve()
    folder.files_to_replace(target)  # fails before the slow part
    fn, options = _unwrapped(fn_or_module)
    name, parameters = getattr(fn, "__name__", type(fn).__name__), _parameters_of(fn)
    calls = [ExampleCall.of(example, kwargs or {}) for example in (example_args, *more_examples)]
    weights, kernels = Weights(), Kernels()

    def example_of(call: ExampleCall, executors: Iterable[Executor] = ()) -> Example:
        lowering = dataclasses.replace(options, executors=(*executors, torch_executor))
        named = name_arguments(name, parameters, call.args, call.kwargs)
        return Example(Capture(name, fn, call, lowering), named, weights, kernels)

    for call in calls:
        describe_all(name_arguments(name, parameters, call.args, call.kwargs))  # may refuse them
    with torch.no_grad():
        plain = covering(calls, example_of, all_dynamic=options.dynamic is True)
        programs = {folder.TORCH_PROGRAM: plain}
        if fusers := [e for e in options.executors if type(e).export is not Executor.export]:
            # Traced again, since a kernel may assume things about sizes that the first program must not.
            # Those with fewer dynamic sizes go first: a call that is not theirs finds that out soonest.
            ordered = sorted(plain, key=lambda example: len(example.symbolic_sizes()))
            programs[folder.FUSED_PROGRAM] = [example_of(example.call, fusers) for example in ordered]
        files = {filename: _program(filename, name, examples) for filename, examples in programs.items()}
    if fusers and not kernels.names:
        del programs[folder.FUSED_PROGRAM], files[folder.FUSED_PROGRAM]
    files |= {f"{folder.KERNELS}/{filename}": text for filename, text in kernels.files.items()}
    examples = [example for each in programs.values() for example in each]
    manifest: dict[str, Any] = {
        "sferic_version": _version(),
        "torch_version": str(torch.__version__),
        "name": name,
        "parameters": parameters,
        "default_dtype": str(torch.get_default_dtype()),
        "devices": sorted({device for example in examples for device in example.devices}),
        "operators": sorted({operator for example in examples for operator in example.operators}),
        "kernels": kernels.names,
        "programs": {filename: [example.spec for example in each] for filename, each in programs.items()},
        "weights": weights.specs(),
    }
    with folder.writing(target, manifest) as draft:
        weights.save(draft / folder.WEIGHTS)
        for filename, text in files.items():
            (draft / filename).parent.mkdir(exist_ok=True)
            (draft / filename).write_bytes(text.encode())


def _unwrapped(target: Any) -> tuple[Any, Options]:
    jitted = target if isinstance(target, JittedFunction | JittedModule) else jit(target)
    options = (jitted.sferic_function if isinstance(jitted, JittedModule) else jitted).options
    return jitted.__wrapped__, dataclasses.replace(options, verify=False)


def _parameters_of(fn: Any) -> list[str]:
    """The names of those that may be given by position."""
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
    except (TypeError, ValueError):
        return []
    return [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _program(filename: str, name: str, examples: list[Example]) -> str:
    manner = "in torch's operations" if filename == folder.TORCH_PROGRAM else "with fused kernels"
    header, preparations = HEADER.format(f"{identifier(name)}, {manner}."), Preparations()
    functions = [
        example.function(f"example_{i}", examples, preparations) for i, example in enumerate(examples)
    ]
    return "\n\n".join([header, *preparations.definitions(), *functions])


def _version() -> str | None:
    try:
        return importlib.metadata.version("sferic")
    except importlib.metadata.PackageNotFoundError:
        return None
