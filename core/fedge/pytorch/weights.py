"""Moves a torch model's tensors to and from payload files, with no copy in between on the CPU."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.tensors.layout import DTYPES, Layout, TensorSpec
from fedge.text import listing

_DTYPE_NAMES = {getattr(torch, dtype.name): name for name, dtype in DTYPES.items()}


class Weights:
    """A model's tensors as they are now: the shared ones, tied ones once, and those that stay on the device."""

    def __init__(self, model: nn.Module, private_patterns: Sequence[str] = ()) -> None:
        self.shared: dict[str, Tensor] = {}
        self.private: dict[str, Tensor] = {}
        self.ties: dict[str, str] = {}
        names_by_memory: dict[object, list[str]] = {}
        tensors = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise FedgeError(f"{name} belongs to a lazy module; run one batch through the model in Task.model")
            if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
                raise FedgeError(f"{name} is {tensor.dtype} ({tensor.layout}), which fedge cannot average")
            memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if tensor.numel() else name
            names_by_memory.setdefault(memory, []).append(name)
        private_names = {name for pattern in private_patterns for name in _private_names(model, tensors, pattern)}
        for first, *others in names_by_memory.values():
            if private_names.intersection((first, *others)):
                self.private[first] = tensors[first]
            else:
                self.shared[first] = tensors[first]
                self.ties.update(dict.fromkeys(others, first))

    def specs(self) -> list[TensorSpec]:
        return [
            TensorSpec(name, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), not isinstance(tensor, nn.Parameter))
            for name, tensor in self.shared.items()
        ]

    def write(self, layout: Layout, file: BinaryIO) -> None:
        file.write(layout.header)
        for spec in layout.tensors:
            file.write(_bytes_of(self.shared[spec.name].detach().cpu().contiguous()))

    def read(self, layout: Layout, file: Any) -> None:
        header = file.read(len(layout.header))
        if header != layout.header:
            layout_of_job = Layout.read(Blob.of(header + file.read()))
            try:
                layout_of_job.check_matches(layout)
            except FedgeError as error:
                raise FedgeError(f"this device's model is not the job's: {error}") from None
        for spec in layout.tensors:
            tensor = self.shared[spec.name].detach()
            in_place = tensor.is_cpu and tensor.is_contiguous()
            target = tensor if in_place else torch.empty(spec.shape, dtype=tensor.dtype)
            file.readinto(_bytes_of(target))
            if not in_place:
                tensor.copy_(target)

    def warm_start(self, file: BinaryIO, fresh: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Tensor]:
        """Take every shared tensor from a safetensors file, and return its private ones, all but the `fresh`."""
        try:
            stored = safetensors.torch.load(file.read())
        except safetensors.SafetensorError as error:
            raise FedgeError(f"[model] weights is not a safetensors file: {error}") from None
        aliases = {name: alias for alias, name in self.ties.items() if alias in stored}
        for name, tensor in self.shared.items():
            source = stored.get(name, stored.get(aliases.get(name, name)))
            if matches(name, fresh) or (source is None and matches(name, [*optional, "*num_batches_tracked"])):
                continue
            if source is None or source.shape != tensor.shape:
                found = "is not there" if source is None else f"has shape {tuple(source.shape)}"
                raise FedgeError(
                    f"[model] weights: {name} {found}, and the model needs {tuple(tensor.shape)}; "
                    "list tensors that should start untrained under [model] fresh"
                )
            tensor.detach().copy_(source)
        return {name: stored[name] for name in self.private if name in stored and not matches(name, fresh)}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) or name.startswith(pattern + ".") for pattern in patterns)


def _private_names(model: nn.Module, names: Collection[str], pattern: str) -> list[str]:
    """`pattern` matches tensors by name or, as "type:GLOB", the layers of a class."""
    if pattern.startswith("type:"):
        layers = {
            name
            for name, layer in model.named_modules(remove_duplicate=False)
            if any(fnmatchcase(kind.__name__, pattern.removeprefix("type:")) for kind in type(layer).__mro__)
        }
        found = [name for name in names if "" in layers or any(name.startswith(layer + ".") for layer in layers)]
    else:
        found = [name for name in names if matches(name, [pattern])]
    # A pattern with a typo would send the very tensors that it was meant to keep.
    if not found:
        raise FedgeError(f"the private pattern {pattern!r} matches no tensor; there are {listing(names, 12)}")
    return found


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
