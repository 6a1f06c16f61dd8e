"""Let the product of a single row share its launch with its neighbours, as a decoder's layer needs.

Other products of that row get programs of their own, whatever their numbers of results. Tiny kernels, such
as the step of a counter, run one after the other in one more program.
"""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from sferic.executors.kernels.form import Kernel
from sferic.executors.toolkit import composite, prims_of
from sferic.executors.triton.function import CONSTANTS, Function, Variant
from sferic.executors.triton.launcher import TritonLauncher, tensors_of, version_steps_of
from sferic.executors.triton.order import FARTHEST, are_in_one_mode, is_kernel, may_swap
from sferic.executors.triton.partials import Plan
from sferic.ir import BoundSymbol, TensorProxy, prims
from sferic.ir.sizes import identity

_MOST_MEMBERS = 8
_MOST_TINY_ELEMENTS = 512
_REPLACED = re.compile(r"\b(?:(?:in|out|size|value)\d+|[XR]BLOCK|STAGES)\b|tl\.program_id\(0\)")

Group = list[BoundSymbol]


class _SharedKernel(Kernel):
    """Its code is that of its members, so it has no nests."""

    @property
    def written(self) -> list[TensorProxy]:
        return self.writes


def members_of(line: BoundSymbol) -> Sequence[BoundSymbol]:
    return line.subsymbols if isinstance(line.sym.fn.kernel, _SharedKernel) else [line]


def share_launches(lines: list[BoundSymbol], executor: Any) -> list[BoundSymbol]:
    sharing = _Sharing(lines, executor)
    return sharing.lines() if sharing.products else lines


class _Sharing:
    def __init__(self, lines: list[BoundSymbol], executor: Any) -> None:
        self._lines, self._executor = lines, executor
        self._position = {line: position for position, line in enumerate(lines)}
        plain = [line for line in lines if is_kernel(line, executor) and _is_plain(line.sym.fn)]
        self.products = set(filter(_multiplies_a_row, plain))
        self._tiny = set(filter(_is_tiny, plain)) - self.products if self.products else set()
        self._launchers: dict[Any, TritonLauncher] = {}  # which the layers of a model have in common

    def lines(self) -> list[BoundSymbol]:
        moved_up = self._joined([[line] for line in self._lines])
        moved_down = self._joined(moved_up[::-1])[::-1]
        return [self._as_one_line(group) if len(group) > 1 else group[0] for group in moved_down]

    def _joined(self, groups: list[Group]) -> list[Group]:
        kept: list[Group] = []
        for group in groups:
            if (host := self._host_for(group, kept[-FARTHEST:])) is None:
                kept.append(group)
            else:
                host += group
        return kept

    def _host_for(self, guests: Group, before: list[Group]) -> Group | None:
        for group in reversed(before) if guests[0] in self.products or guests[0] in self._tiny else ():
            pairs = [(guest, other) for guest in guests for other in group]
            has_room = group[0] in self.products and len(group) + len(guests) <= _MOST_MEMBERS
            if has_room and all(self._may_share(*pair) for pair in pairs):
                return group
            if not all(may_swap(*pair, self._executor) for pair in pairs):
                break
        return None

    def _may_share(self, first: BoundSymbol, second: BoundSymbol) -> bool:
        if first.sym.fn.device != second.sym.fn.device or not are_in_one_mode(first, second):
            return False
        if first in self._tiny and second in self._tiny:
            return True
        if first in self.products and second in self.products:  # they get the same block sizes
            is_alike = _function_of(first).schedule == _function_of(second).schedule
            if not is_alike or set(first.operands).isdisjoint(second.operands):
                return False
        return may_swap(first, second, self._executor)

    def _as_one_line(self, group: Group) -> BoundSymbol:
        members = sorted(group, key=self._position.__getitem__)
        outputs = [result for member in members for result in member.results]
        inputs = list(dict.fromkeys(p for member in members for p in member.operands if p not in outputs))
        number = {tensor: position for position, tensor in enumerate((*inputs, *outputs))}
        key = tuple((member.sym.fn, *map(number.get, member.operands)) for member in members)
        if key not in self._launchers:
            kernel = _kernel(members, inputs, outputs)
            products, tiny = ([m for m in members if m in kind] for kind in (self.products, self._tiny))
            self._launchers[key] = TritonLauncher(kernel, Plan(kernel, [_function(kernel, products, tiny)]))
        launcher, host = self._launchers[key], group[0]
        return composite(
            launcher.symbol(f"{host.sym.name}_shared", self._executor),
            [*inputs, *launcher.numbers],
            {},
            outputs[0] if len(outputs) == 1 else tuple(outputs),
            members,
            mode=host.mode,
            location=host.location,
            note=host.note,
        )


