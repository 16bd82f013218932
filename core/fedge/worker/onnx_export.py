"""A network as ONNX with a free batch axis, checked in onnxruntime against PyTorch."""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import torch
from google.protobuf.message import Message
from torch import Tensor, nn

from fedge.errors import FedgeError
from fedge.serving import external
from fedge.serving.reference import Mismatch, Reference, verify
from fedge.serving.session import first_line, open_session
from fedge.text import listing
from fedge.training.examples import random_like
from fedge.training.nested import call_model, map_tensors, tensors_in
from fedge.worker.messages import NEEDS_PRIVATE

_CHECKED_BATCHES = (1, 5)
# Protobuf holds 2 GiB, and the graph needs some of it.
_MAX_INLINE_BYTES = 2**31 - 2**26


def export_onnx(
    model: nn.Module, example: Any, unknown: Mapping[str, Tensor], metadata: Mapping[str, str], result: BinaryIO
) -> tuple[Reference, float]:
    """Write the export, as `fedge.serving.external` describes it. Returns a reference and the largest difference.

    `unknown` are the private tensors whose trained values are elsewhere: all on the coordinator, none on a device.
    """
    model.eval()
    inputs = _Inputs(model, example)
    _refuse_private_outputs(model, inputs.batch(2), unknown)
    with tempfile.TemporaryDirectory() as folder:
        path, data = Path(folder, external.MODEL_NAME), Path(folder, external.DATA_NAME)
        _save(_trace(model, inputs.batch(2)), metadata, path)
        session = open_session(path, cuda=False, threads=torch.get_num_threads())
        references = [_reference(model, session, inputs.batch(size)) for size in _CHECKED_BATCHES]
        try:
            difference = verify(session, references)
        except Mismatch as error:
            advice = "Does forward() use randomness, Python state or a fixed batch size?"
            raise FedgeError(f"the ONNX model does not match PyTorch: {error}. {advice}") from None
        with (data if data.exists() else path).open("rb") as file:
            shutil.copyfileobj(file, result)
        if data.exists():
            external.append_graph(result, path.read_bytes())
    return references[0], difference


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
            f"{NEEDS_PRIVATE} ({listing(private)}), which the coordinator never has; "
            "`fedge model promote` has each device export its own, and --format safetensors gives the shared ones"
        )


def _trace(model: nn.Module, inputs: Any) -> torch.onnx.ONNXProgram:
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
        cause = first_line(error.__cause__ or error)
        raise FedgeError(f"PyTorch cannot export this model to ONNX with a free batch axis: {cause}") from None
    assert program
    program.rename_axes({str(value.shape[0]): "batch" for value in program.model.graph.inputs if value.shape})
    return program


def _save(program: torch.onnx.ONNXProgram, metadata: Mapping[str, str], path: Path) -> None:
    tensors = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MAX_INLINE_BYTES:
        program.save(path, external_data=True)
        graph = onnx.load(path, load_external_data=False)
    else:
        graph = program.model_proto
    _strip_source_notes(graph)
    onnx.helper.set_model_props(graph, dict(metadata))
    path.write_bytes(graph.SerializeToString())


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


def _reference(model: nn.Module, session: Any, inputs: Any) -> Reference:
    names = [value.name for value in session.get_inputs()]
    feed = [inputs[name] for name in names] if isinstance(inputs, dict) else tensors_in(inputs)
    outputs = zip(session.get_outputs(), _outputs(model, inputs), strict=True)
    return Reference(
        {name: tensor.numpy() for name, tensor in zip(names, feed, strict=True)},
        {value.name: tensor.numpy() for value, tensor in outputs},
    )
