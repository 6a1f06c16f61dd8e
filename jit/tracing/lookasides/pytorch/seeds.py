"""Seeding torch's generators, and saving and restoring their states. Each is a line among the draws."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.layout import Layout
from sferic.ir.private.torch_private import generator_identity
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import concrete
from sferic.ir.symbols import BoundSymbol, Effect, Symbol
from sferic.tracing.lookasides.stdlib.library import poll

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_SYMBOLS = {
    fn: Symbol(path.rpartition(".")[2], fn, path=path)
    for path, fn in {
        "torch.random.manual_seed": torch.random.manual_seed,
        "torch.cuda.manual_seed": torch.cuda.manual_seed,
        "torch.cuda.manual_seed_all": torch.cuda.manual_seed_all,
        "torch.Generator": torch.Generator,
        "torch.Generator.manual_seed": torch.Generator.manual_seed,
        "torch.Generator.initial_seed": torch.Generator.initial_seed,
        "torch.Generator.get_state": torch.Generator.get_state,
        "torch.Generator.set_state": torch.Generator.set_state,
    }.items()
}


def _line(fn: Any, *args: Any, output: Any = None) -> BoundSymbol:
    return _SYMBOLS[fn].bind(*args, output=output).replace(effects=Effect.RANDOM | Effect.OPAQUE)


@lookaside(torch.random.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all, with_original=True)
def _seed_defaults(fn: Any, m: Tracer, seed: Any) -> Any:
    m.recorder.emit(_line(fn, from_torch(m.invoke(int, seed))))
    return torch.default_generator if fn is torch.random.manual_seed else None


@lookaside(torch.Generator.manual_seed, with_original=True)
def _seed(fn: Any, m: Tracer, generator: Any, seed: Any) -> Any:
    if m.type_of(seed) is not int:
        return DECLINED
    m.recorder.emit(_line(fn, generator, from_torch(seed)))
    return generator


@lookaside(torch.Generator.initial_seed, with_original=True)
def _read_seed(fn: Any, m: Tracer, generator: Any) -> int:
    return m.recorder.guard_on(_line(fn, generator, output=Proxy()))


@lookaside(torch.Generator.get_state, with_original=True)
def _get_state(fn: Any, m: Tracer, generator: Any) -> torch.Tensor:
    with m.recorder.paused():
        state = TensorProxy(Layout.of(fn(generator)), hint="random_state")
    m.recorder.emit(_line(fn, generator, output=state))
    with m.recorder.unrecorded():
        return stand_in_for(state)


@lookaside(torch.Generator.set_state, with_original=True)
def _set_state(fn: Any, m: Tracer, generator: Any, state: Any) -> Any:
    if m.type_of(state) is not torch.Tensor:
        return DECLINED
    m.recorder.emit(_line(fn, generator, m.recorder.proxy(state)))
    return generator


@lookaside(torch.Generator, with_original=True)
def _new_generator(fn: Any, m: Tracer, device: Any = "cpu") -> torch.Generator:
    """Each call makes its own, since calls from several threads would share a constant."""
    m.exposure.deeply(device := concrete(device))
    generator, proxy = fn(device), Proxy("generator")
    m.recorder.emit(_line(fn, generator.device, output=proxy))
    m.recorder.tensors.generators[generator_identity(generator)] = generator, proxy
    return generator


def generator_of_gpu(device: Any) -> torch.Generator:
    torch.cuda.init()
    index = device if type(device) is int else torch.device(device).index
    return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]


@lookaside(torch.cuda.get_rng_state)
def _get_gpu_state(m: Tracer, device: Any = "cuda") -> torch.Tensor:
    return m.invoke(torch.Generator.get_state, poll(generator_of_gpu, m, concrete(device)))


@lookaside(torch.cuda.set_rng_state)
def _set_gpu_state(m: Tracer, new_state: Any, device: Any = "cuda") -> None:
    m.invoke(torch.Generator.set_state, poll(generator_of_gpu, m, concrete(device)), new_state)
