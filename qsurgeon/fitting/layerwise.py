"""Refitting a student's layers, in running order, to give what a teacher's give."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

from qsurgeon.fitting.attention import Attention
from qsurgeon.fitting.patches import Patches
from qsurgeon.fitting.regression import Rows, fit
from qsurgeon.fitting.saturation import needed
from qsurgeon.fitting.stream import Stream
from qsurgeon.graph.grids import Grid, fused_clamp, weight_scales
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.layers import Layer, layers
from qsurgeon.graph.ops import is_learned, per_channel
from qsurgeon.graph.runtime import Tensors
from qsurgeon.parallel import WORKERS, imap
from qsurgeon.progress import track

MEMORY = 500 * 2**20  # for the activations in hand, which limits the samples used
HOLD_EVERY = 4
FEWEST_SAMPLES, MOST_SAMPLES = HOLD_EVERY, 128
MANY_TAPS = 1000


def refit(
    student: Graph,
    teacher: Graph,
    samples: Sequence[Tensors],
    grids: Mapping[str, Grid] | None = None,
    per_channel: bool = True,
    attention: Attention | None = None,
) -> dict[Node, str]:
    """Refit each layer of `student` whose output the teacher also has, and say what became of each.

    With `grids`, the student's activations are rounded to them and its weights end up on int8 grids.
    """
    known = set(teacher.activations())
    todo = [
        layer for layer in layers(student) if is_learned(student, layer.node) and layer.node.output in known
    ]
    size = Stream(teacher).peak_bytes(layer.node.output for layer in todo) * (1.25 if grids else 2)
    count = int(np.clip(MEMORY // max(size, 1), FEWEST_SAMPLES, MOST_SAMPLES))
    lesson = _Lesson(
        Stream(student, grids), Stream(teacher), samples, attention or Attention.even(len(samples)), count
    )
    results, blas = {}, ThreadpoolController()
    for layer in track(todo, "Refitting", len(todo)):
        rows, held = lesson.rows(layer)
        grid = (grids or {}).get(layer.node.inputs[0])
        steps_of = partial(_steps, layer, grid, per_channel) if grid else None
        bias = layer.bias.reshape(layer.groups, -1, 1)
        weight = layer.weight.reshape(*bias.shape[:2], -1)
        # Idle BLAS threads spin and starve the workers, which only a large layer makes up for.
        with blas.limit(limits=WORKERS if weight.shape[2] > MANY_TAPS else 1):
            weight, bias, results[layer.node] = fit(weight, bias, rows, held, steps_of)
        if grid:
            # As the file will hold it. In a flat region, one value that rounds the other way is many.
            step = _steps(layer, grid, per_channel, weight).astype(np.float64) * grid.scale
            bias = np.rint(bias / step) * step
        layer.with_values(weight, bias.ravel()).store(student)
        student.prune()
    return results


class _Lesson:
    """The student and the teacher, moving through their graphs side by side on the same samples."""

    def __init__(
        self, student: Stream, teacher: Stream, samples: Sequence[Tensors], attention: Attention, count: int
    ) -> None:
        self.student, self.teacher, self.attention = student, teacher, attention
        self.states = {
            i: (student.start(samples[i]), teacher.start(samples[i])) for i in attention.best(count)
        }

    def rows(self, layer: Layer) -> tuple[Rows, Rows]:
        """Move on to the layer, and return rows to fit it on and rows from other samples to check it on."""
        x, y, graph = layer.node.inputs[0], layer.node.output, self.student.graph
        patches, grid = Patches(graph, layer), self.student.grids.get(x)
        learn, teach = self.student.advance(x), self.teacher.advance(y)
        weights = self.attention.weights
        share = (
            min(_rows_wanted(layer), patches.positions * len(self.states)) / weights[list(self.states)].sum()
        )

        def step(index: int) -> tuple[Array, Array]:
            own, target = self.states[index] = learn(self.states[index][0]), teach(self.states[index][1])
            count = int(np.clip(round(share * weights[index]), 1, patches.positions))
            positions = self.attention.positions(index, patches.grid, count)
            return patches.inputs(own[x], positions, grid.zero if grid else 0), patches.outputs(
                target[y], positions
            )

        found = list(imap(step, list(self.states)))
        held = found[HOLD_EVERY - 1 :: HOLD_EVERY]
        del found[HOLD_EVERY - 1 :: HOLD_EVERY]
        bounds = _bounds(graph, layer, self.student.grids)
        return _joined(layer, found, grid, bounds), _joined(layer, held or found, grid, bounds)


def _rows_wanted(layer: Layer) -> int:
    """Narrow layers get many rows, which cost little; wide ones get enough for their taps, within reason."""
    taps = layer.weight[0].size
    by_width = 3e6 / (taps * layer.groups + len(layer.bias))
    return int(np.clip(max(by_width, min(24 * taps, 2e10 / taps**2)), 4096, 100_000))


def _joined(layer: Layer, found: list[tuple[Array, Array]], grid: Grid | None, bounds: list[Array]) -> Rows:
    inputs, targets = (np.concatenate(part, axis=-1) for part in zip(*found, strict=True))
    inputs, targets = (part.reshape(layer.groups, -1, part.shape[-1]) for part in (inputs, targets))
    return Rows(grid.dequantize(inputs) if grid else inputs, targets.clip(*bounds), *bounds)


def _bounds(graph: Graph, layer: Layer, grids: Mapping[str, Grid]) -> list[Array]:
    y = layer.node.output
    grid = grids.get((fused_clamp(graph, layer.node) or layer.node).output)
    bounds = []
    for end, default in zip(needed(graph, y), (-np.inf, np.inf), strict=True):
        values = per_channel(end, graph.shape(y))
        values = np.full(len(layer.bias), default) if values is None else values
        bounds.append(
            (values.clip(*grid.span) if grid else values).astype(np.float32).reshape(layer.groups, -1, 1)
        )
    return bounds


def _steps(layer: Layer, grid: Grid, per_channel: bool, weight: Array) -> Array:
    scales = weight_scales(weight.reshape(len(layer.bias), -1), layer.bias, grid.scale, per_channel)
    return scales.reshape(layer.groups, -1, 1)
