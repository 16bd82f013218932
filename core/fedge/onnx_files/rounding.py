"""Float weights as whole numbers from -127 to 127, times a scale for each output."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from fedge.tensors.layout import Array

FEWEST_WEIGHTS = 1024


@dataclass(frozen=True)
class Rounded:
    tensor: TensorProto
    whole: Array
    scale: Array


def rounded_weights(graph: onnx.GraphProto, only: str | None = None) -> Iterator[Rounded]:
    """Of the large float32 weights of every layer, or of `only` one type."""
    layers = {name: (node, axes) for node in graph.node for name, axes in _weights_of(node).items()}
    for tensor in graph.initializer:
        is_large = len(tensor.dims) > 1 and np.prod(tensor.dims) >= FEWEST_WEIGHTS
        if tensor.name not in layers or tensor.data_type != TensorProto.FLOAT or not is_large:
            continue
        node, axes = layers[tensor.name]
        if only not in (None, node.op_type):
            continue
        values = numpy_helper.to_array(tensor)
        scale = np.abs(values).max(axes or tuple(range(1, values.ndim)), keepdims=True) / 127
        if np.isfinite(scale).all():
            exact = values / np.where(scale > 0, scale, 1)
            whole = round_kernels(exact) if node.op_type == "Conv" else np.rint(exact, out=exact)
            yield Rounded(tensor, whole.clip(-127, 127).astype(np.int8), scale)


def round_kernels(exact: Array) -> Array:
    """To the nearest, but for the few that must go the other way to keep each kernel's sum within a half.

    Neighbouring pixels are alike, so a kernel's errors would otherwise add up. The idea is SQuant's (Guo et al., 2022).
    """
    kernels = exact.reshape(-1, exact[0, 0].size if exact[0, 0].size > 1 else exact[0].size)
    nearest = np.rint(kernels)
    excess = np.rint((nearest - kernels).sum(axis=1, keepdims=True))
    direction = np.sign(excess)
    ranks = ((kernels - nearest) * direction).argsort(axis=1).argsort(axis=1)
    return np.reshape(nearest - direction * (ranks < np.abs(excess)), exact.shape)


def _weights_of(node: onnx.NodeProto) -> dict[str, tuple[int, ...]]:
    """By each input that may be a weight: the axes that share a scale. Empty means all but the first."""
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return dict.fromkeys(node.input[1:3], (-1,))
    if node.op_type in ("Gather", "Transpose"):
        return {node.input[0]: ()}
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    if node.op_type in ("Conv", "ConvTranspose") or is_transposed:
        return {node.input[1]: ()}
    return {node.input[1]: (-2,)} if node.op_type in ("Gemm", "MatMul") else {}
