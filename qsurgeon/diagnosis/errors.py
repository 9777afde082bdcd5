"""The error of every tensor in a real int8 run: what is made there, and what has built up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from threading import Semaphore
from typing import TypeVar

import numpy as np

from qsurgeon.data.subsets import spread
from qsurgeon.graph.grids import Grid
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track
from qsurgeon.tflite.inner import Trace
from qsurgeon.tflite.program import Tensor

R = TypeVar("R")
SAMPLES = 8
MEMORY = 1.5e9
BYTES_PER_VALUE = 24
"""A sample in flight holds each activation several times: in float and int8, its error and its gradient."""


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
    """Runs a calibrated model's .tflite, and each of its operators again in float on what it was given."""

    def __init__(self, model: Model, format: str = "int8", target: str = "litert") -> None:
        self._body = body = model.body
        self._trace = Trace(model, format=format, target=target)
        values = self._trace.program.values
        self.names = [n for n in body.activations() if n in values and body.types[n].dtype == np.float32]
        self.steps = {name: values[name].tensor.scale for name in self.names}
        self.spans = {name: _span(values[name].tensor) for name in self.names}
        self._fed = {name: body.fresh(f"{name}/int8") for name in self.names}
        self._operators = Session(_fed_apart(body, self._fed), optimize=False)
        self.values = sum(prod(body.shape(name)) for name in self.names)

    @cached_property
    def floats(self) -> Session:
        """Gives the float model's values of the same tensors."""
        return Session(self._body, self.names)

    def __call__(self, sample: Tensors, expected: Tensors) -> tuple[Tensors, Array]:
        """The error made at each tensor, given its float values, and a row of mean squares for each.

        A row holds the signal, the local error, the accumulated error and the part lost to clipping.
        """
        actual = self._trace(sample, self.names)
        ideal = sample | self._operators(sample | {self._fed[name]: actual[name] for name in self.names})
        local, energies = {}, []
        for name in self.names:
            wanted, found, span = expected[name], actual.pop(name), self.spans[name]
            # Clipping counts only for what the float model sends beyond the grid, not for earlier errors.
            clipped = wanted.clip(*span) - wanted
            local[name] = found - np.nan_to_num(ideal.pop(name).clip(*span), copy=False) + clipped
            # Rounding the zero point moves a grid's ends by up to half a step, which is not saturation.
            clipped *= np.abs(clipped) > self.steps[name]
            energies.append([mean_square(x) for x in (wanted, local[name], found - wanted, clipped)])
        return local, np.array(energies)

    def map(self, function: Callable[[int], R], count: int, label: str) -> list[R]:
        """`function` of each sample's index, on as many threads as `MEMORY` has room for."""
        room = Semaphore(max(1, int(MEMORY / (BYTES_PER_VALUE * self.values))))

        def admitted(index: int) -> R:
            with room:
                return function(index)

        return list(track(imap(admitted, range(count)), label, count))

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


def _fed_apart(body: Graph, fed: dict[str, str]) -> Graph:
    """The body with each of `fed` read from an input of its own, so that no error carries over."""
    graph = body.copy()
    for name, given in fed.items():
        graph.add_input(given, body.types[name])
    for node in body.nodes():
        graph.put(replace(node, inputs=tuple(fed.get(name, name) for name in node.inputs)), infer=False)
    graph.outputs = [name for name in fed if name not in body.inputs] or body.outputs
    return graph


def profile(
    model: Model, samples: Sequence[Tensors], *, format: str = "int8", target: str = "litert"
) -> list[TensorError]:
    """The error along a calibrated model, in running order, on a few of the samples."""
    meter, chosen = ErrorMeter(model, format, target), spread(samples, SAMPLES)
    found = meter.map(lambda i: meter(chosen[i], meter.floats(chosen[i]))[1], len(chosen), "Tracing errors")
    return meter.rows(np.mean(found, axis=0))
