"""Running graphs in float with ONNX Runtime."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as status

from qsurgeon.errors import CheckFailed
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.proto import to_proto

Tensors = dict[str, Array]
"""Values by tensor name, in ONNX's own layout, batch axis included."""
TOLERANCE = 2e-3
RUNTIME_ERRORS = (
    status.Fail,
    status.InvalidArgument,
    status.InvalidGraph,
    status.NotImplemented,
    status.RuntimeException,
)


class Session:
    """A graph ready to run. It uses one thread and may be called from several, as `parallel.imap` does."""

    def __init__(
        self, graph: Graph | onnx.ModelProto, outputs: Iterable[str] | None = None, *, optimize: bool = True
    ) -> None:
        if isinstance(graph, Graph):
            graph = to_proto(graph if outputs is None else graph.extract(dict.fromkeys(outputs)))
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # round only where the graph says
        options.enable_cpu_mem_arena = options.enable_mem_pattern = optimize
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = ort.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]

    def __call__(self, feed: Mapping[str, Array]) -> Tensors:
        values = self._session.run(self.outputs, {name: feed[name] for name in self.inputs})
        return dict(zip(self.outputs, values, strict=True))


def quantize_linear(values: Array, scale: float, zero: Array) -> Array:
    """ONNX's QuantizeLinear, to the type of `zero`. Its one pass over an image beats NumPy's five."""
    feed = {"x": np.asarray(values, np.float32), "scale": np.array(scale, np.float32), "zero": zero}
    return _quantizer(zero.dtype.name)(feed)["y"]


@cache
def _quantizer(kind: str) -> Session:
    text = f"""<ir_version: 10, opset_import: ["": 21]>
        quantize (float[] x, float scale, {kind} zero) => ({kind}[] y) {{
            y = QuantizeLinear(x, scale, zero) }}"""
    return Session(onnx.parser.parse_model(text), optimize=False)


def noise(graph: Graph, seed: int = 0) -> Tensors:
    """A made-up input, for checks that must work without data. Sizes and counts are 1: they may divide."""
    random = np.random.default_rng(seed)
    feed = {}
    for name in graph.inputs:
        dtype = graph.types[name].dtype
        values = random.random(graph.shape(name)) * (255 if dtype == np.uint8 else 1)
        feed[name] = np.array(values + (dtype.kind == "i"), dtype)
    return feed


def deviation(expected: Array, actual: Array) -> float:
    """The largest error, relative to the size of the value and of the values around it.

    An element is measured against the smallest of the peaks of the slices it lies in, so that an
    error in scores does not hide beside boxes in pixels.
    """
    if expected.shape != actual.shape:
        return np.inf
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    # An output that is all but zero is what is left of a cancellation or a saturated Sigmoid.
    same = np.isclose(expected, actual, rtol=0, atol=3e-7, equal_nan=True)
    if same.all():
        return 0.0
    size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    peak = size.max()
    around = np.full(size.shape, peak)
    for axis in range(size.ndim):
        if size.size >= 16 * size.shape[axis]:
            others = tuple(a for a in range(size.ndim) if a != axis)
            around = np.minimum(around, size.max(others, keepdims=True))
    # Rounding error follows the large terms of a sum, so a small slice gets a share of the peak.
    floor = max(min(0.05 * peak, 1.0), 1e-3 * peak, 1e-30)
    with np.errstate(invalid="ignore"):
        error = np.where(same, 0, np.abs(expected - actual)) / np.maximum(around, floor)
    return float(np.nan_to_num(error, nan=np.inf).max())


def check_against(
    graph: Graph, feed: Tensors, actual: Tensors, culprit: str, *, optimize: bool = False
) -> None:
    """`check_equal` with the graph's own outputs, allowing for a model that magnifies rounding."""
    expected = Session(graph, optimize=optimize)(feed)
    try:
        check_equal(expected, actual, culprit)
    except CheckFailed:
        # How much it does shows in how far ONNX Runtime disagrees with itself.
        again = Session(graph, optimize=not optimize)(feed)
        rounding = max(deviation(value, again[name]) for name, value in expected.items())
        check_equal(expected, actual, culprit, tolerance=min(max(4 * rounding, TOLERANCE), 5e-2))


def check_equal(expected: Tensors, actual: Tensors, culprit: str, tolerance: float = TOLERANCE) -> None:
    """Raise `CheckFailed`, blaming `culprit`, unless the two runs agree up to float rounding."""
    for name, value in expected.items():
        if name not in actual:
            raise CheckFailed(f"{culprit} lost the output '{name}'.")
        if value.shape != actual[name].shape:
            raise CheckFailed(
                f"{culprit} changed the shape of '{name}' from {value.shape} to {actual[name].shape}."
            )
        if (error := deviation(value, actual[name])) > tolerance:
            raise CheckFailed(
                f"{culprit} changed the float output '{name}' by {error:.2g} of its size; "
                f"rounding explains at most {tolerance:g}."
            )
