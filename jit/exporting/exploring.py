"""Trace an example again at other sizes and on the other sides of its branches, and note what is left."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sferic.exporting import other_sides
from sferic.exporting.calls import ExampleCall, Forced, Sizes
from sferic.exporting.capturing import ProgramRaises
from sferic.exporting.examples import Example
from sferic.exporting.folder import ExportError
from sferic.exporting.other_sizes import LARGEST_TRIED
from sferic.ir.errors import UnsupportedError

# For one example. Each variant that is kept is traced twice, and has kernels of its own.
_MOST_SIZES = 16
_MOST_PATHS = 8
_MOST_TRACES = 64

_Test = Callable[[Example], bool]


class Gap(NamedTuple):
    """Calls that a variant was meant for. They are covered if any example `fills` the gap."""

    assumption: str
    instance: str  # of a call that breaks it, or empty
    fills: _Test


class Exploration:
    """`examples` begins with the given one. `alike` has all that differ from it only in sizes and paths.

    Explorations share that list, so that none traces what another covers.
    """

    def __init__(
        self, first: Example, alike: list[Example], example_of: Callable[[ExampleCall], Example]
    ) -> None:
        self.examples, self._alike, self._example_of = [first], alike, example_of
        self._gaps: list[Gap] = []
        self._tried: dict[str, ProgramRaises | None] = {}
        self._limits = _Limits()
        for sizes in first.size_assumptions.with_a_one():
            self._try_sizes(first, sizes, is_due=True)
        for example in self.examples:  # which grows
            self._vary_sizes(example)
        for example in self.examples:
            for position in range(len(example.decisions)):
                self._try_other_side(example, position)
            if example.call.forced:
                self._vary_sizes(example)

    def gaps(self, kept: list[Example]) -> list[Gap]:
        """Those that an export of `kept` has."""
        own = [example for example in self._alike if example in kept]
        return [gap for gap in self._gaps if not any(map(gap.fills, own))]

    def _vary_sizes(self, example: Example) -> None:
        for sizes in (*example.size_assumptions.with_a_one(), *example.size_assumptions.others()):
            self._try_sizes(example, sizes)

    def _try_sizes(self, example: Example, sizes: Sizes, is_due: bool = False) -> None:
        def fills(other: Example) -> bool:
            is_same_side = other_sides.parting(example.decisions, other.decisions) is None
            return is_same_side and other.size_assumptions.accepts(sizes)

        assumed, given = example.size_assumptions, self.examples[0].size_assumptions.sizes
        if any(map(fills, self._alike)) or (self._limits.rule_out(sizes) and not is_due):
            return
        variants = {repr(sizes), *(repr(each.size_assumptions.sizes) for each in self.examples)}
        is_small = all(size <= max(LARGEST_TRIED, given[dim] + 1) for dim, size in sizes.items())
        may_trace = is_due or (is_small and len(variants) <= _MOST_SIZES)
        if may_trace and self._trace(example, sizes, example.call.forced, is_due=is_due):
            if assumed.keeps_equations(sizes):
                self._limits.learn(assumed.sizes, sizes)
            return
        names = example.place_names
        unlike = [f"{dim.spelled(names)} == {size}" for dim, size in sizes.items() if size != given[dim]]
        self._gaps.append(Gap(f"`{assumed.broken_by(sizes, names)}`", " and ".join(unlike[:3]), fills))

    def _try_other_side(self, example: Example, position: int) -> None:
        taken, sizes, values = example.decisions, example.size_assumptions.sizes, example.capture.values

        def parts_here(other: Example) -> bool:
            return other_sides.parting(taken, other.decisions) == position

        def takes_the_rest(other: Example) -> bool:
            return parts_here(other) and not other_sides.has_third_side(
                taken, position, other.decisions[position], values
            )

        def fills(other: Example) -> bool:
            return takes_the_rest(other) and other.size_assumptions.accepts(sizes)

        error, forced = None, other_sides.other_side(taken, position, values)
        is_traced = any(parts_here(other) and other.size_assumptions.accepts(sizes) for other in self._alike)
        paths = {repr(forced), *(repr(each.call.forced) for each in self.examples)}
        # Where operators check many numbers, as slices do their bounds, a few more paths gain nothing.
        is_futile = taken[position].is_an_operators and len(taken) >= _MOST_PATHS
        if forced and not is_traced and not is_futile and len(paths) <= _MOST_PATHS:
            error = self._trace(example, sizes, forced, is_useful=fills)
        if error is None:
            self._gaps.append(Gap(str(taken[position]), "", fills))
        elif error.is_from_values:  # or else from these sizes, if that side takes others
            self._gaps.append(Gap(str(taken[position]), "", takes_the_rest))

    def _trace(
        self,
        example: Example,
        sizes: Sizes,
        forced: Forced | None,
        is_useful: _Test = bool,
        is_due: bool = False,
    ) -> ProgramRaises | None:
        """Keep the variant if it can be had. The result is the program's own error, if it raises one."""
        key = repr((sizes, forced))
        if key not in self._tried and (is_due or len(self._tried) < _MOST_TRACES):
            self._tried[key] = None
            try:
                variant = self._example_of(example.call.resized(sizes)._replace(forced=forced))
            except ProgramRaises as error:
                self._tried[key] = error
            except (ExportError, UnsupportedError):
                pass
            else:
                for examples in (self.examples, self._alike) if is_useful(variant) else ():
                    examples.append(variant)
        return self._tried.get(key)


class _Limits:
    """If the program raises once a size has shrunk or grown, it is taken to raise further that way too."""

    def __init__(self) -> None:
        self._known: list[tuple[Sizes, Sizes]] = []  # each is the sizes that have shrunk, and that have grown

    def learn(self, accepted: Sizes, refused: Sizes) -> None:
        shrunk = {dim: size for dim, size in refused.items() if size < accepted[dim]}
        grown = {dim: size for dim, size in refused.items() if size > accepted[dim]}
        if all(dim.dim is not None for dim in shrunk | grown):  # a count may only have been out of step
            self._known.append((shrunk, grown))

    def rule_out(self, sizes: Sizes) -> bool:
        return any(
            all(sizes[dim] <= size for dim, size in shrunk.items())
            and all(sizes[dim] >= size for dim, size in grown.items())
            for shrunk, grown in self._known
        )
