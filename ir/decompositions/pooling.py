"""Rules for pooling and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir import prims
from sferic.ir.decompositions.images import LONGEST_UNROLLED, Arrangement, joined
from sferic.ir.decompositions.reductions import largest, reduce, total
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.stencils import MOST_TAPS, Run, Stencil, Window
from sferic.ir.decompositions.value import Value, compute_dtype, full, iota, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, exact_quotient, fits, is_static, surely


def _windows(sides: int, width: Any, step: Any = (), padding: Any = 0, spacing: Any = 1) -> list[Window]:
    lists = ([each] if type(each) is int else each for each in (width, step or width, padding, spacing))
    columns = [[*each] * (sides // len(each)) for each in lists]
    require(all(type(number) is int for column in columns for number in column))
    return list(map(Window, *columns))


def _quotients(sizes: Sequence[Size], counts: Sequence[Size]) -> list[Any]:
    """Each of the last sizes over its count, if those are whole: then tiles fill the image."""
    widths = [exact_quotient(size, count) for size, count in zip(sizes[-len(counts) :], counts)]
    require(all(width is not None for width in widths))
    return widths


def _flat(coordinates: Sequence[Any], sizes: Sequence[Size]) -> Any:
    """A position within one image, as pooling's indices count it."""
    return functools.reduce(
        lambda flat, pair: flat * pair[1] + pair[0], zip(coordinates[1:], sizes[1:]), coordinates[0]
    )


def _counting(like: Value, dim: int, length: Size) -> Value:
    return iota(length, like.device).along(dim, like.ndim)


def _index_dtype(sizes: Sequence[Size]) -> torch.dtype:
    """32-bit integers take no more vector lanes than the floats beside them."""
    return torch.int32 if fits(math.prod(sizes), (0, 2**30)) else torch.int64


def _require_images(x: Value) -> None:
    # On a GPU, nothing has shown these kernels to beat torch's.
    require(x.device.type == "cpu" and x.dtype.is_floating_point)


def _arrangement(out: Layout, sides: int) -> Arrangement:
    """A kernel cannot follow a permutation of pieces whose corners are symbolic, and would store them."""
    is_fixed = all(map(is_static, out.shape[-sides:]))
    return Arrangement(out if is_fixed else Layout.contiguous(out.shape, out.dtype, out.device), sides)


def _in_tiles(x: Value, dims: Sequence[int], counts: Sequence[Size], widths: Sequence[Size]) -> Value:
    """Each of the `dims` becomes two: the tiles, and the positions in one."""
    shape, strides = list(x.shape), list(x.proxy.strides)
    for dim, count, width in reversed(list(zip(dims, counts, widths))):
        require(surely(count * width, "<=", shape[dim]))  # with `ceil_mode`, the last may hang over
        shape[dim : dim + 1], strides[dim : dim + 1] = (count, width), (width * strides[dim], strides[dim])
    return x.view(shape, strides)


def _are_large_tiles(windows: Sequence[Window]) -> bool:
    is_tiling = all(w == Window(w.width, w.width) for w in windows)
    return is_tiling and math.prod(w.width for w in windows) > MOST_TAPS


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
    order, sizes = _arrangement(out, sides), x.shape[-sides:]
    x = order.of(x)
    stencil = Stencil(x, order.sides, out.shape[-sides:], windows)

    def compute(piece: Sequence[Run]) -> list[Value]:
        require(taps := stencil.taps(piece))
        first, *others = taps
        best = stencil.read(x, piece, first, -math.inf).widened()
        shift = full(best.shape, _flat(first, sizes), _index_dtype(sizes), x.device)
        for tap in others:
            value = stencil.read(x, piece, tap, -math.inf).widened()
            wins = (value > best) | value.ne(value)  # as in eager: the first maximum, or the last NaN
            best, shift = where(wins, value, best), where(wins, _flat(tap, sizes), shift)
        return [best, shift]

    best, shift = stencil.joined(compute)
    corners = [_counting(best, d, best.shape[d]) * w.step for d, w in zip(order.sides, windows)]
    return [order.undone(best), order.undone(shift.to(torch.int64) + _flat(corners, sizes))]


def _max_of_tiles(out: Layout, x: Value, widths: Sequence[Size]) -> list[Value]:
    sides = len(widths)
    order, sizes, counts = Arrangement(out, sides), x.shape[-sides:], out.shape[-sides:]
    tiles, inner = _in_tiles(order.of(x), order.sides, counts, widths).widened(), _tile_dims(order.sides)
    coordinates = [
        _counting(tiles, dim - 1, count) * width + _counting(tiles, dim, width)
        for dim, count, width in zip(inner, counts, widths)
    ]
    best, places = largest(tiles, inner), _flat(coordinates, sizes).to(_index_dtype(sizes))
    first = reduce(prims.amin, where(tiles.eq(best), places, math.prod(sizes)), inner)
    last_nan = largest(where(tiles.ne(tiles), places, -1), inner)
    return [order.undone(_without(each, inner)) for each in (best, where(best.ne(best), last_nan, first))]


def _adaptive_max_pool(out: Layout, x: Value, counts: Sequence[Size]) -> list[Value]:
    _require_images(x)
    widths = _quotients(x.shape, counts)
    if all(map(is_static, widths)):
        return _max_pool(len(counts), out, x, widths)
    return _max_of_tiles(out, x, widths)


