"""A .tflite's operators computed again in NumPy, from their own recorded inputs and scales."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from qsurgeon.graph.ir import Array
from qsurgeon.graph.runtime import Tensors
from qsurgeon.progress import track
from qsurgeon.tflite.inner import Inspector
from qsurgeon.tflite.program import Operator, Tensor

CLAMPS = {
    ActivationFunctionType.NONE: (-np.inf, np.inf),
    ActivationFunctionType.RELU: (0, np.inf),
    ActivationFunctionType.RELU6: (0, 6),
    ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


@dataclass(frozen=True)
class OperatorCheck:
    index: int
    """The operator's place in the file."""
    code: str
    tensor: str
    max_steps: int
    beyond_one_step: float
    """The share of its output values that are more than one step off."""


def check_operators(inspector: Inspector, samples: Sequence[Tensors]) -> list[OperatorCheck]:
    """How far each integer convolution, max pool and fully connected layer is from its definition."""
    operators = {i: op for i, op in enumerate(inspector.program.operators) if _can_recompute(op)}
    worst, beyond = dict.fromkeys(operators, 0), dict.fromkeys(operators, 0.0)
    for sample in track(samples, "Recomputing operators", len(samples)):
        stored = inspector.run(sample)
        for index, op in operators.items():
            steps = np.abs(recompute(op, stored).astype(np.int64) - stored[op.output])
            worst[index] = max(worst[index], int(steps.max(initial=0)))
            beyond[index] += float(np.mean(steps > 1)) / len(samples)
    return [OperatorCheck(i, op.code, op.output.name, worst[i], beyond[i]) for i, op in operators.items()]


def recompute(op: Operator, stored: Mapping[Tensor, Array]) -> Array:
    """The integers that the operator should output, given the `stored` contents of its inputs."""
    x, *parameters = (tensor.dequantize(stored[tensor]).astype(np.float64) for tensor in op.inputs)
    result = KERNELS[op.code](op.options, x, *parameters[:1]) + sum(parameters[1:])
    result = result.clip(*CLAMPS[op.options.get("fusedActivationFunction", 0)])
    return op.output.quantize(result.reshape(stored[op.output].shape))


def _can_recompute(op: Operator) -> bool:
    known = op.code in KERNELS and op.options.get("fusedActivationFunction", 0) in CLAMPS
    return known and all(tensor.quantization for tensor in (*op.inputs, op.output))


def _taps(options: Mapping[str, Any], x: Array, kernel: Sequence[int], fill: float) -> Iterator[Array]:
    """For each cell of the kernel in turn, what it sees at every output position."""
    pads, windows = [], []
    for size, length, side in zip(x.shape[1:3], kernel, "HW", strict=True):
        stride, dilation = options[f"stride{side}"], options.get(f"dilation{side}Factor", 1)
        reach = (length - 1) * dilation + 1
        count = -(-(size if options["padding"] == Padding.SAME else size - reach + 1) // stride)
        total = max(0, (count - 1) * stride + reach - size)
        pads.append((total // 2, total - total // 2))
        windows.append([slice(at, at + (count - 1) * stride + 1, stride) for at in range(0, reach, dilation)])
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    return (padded[:, rows, columns] for rows in windows[0] for columns in windows[1])


def _conv(options: Mapping[str, Any], x: Array, weight: Array) -> Array:
    outputs, *kernel, depth = weight.shape
    groups = x.shape[3] // depth
    matrices = weight.reshape(groups, outputs // groups, -1, depth).transpose(2, 0, 3, 1)
    taps = (tap.reshape(-1, groups, depth).swapaxes(0, 1) for tap in _taps(options, x, kernel, 0))
    return np.asarray(sum(map(np.matmul, taps, matrices))).swapaxes(0, 1).reshape(-1, outputs)


def _depthwise(options: Mapping[str, Any], x: Array, weight: Array) -> Array:
    x = np.repeat(x, weight.shape[3] // x.shape[3], axis=3)
    taps = _taps(options, x, weight.shape[1:3], 0)
    return np.asarray(sum(map(np.multiply, taps, weight.reshape(-1, weight.shape[3]))))


def _max_pool(options: Mapping[str, Any], x: Array) -> Array:
    return reduce(np.maximum, _taps(options, x, (options["filterHeight"], options["filterWidth"]), -np.inf))


def _fully_connected(options: Mapping[str, Any], x: Array, weight: Array) -> Array:
    return x.reshape(-1, weight.shape[1]) @ weight.T


KERNELS: dict[str, Callable[..., Array]] = {
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise,
    "MAX_POOL_2D": _max_pool,
    "FULLY_CONNECTED": _fully_connected,
}
