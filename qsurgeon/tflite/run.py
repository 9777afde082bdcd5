"""Running .tflite files in LiteRT."""

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Array, Graph, TensorType, scalar
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.tflite.flatbuffer import operator_codes, read_boundary, read_notes, read_tensor
from qsurgeon.tflite.layout import NHWC
from qsurgeon.tflite.program import Tensor

KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
PROBE_SECONDS = 120
PROBE = """
import sys, numpy
from ai_edge_litert.interpreter import Interpreter, OpResolverType
interpreter = Interpreter(sys.argv[1], experimental_op_resolver_type=OpResolverType[sys.argv[2]])
interpreter.allocate_tensors()
for given in interpreter.get_input_details():
    interpreter.set_tensor(given["index"], numpy.ones(given["shape"], given["dtype"]))
interpreter.invoke()
"""
_stderr = threading.Lock()


def _allocate(interpreter: Interpreter) -> None:
    """LiteRT announces XNNPACK on the process's stderr and has no switch for it."""
    with _stderr, open(os.devnull, "w") as sink:
        saved = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            interpreter.allocate_tensors()
        finally:
            os.dup2(saved, 2)
            os.close(saved)


class TfliteRunner:
    """A file ready to run: real values in ONNX's layout in, dequantized outputs by name out.

    It may be called from several threads, each of which gets a single-threaded interpreter.
    Read a file that qsurgeon did not just make with `read_tflite`.
    """

    def __init__(self, content: bytes, *, kernels: str = "xnnpack", keep_tensors: bool = False) -> None:
        """`kernels` is a key of `KERNELS`. `keep_tensors` saves inner tensors, which XNNPACK cannot do."""
        self.content, self.notes = content, read_notes(content)
        self._input_at, self._output_at = read_boundary(content)
        self.inputs = {name: read_tensor(content, index) for name, index in self._input_at.items()}
        self.outputs = {name: read_tensor(content, index) for name, index in self._output_at.items()}
        self._options = {
            "experimental_op_resolver_type": KERNELS[
                "builtin" if keep_tensors and kernels == "xnnpack" else kernels
            ],
            "experimental_preserve_all_tensors": keep_tensors,
        }
        self._idle: list[Interpreter] = []

    def __call__(self, feed: Mapping[str, Array]) -> Tensors:
        return {name: self.outputs[name].dequantize(stored) for name, stored in self.raw(feed).items()}

    def raw(self, feed: Mapping[str, Array], indices: Mapping[Any, int] | None = None) -> dict[Any, Array]:
        """The outputs as they are stored, or the tensors at `indices` in the file."""
        stored = {name: self.encode(name, feed[name]) for name in self.inputs}
        try:
            interpreter = self._interpreter()
            for name, index in self._input_at.items():
                interpreter.set_tensor(index, stored[name])
            interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise Refused(f"LiteRT cannot run the .tflite file: {error}") from error
        wanted = self._output_at if indices is None else indices
        found = {key: interpreter.get_tensor(index) for key, index in wanted.items()}
        self._idle.append(interpreter)
        return found

    def encode(self, name: str, values: Array) -> Array:
        """An input as the file takes it. A file from another converter shows its layout by its shape."""
        tensor = self.inputs[name]
        if self.notes:
            last = name in self.notes["channels_last"]
        else:
            last = values.ndim == 4 and values.shape != tensor.shape
        shape = tuple(values.shape[a] for a in NHWC) if last and values.ndim == 4 else values.shape
        if shape != tensor.shape:
            raise Refused(
                f"Input '{name}' of the .tflite file has shape {tensor.shape}, but got {values.shape}."
            )
        stored = tensor.quantize(values)
        return _channels_last(stored) if last else np.asarray(stored, order="C")

    def _interpreter(self) -> Interpreter:
        try:
            return self._idle.pop()
        except IndexError:
            interpreter = Interpreter(model_content=self.content, num_threads=1, **self._options)
            _allocate(interpreter)
            return interpreter


