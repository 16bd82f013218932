"""A network as ONNX with a free batch axis and free sequence lengths, checked in onnxruntime against PyTorch."""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import torch
from google.protobuf.message import Message
from torch import Tensor, nn

from fedge.errors import FedgeError
from fedge.onnx_files import external
from fedge.onnx_files.reference import Mismatch, Reference, verify
from fedge.onnx_files.session import first_line, open_session
from fedge.pytorch.onnx_trace import place_of, trace
from fedge.pytorch.training.nested import call_model, map_tensors, tensors_in
from fedge.pytorch.trial_inputs import Axis, TrialInputs
from fedge.text import listing
from fedge.worker.steps import step
from fedge.worker_messages import Fault, WorkFailed

# Protobuf holds 2 GiB, and the graph needs some of it.
_MAX_INLINE_BYTES = 2**31 - 2**26


class DoesNotRun(FedgeError):
    """The model fails in PyTorch itself."""


def export_onnx(
    model: nn.Module,
    example: Any,
    unknown: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    result: BinaryIO,
    free_lengths: bool = True,
) -> tuple[Reference, float]:
    """Write the export, as `fedge.onnx_files.external` describes it. Returns a reference and the largest difference.

    `unknown` are the private tensors whose trained values are elsewhere: all on the coordinator, none on a device.
    """
    if not tensors_in(example):
        raise FedgeError("Task.example_input must return a tensor, or a tuple or dictionary of tensors")
    with _as_in_training(), tempfile.TemporaryDirectory() as folder:
        _refuse_private_outputs(model.eval(), TrialInputs(model, example).batch(2), unknown)
        model, example = _without_bfloat16(model, example)
        inputs, path = TrialInputs(model, example), Path(folder, external.MODEL_NAME)
        free = inputs.free_lengths() if free_lengths else []
        try:
            checked = _write_checked(model, inputs, free, metadata, path)
        except FedgeError as error:
            if not free:
                raise
            checked = _write_checked(model, inputs, [], {**metadata, "fixed_length": str(error)}, path)
        data = path.with_name(external.DATA_NAME)
        with (data if data.exists() else path).open("rb") as file:
            shutil.copyfileobj(file, result)
        if data.exists():
            external.append_graph(result, path.read_bytes())
    return checked


def _write_checked(
    model: nn.Module, inputs: TrialInputs, free: Sequence[Axis], metadata: Mapping[str, str], path: Path
) -> tuple[Reference, float]:
    example = inputs.batch(2)
    program, lengths = trace(model, example, _run(model, example), free)
    step()
    _save(program, {**metadata, "lengths": json.dumps(lengths)} if lengths else metadata, path)
    del program
    step()
    # A table of positions may allow nothing longer than the example.
    others = filter(inputs.runs, [inputs.batch(3, free, stretch) for stretch in (0.6, 1.7)] if free else [])
    session = open_session(path, cuda=False, threads=torch.get_num_threads())
    references = [_reference(model, session, batch) for batch in (inputs.batch(1), inputs.batch(5), *others)]
    try:
        return references[0], verify(session, references)
    except Mismatch as error:
        advice = "Does forward() use randomness, Python state or a fixed batch size?"
        raise FedgeError(f"the ONNX model does not match PyTorch: {error}. {advice}") from None


@contextmanager
def _as_in_training() -> Iterator[None]:
    """Attention has a fast path for inference, which zeroes padded positions and cannot be exported."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _without_bfloat16(model: nn.Module, example: Any) -> tuple[nn.Module, Any]:
    """onnxruntime cannot compute in it on a CPU, and float32 holds its every value."""
    if all(parameter.dtype != torch.bfloat16 for parameter in model.parameters()):
        return model, example
    return copy.deepcopy(model).float(), map_tensors(lambda t: t.float() if t.is_floating_point() else t, example)


@torch.no_grad()
def _run(model: nn.Module, inputs: Any) -> Any:
    step()
    try:
        # On copies, since a model may change its input in place.
        output = call_model(model, map_tensors(Tensor.clone, inputs))
    except (RuntimeError, ValueError, LookupError, TypeError, AssertionError, NotImplementedError) as error:
        shapes = " and ".join(f"{str(t.dtype).removeprefix('torch.')} {tuple(t.shape)}" for t in tensors_in(inputs))
        raise DoesNotRun(
            f"for export the model is run on made-up {shapes}, and it fails{place_of(error)}: {first_line(error)}. "
            "Task.example_input can give the right form, and forward() must take a batch of any size"
        ) from None
    if not tensors_in(output):
        raise FedgeError(f"to be exported, the model must return tensors, not {type(output).__name__}")
    return output


def _refuse_private_outputs(model: nn.Module, inputs: Any, private: Mapping[str, Tensor]) -> None:
    before = tensors_in(_run(model, inputs)) if private else []
    for tensor in private.values():
        tensor.detach().copy_(torch.rand(tensor.shape) + 1)
    if private and not all(map(torch.equal, before, tensors_in(_run(model, inputs)))):
        raise WorkFailed(
            Fault.NEEDS_PRIVATE,
            f"the model's output depends on private tensors ({listing(private)}), which the coordinator never has; "
            "`fedge model promote` has each device export its own, and --format safetensors gives the shared ones",
        )


def _save(program: torch.onnx.ONNXProgram, metadata: Mapping[str, str], path: Path) -> None:
    tensors = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MAX_INLINE_BYTES:
        program.save(path, external_data=True)
        graph = onnx.load(path, load_external_data=False)
    else:
        graph = program.model_proto
    _strip_source_notes(graph)
    onnx.helper.set_model_props(graph, {str(key): str(value) for key, value in metadata.items()})
    path.write_bytes(graph.SerializeToString())


def _strip_source_notes(message: Message) -> None:
    """The exporter notes stack traces, with this machine's paths, on nodes and values at any depth."""
    for field, value in message.ListFields() if not isinstance(message, onnx.TensorProto) else ():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                _strip_source_notes(child)


def _reference(model: nn.Module, session: Any, inputs: Any) -> Reference:
    fed = zip(session.get_inputs(), tensors_in(inputs), strict=True)
    answered = zip(session.get_outputs(), tensors_in(_run(model, inputs)), strict=True)
    return Reference(*({value.name: tensor.detach().numpy() for value, tensor in side} for side in (fed, answered)))