# ----- Averages


def _divisors(
    like: Value, dims: Sequence[int], sizes: Sequence[Size], windows: Sequence[Window], options: Sequence[Any]
) -> Any:
    """What the sum of each window is divided by: a number if that is the same for all."""
    rounds_up, counts_padding, override = [*options, *[False, True, None][len(options) :]][:3]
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
    order, sizes, counts = _arrangement(out, sides), x.shape[-sides:], out.shape[-sides:]
    x = order.of(x)
    if _are_large_tiles(windows):
        sums = _tile_sums(x, order.sides, counts, [window.width for window in windows])
    else:
        stencil = Stencil(x, order.sides, counts, windows)

        def compute(piece: Sequence[Run]) -> list[Value]:
            require(stencil.taps(piece))
            values = (stencil.read(x, piece, tap).widened() for tap in stencil.taps(piece))
            return [sum(values, full((), 0, compute_dtype(x.dtype), x.device))]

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
    widths = _quotients(x.shape, counts)
    return sum_of_tiles(out, x, widths) / math.prod(widths)


# ----- Gradients


class _Cell(NamedTuple):
    """Some pixels of each tile in a piece, and one window that may cover them, along one dimension."""

    tiles: Run
    pixels: range  # within a tile
    window: Window
    shift: int  # of the window's number from the tile's

    def covered(self) -> list[int]:
        positions = (self.shift * self.window.step + offset for offset in self.window.offsets())
        return [position for position in positions if position in self.pixels]


Share = Callable[[Callable[[Value], Value], Sequence[_Cell]], Value]


def _spread(out: Layout, order: Arrangement, grad: Value, windows: Sequence[Window], share: Share) -> Value:
    """Each pixel adds up its shares of the windows that may cover it, so nothing is scattered.

    The pixels are taken in tiles of one step, since all in a tile lie under the same few windows. `share`
    gets a function that reads a tensor like `grad` at one of those windows.
    """
    sizes, inner = out.shape[-len(windows) :], _tile_dims(order.sides)
    counts = _quotients(sizes, [window.step for window in windows])

    def tiled(x: Value) -> Value:
        return _in_tiles(x, order.sides, [x.shape[dim] for dim in order.sides], [1] * len(windows))

    stencil = Stencil(tiled(grad), [dim - 1 for dim in inner], counts, [w.reversed() for w in windows])
    *whole, row = [range(window.step) for window in windows]
    columns = [range(i, i + 1) for i in row] if len(row) <= LONGEST_UNROLLED else [row]

    def column(piece: Sequence[Run], pixels: Sequence[range]) -> Value:
        shape = list(tiled(grad).shape)
        for dim, run, some in zip(inner, piece, pixels):
            shape[dim - 1 : dim + 1] = run.length, len(some)
        result = full(tuple(shape), 0, grad.dtype, grad.device)
        for tap in stencil.taps(piece):
            cells = list(map(_Cell, piece, pixels, windows, tap))
            if all(cell.covered() for cell in cells):
                result += share(lambda x: stencil.read(tiled(x), piece, tap), cells)  # noqa: B023
        return result

    def compute(piece: Sequence[Run]) -> list[Value]:
        return [joined([column(piece, [*whole, pixels]) for pixels in columns], inner[-1])]

    shape = list(grad.shape)
    for dim, size in zip(order.sides, sizes):
        shape[dim] = size
    return order.undone(stencil.joined(compute)[0].reshape(shape))


def _max_pool_gradient(out: Layout, grad: Value, indices: Value, windows: Sequence[Window]) -> Value:
    _require_images(grad)
    order, sizes = Arrangement(out, len(windows)), out.shape[-len(windows) :]
    grad, indices = order.of(grad).widened(), order.of(indices).to(_index_dtype(sizes))

    def share(read: Callable[[Value], Value], cells: Sequence[_Cell]) -> Value:
        value, coordinates = read(grad), []
        for dim, (tiles, pixels, window, _) in zip(_tile_dims(order.sides), cells):
            corner = _counting(value, dim - 1, tiles.length) * window.step + tiles.start * window.step
            coordinates.append(corner + pixels.start + _counting(value, dim, len(pixels)))
        return where(read(indices).eq(_flat(coordinates, sizes).to(indices.dtype)), value, 0)

    return _spread(out, order, grad, windows, share)


def _average_pool_gradient(
    out: Layout, grad: Value, windows: Sequence[Window], options: Sequence[Any]
) -> Value:
    _require_images(grad)
    order, sizes = Arrangement(out, len(windows)), out.shape[-len(windows) :]
    grad = order.of(grad).widened()
    grad = grad / _divisors(grad, order.sides, sizes, windows, options)

    def share(read: Callable[[Value], Value], cells: Sequence[_Cell]) -> Value:
        value = read(grad)
        for dim, cell in zip(_tile_dims(order.sides), cells):
            if len(covered := cell.covered()) < len(cell.pixels):
                place = _counting(value, dim, len(cell.pixels))
                value = where((place >= covered[0]) & (place <= covered[-1]), value, 0)
        return value

    return _spread(out, order, grad, windows, share)


def _tiling(out: Layout, grad: Value, sides: int) -> list[Window]:
    return _windows(sides, _quotients(out.shape, grad.shape[-sides:]))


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
