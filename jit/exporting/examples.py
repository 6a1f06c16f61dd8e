"""Turn a traced call into a function of the export, and its entry in the manifest."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sferic.exporting import arguments, holders, results
from sferic.exporting.calls import ExampleCall
from sferic.exporting.capturing import Capture
from sferic.exporting.folder import ExportError
from sferic.exporting.kernels import Kernels
from sferic.exporting.other_sides import Decision, decisions_of
from sferic.exporting.other_sizes import Group, SizeAssumptions
from sferic.exporting.preparing import Preparations
from sferic.exporting.printing import ProgramPrinter
from sferic.exporting.updates import Updates
from sferic.exporting.weights import Weights
from sferic.ir.layout import Layout
from sferic.ir.private.torch_private import storage_identity
from sferic.ir.proxies import NumberProxy, Proxy, TensorProxy
from sferic.ir.sizes import identity, is_static, simplified
from sferic.ir.symbols import Effect
from sferic.tracing.ambient import default_device
from sferic.tracing.variation import marked_dims


class Example:
    """`spec`, `devices` and `operators` are complete once `function` has been called."""

    def __init__(self, capture: Capture, named: dict[str, Any], weights: Weights, kernels: Kernels) -> None:
        self.capture, self._named, self._weights = capture, named, weights
        self._printer = ProgramPrinter(capture.trace, weights, kernels)
        self.call, inputs = capture.call, capture.inputs.items()
        self._proxies: dict[int, Any] = {id(real): p for p, real in inputs if type(p) is not NumberProxy}
        self._tensors = arguments.distinct_tensors(named)
        self.place_names = names = dict(zip(self.call.places(), holders.places(named)))
        self._numbers = {names[str(s)]: p for p, s in capture.sources.items() if type(p) is NumberProxy}
        self._described = arguments.describe_all(named, self._numbers)
        for place, tensor in self._tensors.items():
            self._proxies.setdefault(id(tensor), Proxy(place))  # for those that the trace does not take
        self._parameters = {place: self._proxies[id(tensor)] for place, tensor in self._tensors.items()}
        self.spec: dict[str, Any] = {"arguments": self._with_symbolic_sizes(), **self._sensitivities()}
        self.devices = {str(tensor.device) for tensor in self._tensors.values()}
        self.operators = self._printer.operators

    def symbolic_sizes(self) -> list[Group]:
        """With the integers of the state. Each group is one variable."""
        places, groups = self.call.places(), collections.defaultdict[Any, set[Any]](set)
        for dim in self.call.sizes():
            if dim.dim is None and (number := self._numbers.get(self.place_names[dim.place])) is not None:
                groups[number].add(dim)
            elif dim.dim is not None:  # a tensor that the trace does not take has no shape
                shape = getattr(self._proxies[id(places[dim.place])], "shape", None)
                if shape is not None and not is_static(shape[dim.dim]):
                    groups[identity(shape[dim.dim])].add(dim)
        return list(map(frozenset, groups.values()))

    @functools.cached_property
    def size_assumptions(self) -> SizeAssumptions:
        return SizeAssumptions(self.call, self.symbolic_sizes(), self.capture.guards)

    @functools.cached_property
    def decisions(self) -> list[Decision]:
        return decisions_of(self.capture.trace)

    @functools.cached_property
    def kind(self) -> str:
        """Equal for examples whose arguments differ only in their sizes."""
        described = copy.deepcopy(self._described)
        for spec in arguments.tensor_specs(described.values()):
            spec["shape"] = spec["order"] = len(spec["shape"])
        return repr((described, list(self.call.sizes())))

    def draft(self) -> Example:
        """One that can be printed without adding to the export."""
        return Example(self.capture, self._named, Weights(), Kernels())

    def _with_symbolic_sizes(self) -> dict[str, Any]:
        """The description of the arguments, with None for each size that the function checks itself."""
        described = copy.deepcopy(self._described)
        for spec, (place, proxy) in zip(arguments.tensor_specs(described.values()), self._parameters.items()):
            if isinstance(proxy, TensorProxy):
                spec["shape"] = [simplified(size) if is_static(size) else None for size in proxy.shape]
            else:  # the call does not look at it
                marks = marked_dims(self._tensors[place])
                spec["shape"] = [None if dim in marks else size for dim, size in enumerate(spec["shape"])]
        return described

    def fixed_marks(self) -> list[str]:
        """The dimensions that were marked as dynamic, and that the trace could not leave open."""
        specs = arguments.tensor_specs(self.spec["arguments"].values())
        sizes = [
            f"{place}.shape[{dim}] == {spec['shape'][dim]}"
            for (place, tensor), spec in zip(self._tensors.items(), specs)
            for dim in sorted(marked_dims(tensor))
            if spec["shape"][dim] is not None
        ]
        state = {self.place_names[at]: x for at, x in self.call.places().items() if at in self.call.state}
        numbers = {at: x for at, x in state.items() if type(x) in (int, float) and at not in self._numbers}
        return [*sizes, *(f"{place} == {number}" for place, number in numbers.items())]

    def successor(self) -> ExampleCall | None:
        """The call with the arguments as this one leaves them, if it changes any."""
        before, updates = self.call.places(), Updates(self._named)
        with self.capture.rehearsal() as (_, returned):
            made: dict[int, Any] = {key: p for key, p in returned.items() if p not in self.capture.inputs}
            shapes = {key: tuple(map(simplified, proxy.shape)) for key, proxy in made.items()}
            return self.call.successor(before, shapes) if updates.changed() else None

    def _sensitivities(self) -> dict[str, bool]:
        """What the trace depends on that the description of the arguments does not say."""
        alike: dict[Layout, torch.Tensor] = {}
        tensors, notices = self._tensors.values(), self.capture.notices
        merged = {id(x): alike.setdefault(Layout.of(x), x) for x in tensors}
        shifted = {id(x): x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1) for x in tensors}
        return {"tells_tensors_apart": notices(merged), "reads_offsets": notices(shifted)}

    def _weight_name(self, proxy: Proxy) -> str:
        return self._weights.name(
            self.capture.inputs[proxy], ".".join(self.capture.sources[proxy].path) or "tensor"
        )

    def function(self, name: str, examples: Sequence[Example], preparations: Preparations) -> str:
        """Its source. What it changes, any of the `examples` may read in the next call."""
        printer, trace = self._printer, self.capture.trace
        used = {operand for bound in trace.bound_symbols for operand in bound.operands}
        used.update(trace.preparation.args if trace.preparation else ())
        weights = {
            proxy: self._weight_name(proxy)
            for proxy in trace.given_args
            if proxy in used and isinstance(proxy, TensorProxy) and proxy not in self._parameters.values()
        }
        updates = Updates(self._named)
        ending = self._ending(examples, {*weights, *self._parameters.values()}, updates)
        passed = {place: printer.value(proxy) for place, proxy in self._numbers.items()} | updates.passed
        has_objects = any(holders.kind_of(value) == "object" for value in self.call.places().values())
        self.spec = {"function": name, **self.spec, **self._effects(weights), "passed": list(passed)}
        self.spec["tells_holders_apart"] = has_objects or bool(updates.passed)
        parameters = ["weights", *map(printer.value, self._parameters.values()), *passed.values()]
        lines = [
            f"def {name}({', '.join(parameters)}):",
            *(f"{printer.value(p)} = weights[{key!r}]  # {p.describe()}" for p, key in weights.items()),
            *printer.size_checks(self.capture.guards, self._spelled_sources()),
            *self._prepared(weights, examples, preparations),
            *printer.body(as_operators=default_device() is not None),
            *ending,
        ]
        return "\n    ".join(lines) + "\n"

    def _prepared(self, weights: Any, examples: Sequence[Example], preparations: Preparations) -> list[str]:
        if (preparation := self.capture.trace.preparation) is None:
            return []
        changed = {memory for example in examples for memory in self._memory_changed_by(example)}
        changing = {p for p in preparation.args if storage_identity(self.capture.inputs[p]) in changed}
        self.devices.update(str(tensor.device) for tensor in preparation.output)
        operators = preparation.bound_symbols
        self._weights.keeps_offsets |= any("as_strided" in op.sym.name for op in operators)
        return preparations.lines(preparation, weights, changing, self._printer.for_trace)

    def _memory_changed_by(self, other: Example) -> set[int]:
        """The storages that the other call writes, and those of this one's weights that it replaces."""
        capture = other.capture
        written = capture.trace.written_storages()
        changed = [x for p, x in capture.inputs.items() if type(p) is TensorProxy and p.storage in written]
        with capture.rehearsal():
            changed += [self._weights.tensors[name] for name, _ in self._replaced_weights()]
        return set(map(storage_identity, changed))

    def _spelled_sources(self) -> dict[Any, Any]:
        is_given = {*self._parameters.values(), *self._numbers.values()}
        return {s: p if p in is_given else self.capture.inputs[p] for p, s in self.capture.sources.items()}

    def _ending(self, examples: Sequence[Example], variables: set[Proxy], updates: Updates) -> list[str]:
        """The lines that build the result, and change the arguments and the model as the call does."""
        with self.capture.rehearsal() as (result, returned):
            proxies = {key: proxy for key, proxy in self._proxies.items() if proxy in variables} | returned

            def leaf(value: Any, place: str) -> str:
                return self._printer.literal(proxies.get(id(value), value), place)

            lines, replaced = updates.lines(leaf), {}
            for name, new in (pair for example in examples for pair in example._replaced_weights()):
                if not getattr(proxies.get(id(new)), "layout", Layout.of(new)).is_static:
                    raise ExportError(f"the call gives {name} a dynamic size, and a weight's shape is fixed")
                layout = self._printer.arguments([tuple(new.shape), new.stride(), new.dtype])
                replaced[name] = f"{name!r}: restride({leaf(new, name)}, {layout})"
            spelled = results.spell(result, "the result", leaf, updates.variable)
        if not replaced:
            return [*lines, f"return {spelled}"]
        replacing = f"weights.update({{{', '.join(replaced.values())}}})"
        return [*lines, f"result = {spelled}", replacing, "return result"]

    def _replaced_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for proxy, now in self.capture.load().items():
            # A NumPy array gives a new tensor over the same memory each time.
            if isinstance(proxy, TensorProxy) and _look(now) != _look(self.capture.inputs[proxy]):
                yield self._weight_name(proxy), now

    def _effects(self, weights: dict[TensorProxy, str]) -> dict[str, list[str]]:
        """What the function writes, and what the loader must take back if it raises Mismatch."""
        written: set[Any] = set()
        drawn: set[str] = set()
        at_risk, drawn_early = written.copy(), drawn.copy()
        for bound in self.capture.trace.bound_symbols:
            devices = {str(p.device) for p in (*bound.operands, *bound.results) if isinstance(p, TensorProxy)}
            self.devices |= devices
            written |= {tensor.storage for tensor in bound.writes}
            drawn |= devices if bound.effects & (Effect.RANDOM | Effect.OPAQUE) else set()
            if Effect.EXITS in bound.effects:
                at_risk, drawn_early = written.copy(), drawn.copy()
            self._weights.keeps_offsets |= any("as_strided" in op.sym.name for op in bound.operators())
        storages = {place: getattr(proxy, "storage", None) for place, proxy in self._parameters.items()}
        apart = written & self.capture.trace.apart
        return {
            "apart_arguments": [place for place, storage in storages.items() if storage in apart],
            "apart_weights": [name for proxy, name in weights.items() if proxy.storage in apart],
            "written_arguments": [place for place, storage in storages.items() if storage in written],
            "restored_arguments": [place for place, storage in storages.items() if storage in at_risk],
            "restored_weights": [name for proxy, name in weights.items() if proxy.storage in at_risk],
            "restored_generators": sorted(drawn_early),
        }


def _look(tensor: torch.Tensor) -> tuple[int, Layout]:
    return tensor.data_ptr(), Layout.of(tensor)