def _channels_last(image: Array) -> Array:
    batch, channels, height, width = image.shape
    if channels > 4 or image.dtype not in (np.int8, np.uint8):
        return np.ascontiguousarray(image.transpose(NHWC))
    import cv2

    planes = image.swapaxes(0, 1).reshape(channels, -1, width)
    return cv2.merge(list(planes)).reshape(batch, height, width, channels)  # ten times as fast as NumPy


def deployed(content: bytes, model: Model) -> Callable[[Tensors], Tensors]:
    """The file, then the model's tail unless the file holds it: the original outputs."""
    runner = TfliteRunner(content)
    if not model.has_tail or runner.notes.get("has_tail"):
        return runner
    graph = model.tail.copy()
    if not all(tensor.quantization and tensor.dtype.itemsize == 1 for tensor in runner.outputs.values()):
        tail = Session(graph)
        return lambda feed: tail(runner(feed))
    stored = {_take_stored(graph, n, runner.outputs[n]): runner._output_at[n] for n in model.tail.inputs}
    tail = Session(graph)
    return lambda feed: tail(runner.raw(feed, stored))


def _take_stored(tail: Graph, name: str, tensor: Tensor) -> str:
    """Give the tail an 8-bit input in place of `name`, and rearrange it before it grows to floats."""
    tail.inputs.remove(name)
    stored = moved = tail.add_input(tail.fresh(f"{name}/stored"), TensorType(tensor.shape, tensor.dtype))
    while (move := tail.sole_consumer(name, "Transpose", "Reshape")) and tail.variables(move) == [name]:
        name, moved = move.output, tail.add(move.op, [moved, *move.inputs[1:]], stored, **move.attrs)
    tail.define(name, "DequantizeLinear", [moved, scalar(tensor.scale), np.array(tensor.zero, tensor.dtype)])
    return stored


def read_tflite(path: str | Path, *, xnnpack: bool = True) -> bytes:
    """The bytes of a file that has been seen to run in another process, where a crash does no harm."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise Refused(f"Cannot read '{path}': {error.strerror}.") from error
    if content[4:8] != b"TFL3":
        raise Refused(f"'{path}' is not a TFLite model: it lacks the TFL3 identifier.")
    command = [
        sys.executable,
        "-P",
        "-c",
        PROBE,
        str(path),
        KERNELS["xnnpack" if xnnpack else "builtin"].name,
    ]
    try:
        probe = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"'{path}' did not finish one run in LiteRT within {PROBE_SECONDS} s.") from None
    if probe.returncode == 1:
        raise Refused(
            f"LiteRT cannot run '{path}': {probe.stderr.strip().splitlines()[-1]} Convert the model again."
        )
    if probe.returncode:
        raise Refused(
            f"'{path}' crashes the LiteRT interpreter (status {probe.returncode}). Convert the model again."
        )
    return content


def latency(content: bytes, seconds: float = 0.25) -> float:
    """Milliseconds for one run on one thread with XNNPACK: the fastest of those that fit in `seconds`."""
    runner = TfliteRunner(content)
    interpreter = runner._interpreter()
    random = np.random.default_rng(0)
    for name, tensor in runner.inputs.items():
        interpreter.set_tensor(
            runner._input_at[name], tensor.quantize(random.random(tensor.shape, np.float32))
        )
    times: list[float] = []
    while len(times) < 3 or (sum(times) < seconds and len(times) < 200):
        start = time.perf_counter()
        interpreter.invoke()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def operator_counts(content: bytes) -> dict[str, int]:
    """How many operators there are of each kind, the most frequent first."""
    return dict(Counter(operator_codes(content)).most_common())


def boundary(content: bytes) -> dict[str, list[dict[str, Any]]]:
    """The inputs and outputs, in order, as the manifest lists them."""
    runner = TfliteRunner(content)
    moved = [runner.inputs[name] for name in runner.notes.get("channels_last", ())]
    return {
        side: [
            {
                "name": name,
                "shape": list(tensor.shape),
                "dtype": tensor.dtype.name,
                "scale": tensor.scale if tensor.quantization else None,
                "zero_point": tensor.zero if tensor.quantization else None,
                "layout": "NHWC" if tensor in moved else "ONNX",
            }
            for name, tensor in tensors.items()
        ]
        for side, tensors in (("inputs", runner.inputs), ("outputs", runner.outputs))
    }
