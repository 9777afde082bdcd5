"""Refitting a student's layers, in running order, to give what a teacher's give."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

from qsurgeon.data.subsets import spread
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
from qsurgeon.fitting.survey import P

MEMORY = int(P("MEM",500)) * 2**20  # for the activations in hand, which limits the samples used
FEWEST_SAMPLES, MOST_SAMPLES = 4, int(P("MOST",128))
HOLD_EVERY = 4
MANY_TAPS = 1000


def refit(
    student: Graph,
    teacher: Graph,
    samples: Sequence[Tensors],
    grids: Mapping[str, Grid] | None = None,
    per_channel: bool = True,
) -> dict[Node, str]:
    """Refit each layer of `student` whose output the teacher also has, and say what became of each.

    With `grids`, the student's activations are rounded to them and its weights end up on int8 grids.
    """
    known = set(teacher.activations())
    todo = [layer for layer in layers(student) if is_learned(student, layer.node) and layer.node.output in known]
    learning, teaching = Stream(student, grids), Stream(teacher)
    size = teaching.held_bytes(layer.node.output for layer in todo) * (1.25 if grids else 2)
    chosen = spread(samples, int(np.clip(MEMORY // max(size, 1), 2 * FEWEST_SAMPLES, MOST_SAMPLES)))
    states = [[learning.start(sample), teaching.start(sample)] for sample in chosen]
    results, blas = {}, ThreadpoolController()
    for layer in track(todo, "Refitting", len(todo)):
        x, y = layer.node.inputs[0], layer.node.output
        patches, grid = Patches(student, layer), learning.grids.get(x)
        count = min(patches.positions, -(-_rows_wanted(layer) // len(states)))
        step = partial(_step, layer, patches, count, grid, learning.advance(x), teaching.advance(y))
        found = list(imap(step, enumerate(states)))
        bounds = _bounds(student, layer, learning.grids)
        held = _rows(layer, found[HOLD_EVERY - 1 :: HOLD_EVERY], grid, bounds)
        del found[HOLD_EVERY - 1 :: HOLD_EVERY]
        weight = layer.weight.reshape(layer.groups, len(layer.bias) // layer.groups, -1)
        steps_of = partial(_steps, layer, grid, per_channel) if grid else None
        bias = layer.bias.reshape(layer.groups, -1, 1)
        # Idle BLAS threads spin and starve the workers, which only a large layer makes up for.
        with blas.limit(limits=WORKERS if weight.shape[2] > MANY_TAPS else 1):
            weight, bias, results[layer.node] = fit(weight, bias, _rows(layer, found, grid, bounds), held, steps_of)
        layer.with_values(weight, bias.ravel()).store(student)
        student.prune()
    return results


def _rows_wanted(layer: Layer) -> int:
    taps = layer.weight[0].size
    return int(P("ROWS",1) * np.clip(min(32 * taps, 2e10 / taps**2), 4096, 16384))


def _step(
    layer: Layer,
    patches: Patches,
    count: int,
    grid: Grid | None,
    learn: Callable[[Tensors], Tensors],
    teach: Callable[[Tensors], Tensors],
    item: tuple[int, list[Tensors]],
) -> tuple[Array, Array]:
    """Bring one sample to the layer, and return its inputs and targets at some positions."""
    index, state = item
    state[:] = learn(state[0]), teach(state[1])
    random = np.random.default_rng([index, len(layer.bias), patches.positions])
    positions = ((np.arange(count) + random.random(count)) * patches.positions / count).astype(np.intp)
    inputs = patches.inputs(state[0][layer.node.inputs[0]], positions, grid.zero if grid else 0)
    return inputs, patches.outputs(state[1][layer.node.output], positions)


def _rows(layer: Layer, found: list[tuple[Array, Array]], grid: Grid | None, bounds: list[Array]) -> Rows:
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
        bounds.append((values.clip(*grid.span) if grid else values).astype(np.float32).reshape(layer.groups, -1, 1))
    return bounds


def _steps(layer: Layer, grid: Grid, per_channel: bool, weight: Array) -> Array:
    scales = weight_scales(weight.reshape(len(layer.bias), -1), layer.bias, grid.scale, per_channel)
    return scales.reshape(layer.groups, -1, 1)
