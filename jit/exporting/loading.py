"""Run an export. Nothing here traces, and nothing depends on how the export was made."""

from __future__ import annotations

import contextlib
import functools
import os
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sferic.executors.c.compiler import find_compiler
from sferic.executors.kernels.cache import cache_folder
from sferic.executors.kernels.parallel import results_in_parallel
from sferic.executors.results import backed, restride
from sferic.executors.writes import note_writes
from sferic.exporting import arguments, folder, runtime
from sferic.exporting.folder import ExportError
from sferic.exporting.matching import Found, Matcher
from sferic.exporting.runtime import Mismatch
from sferic.exporting.weights import WeightLayouts, Weights, dtype_named, load_weights, weights_in
from sferic.ir.mode import current_autocast
from sferic.ir.private import torch_private
from sferic.ir.runtime import randomness
from sferic.ir.runtime.overlap import LieApart
from sferic.ir.runtime.snapshots import Snapshot

_MOST_REASONS = 3
_strides_for = functools.lru_cache(arguments.strides_for)


def load(path: str | os.PathLike[str], *, kernels: bool = True) -> Exported:
    """A function that runs the export in the folder `path`.

    An export is code, and loading it runs that code: load only what you trust.

    kernels: whether to build its fused kernels. Without them, torch runs every operation.
    """
    root = Path(path).expanduser().absolute()
    manifest = folder.read_verified(root)
    _check_requirements(root, manifest)
    with _plain_torch(), torch.inference_mode(False):
        weights = load_weights(root / folder.WEIGHTS, manifest["weights"])
    files = {name: (root / name).read_bytes() for name in manifest["files"] if name != folder.WEIGHTS}
    return _assemble(_Code(root, manifest, files), weights, kernels)


def _unpickle(
    path: str, manifest: dict[str, Any], files: dict[str, bytes], memories: dict[str, Any], kernels: bool
) -> Exported:
    """Pickles name this function. They hold what the folder does, with the weights as they had become."""
    folder.check_version(root := Path(path), manifest)
    _check_requirements(root, manifest)
    with _plain_torch(), torch.inference_mode(False):
        weights = weights_in(memories.__getitem__, manifest["weights"])
    return _assemble(_Code(root, manifest, files), weights, kernels)


class _Code(NamedTuple):
    """All of a folder but its weights. `root` is only for messages, since the folder may be gone."""

    root: Path
    manifest: dict[str, Any]
    files: dict[str, bytes]

    def run(self, file: str, names: dict[str, Any]) -> dict[str, Any]:
        path = self.root / file
        namespace = {"__name__": f"sferic_export_{path.stem}", "__file__": str(path), **names}
        exec(compile(self.files[file], path, "exec", dont_inherit=True), namespace)
        return namespace


def _assemble(code: _Code, weights: dict[str, torch.Tensor], kernels: bool) -> Exported:
    manifest = code.manifest
    built = _build_kernels(code) if kernels and manifest["kernels"] else None
    names = {
        "Mismatch": Mismatch,
        "Record": runtime.Record,
        "named_tuple": runtime.named_tuple,
        "code": runtime.code,
        "instance": runtime.instance,
        "restride": restride,
        "kernels": built,
    }

    def examples_of(filename: str, runs_first: bool) -> list[_Example]:
        program = code.run(filename, names)
        for prepare in program.get("_preparations", ()) if runs_first else ():
            with _plain_torch():
                prepare(weights)
        return [_Example(spec, program[spec["function"]], weights) for spec in manifest["programs"][filename]]

    fused = examples_of(folder.FUSED_PROGRAM, True) if built else []
    return Exported(code, kernels, weights, examples_of(folder.TORCH_PROGRAM, not built), fused)


