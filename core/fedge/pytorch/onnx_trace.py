"""PyTorch's exporter, with names for inputs, outputs and free axes, and its refusals in an author's terms."""

import io
import logging
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedge.errors import FedgeError
from fedge.onnx_files.session import first_line
from fedge.pytorch.onnx_recurrent import recurrent_operators
from fedge.pytorch.training.nested import tensors_in
from fedge.pytorch.trial_inputs import Axis

# By a phrase in the exporter's error or its traceback.
_ADVICE = {
    "data-dependent": "forward() branches or loops on a tensor's values; use torch.where or a mask instead",
    ".numpy()": "forward() leaves torch for NumPy; keep to tensors",
    "user-specified ranges": "forward() turns a size into a Python number, as len(x), int() or a loop over it does",
    "in output, which is not a known type": "forward() returns more than tensors, such as a cache",
    "No ONNX function found": "ONNX has no such operation",
}


def trace(
    model: nn.Module, inputs: Any, output: Any, free: Sequence[Axis]
) -> tuple[torch.onnx.ONNXProgram, dict[str, int]]:
    """The program, and the example's length along each free axis but the batch."""
    named = inputs if isinstance(inputs, dict) else {}
    positional = () if named else inputs if isinstance(inputs, tuple) else (inputs,)
    tensors, shapes = tensors_in(inputs), torch.export.ShapesCollection()
    for number, tensor in enumerate(tensors):
        axes = [0, *(axis for own, axis in free if own == number)][: tensor.ndim]
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    input_names = _names("input", inputs)
    for name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        # On failure it prints whole graphs.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), recurrent_operators(model):
            program = torch.onnx.export(
                model,
                positional,
                kwargs=named,
                input_names=input_names,
                output_names=[f"output_{name}" if name in input_names else name for name in _names("output", output)],
                dynamic_shapes=shapes.dynamic_shapes(model, positional, named),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FedgeError(_explain(error)) from None
    assert program
    return program, _name_axes(program, tensors, free)


def place_of(error: BaseException) -> str:
    """The last line of the job's own code on the way to `error`. A worker runs in the job's folder."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (file := Path(frame.filename)).is_relative_to(Path.cwd()):
            return f" at {file.relative_to(Path.cwd())}:{frame.lineno}"
    return ""


def _explain(error: BaseException) -> str:
    cause, in_full = error.__cause__ or error, "".join(traceback.format_exception(error))
    while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
        cause = cause.__cause__
    advice = next((f"{text}. " for phrase, text in _ADVICE.items() if phrase in in_full), "")
    return (
        f"PyTorch cannot export this model to ONNX{place_of(cause)}: {advice}Change forward(), or return another "
        f"module from Task.export_model ({first_line(cause).rstrip(':')})"
    )


def _names(stem: str, value: Any) -> list[str]:
    """The keys of a dictionary or a named tuple of tensors, and otherwise `stem`, numbered if there are several."""
    fields = value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value
    if isinstance(fields, Mapping):
        return [name for key, item in fields.items() for name in _names(str(key), item)]
    number = len(tensors_in(value))
    return [stem] if number == 1 else [f"{stem}_{index}" for index in range(number)]


def _name_axes(program: torch.onnx.ONNXProgram, tensors: Sequence[Tensor], free: Sequence[Axis]) -> dict[str, int]:
    shapes = [list(value.shape or ()) for value in program.model.graph.inputs]
    names: dict[Any, str] = {str(shape[0]): "batch" for shape in shapes if shape}
    lengths: dict[str, int] = {}
    for number, axis in free:
        if isinstance(size := shapes[number][axis], int):
            raise FedgeError("PyTorch's exporter fixes the length")
        if str(size) not in names:
            names[str(size)] = name = f"length_{len(lengths) + 1}" if lengths else "length"
            lengths[name] = tensors[number].shape[axis]
    program.rename_axes(names)
    return lengths
