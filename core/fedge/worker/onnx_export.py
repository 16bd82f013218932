"""One ONNX file with a free batch axis, checked in onnxruntime against PyTorch."""

import logging
import os
import warnings
from collections.abc import Mapping
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import Message
from torch import Tensor, nn

from fedge.errors import FedgeError
from fedge.text import listing
from fedge.training.examples import random_like
from fedge.training.nested import call_model, map_tensors, tensors_in

_CHECKED_BATCHES = (1, 5)
# The largest difference allowed, as a share of an output's largest value.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_MAX_BYTES = 2**31 - 2**24


def export_onnx(
    model: nn.Module, example: Any, private: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> tuple[bytes, float]:
    """The file, and the largest difference from PyTorch that the check saw."""
    model.eval()
    if sum(tensor.nbytes for tensor in model.state_dict().values() if isinstance(tensor, Tensor)) > _MAX_BYTES:
        raise FedgeError("the model is over ONNX's limit of 2 GB for one file; export it with --format safetensors")
    inputs = _Inputs(model, example)
    _refuse_private_outputs(model, inputs.batch(2), private)
    graph = _trace(model, inputs.batch(2))
    _strip_source_notes(graph)
    onnx.helper.set_model_props(graph, dict(metadata))
    serialised = graph.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(serialised, providers=["CPUExecutionProvider"])
        return serialised, max(_compare(model, session, inputs.batch(size)) for size in _CHECKED_BATCHES)
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise FedgeError(f"onnxruntime cannot run the exported model: {_first_line(error)}") from None


class _Inputs:
    """Seeded random batches in the form of an example."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._example, self._generator = example, torch.Generator().manual_seed(0)
        self._takes_doubles = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        tables = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
        self._smallest_table = min(tables, default=2)

    def batch(self, size: int) -> Any:
        return map_tensors(lambda tensor: self._like(tensor, size), self._example)

    def _like(self, tensor: Tensor, size: int) -> Tensor:
        if tensor.is_floating_point():
            tensor = tensor.float() if tensor.dtype == torch.float64 and not self._takes_doubles else tensor
            return random_like(tensor, size, self._generator, 0)
        # Of several integer inputs some are masks or segment numbers, so they keep to the example's range.
        below = max(int(tensor.max()) + 1, self._smallest_table if isinstance(self._example, Tensor) else 2)
        return random_like(tensor, size, self._generator, below)


@torch.no_grad()
def _outputs(model: nn.Module, inputs: Any) -> list[Tensor]:
    return tensors_in(call_model(model, inputs))


def _refuse_private_outputs(model: nn.Module, inputs: Any, private: Mapping[str, Tensor]) -> None:
    before = _outputs(model, inputs) if private else []
    for tensor in private.values():
        tensor.detach().copy_(torch.rand(tensor.shape) + 1)
    if private and not all(map(torch.equal, before, _outputs(model, inputs))):
        raise FedgeError(
            f"the model's output depends on private tensors ({listing(private)}), which the coordinator never has; "
            "export the shared ones with --format safetensors"
        )


def _trace(model: nn.Module, inputs: Any) -> onnx.ModelProto:
    named = inputs if isinstance(inputs, dict) else {}
    positional = () if named else inputs if isinstance(inputs, tuple) else (inputs,)
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(inputs):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                positional,
                kwargs=named,
                input_names=None if named else _names("input", len(tensors_in(inputs))),
                output_names=_names("output", len(_outputs(model, inputs))),
                dynamic_shapes=shapes.dynamic_shapes(model, positional, named),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = _first_line(error.__cause__ or error)
        raise FedgeError(f"PyTorch cannot export this model to ONNX with a free batch axis: {cause}") from None
    assert program
    program.rename_axes({str(value.shape[0]): "batch" for value in program.model.graph.inputs if value.shape})
    return program.model_proto


def _names(stem: str, number: int) -> list[str]:
    return [stem] if number == 1 else [f"{stem}_{index}" for index in range(number)]


def _strip_source_notes(message: Message) -> None:
    """The exporter notes stack traces, with this machine's paths, on nodes and values at any depth."""
    for field, value in message.ListFields() if not isinstance(message, onnx.TensorProto) else ():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                _strip_source_notes(child)


def _compare(model: nn.Module, session: Any, inputs: Any) -> float:
    names = [value.name for value in session.get_inputs()]
    feed = [inputs[name] for name in names] if isinstance(inputs, dict) else tensors_in(inputs)
    answers = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, feed, strict=True)})
    largest = 0.0
    for tensor, answer, output in zip(_outputs(model, inputs), answers, session.get_outputs(), strict=True):
        expected, actual = tensor.double().numpy(), answer.astype(np.float64)
        finite = np.isfinite(expected)
        if expected.shape != actual.shape or not np.array_equal(finite, np.isfinite(actual)):
            difference = np.inf
        else:
            difference = np.abs(expected[finite] - actual[finite]).max(initial=0)
        tolerance = _HALF_TOLERANCE if tensor.dtype == torch.float16 else _TOLERANCE
        if difference > tolerance * np.abs(expected[finite]).max(initial=1e-3):
            raise FedgeError(
                f"the ONNX model does not match PyTorch: {output.name!r} differs by {difference:.3g} on a batch of "
                f"{len(feed[0])}. Does forward() use randomness, Python state or a fixed batch size?"
            )
        largest = max(largest, float(difference))
    return largest


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