def _check_requirements(root: Path, manifest: dict[str, Any]) -> None:
    for device in manifest["devices"]:
        try:
            torch.empty(0, device=device)
        except (AssertionError, RuntimeError) as error:
            raise ExportError(f"the export {root} needs the device {device}: {error}") from error
    for name in manifest["operators"]:
        try:
            functools.reduce(getattr, name.split("."), torch.ops)
        except AttributeError:
            remedy = (
                f"it was made with torch {manifest['torch_version']}"
                if name.startswith("aten.")
                else "import the library that defines it first"
            )
            raise ExportError(f"the export {root} needs the operator {name}: {remedy}") from None


def _build_kernels(code: _Code) -> types.SimpleNamespace | None:
    names = code.manifest["kernels"]

    def load_c(*files: str) -> Any:
        text = "\n".join(code.files[f"{folder.KERNELS}/{name}"].decode() for name in files)
        return find_compiler().load_whole(text, cache_folder("c"))

    @functools.cache
    def load_python(file: str) -> dict[str, Any]:
        names = {
            "load_c": load_c,
            "load_python": load_python,
            "restride": restride,
            "note_writes": note_writes,
        }
        return code.run(f"{folder.KERNELS}/{file}", names)

    def build(name: str) -> Any:
        return load_python(f"{name}.py")["run"]

    try:
        return types.SimpleNamespace(**dict(zip(names, results_in_parallel(build, names))))
    except Exception as error:
        warnings.warn(
            f"Sferic cannot build the kernels of {code.root}: {error}. "
            "Torch runs the export, without fusion.",
            stacklevel=4,
        )
        return None


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The program's casts and devices are written out, so autocast and a default device must not add any."""
    no_autocast = torch_private.no_autocast if current_autocast() else contextlib.nullcontext
    with torch_private.no_torch_function(), torch.no_grad(), no_autocast():
        yield


class Exported:
    """Call it as you would the original. `weights` has its tensors by name, buffers that it updates too."""

    def __init__(
        self,
        code: _Code,
        kernels: bool,
        weights: dict[str, Any],
        plain: list[_Example],
        fused: list[_Example],
    ) -> None:
        self._code, self._wants_kernels, manifest = code, kernels, code.manifest
        self.weights = types.MappingProxyType(weights)
        self.uses_kernels = bool(fused)
        self._name, self._parameters = manifest["name"], manifest["parameters"]
        self._default_dtype = dtype_named(manifest["default_dtype"])
        self._plain, self._fused = plain, fused
        self._layouts = WeightLayouts(weights)

    def __reduce__(self) -> Any:
        """Pickle alone would not keep the memory that weights share."""
        self._layouts.enforce()
        stored, (root, manifest, files) = Weights(), self._code
        stored.tensors, stored.keeps_offsets = dict(self.weights), True
        with _plain_torch():
            return _unpickle, (
                str(root),
                manifest | {"weights": stored.specs()},
                files,
                stored.memories(),
                self._wants_kernels,
            )

    def __repr__(self) -> str:
        return f"<export of {self._name}({', '.join(self._plain[0].arguments)})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = arguments.name_arguments(self._name, self._parameters, args, kwargs)
        if torch.get_default_dtype() is not self._default_dtype:
            raise RuntimeError(
                f"{self._name} was exported under the default dtype {self._default_dtype}, "
                f"and torch's is now {torch.get_default_dtype()}"
            )
        self._layouts.enforce()
        for example in self._fused:
            with contextlib.suppress(Mismatch):  # torch covers all that the kernels do, and perhaps more
                return example.run(example.accept(named))
        unfit: list[Mismatch] = []
        abandoned: list[Mismatch] = []
        for example in self._plain:
            found = None
            try:
                found = example.accept(named)
                return example.run(found)
            except Mismatch as mismatch:
                (unfit if found is None else abandoned).append(mismatch)
        raise self._error(abandoned or unfit)  # an example that took the arguments says best what is wrong

    def _error(self, mismatches: list[Mismatch]) -> Exception:
        errors = {mismatch.error for mismatch in mismatches}
        reasons = "; or ".join(list(dict.fromkeys(map(str, mismatches)))[:_MOST_REASONS])
        error = errors.pop() if len(errors) == 1 else ValueError
        return error(f"the export of {self._name} does not cover this call: {reasons}")


