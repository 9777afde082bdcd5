"""The error of every tensor in a real int8 run: what is made there, and what has built up."""

from collections.abc import Collection
from dataclasses import dataclass
from math import prod

import numpy as np

from qsurgeon.graph.grids import Grid
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.tflite.inner import Trace
from qsurgeon.tflite.program import Tensor


@dataclass(frozen=True)
class TensorError:
    """Errors are root mean squares, as shares of the float tensor's own."""

    tensor: str
    op: str
    step: float
    signal: float
    local: float
    """Against the same operator in float on the same int8 inputs: the error made here."""
    accumulated: float
    """Against the float model."""


class ErrorMeter:
    """Runs a calibrated model's .tflite, and each of its operators again in float on what it was given.

    A run stays in integers and is examined a tensor at a time, since in float it takes hundreds of MB.
    """

    def __init__(self, model: Model, format: str = "int8", target: str = "litert") -> None:
        self._body = body = model.body
        self._trace = Trace(model, format=format, target=target)
        values = self._trace.program.values
        self.names = [n for n in body.activations() if n in values and body.types[n].dtype == np.float32]
        self.steps = {name: values[name].tensor.scale for name in self.names}
        self.spans = {name: _span(values[name].tensor) for name in self.names}
        self._operators = {
            name: Session(_operator(body, name, self.steps), optimize=False)
            for name in self.names
            if name not in body.inputs
        }
        self.values = sum(prod(body.shape(name)) for name in self.names)

    def run(self, sample: Tensors) -> Tensors:
        """The integers of every tensor, in ONNX's layout, and any input that has no grid."""
        program = self._trace.program
        places = {tensor: index for index, tensor in enumerate(program.tensors())}
        values = {name: program.values[name] for name in self.names}
        stored = self._trace.runner.raw(sample, {name: places[v.tensor] for name, v in values.items()})
        return sample | {n: np.asarray(v.layout.read(stored.pop(n)), order="C") for n, v in values.items()}

    def rounding(self, name: str, run: Tensors, sample: Tensors) -> Array:
        """The error made at the tensor, apart from clipping."""
        operator = self._operators.get(name)
        ideal = operator({read: self._real(read, run) for read in operator.inputs}) if operator else sample
        within = ideal[name].clip(*self.spans[name])
        return self._real(name, run) - np.where(np.isnan(within), 0, within)

    def compare(self, name: str, run: Tensors, expected: Tensors) -> tuple[Array, list[float]]:
        """The error made at the tensor, given the float model's values, and four mean squares.

        They are of the signal, the local error, the accumulated error and the part lost to clipping.
        """
        wanted = expected[name]
        # Clipping counts only for what the float model sends beyond the grid, not for earlier errors.
        clipped = wanted.clip(*self.spans[name]) - wanted
        local = self.rounding(name, run, expected) + clipped
        # Rounding the zero point moves a grid's ends by up to half a step, which is not saturation.
        clipped *= np.abs(clipped) > self.steps[name]
        return local, [mean_square(x) for x in (wanted, local, self._real(name, run) - wanted, clipped)]

    def _real(self, name: str, run: Tensors) -> Array:
        values = self._trace.program.values
        return values[name].tensor.dequantize(run[name]) if name in self.steps else run[name]

    def rows(self, energies: Array) -> list[TensorError]:
        rows = []
        for name, (signal, *errors) in zip(self.names, np.sqrt(energies).tolist(), strict=True):
            maker, size = self._body.producer(name), max(signal, 1e-12)
            op = maker.op if maker else "Input"
            rows.append(TensorError(name, op, self.steps[name], signal, errors[0] / size, errors[1] / size))
        return rows


def _span(tensor: Tensor) -> Range:
    return Grid(tensor.scale, tensor.zero, 8 * tensor.dtype.itemsize).span


def mean_square(values: Array) -> float:
    return float(np.square(values).mean())


def _operator(body: Graph, name: str, stored: Collection[str]) -> Graph:
    """The nodes that the .tflite runs as one: those from the nearest `stored` tensors to `name`."""
    maker = body.producer(name)
    assert maker
    given = {*stored, *body.inputs} - set(maker.outputs)
    reads = (read for node in body.ancestors([name], given) for read in node.reads)
    return body.extract([name], dict.fromkeys(read for read in reads if read in given))
