"""Keep tensors in safetensors, with their strides and the memory that they share."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sferic.executors.results import conform
from sferic.exporting.arguments import memory_order
from sferic.exporting.folder import ExportError
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private

# Memory of any other dtype is stored as bytes.
_STORABLE = {
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
}


class Weights:
    """Every tensor that an export holds, under a name of its own."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.keeps_offsets = False  # for a program that addresses memory from its start
        self._names: dict[int, str] = {}

    def name(self, tensor: torch.Tensor, wanted: str) -> str:
        if id(tensor) not in self._names:
            if tensor.is_meta:
                raise ExportError(f"{wanted} is on the meta device, and has no values to export")
            name, count = wanted, 0
            while name in self.tensors or name == "__metadata__":
                count += 1
                name = f"{wanted}.{count}"
            self._names[id(tensor)], self.tensors[name] = name, tensor
        return self._names[id(tensor)]

    def specs(self) -> dict[str, Any]:
        """For the manifest: where in the file each tensor lies."""
        return {name: _describe(x, block) for block in self._blocks() for name, x in block.tensors.items()}

    def memories(self) -> dict[str, torch.Tensor]:
        return {block.name: block.contents() for block in self._blocks()}

    def save(self, path: Path) -> None:
        from safetensors.torch import save_file

        entries, addresses = {}, set()
        for name, contents in self.memories().items():
            # Safetensors refuses entries that begin at one address, as overlapping arrays may.
            entries[name] = contents.clone() if contents.data_ptr() in addresses else contents
            addresses.add(contents.data_ptr())
        save_file(entries, path)

    def _blocks(self) -> list[_Block]:
        sharing: dict[Any, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for name, tensor in self.tensors.items():
            storage = tensor.untyped_storage()  # several may wrap one NumPy array
            sharing[tensor.device, storage.data_ptr(), storage.nbytes()][name] = tensor
        return [_Block(tensors, self.keeps_offsets) for tensors in sharing.values()]


class _Block:
    """The bytes of a storage that some tensors use. If one of them fills it, it has that name and shape."""

    def __init__(self, tensors: dict[str, torch.Tensor], is_whole_storage: bool) -> None:
        self.tensors = tensors
        spans = {name: _span_in_bytes(tensor) for name, tensor in tensors.items()}
        start, end = min(start for start, _ in spans.values()), max(end for _, end in spans.values())
        start -= start % max(tensor.dtype.itemsize for tensor in tensors.values())
        self._storage = next(iter(tensors.values())).untyped_storage()
        self.start, self.end = (0, self._storage.nbytes()) if is_whole_storage else (start, end)
        self._filling = [
            name
            for name, x in tensors.items()
            if spans[name] == (self.start, self.end)
            and x.numel()
            and Layout.of(x).is_dense
            and x.dtype in _STORABLE
        ]
        self.name = [*self._filling, *tensors][0]

    def contents(self) -> torch.Tensor:
        memory = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        memory = memory[self.start : self.end].to("cpu", copy=self.start != 0)
        if not self._filling:
            return memory
        tensor = self.tensors[self.name]
        return memory.view(tensor.dtype).view([tensor.shape[dim] for dim in memory_order(tensor)])


def _span_in_bytes(tensor: torch.Tensor) -> tuple[int, int]:
    layout = Layout.of(tensor)
    return layout.offset * layout.dtype.itemsize, (layout.offset + layout.span) * layout.dtype.itemsize


def _describe(tensor: torch.Tensor, block: _Block) -> dict[str, Any]:
    layout = Layout.of(tensor)
    return {
        "memory": block.name,
        "dtype": str(layout.dtype),
        "device": str(layout.device),
        "shape": layout.shape,
        "strides": layout.strides,
        "offset": layout.offset - block.start // layout.dtype.itemsize,
        **{flag: True for flag in ("conj", "neg") if getattr(layout, flag)},
    }


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ExportError(f"the export uses {name}, which torch {torch.__version__} lacks")
    return dtype


def load_weights(path: Path, specs: dict[str, Any]) -> dict[str, torch.Tensor]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return weights_in(file.get_tensor, specs)


def weights_in(memory_named: Callable[[str], torch.Tensor], specs: dict[str, Any]) -> dict[str, torch.Tensor]:
    memories, weights = {}, {}
    for name, spec in specs.items():
        key, device = spec["memory"], spec["device"]
        if key not in memories:  # copied, so that it is aligned and outlives the file
            memories[key] = memory_named(key).to(device, copy=True).untyped_storage()
        tensor = torch.empty(0, dtype=dtype_named(spec["dtype"]), device=device)
        weights[name] = tensor.set_(memories[key], spec["offset"], spec["shape"], spec["strides"])
        torch_private.set_lazy_bits(tensor, spec.get("conj", False), spec.get("neg", False))
    return weights


class WeightLayouts:
    """Loaded weights are the user's to change, and the programs rely on their layouts."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        self._weights = weights
        self._layouts = [Layout.of(weight) for weight in weights.values()]
        self._remember()

    def enforce(self) -> None:
        """While each is as it was, that takes no line of Python for any one of them."""
        aliases, storages, marks = self._known
        weights = self._weights.values()
        if _marks(weights, storages) == marks and all(map(torch.Tensor.is_set_to, weights, aliases)):
            return
        for (name, weight), layout in zip(self._weights.items(), self._layouts):
            if (fitting := conform(weight, layout, f"the weight {name!r}")) is not weight:
                weight.data = fitting
        self._remember()

    def _remember(self) -> None:
        weights = self._weights.values()
        storages = [weight.untyped_storage() for weight in weights]
        self._known = [weight.detach() for weight in weights], storages, _marks(weights, storages)


def _marks(weights: Any, storages: list[torch.UntypedStorage]) -> list[list[Any]]:
    """What `is_set_to` does not compare."""
    readers = (
        operator.attrgetter("dtype"),
        operator.attrgetter("device"),
        torch.Tensor.is_neg,
        torch.Tensor.is_conj,
    )
    return [list(map(torch.UntypedStorage.nbytes, storages)), *(list(map(read, weights)) for read in readers)]
