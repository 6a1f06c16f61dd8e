"""Turn a traced call into a function of the export, and its entry in the manifest."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sferic.exporting import arguments, results
from sferic.exporting.calls import Place
from sferic.exporting.capturing import Capture
from sferic.exporting.folder import ExportError
from sferic.exporting.kernels import Kernels
from sferic.exporting.preparing import Preparations
from sferic.exporting.printing import ProgramPrinter
from sferic.exporting.weights import Weights
from sferic.ir.layout import Layout
from sferic.ir.private.torch_private import storage_identity
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import identity, is_static, simplified
from sferic.ir.symbols import Effect
from sferic.tracing.ambient import default_device
from sferic.tracing.variation import marked_dims


class Example:
    """`spec`, `devices` and `operators` are complete once `function` has been called."""

    def __init__(self, capture: Capture, named: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        self._capture, self._named, self._weights = capture, named, weights
        self._printer = ProgramPrinter(capture.trace, weights, kernels.name_of)
        self._proxies: dict[int, Any] = {id(real): proxy for proxy, real in capture.inputs.items()}
        self._tensors: dict[str, torch.Tensor] = {}
        self._described = arguments.describe_all(named, self._tensors)
        for place, tensor in self._tensors.items():
            self._proxies.setdefault(id(tensor), Proxy(place))  # for those that the trace does not take
        self._parameters = {place: self._proxies[id(tensor)] for place, tensor in self._tensors.items()}
        self.spec: dict[str, Any] = {"arguments": self._with_symbolic_sizes(), **self._sensitivities()}
        self.devices = {str(tensor.device) for tensor in self._tensors.values()}
        self.operators = self._printer.operators

    def symbolic_sizes(self) -> list[set[Place]]:
        places = collections.defaultdict(set)
        for place, proxy in self._parameters.items():
            for dim, size in enumerate(getattr(proxy, "shape", ())):
                if not is_static(size):
                    places[identity(size)].add((id(self._tensors[place]), dim))
        return list(places.values())

    def _with_symbolic_sizes(self) -> dict[str, Any]:
        """The description of the arguments, with None for each size that the function checks itself."""
        described = copy.deepcopy(self._described)
        for spec, proxy in zip(arguments.tensor_specs(described.values()), self._parameters.values()):
            shape = proxy.shape if isinstance(proxy, TensorProxy) else spec["shape"]
            spec["shape"] = [simplified(size) if is_static(size) else None for size in shape]
        return described

    def fixed_marks(self) -> list[str]:
        """The dimensions that were marked as dynamic, and that the trace could not leave open."""
        specs = arguments.tensor_specs(self.spec["arguments"].values())
        return [
            f"{place}.shape[{dim}] == {spec['shape'][dim]}"
            for (place, tensor), spec in zip(self._tensors.items(), specs)
            for dim in sorted(marked_dims(tensor))
            if spec["shape"][dim] is not None
        ]

    def _sensitivities(self) -> dict[str, bool]:
        """What the trace depends on that the description of the arguments does not say."""
        alike: dict[Layout, torch.Tensor] = {}
        tensors, notices = self._tensors.values(), self._capture.notices
        merged = {id(x): alike.setdefault(Layout.of(x), x) for x in tensors}
        shifted = {id(x): x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1) for x in tensors}
        return {"tells_tensors_apart": notices(merged), "reads_offsets": notices(shifted)}

    def _weight_name(self, proxy: Proxy) -> str:
        return self._weights.name(
            self._capture.inputs[proxy], ".".join(self._capture.sources[proxy].path) or "tensor"
        )

    def function(self, name: str, examples: Sequence[Example], preparations: Preparations) -> str:
        """Its source. What it changes, any of the `examples` may read in the next call."""
        printer, trace = self._printer, self._capture.trace
        used = {operand for bound in trace.bound_symbols for operand in bound.operands}
        used.update(trace.preparation.args if trace.preparation else ())
        weights = {
            proxy: self._weight_name(proxy)
            for proxy in trace.given_args
            if proxy in used and isinstance(proxy, TensorProxy) and proxy not in self._parameters.values()
        }
        self.spec = {"function": name, **self.spec, **self._effects(weights)}
        lines = [
            f"def {name}({', '.join(['weights', *map(printer.value, self._parameters.values())])}):",
            *(f"{printer.value(p)} = weights[{key!r}]  # {p.describe()}" for p, key in weights.items()),
            *printer.size_checks(self._capture.guards, self._spelled_sources()),
            *self._prepared(weights, examples, preparations),
            *printer.body(as_operators=default_device() is not None),
            *self._ending(examples, {*weights, *self._parameters.values()}),
        ]
        return "\n    ".join(lines) + "\n"

    def _prepared(self, weights: Any, examples: Sequence[Example], preparations: Preparations) -> list[str]:
        if (preparation := self._capture.trace.preparation) is None:
            return []
        changed = {memory for example in examples for memory in self._memory_changed_by(example)}
        changing = {p for p in preparation.args if storage_identity(self._capture.inputs[p]) in changed}
        self.devices.update(str(tensor.device) for tensor in preparation.output)
        operators = preparation.bound_symbols
        self._weights.keeps_offsets |= any("as_strided" in op.sym.name for op in operators)
        return preparations.lines(preparation, weights, changing, self._printer.for_trace)

    def _memory_changed_by(self, other: Example) -> set[int]:
        """The storages that the other call writes, and those of this one's weights that it replaces."""
        capture = other._capture
        written = capture.trace.written_storages()
        changed = [x for p, x in capture.inputs.items() if type(p) is TensorProxy and p.storage in written]
        with capture.rehearsal():
            changed += [self._weights.tensors[name] for name, _ in self._replaced_weights()]
        return set(map(storage_identity, changed))

    def _spelled_sources(self) -> dict[Any, Any]:
        is_given = set(self._parameters.values())
        return {s: p if p in is_given else self._capture.inputs[p] for p, s in self._capture.sources.items()}

    def _ending(self, examples: Sequence[Example], variables: set[Proxy]) -> list[str]:
        """The lines that build the result, and replace the model's tensors as the call does."""
        with self._capture.rehearsal() as (result, returned):
            proxies = {key: proxy for key, proxy in self._proxies.items() if proxy in variables} | returned

            def leaf(value: Any, place: str) -> str:
                return self._printer.literal(proxies.get(id(value), value), place)

            now: dict[str, torch.Tensor] = {}
            is_alike = arguments.describe_all(self._named, now) == self._described
            if not is_alike or any(now[place] is not tensor for place, tensor in self._tensors.items()):
                raise ExportError(
                    "the call changes a list or a dict among its arguments, and an export cannot"
                )
            updates = {}
            for name, new in (pair for example in examples for pair in example._replaced_weights()):
                if not getattr(proxies.get(id(new)), "layout", Layout.of(new)).is_static:
                    raise ExportError(f"the call gives {name} a dynamic size, and a weight's shape is fixed")
                layout = self._printer.arguments([tuple(new.shape), new.stride(), new.dtype])
                updates[name] = f"{name!r}: restride({leaf(new, name)}, {layout})"
            spelled = results.spell(result, "the result", leaf)
        if not updates:
            return [f"return {spelled}"]
        return [f"result = {spelled}", f"weights.update({{{', '.join(updates.values())}}})", "return result"]

    def _replaced_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for proxy, now in self._capture.load().items():
            # A NumPy array gives a new tensor over the same memory each time.
            if isinstance(proxy, TensorProxy) and _look(now) != _look(self._capture.inputs[proxy]):
                yield self._weight_name(proxy), now

    def _effects(self, weights: dict[TensorProxy, str]) -> dict[str, list[str]]:
        """What the function writes, and what the loader must take back if it raises Mismatch."""
        written: set[Any] = set()
        drawn: set[str] = set()
        at_risk, drawn_early = written.copy(), drawn.copy()
        for bound in self._capture.trace.bound_symbols:
            devices = {str(p.device) for p in (*bound.operands, *bound.results) if isinstance(p, TensorProxy)}
            self.devices |= devices
            written |= {tensor.storage for tensor in bound.writes}
            drawn |= devices if bound.effects & (Effect.RANDOM | Effect.OPAQUE) else set()
            if Effect.EXITS in bound.effects:
                at_risk, drawn_early = written.copy(), drawn.copy()
            self._weights.keeps_offsets |= any("as_strided" in op.sym.name for op in bound.operators())
        storages = {place: getattr(proxy, "storage", None) for place, proxy in self._parameters.items()}
        return {
            "written_arguments": [place for place, storage in storages.items() if storage in written],
            "restored_arguments": [place for place, storage in storages.items() if storage in at_risk],
            "restored_weights": [name for proxy, name in weights.items() if proxy.storage in at_risk],
            "restored_generators": sorted(drawn_early),
        }


def _look(tensor: torch.Tensor) -> tuple[int, Layout]:
    return tensor.data_ptr(), Layout.of(tensor)
