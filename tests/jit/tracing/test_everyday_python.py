"""What people write in and around a forward pass traces, and gives eager's results."""

import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import pathlib
import re
import textwrap
import typing

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import check
from packaging import version
from scenarios import between, traces
from torch import nn
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int = 3


class Pair(typing.NamedTuple):
    first: torch.Tensor
    second: int = 1


class Kind(enum.IntEnum):
    ROWS = 0
    COLUMNS = 1


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


T = typing.TypeVar("T")


class Holder(typing.Generic[T]):
    def __init__(self, item: T):
        self.item = item


@functools.singledispatch
def double(value):
    return value * 2


@double.register
def _(value: list):
    return [double(item) for item in value]


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def with_contexts(x):
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyError), contextlib.nullcontext():
        stack.enter_context(torch.no_grad())
        x = x + 1
        x = x + {}["missing"]
    return x


def with_label(x):
    with torch.profiler.record_function("block"):
        return x + 1


def with_default_device(x):
    with torch.device("meta"):
        inside = torch.ones(2), torch.ones(2, device="cpu"), torch.zeros_like(x)
    return [tensor.device for tensor in (*inside, torch.ones(2))], inside[0].shape


def with_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x @ x.T


def with_local_class(x):
    class Scale:
        factor = 3

        def __call__(self, x):
            return x * self.factor

    return Scale()(x)


def with_local_import(x):
    from torch.nn.functional import silu

    return silu(x)


def with_heap(x):
    heap = [3, 1, 2]
    heapq.heapify(heap)
    return x * heapq.heappop(heap) + bisect.bisect([1, 5, 9], x.shape[1])


def with_deep_copy(x):
    mine = copy.deepcopy(CONFIG)
    mine.sizes.append(4)
    return x * sum(mine.sizes), list(CONFIG.sizes)


CONFIG, SLOTTED, LAYERS = Config(), Slotted(), nn.ModuleDict({"a": nn.Linear(6, 6), "b": nn.GELU()})
STACK, PATH = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2)), pathlib.PurePath("a/b.pt")

PROGRAMS = {
    "dataclass": lambda x: x * dataclasses.replace(CONFIG, scale=3.0).scale + len(dataclasses.fields(CONFIG)),
    "asdict": lambda x: (x + 1, dataclasses.asdict(CONFIG), repr(CONFIG), Config() == CONFIG),
    "named tuple": lambda x: (Pair(x + 1)._replace(second=2), Pair(x)._asdict(), x.max(0)),
    "enum": lambda x: (x.sum(Kind.COLUMNS), Kind(0).name, Kind["ROWS"].value, [int(k) for k in Kind]),
    "flag": lambda x: x + (Permission.READ in Permission.READ | Permission.WRITE),
    "typing": lambda x: typing.cast(typing.Optional[torch.Tensor], Holder[int](x).item) + 1,  # noqa: UP045
    "union": lambda x: x + isinstance(x, int | torch.Tensor) + isinstance([], typing.Sequence),
    "reduce": lambda x: functools.reduce(operator.add, x.unbind()) * math.prod(x.shape),
    "single dispatch": lambda x: double([x, [x]]),
    "wraps": lambda x: logged(lambda y: y + 1)(x),
    "signature": lambda x: (x + 1, list(inspect.signature(with_label).parameters)),
    "itertools": lambda x: [a * b for a, b in itertools.pairwise(itertools.chain(x, itertools.repeat(2, 1)))],
    "collections": lambda x: (
        x * collections.Counter("aab").most_common(1)[0][1] + collections.ChainMap({1: 2})[1]
    ),
    "copy": lambda x: x * copy.copy(CONFIG).scale * copy.copy(SLOTTED).scale + copy.copy([1])[0],
    "strings": lambda x: (
        x + 1,
        f"{x.shape} {x.dtype} {x.size(0):03d}",
        re.sub("a", "b", textwrap.dedent(" a")),
    ),
    "substitution": lambda x: (x + 1, re.sub("a", lambda match: match[0].upper(), "banana")),
    "path": lambda x: (x + 1, PATH.suffix),
    "version": lambda x: x + (version.parse(torch.__version__) >= version.parse("2.0")),
    "torch version": lambda x: x + (torch.__version__ >= "2.0"),
    "rearrange": lambda x: einops.rearrange(x, "a (b c) -> c (a b)", b=2),
    "einops reduce": lambda x: einops.repeat(einops.reduce(x, "a b -> a", "mean"), "a -> a n", n=2),
    "einops einsum": lambda x: einops.einsum(x, x, "a k, b k -> a b"),
    "numpy scalars": lambda x: x / np.sqrt(x.shape[1]) * np.float32(2) + np.pi,
    "numpy shapes": lambda x: x.reshape(int(np.prod(x.shape))).split(np.cumsum([4, 4]).tolist()[0]),
    "pytree": lambda x: pytree.tree_map(torch.sin, {"a": [x], "b": (x, Pair(x, x))}),
    "limits": lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
    "queries": lambda x: x + torch.is_tensor(x) + torch.jit.is_scripting() + torch.compiler.is_compiling(),
    "device": lambda x: x.to(torch.device(x.device.type)) + torch.ones(6, device=torch.get_default_device()),
    "module containers": lambda x: [layer(x) for layer in (*LAYERS.values(), STACK[0], STACK[-1])],
    "slice of a sequential": lambda x: STACK[:2](x),
    "module made in the call": lambda x: nn.Softmax(dim=-1)(x) + nn.MSELoss()(x, x * 2),
    "parameters": lambda x: x.to(next(STACK.parameters()).dtype) + sum(p.norm() for p in STACK.parameters()),
    "distribution": lambda x: torch.distributions.Normal(x, 1.0).log_prob(x * 2),
    "sampling": lambda x: torch.distributions.Categorical(logits=x).sample(),
    "initializer": lambda x: nn.init.xavier_uniform_(torch.empty_like(x)) + x,
    "padding": lambda x: F.pad(nn.utils.rnn.pad_sequence([x, x[:1]]), [1, 1]),
    "masked": lambda x: torch.masked.softmax(x, 1, mask=x > -1) + torch.masked.sum(x, 0, mask=x > 0),
    "decorator": lambda x: torch.no_grad()(lambda y: STACK(y))(x),
    **{name.replace("_", " "): fn for name, fn in list(globals().items()) if name.startswith("with_")},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_traces(name):
    PROGRAMS[name](torch.randn(4, 6))  # fills the libraries' caches, which would cost a second compilation
    check(PROGRAMS[name], lambda: (torch.randn(4, 6),), executors=["torch"])


@traces
def test_copies_are_independent_and_follow_the_original(jit):
    config = Config()

    def f(x):
        shallow, deep = copy.copy(config), copy.deepcopy(config)
        return x * shallow.scale * sum(deep.sizes), shallow.sizes is config.sizes, deep.sizes is config.sizes

    return between(jit(f), lambda: config.sizes.append(5), lambda: setattr(config, "scale", 7.0))
