"""Kinds of program on which a fused kernel easily loses to eager, each in several shapes and dtypes."""

import functools

import torch
import torch.nn.functional as F

from speeds.timing import Case

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
SINGLE = FLOATS[:1]


def newton(v, x):
    y = v
    for _ in range(12):
        y = (y + v / y) * 0.5
    return x * y


def polynomial(v, x):
    y = v
    for step in range(20):
        y = y * v + step
    return x + y


def stencil(u, steps=20, activation=torch.tanh):
    for _ in range(steps):
        u = activation(u[2:] + u[:-2])
    return u


def heat(u):
    for _ in range(8):
        u = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def rolled(u):
    for _ in range(6):
        u = (u.roll(1, 0) + u.roll(-1, 1)).sin()
    return u


def group_norm(x, weight):
    return F.group_norm(x, 32, weight, weight)


def resized(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")


class Picks(tuple):
    """In place of a shape: a bound, and then the shape of indices below it."""


class ChannelsLast(tuple):
    pass


class Transposed(tuple):
    pass


N = 2**18
NARROW = [[(N // width, width)] for width in (2, 3, 7, 12, 20)]
FLAT = [[(4096,)], [(N,)]]

# A name, the function, the shapes of its arguments in each case, and the dtypes.
KINDS = [
    ("lookup of sums", lambda x, i: x.sum(-1)[i], [[(100, 2048), Picks((100, 20000))]], FLOATS),
    ("lookup of a softmax", lambda x, i: x.softmax(-1)[i, 0], [[(64, 512), Picks((64, 9000))]], SINGLE),
    ("lookup of a table", lambda x, i: x.sin().exp()[i], [[(50,), Picks((50, N))]], FLOATS[:2]),
    ("lookup of rows", lambda x, i: F.gelu(x)[i], [[(n, 64), Picks((n, 4096))] for n in (16, 8192)], SINGLE),
    ("work after a lookup", lambda x, i: F.gelu(x[i]).log(), [[(500,), Picks((500, N))]], FLOATS[::2]),
    ("work on gaps", lambda x: x[:, ::3].log().tanh(), [[(512, 1536)], [(N // 8, 24)]], FLOATS[::3]),
    ("lookup of columns", lambda x, i: x[:, i], [[(512, 300), Picks((300, 700))]], FLOATS[::2]),
    ("chain under a broadcast", newton, [[(1024,), (512, 1024)], [(64, 1, 8), (64, 512, 8)]], FLOATS[:3]),
    ("polynomial under a broadcast", polynomial, [[(512,), (512, 512)], [(N // 4, 1), (N // 4, 4)]], SINGLE),
    ("repeated sums", lambda x: x.sum(-1).repeat(200), [[(100, 1000)]], SINGLE),
    ("stencil", stencil, [[(2**16,)]], FLOATS[:3]),
    ("cheap stencil", functools.partial(stencil, steps=30, activation=torch.neg), [[(2**16,)]], SINGLE),
    ("stencil in a plane", heat, [[(300, 300)]], FLOATS[::3]),
    ("stencil of rolls", rolled, [[(256, 256)]], SINGLE),
    ("windows", lambda x: x.exp().unfold(0, 32, 1).sum(-1), [[(2**15,)]], SINGLE),
    ("pooled activation", lambda x: F.avg_pool2d(F.gelu(x), 3, 1, 1), [[(4, 16, 64, 64)]], SINGLE),
    (
        "activation in tiles",
        lambda x: F.max_pool2d(F.gelu(x), 2),
        [[(4, 16, n, n)] for n in (28, 128)],
        SINGLE,
    ),
    ("group norm", group_norm, [[ChannelsLast((2, c, 32, 32)), (c,)] for c in (64, 320)], FLOATS),
    ("short rows", F.linear, [[(m, k), (20000, k)] for m, k in ((16, 15), (1, 3), (4, 40), (64, 7))], SINGLE),
    ("narrow products", torch.mm, [[(m, k), (k, 16)] for m, k in ((N, 3), (40, 20000))], FLOATS[::2]),
    ("sum of points", lambda x: x.sum(0), NARROW, FLOATS[:3]),
    ("bounds of points", lambda x: x.amax(0), NARROW[1:3], SINGLE),
    ("centred points", lambda x: x - x.mean(0), NARROW[1:3], SINGLE),
    ("sum of short rows", lambda x: x.exp().sum(-1), NARROW, SINGLE),
    ("softmax of short rows", lambda x: x.softmax(-1), NARROW, FLOATS[:2]),
    ("short rows of a slice", lambda x: x[:, 1:].contiguous().tanh().erf(), NARROW[1:], SINGLE),
    ("rows with a tail", lambda x, w: F.mish(x * w), [[(N // n, n), (n,)] for n in (46, 90)], FLOATS[::3]),
    ("maximum", torch.max, [[(81, 81, 81)]], SINGLE),
    ("scaled points", lambda x, w: (x * w).sigmoid().log(), [[(N // n, n), (n,)] for n in (3, 7)], SINGLE),
    ("sum across", lambda x, y: (x * y).sum(-1), [[(512, 512), Transposed((512, 512))]], SINGLE),
    ("pooled softmax", lambda x: F.avg_pool2d(x.softmax(1), 2), [[(8, 64, 62, 62)]], SINGLE),
    ("softmax across", lambda x: x.softmax(1), [[(8, 512, n)] for n in (2, 5, 64)], SINGLE),
    ("remainder", lambda x: x * 1000 % 1.5, FLAT, FLOATS),
    ("power", lambda x, y: x**y, [[(4096,)] * 2, [(N,)] * 2], FLOATS[:3]),
    ("angle", torch.atan2, [[(8192,)] * 2], FLOATS[:2]),
    ("sine", lambda x: x.sin() + 1, [[(8192,)], [(N,)]], FLOATS[:2]),
    ("arithmetic", lambda x: x + x * 2, [[(2**20,)]], FLOATS),
    ("softmax", lambda x: x.softmax(-1), [[(256, 1024)]], FLOATS),
    ("resizing", resized, [[(1, 8, 28, 28)], [(2, 16, 64, 64)], [ChannelsLast((2, 32, 32, 32))]], SINGLE),
]


def _tensor(shape, dtype):
    if isinstance(shape, Picks):
        return torch.randint(shape[0], shape[1:])
    tensor = (torch.rand(tuple(shape)) + 0.5).to(dtype)
    if isinstance(shape, ChannelsLast):
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.t().contiguous().t() if isinstance(shape, Transposed) else tensor


def arguments(shapes, dtype):
    return tuple(_tensor(shape, dtype) for shape in shapes)


def _shrunk(shapes, length):
    """The longest dimension gets this length, wherever it occurs."""
    longest = max(map(max, shapes))
    return [type(shape)(length if n == longest else n for n in shape) for shape in shapes]


def cliff_cases():
    """Each in float32 also runs after two small calls, from which its sizes become symbolic."""
    for name, fn, cases, dtypes in KINDS:
        for shapes in cases:
            label = f"{name} of {' and '.join(str(list(shape)) for shape in shapes)}"
            for dtype in dtypes:
                make = functools.partial(arguments, shapes, dtype)
                yield Case(f"{label} in {str(dtype).removeprefix('torch.')}", fn, make)
            small = (functools.partial(arguments, _shrunk(shapes, n), dtypes[0]) for n in (64, 96))
            make = functools.partial(arguments, shapes, dtypes[0])
            yield Case(f"{label} after small calls", fn, make, tuple(small))
