"""The range of each tensor over the calibration samples, reduced as they arrive."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from math import prod

import numpy as np

from qsurgeon.data.extents import Extent, intervals, resolutions, sources
from qsurgeon.data.samples import Samples
from qsurgeon.errors import Refused
from qsurgeon.graph.grids import fixed_grid, grid_owners
from qsurgeon.graph.ir import Array, Graph, Shape, ints
from qsurgeon.graph.model import Model, Range, hull
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track

Watch = tuple[Sequence[str], Callable[[int, Tensors], None]]


def calibrate(model: Model, samples: Sequence[Tensors]) -> None:
    """Give a range to every body tensor that may decide a grid and has none yet.

    Only computed tensors are observed. The range of a join follows from those of its parts.
    """
    body, ranges = model.body, model.ranges
    missing = [name for name in dict.fromkeys(grid_owners(body, merge=False).values()) if name not in ranges]
    fixed = fixed_ranges(body)
    free = [name for name in missing if name not in fixed]
    # What a variant may cut from the outputs is observed too, so that it needs no further run.
    if unseen := [name for name in sources(body, free) if name not in ranges]:
        unseen += [name for name in sources(body, body.outputs) if name not in (*ranges, *unseen)]
        ranges.update(observe(body, unseen, samples))
    joins = intervals(body, (name for name in free if name not in ranges), ranges)
    ranges.update((name, hull(*ends)) for name, ends in joins.items())
    ranges.update((name, fixed[name]) for name in missing if name not in ranges)


def fixed_ranges(graph: Graph) -> dict[str, Range]:
    """The ranges of the tensors whose kernel insists on one grid."""
    return {node.output: grid.span for node in graph.nodes() if (grid := fixed_grid(node.op))}


def observe(graph: Graph, names: Iterable[str], samples: Sequence[Tensors]) -> dict[str, Range]:
    found = extremes(graph, resolutions(graph, names), samples)
    return {name: Extent.of(low[0], high[0]) for name, (low, high) in found.items()}


def extremes(
    graph: Graph,
    shapes: Mapping[str, Shape],
    samples: Sequence[Tensors],
    keep: int = 1,
    watch: Watch | None = None,
) -> dict[str, tuple[Array, Array]]:
    """The lows and highs of the `keep` most extreme samples, along a new first axis, extreme first.

    Each tensor is reduced along the axes where its entry in `shapes` is 1. `watch` lets a caller see
    some whole tensors of each sample in the same run.
    """
    if not len(samples):
        raise Refused("There are no calibration samples. Give --calib.")
    probe, ends = graph.copy(), list[list[str]]()
    for name, shape in shapes.items():
        value = name if graph.types[name].dtype == np.float32 else probe.add("Cast", [name], "float", to=1)
        axes = ints(*(axis for axis, size in enumerate(graph.shape(name)) if size > shape[axis]))
        ops = "ReduceMin", "ReduceMax"
        ends.append([probe.add(op, [value, axes], f"{name}/{op}") if axes.size else value for op in ops])
    session = Session(probe, [*chain(*ends), *graph.outputs, *(watch[0] if watch else ())])

    def measure(index: int) -> Array:
        values = session(samples[index])
        row = np.concatenate([values[pair[side]].ravel() for side in (0, 1) for pair in ends]).reshape(2, -1)
        # The reductions skip a NaN, but it spreads to the outputs.
        if not all(np.isfinite(array).all() for array in (row, *(values[name] for name in graph.outputs))):
            _name_non_finite(graph, samples, index)
        if watch:
            watch[1](index, values)
        row[0] *= -1
        return row

    best: list[Array] = []
    for row in track(imap(measure, range(len(samples))), "Calibrating", len(samples)):
        for kept in best[: keep - 1]:  # each element sinks to its place
            kept[:], row = np.maximum(kept, row), np.minimum(kept, row)
        if len(best) < keep:
            best.append(row)
        else:
            np.maximum(best[-1], row, out=best[-1])
    parts = np.split(np.stack(best), np.cumsum([prod(shape) for shape in shapes.values()])[:-1], axis=2)
    return {
        name: (-part[:, 0].reshape(-1, *shape), part[:, 1].reshape(-1, *shape).copy())
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def _name_non_finite(graph: Graph, samples: Sequence[Tensors], index: int) -> None:
    for name, value in Session(graph, graph.activations(), optimize=False)(samples[index]).items():
        if not np.isfinite(value).all():
            entry = Samples.of(samples).entries[index]
            sample = f"'{entry.file}'" if entry.file else entry.position
            raise Refused(
                f"Tensor '{name}' is not finite on calibration sample {sample}, so it has no int8 scale. "
                "Check that the samples are preprocessed as the model expects."
            )
