"""nn.LSTM, nn.GRU and nn.RNN as ONNX's own operators.

Left alone, PyTorch's exporter steps through the example's sequence, which is slow and fixes its length.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

# ONNX's order of the gates, by their positions in PyTorch's.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


@contextmanager
def recurrent_operators(model: nn.Module) -> Iterator[None]:
    """Inside this, such layers can be traced but not run."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) in (nn.LSTM, nn.GRU, nn.RNN)
        and not layer.proj_size
        and all(parameter.dtype == torch.float32 for parameter in layer.parameters())
    ]
    stand_ins = {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _pad}
    # The model's files may have imported those two by name.
    sources = {sys.modules.get(kind.__module__) for layer in model.modules() for kind in type(layer).__mro__}
    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(_replaced(vars(layer), "forward", _Operator(layer).forward))
        for source in filter(None, {rnn, *sources} if layers else ()):
            for name, value in list(vars(source).items()):
                if id(value) in stand_ins:
                    undo.enter_context(_replaced(vars(source), name, stand_ins[id(value)]))
        yield


@contextmanager
def _replaced(namespace: dict[str, Any], name: str, stand_in: object) -> Iterator[None]:
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = stand_in
    try:
        yield
    finally:
        del namespace[name]
        namespace.update(before)


class _Packed(NamedTuple):
    """ONNX's operators take a padded batch, (length, batch, values), and each row's real length."""

    steps: Tensor
    lengths: Tensor


def _pack(input: Tensor, lengths: Tensor, batch_first: bool = False, enforce_sorted: bool = True) -> _Packed:
    return _Packed(input.transpose(0, 1) if batch_first else input, lengths.long())


def _pad(
    sequence: _Packed, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    steps, lengths = sequence
    length: Any = lengths.max().item() if total_length is None else total_length
    # The exporter cannot know that a length from the data is positive.
    positions = torch.arange(torch.sym_max(length, 1))
    steps = steps.index_select(0, positions.clamp(max=steps.shape[0] - 1))
    steps = steps.masked_fill((positions[:, None] >= lengths)[..., None], padding_value)
    return steps.transpose(0, 1) if batch_first else steps, lengths


class _Operator:
    def __init__(self, layer: Any) -> None:
        self._layer, self._kind = layer, type(layer).__name__
        self._sides = ("", "_reverse") if layer.bidirectional else ("",)
        self._attributes: dict[str, Any] = {"hidden_size": layer.hidden_size}
        self._attributes["direction"] = "bidirectional" if layer.bidirectional else "forward"
        if self._kind == "GRU":
            self._attributes["linear_before_reset"] = 1
        if self._kind == "RNN":
            self._attributes["activations"] = [layer.nonlinearity.capitalize()] * len(self._sides)
        self._weights = [self._level(level) for level in range(layer.num_layers)]

    def forward(self, input: Tensor | _Packed, hx: Any = None) -> tuple[Tensor | _Packed, Any]:
        layer, sides = self._layer, len(self._sides)
        if isinstance(input, _Packed):
            steps, lengths = input.steps, input.lengths.int()
        else:
            steps, lengths = input.transpose(0, 1) if layer.batch_first else input, None
        length, batch, _ = steps.shape
        first_states = () if hx is None else (hx,) if isinstance(hx, Tensor) else hx
        shapes: list[Any] = [(length, sides, batch, layer.hidden_size)]
        shapes += [(sides, batch, layer.hidden_size)] * (2 if self._kind == "LSTM" else 1)
        last_states = []
        for level, weights in enumerate(self._weights):
            states = [state[level * sides : (level + 1) * sides] for state in first_states]
            outputs, *last = torch.onnx.ops.symbolic_multi_out(
                self._kind,
                [steps, *weights, lengths, *states],
                self._attributes,
                dtypes=[torch.float32] * len(shapes),
                shapes=shapes,
            )
            steps = outputs.transpose(1, 2).flatten(2)
            last_states.append(last)
        hidden = tuple(torch.cat(levels) for levels in zip(*last_states, strict=True))
        state = hidden if len(hidden) > 1 else hidden[0]
        if isinstance(input, _Packed):
            return input._replace(steps=steps), state
        return steps.transpose(0, 1) if layer.batch_first else steps, state

    def _level(self, level: int) -> list[Tensor | None]:
        def gathered(name: str) -> Tensor:
            order, layer = _GATES[self._kind], self._layer
            by_side = (getattr(layer, f"{name}_l{level}{side}").detach().chunk(len(order)) for side in self._sides)
            return torch.stack([torch.cat([gates[gate] for gate in order]) for gates in by_side])

        bias = torch.cat([gathered("bias_ih"), gathered("bias_hh")], 1) if self._layer.bias else None
        return [gathered("weight_ih"), gathered("weight_hh"), bias]
