"""Rules for pooling and its gradients.

A window's elements are strided views of the input, one for each *tap*. Where windows hang over an edge,
the result is joined from pieces that have fewer taps. So nothing is padded, and no load needs a mask.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir import prims
from sferic.ir.decompositions.images import Arrangement
from sferic.ir.decompositions.reductions import largest, reduce, total
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, full, iota, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, can_rely_on, exact_quotient, fits, is_static, is_zero, surely

# Beyond these, a kernel's code grows too long, and torch's loops do better.
_MOST_PIECES, _MOST_TAPS = 9, 27


class Window(NamedTuple):
    """Along one dimension, result `i` reads the positions `i * step + tap * spacing - padding`."""

    width: int
    step: int
    padding: int = 0
    spacing: int = 1

    def offsets(self) -> list[int]:
        return [tap * self.spacing - self.padding for tap in range(self.width)]


class Run(NamedTuple):
    """Consecutive results along one dimension, for which the same offsets fall inside the input."""

    start: Size
    length: Size
    offsets: list[int]


def _windows(sides: int, width: Any, step: Any = (), padding: Any = 0, spacing: Any = 1) -> list[Window]:
    lists = ([each] if type(each) is int else each for each in (width, step or width, padding, spacing))
    columns = [[*each] * (sides // len(each)) for each in lists]
    require(all(type(number) is int for column in columns for number in column))
    return list(map(Window, *columns))


def _even_windows(sizes: Sequence[Size], counts: Sequence[Size]) -> list[Any]:
    """The widths of an adaptive pooling's windows, if they tile the input."""
    widths = [exact_quotient(size, count) for size, count in zip(sizes[-len(counts) :], counts)]
    require(all(width is not None for width in widths))
    return widths


