"""int8 copies of ONNX models, made in three ways. The caller judges what comes out."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from fedge.errors import FedgeError
from fedge.onnx_files.rounding import FEWEST_WEIGHTS, rounded_weights
from fedge.onnx_files.session import Feed, first_line

# Operators with weights that have int8 kernels.
_WEIGHTED = ("Conv", "Gemm", "MatMul")
# These stay in int8 between two of those, but are left alone elsewhere, where they may meet masks or raw inputs.
_BETWEEN = ("Add", "Relu", "Clip", "MaxPool", "AveragePool")
_MAX_FILE_BYTES = 2**31 - 1


def quantise(source: Path, target: Path, feeds: Iterable[Feed]) -> None:
    """Static int8, with each activation's range taken from `feeds`. It suits convolutions."""
    with _quantising(source, target, "static") as (model, path):
        quantization.quantize_static(
            path,
            path,
            _Reader(feeds),
            nodes_to_quantize=_static_nodes(model.graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
        )


def quantise_dynamically(source: Path, target: Path) -> None:
    """Each activation's range is found as the model runs. It suits transformers and LSTMs."""
    with _quantising(source, target, "dynamic") as (_, path):
        quantization.quantize_dynamic(path, path, ["MatMul", "LSTM"], per_channel=True)


def quantise_weights(source: Path, target: Path) -> None:
    """Only the file is int8. onnxruntime turns it back into floats as it loads, and is as fast as before."""
    _finish(onnx.load(source.resolve()), target, "weights")


@contextmanager
def _quantising(source: Path, target: Path, way: str) -> Iterator[tuple[onnx.ModelProto, Path]]:
    """A copy of the model, for onnxruntime's tools to write over."""
    model = onnx.load(source.resolve(), load_external_data=False)
    if any(tensor.external_data for tensor in model.graph.initializer):
        raise FedgeError(f"a model over 2 GB cannot be made {way} int8")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    # The tools transpose weights, and would trip over their old shapes.
    del model.graph.value_info[:]
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
    # They round to the nearest, which changes nothing in weights that have been rounded better already.
    for weight in rounded_weights(model.graph, "Conv") if way == "static" else ():
        weight.tensor.CopyFrom(numpy_helper.from_array(weight.whole * weight.scale, weight.tensor.name))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        # They give their advice to the root logger.
        logging.root.addFilter(silence := logging.Filter("nothing"))
        try:
            with warnings.catch_warnings(action="ignore"):
                yield model, path
        except (FedgeError, OSError):
            raise
        except Exception as error:
            raise FedgeError(f"this model cannot be made {way} int8: {first_line(error)}") from None
        finally:
            logging.root.removeFilter(silence)
        model = onnx.load(path)
    helper.set_model_props(model, metadata)
    _finish(model, target, way)


def _static_nodes(graph: onnx.GraphProto) -> list[str]:
    weights, quantised, names = {tensor.name for tensor in graph.initializer}, set[str](), []
    for node in graph.node:
        activations = set(node.input) - weights - {""}
        has_weights = node.op_type in _WEIGHTED and node.input[1] in weights
        if has_weights or (node.op_type in _BETWEEN and activations <= quantised):
            quantised.update(node.output)
            names.append(node.name)
    if not names:
        raise FedgeError("the model has no layers that static int8 could speed up")
    return names


def _finish(model: onnx.ModelProto, target: Path, way: str) -> None:
    _shrink_weights(model.graph)
    if not any(tensor.data_type == TensorProto.INT8 for tensor in model.graph.initializer):
        raise FedgeError(f"int8 would gain nothing: the model has no float32 layer of {FEWEST_WEIGHTS} weights or more")
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_FILE_BYTES:
        raise FedgeError("even as int8 the model is over 2 GB; export it as it is")
    model.metadata_props.add(key="fedge.int8", value=way)
    onnx.save(model, target, "protobuf")


def _shrink_weights(graph: onnx.GraphProto) -> None:
    """Whichever are still floats."""
    for weight in list(rounded_weights(graph)):
        name = weight.tensor.name
        weight.tensor.CopyFrom(numpy_helper.from_array(weight.whole, f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(weight.scale, f"{name}.scale"))
        # Not DequantizeLinear, which onnxruntime would carry out on every call.
        graph.node.insert(0, helper.make_node("Mul", [f"{name}.whole", f"{name}.scale"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [f"{name}.int8"], [f"{name}.whole"], to=TensorProto.FLOAT))


class _Reader:
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)
