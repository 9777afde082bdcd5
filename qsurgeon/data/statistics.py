"""The range of each tensor over the calibration samples, reduced as they arrive."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from qsurgeon.errors import Refused
from qsurgeon.graph.grids import fixed_grid, grid_owners
from qsurgeon.graph.ir import Array, Graph, Shape, ints
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track

Watch = tuple[Sequence[str], Callable[[int, Tensors], None]]


def calibrate(model: Model, samples: Sequence[Tensors]) -> None:
    """Give the observed range to every body tensor that may decide a grid and has no range yet.

    The inputs of joins count too, so that a variant without the join needs no further run.
    """
    body, missing = model.body, []
    for name in dict.fromkeys(grid_owners(body, merge=False).values()):
        maker = body.producer(name)
        if maker and (grid := fixed_grid(maker.op)):
            model.ranges.setdefault(name, grid.span)
        elif name not in model.ranges:
            missing.append(name)
    if missing:
        model.ranges.update(observe(body, missing, samples))


def observe(graph: Graph, names: Iterable[str], samples: Sequence[Tensors]) -> dict[str, Range]:
    found = extremes(graph, {name: (1,) * len(graph.shape(name)) for name in names}, samples)
    return {name: Range(low.item(), high.item()) for name, (low, high) in found.items()}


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
    probe, ends = graph.copy(), {}
    for name, shape in shapes.items():
        value = name if graph.types[name].dtype == np.float32 else probe.add("Cast", [name], "float", to=1)
        axes = ints(*(axis for axis, size in enumerate(shape) if size == 1))
        ends[name] = [
            probe.add(op, [value, axes], f"{name}/{op}", noop_with_empty_axes=1)
            for op in ("ReduceMin", "ReduceMax")
        ]
    session = Session(
        probe,
        [*(end for pair in ends.values() for end in pair), *graph.outputs, *(watch[0] if watch else ())],
    )

    def measure(index: int) -> Array:
        values = session(samples[index])
        row = np.concatenate([values[pair[side]].ravel() for side in (0, 1) for pair in ends.values()])
        # The reductions skip a NaN, but it spreads to the outputs.
        if not all(np.isfinite(array).all() for array in (row, *(values[name] for name in graph.outputs))):
            _name_non_finite(graph, samples[index], index)
        if watch:
            watch[1](index, values)
        return row.reshape(1, 2, -1) * np.array([[-1], [1]], np.float32)

    best = None
    for row in track(imap(measure, range(len(samples))), "Calibrating", len(samples)):
        best = row if best is None else np.sort(np.concatenate([best, row]), axis=0)[-keep:]
    if best is None:
        raise Refused("There are no calibration samples. Give --calib.")
    parts = np.split(
        best[::-1], np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])[:-1], axis=2
    )
    return {
        name: (-part[:, 0].reshape(-1, *shape), part[:, 1].reshape(-1, *shape))
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def _name_non_finite(graph: Graph, sample: Tensors, index: int) -> None:
    for name, value in Session(graph, graph.activations(), optimize=False)(sample).items():
        if not np.isfinite(value).all():
            raise Refused(
                f"Tensor '{name}' is not finite on calibration sample {index}, so it has no int8 scale. "
                "Check that the samples are preprocessed as the model expects."
            )