def _runs(size: Size, count: Size, step: int, offsets: list[int]) -> list[Run]:
    def is_inside(position: Size) -> bool:
        # A guard here would compile again for each remainder of the size.
        require(surely(position, "<", size) or surely(position, ">=", size))
        return surely(position, "<", size)

    first = -(min(0, *offsets) // step)
    last = next(n for n in itertools.count() if is_inside((count - 1 - n) * step + max(offsets)))
    if is_static(count) and first + last >= count:
        return [Run(i, 1, [o for o in offsets if 0 <= i * step + o < size]) for i in range(count)]
    require(not first + last or can_rely_on(count, ">", first + last))
    return [
        *(Run(i, 1, [o for o in offsets if i * step + o >= 0]) for i in range(first)),
        Run(first, count - first - last, offsets),
        *(
            Run(count - n, 1, [o for o in offsets if is_inside((count - n) * step + o)])
            for n in range(last, 0, -1)
        ),
    ]


class Stencil:
    """Results at `counts` positions along some `dims`, each of which reads a few positions of its inputs."""

    def __init__(
        self, like: Value, dims: Sequence[int], counts: Sequence[Size], windows: Sequence[Window]
    ) -> None:
        self.dims, self._steps = dims, [window.step for window in windows]
        require(not is_zero(like.proxy.numel()) and math.prod(w.width for w in windows) <= _MOST_TAPS)
        self._runs = [
            _runs(like.shape[dim], count, window.step, window.offsets())
            for dim, count, window in zip(dims, counts, windows)
        ]
        require(math.prod(map(len, self._runs)) <= _MOST_PIECES)

    def joined(self, compute: Callable[[Sequence[Run]], list[Value]], *chosen: Run) -> list[Value]:
        """`compute` gives the results for one piece, which is a run along each dimension."""
        if len(chosen) == len(self.dims):
            return compute(chosen)
        parts = [self.joined(compute, *chosen, run) for run in self._runs[len(chosen)]]
        if len(parts) == 1:
            return parts[0]
        return [apply(prims.cat, list(each), self.dims[len(chosen)]) for each in zip(*parts)]

    def taps(self, piece: Sequence[Run]) -> list[tuple[int, ...]]:
        return list(itertools.product(*(run.offsets for run in piece)))

    def read(self, x: Value, piece: Sequence[Run], tap: Sequence[int]) -> Value:
        shape, strides, start = list(x.shape), list(x.proxy.strides), 0
        for dim, step, run, offset in zip(self.dims, self._steps, piece, tap):
            start += (run.start * step + offset) * strides[dim]
            shape[dim], strides[dim] = run.length, strides[dim] * step
        return x.view(shape, strides, start)


def _flat(coordinates: Sequence[Any], sizes: Sequence[Size]) -> Any:
    """A position within one image, as pooling's indices count it."""
    return functools.reduce(
        lambda flat, pair: flat * pair[1] + pair[0], zip(coordinates[1:], sizes[1:]), coordinates[0]
    )


def _index_dtype(sizes: Sequence[Size]) -> torch.dtype:
    """32-bit integers take no more vector lanes than the floats beside them."""
    return torch.int32 if fits(math.prod(sizes), (0, 2**30)) else torch.int64


def _require_images(x: Value) -> None:
    # On a GPU, nothing has shown these kernels to beat torch's.
    require(x.device.type == "cpu" and x.dtype.is_floating_point)


def _in_tiles(x: Value, dims: Sequence[int], counts: Sequence[Size], widths: Sequence[Size]) -> Value:
    """Each of the `dims` becomes two: the tiles, and the positions in one."""
    shape, strides = list(x.shape), list(x.proxy.strides)
    for dim, count, width in reversed(list(zip(dims, counts, widths))):
        shape[dim : dim + 1], strides[dim : dim + 1] = (count, width), (width * strides[dim], strides[dim])
    return x.view(shape, strides)


def _are_large_tiles(windows: Sequence[Window]) -> bool:
    is_tiling = all(w == Window(w.width, w.width) for w in windows)
    return is_tiling and math.prod(w.width for w in windows) > _MOST_TAPS


def _tile_dims(dims: Sequence[int]) -> list[int]:
    """Where `_in_tiles` puts the positions in a tile."""
    return [dim + count for count, dim in enumerate(dims, 1)]


def _without(x: Value, dims: Sequence[int]) -> Value:
    return x.reshape([size for dim, size in enumerate(x.shape) if dim not in dims])


# ----- Maxima


def _max_pool(sides: int, out: Layout, x: Value, *options: Any) -> list[Value]:
    _require_images(x)
    windows = _windows(sides, *options[:4])
    if _are_large_tiles(windows):
        return _max_of_tiles(out, x, [window.width for window in windows])
    order, sizes = Arrangement(out, sides), x.shape[-sides:]
    x = order.of(x)
    stencil = Stencil(x, order.sides, out.shape[-sides:], windows)

    def compute(piece: Sequence[Run]) -> list[Value]:
        require(stencil.taps(piece))
        first, *others = stencil.taps(piece)
        best = stencil.read(x, piece, first).widened()
        shift = full(best.shape, _flat(first, sizes), _index_dtype(sizes), x.device)
        for tap in others:
            value = stencil.read(x, piece, tap).widened()
            wins = (value > best) | value.ne(value)  # as in eager: the first maximum, or the last NaN
            best, shift = where(wins, value, best), where(wins, _flat(tap, sizes), shift)
        return [best, shift]

    best, shift = stencil.joined(compute)
    corners = [iota(best.shape[d], x.device).along(d, x.ndim) * w.step for d, w in zip(order.sides, windows)]
    return [order.undone(best), order.undone(shift.to(torch.int64) + _flat(corners, sizes))]


def _max_of_tiles(out: Layout, x: Value, widths: Sequence[Size]) -> list[Value]:
    sides = len(widths)
    order, sizes, counts = Arrangement(out, sides), x.shape[-sides:], out.shape[-sides:]
    tiles, inner = _in_tiles(order.of(x), order.sides, counts, widths).widened(), _tile_dims(order.sides)
    best, places = largest(tiles, inner), _places(tiles, inner, counts, widths, sizes)
    first = reduce(prims.amin, where(tiles.eq(best), places, math.prod(sizes)), inner)
    last_nan = largest(where(tiles.ne(tiles), places, -1), inner)
    return [order.undone(_without(each, inner)) for each in (best, where(best.ne(best), last_nan, first))]


def _places(like: Value, inner: Sequence[int], counts: Any, widths: Any, sizes: Sequence[Size]) -> Value:
    """The index of each element of a tensor in tiles."""
    rank, device = like.ndim, like.device
    coordinates = [
        iota(count, device).along(dim - 1, rank) * width + iota(width, device).along(dim, rank)
        for dim, count, width in zip(inner, counts, widths)
    ]
    return _flat(coordinates, sizes).to(_index_dtype(sizes))


def _adaptive_max_pool(out: Layout, x: Value, counts: Sequence[Size]) -> list[Value]:
    _require_images(x)
    widths = _even_windows(x.shape, counts)
    if all(map(is_static, widths)):
        return _max_pool(len(counts), out, x, widths)
    return _max_of_tiles(out, x, widths)


# ----- Averages


def _divisors(
    like: Value, dims: Sequence[int], sizes: Sequence[Size], windows: Sequence[Window], options: Sequence[Any]
) -> Any:
    """What the sum of each window is divided by: a number if that is the same for all."""
    rounds_up, counts_padding, override = (*options, *(False, True, None)[len(options) :])
    if override is not None:
        return override
    divisor: Any = 1
    for dim, size, window in zip(dims, sizes, windows):
        margin = window.padding if counts_padding else 0
        if not rounds_up and margin == window.padding:
            divisor = divisor * window.width
        else:
            start = iota(like.shape[dim], like.device) * window.step - window.padding
            length = (start + window.width).minimum(size + margin) - start.maximum(-margin)
            divisor = length.to(like.dtype).along(dim, like.ndim) * divisor
    return divisor


def _average_pool(sides: int, out: Layout, x: Value, *options: Any) -> Value:
    _require_images(x)
    windows = _windows(sides, *options[:3])
    order, sizes, counts = Arrangement(out, sides), x.shape[-sides:], out.shape[-sides:]
    x = order.of(x)
    if _are_large_tiles(windows):
        require(all(surely(n * w.width, "<=", size) for n, w, size in zip(counts, windows, sizes)))
        sums = _tile_sums(x, order.sides, counts, [window.width for window in windows])
    else:
        stencil = Stencil(x, order.sides, counts, windows)

        def compute(piece: Sequence[Run]) -> list[Value]:
            require(stencil.taps(piece))
            return [sum((stencil.read(x, piece, tap).widened() for tap in stencil.taps(piece)), 0)]

        (sums,) = stencil.joined(compute)
    return order.undone(sums / _divisors(sums, order.sides, sizes, windows, options[3:]))


def _tile_sums(x: Value, dims: Sequence[int], counts: Sequence[Size], widths: Sequence[Size]) -> Value:
    return _without(total(_in_tiles(x, dims, counts, widths).widened(), _tile_dims(dims)), _tile_dims(dims))


def sum_of_tiles(out: Layout, x: Value, widths: Sequence[Any]) -> Value:
    if all(map(is_static, widths)):
        return _average_pool(len(widths), out, x, widths, (), 0, False, True, 1)
    order = Arrangement(out, len(widths))
    return order.undone(_tile_sums(order.of(x), order.sides, out.shape[-len(widths) :], widths))


def _adaptive_average_pool(out: Layout, x: Value, counts: Sequence[Size]) -> Value:
    _require_images(x)
    widths = _even_windows(x.shape, counts)
    return sum_of_tiles(out, x, widths) / math.prod(widths)


# ----- Gradients


def _spread(
    out: Layout, order: Arrangement, grad: Value, windows: Sequence[Window], share: Callable[..., Value]
) -> Value:
    """Each pixel adds up its shares of the windows that may cover it, so nothing is scattered.

    The pixels are taken in tiles of one step, since all in a tile lie under the same few windows. `share`
    gets a function that reads a tensor of the results at one of those, the piece, and the window's shift.
    """
    sizes = out.shape[-len(windows) :]
    counts = [(size + window.step - 1) // window.step for size, window in zip(sizes, windows)]
    require(all(surely(n * w.step, "==", size) for n, w, size in zip(counts, windows, sizes)))
    reaches = []
    for window in windows:
        back, ahead = max(window.offsets()) // window.step, -(min(window.offsets()) // window.step)
        reaches.append(Window(back + ahead + 1, 1, back))
    inner = _tile_dims(order.sides)
    ones = [1] * len(windows)

    def tiled(x: Value) -> Value:
        return _in_tiles(x, order.sides, [x.shape[dim] for dim in order.sides], ones)

    stencil = Stencil(tiled(grad), [dim - 1 for dim in inner], counts, reaches)

    def compute(piece: Sequence[Run]) -> list[Value]:
        shape = list(tiled(grad).shape)
        for dim, run, window in zip(inner, piece, windows):
            shape[dim - 1 : dim + 1] = run.length, window.step
        result = full(shape, 0, grad.dtype, grad.device)
        for tap in stencil.taps(piece):
            result += share(lambda x, tap=tap: stencil.read(tiled(x), piece, tap), piece, tap)
        return [result]

    shape = list(grad.shape)
    for dim, size in zip(order.sides, sizes):
        shape[dim] = size
    return order.undone(stencil.joined(compute)[0].reshape(shape))


def _max_pool_gradient(out: Layout, grad: Value, indices: Value, windows: Sequence[Window]) -> Value:
    _require_images(grad)
    order, sizes = Arrangement(out, len(windows)), out.shape[-len(windows) :]
    grad, indices = order.of(grad).widened(), order.of(indices).to(_index_dtype(sizes))
    inner, steps = _tile_dims(order.sides), [window.step for window in windows]

    def share(read: Callable[[Value], Value], piece: Sequence[Run], shift: Sequence[int]) -> Value:
        places = _places(read(grad), inner, [run.length for run in piece], steps, sizes)
        corner = _flat([run.start * step for run, step in zip(piece, steps)], sizes)
        return where(read(indices).eq(places + corner), read(grad), 0)

    return _spread(out, order, grad, windows, share)


def _average_pool_gradient(
    out: Layout, grad: Value, windows: Sequence[Window], options: Sequence[Any]
) -> Value:
    _require_images(grad)
    order, sizes = Arrangement(out, len(windows)), out.shape[-len(windows) :]
    grad = order.of(grad).widened()
    grad = grad / _divisors(grad, order.sides, sizes, windows, options)

    def share(read: Callable[[Value], Value], piece: Sequence[Run], shift: Sequence[int]) -> Value:
        value = read(grad)
        for dim, window, distance in zip(_tile_dims(order.sides), windows, shift):
            start = distance * window.step - window.padding  # of the window, from the tile's first pixel
            if start > 0 or start + window.width < window.step:
                place = iota(window.step, grad.device).along(dim, value.ndim)
                value = where((place >= start) & (place < start + window.width), value, 0)
        return value

    return _spread(out, order, grad, windows, share)


def _tiling(out: Layout, grad: Value, sides: int) -> list[Window]:
    return _windows(sides, _even_windows(out.shape, grad.shape[-sides:]))


def _register(sides: int) -> None:
    rule(f"max_pool{sides}d_with_indices.default")(functools.partial(_max_pool, sides))
    rule(f"avg_pool{sides}d.default")(functools.partial(_average_pool, sides))
    rule(f"adaptive_max_pool{sides}d.default")(_adaptive_max_pool)
    rule(f"_adaptive_avg_pool{sides}d.default")(_adaptive_average_pool)
    rule(f"max_pool{sides}d_with_indices_backward.default")(
        lambda out, grad, x, *rest: _max_pool_gradient(out, grad, rest[-1], _windows(sides, *rest[:4]))
    )
    rule(f"avg_pool{sides}d_backward.default")(
        lambda out, grad, x, *rest: _average_pool_gradient(out, grad, _windows(sides, *rest[:3]), rest[3:])
    )
    rule(f"adaptive_max_pool{sides}d_backward.default")(
        lambda out, grad, x, indices: _max_pool_gradient(out, grad, indices, _tiling(out, grad, sides))
    )
    rule(f"_adaptive_avg_pool{sides}d_backward.default")(
        lambda out, grad, x: _average_pool_gradient(out, grad, _tiling(out, grad, sides), ())
    )


_register(2)
_register(3)