def _is_plain(launcher: TritonLauncher) -> bool:
    return len(launcher.functions) == 1 and bool(launcher.made) and not launcher.errors


def _function_of(line: BoundSymbol) -> Function:
    return line.sym.fn.functions[0]


def _multiplies_a_row(line: BoundSymbol) -> bool:
    return line.sym.fn.kernel.product is None and any(p.sym.fn is prims.product for p in prims_of(line))


def _is_tiny(line: BoundSymbol) -> bool:
    function = _function_of(line)
    return (
        not function.sizes
        and all(elements <= _MOST_TINY_ELEMENTS for _, elements in function.traffic)
        and function.grid(function.candidates[0])(*function.signature(False)) == 1
        and all(tensor.storage.is_input for tensor in line.writes)
    )


def _kernel(members: Group, inputs: list[Any], outputs: list[Any]) -> Kernel:
    written = list(dict.fromkeys(tensor for member in members for tensor in member.writes))
    steps = [tensor for member in members for tensor in version_steps_of(member)]
    return _SharedKernel(inputs, outputs, [], writes=written, version_steps=steps)


def _function(kernel: Kernel, products: Group, tiny: Group) -> Function:
    """The program of the tiny kernels starts first. In a grid that is one short, it is left out."""
    names, traffic = kernel.names, []
    tensors: dict[TensorProxy, str] = {}
    sizes: dict[Any, Any] = {}
    values: dict[Any, Any] = {}
    aligned: dict[str, bool] = {}
    branches, ends = [], ["0"]
    for member in (*tiny, *products):
        function, own = _function_of(member), tensors_of(member)
        renaming = {name: tensors.setdefault(own[t], names[own[t]]) for t, name in function.tensors.items()}
        for stem, shared, given in ("size", sizes, function.sizes), ("value", values, function.values):
            for name, number in given.items():
                renaming[name], _ = shared.setdefault(identity(number), (f"{stem}{len(shared)}", number))
        aligned.update(zip(renaming.values(), function.likely_variant.aligned))
        traffic += [(own[tensor], elements) for tensor, elements in function.traffic]
        if member in tiny:
            rows, columns, _, stages = function.candidates[0]
            renaming |= dict(zip(CONSTANTS, map(str, (rows, columns, stages))))
            start, is_own, ending = "-1", "program < 0", "    tl.debug_barrier()\n"
        else:
            ends.append(f"{ends[-1]} + {_renamed(function.programs, renaming)}".removeprefix("0 + "))
            start, is_own, ending = ends[-2], f"(program >= {ends[-2]}) & (program < {ends[-1]})", ""
        body = _renamed(function.source.partition("\n")[2], renaming | {"tl.program_id(0)": "own_program"})
        branches.append(f"if {is_own}:\n    own_program = program - ({start})\n{body}{ending}")
    functions = [*map(_function_of, (*products, *tiny))]
    largest = max(map(_function_of, products), key=lambda function: max(n for _, n in function.traffic))
    sizes, values, schedule = dict(sizes.values()), dict(values.values()), f"shared_{largest.schedule}"
    parameters = [*tensors.values(), *sizes, *values, *(f"{name}: tl.constexpr" for name in CONSTANTS)]
    opening = f"program = tl.program_id(0) - tl.num_programs(0) + ({ends[-1]})\n"
    return dataclasses.replace(
        largest,
        schedule=schedule,
        source=f"def {schedule}({', '.join(parameters)}):\n"
        + textwrap.indent("".join([opening, *branches]), "    "),
        tensors=tensors,
        sizes=sizes,
        values=values,
        programs=ends[-1] + " + 1" * bool(tiny),
        extents=tuple(extent for function in functions for extent in function.extents),
        likely_variant=Variant(
            any(function.likely_variant.is_wide for function in functions),
            tuple(aligned[name] for name in (*tensors.values(), *sizes)),
        ),
        traffic=tuple(traffic),
        untimed_programs=int(bool(tiny)),
    )


def _renamed(text: str, renaming: dict[str, str]) -> str:
    return _REPLACED.sub(lambda match: renaming.get(match[0], match[0]), text)
