"""Sizes that no rule predicts, and that a trace therefore reads from a result once it is there.

A size that equals just one of the arguments' is taken to be that one, so that later kernels know as much as
they can. The trace checks this, as it checks the order in which the result lies in memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from sferic.ir.aten.probing import Observation, Result
from sferic.ir.control import IN_ORDER, SIZE, bind_reader
from sferic.ir.layout import Layout, contiguous_strides, dense_strides, stride_order
from sferic.ir.proxies import NumberProxy, TensorProxy
from sferic.ir.sizes import SIZE_LIMITS, Size, Symbolic, current_value, identity, simplified
from sferic.ir.symbols import Symbol
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

Place = tuple[int, int]  # the position of a tensor among the results, and one of its dimensions


@dataclasses.dataclass
class Readers:
    """The variables that stand for something about an operation's results."""

    wanted: list[tuple[Symbol, int, Any, NumberProxy]] = dataclasses.field(default_factory=list)

    def add_lines(self, recorder: Recorder, output: Any) -> None:
        """To be called right after the operation has been recorded."""
        results = leaves(output, TensorProxy)
        for reader, position, argument, variable in self.wanted:
            recorder.add(bind_reader(reader, results[position], argument, variable))


def can_measure(seen: Observation) -> bool:
    def is_new_and_dense(result: Result) -> bool:
        return result.view_of is None and result.layout.is_dense and not result.layout.offset

    return not seen.reshaped and all(map(is_new_and_dense, leaves(seen.output, Result)))


def measure(
    recorder: Recorder, seen: Observation, arguments: Any, from_data: Mapping[Place, Hashable] | None
) -> tuple[Observation, Readers]:
    """`from_data` has the sizes that depend on data, with a label that equal ones share. None if any may."""
    readers, given, labelled = Readers(), _sizes_in(arguments), dict[Hashable, Size]()
    symbolic = [size for size in given if type(size) is Symbolic]

    def read(reader: Symbol, position: int, argument: Any, value: int, name: str = "n") -> Any:
        variable = recorder.numbers.new_measure(name)
        readers.wanted.append((reader, position, argument, variable))
        return recorder.numbers.from_data(variable, value, SIZE_LIMITS)

    def size_at(place: Place, value: int) -> Size:
        size = read(SIZE, *place, value)
        if from_data is not None and place in from_data:
            guess = labelled.setdefault(from_data[place], size)
        elif from_data is not None and (
            not symbolic or (value < 2 and value not in map(current_value, symbolic))
        ):
            guess = value
        else:
            guess = _only_one_with(value, given, otherwise=size)
        return simplified(guess if size == guess else size)  # which the trace then checks

    lifted = {}
    for position, result in enumerate(leaves(seen.output, Result)):
        order = _slowest_first(result.layout)
        # Its name tells this check from that of a trace for another order.
        holds = read(IN_ORDER, position, order, 1, f"in_order_{''.join(map(str, order))}_")
        assert holds == 1
        shape = tuple(size_at((position, dim), int(n)) for dim, n in enumerate(result.layout.shape))
        strides = dense_strides(shape, order[::-1])
        lifted[result] = result.with_layout(result.layout._replace(shape=shape, strides=strides))
    return seen._replace(output=map_leaves(lifted.__getitem__, seen.output, Result)), readers


def _sizes_in(arguments: Any) -> list[Size]:
    sizes = [size for proxy in leaves(arguments, TensorProxy) for size in proxy.shape]
    numbers = [number for number in leaves(arguments, Symbolic) if not number.is_float]
    return list({identity(size): simplified(size) for size in (*sizes, *numbers)}.values())


def _only_one_with(value: int, sizes: Collection[Size], otherwise: Size) -> Size:
    """Sizes that are 0 or 1 are too often equal by chance."""
    equal = [size for size in sizes if current_value(size) == value]
    return equal[0] if len(equal) == 1 and value > 1 else otherwise


def _slowest_first(layout: Layout) -> tuple[int, ...]:
    steps = zip(layout.shape, layout.strides, contiguous_strides(layout.shape))
    if not layout.numel or all(size == 1 or stride == usual for size, stride, usual in steps):
        return tuple(range(len(layout.shape)))
    return tuple(stride_order(layout.shape, layout.strides)[::-1])