class _Example:
    def __init__(self, spec: dict[str, Any], function: Callable[..., Any], weights: dict[str, Any]) -> None:
        self.arguments = spec["arguments"]
        self._spec, self._function, self._weights = spec, function, weights
        self._matcher = Matcher(self.arguments)
        self._orders = {place: tuple(tensor["order"]) for place, tensor in self._matcher.tensors.items()}
        self._passed = [*self._orders, *spec.get("passed", ())]
        self._apart = spec.get("apart_arguments", []), spec.get("apart_weights", [])
        self._others = (
            [p for p in self._orders if p not in self._apart[0]],
            [n for n in weights if n not in self._apart[1]],
        )
        has_fixed_sizes = all(None not in tensor["shape"] for tensor in self._matcher.tensors.values())
        self._lie_apart = LieApart(sum(map(len, self._apart)), has_fixed_sizes)
        devices = [torch.device(name) for name in spec["restored_generators"]]
        self._generators = randomness.generators((), devices) if devices else []

    def accept(self, named: dict[str, Any]) -> Found:
        """What the function takes is among this."""
        found = self._matcher.match(named)
        self._check(found)
        found.update({place: self._laid_out(place, found) for place in self._orders})
        if any(self._apart) and not self._lie_apart(
            *self._pick(found, *self._apart), *self._pick(found, *self._others)
        ):
            raise Mismatch("what a kernel writes must share no memory with other tensors")
        return found

    def run(self, found: Found) -> Any:
        """If this raises Mismatch, it has changed nothing."""
        with _plain_torch():
            at_risk = [found[place] for place in self._spec["restored_arguments"]]
            at_risk += [self._weights[name] for name in self._spec["restored_weights"]]
            snapshot = Snapshot(self._generators, at_risk)
            try:
                return self._function(self._weights, *map(found.__getitem__, self._passed))
            except Mismatch:
                snapshot.restore()
                raise

    def _pick(self, found: Found, places: list[str], names: list[str]) -> list[torch.Tensor]:
        return [*map(found.__getitem__, places), *map(self._weights.__getitem__, names)]

    def _check(self, found: Found) -> None:
        def has_repeats(places: Collection[str]) -> bool:
            return len({id(found[place]) for place in places}) < len(places)

        for place in self._orders if torch.is_grad_enabled() else ():
            if found[place].requires_grad:
                raise Mismatch(
                    f"{place} needs gradients, which an export lacks: use torch.no_grad() or detach()"
                )
        if self._spec["tells_tensors_apart"] and has_repeats(self._orders):
            raise Mismatch("no tensor may be passed twice, since none was in the example")
        if self._spec.get("tells_holders_apart") and has_repeats(self._matcher.mutable):
            raise Mismatch("no list, dict or object may be passed twice, since none was in the example")

    def _laid_out(self, place: str, given: Found) -> torch.Tensor:
        """The tensor with the example's strides, copied if need be."""
        tensor, order = given[place], self._orders[place]
        strides = _strides_for(tensor.shape, order)
        if self._spec["reads_offsets"] and (tensor.storage_offset() or tensor.stride() != strides):
            raise Mismatch(f"{place} must have strides {strides} and no storage offset, which the call reads")
        tensor = backed(tensor)
        if not (tensor.is_conj() or tensor.is_neg()):
            if tensor.stride() == strides:
                return tensor
            if tensor.permute(order).is_contiguous():
                return tensor.as_strided(tensor.shape, strides)
        written = {torch_private.storage_identity(given[other]) for other in self._spec["written_arguments"]}
        if torch_private.storage_identity(tensor) in written:
            raise Mismatch(f"the memory of {place} is written, so it must have strides {strides}")
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
